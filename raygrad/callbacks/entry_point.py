"""Lightning calls this for every Trainer wherever raygrad is installed, so it imports next to nothing."""

import logging

from raygrad.cluster import worker


def callbacks() -> list[object]:
    if worker.current() is None:
        return []
    from raygrad.callbacks.launched import Launched

    for package in ("lightning.fabric", "lightning_fabric"):  # which would announce it on every rank
        logging.getLogger(f"{package}.utilities.registry").setLevel(logging.WARNING)
    return [Launched()]
