"""Lightning calls this for every Trainer wherever raygrad is installed, so it imports next to nothing."""

from raygrad.cluster import worker


def callbacks() -> list[object]:
    """None: it is only the moment at which a worker of `raygrad.launch` is known to use Lightning."""
    if worker.current():
        from raygrad.callbacks import launched

        launched.take_over_fit()
    return []
