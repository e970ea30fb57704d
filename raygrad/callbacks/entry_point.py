"""Lightning calls this for every Trainer wherever raygrad is installed, so it imports next to nothing."""

from raygrad.cluster import worker


def callbacks() -> list[object]:
    if worker.current() is None:
        return []
    from raygrad.callbacks.launched import Launched

    return [Launched()]
