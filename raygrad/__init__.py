"""Find the rank, layer and batch at fault in a PyTorch Lightning run, and act on it while it trains.

Each name is imported on first use, so that a program loads torch, Lightning and Ray only if it needs them.
"""

import lazy_loader

from raygrad.registration import register_strategy

# __init__.pyi lists the public names, for type checkers and for this loader alike.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_strategy()
