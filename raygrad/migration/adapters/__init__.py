"""The adapters of the eleven built-in kinds."""

from raygrad.migration.adapters.adams import AdamAdapter, AdamaxAdapter, AdamWAdapter, NAdamAdapter, RAdamAdapter
from raygrad.migration.adapters.momentum import LionAdapter, MuonAdapter, SGDAdapter
from raygrad.migration.adapters.second_moment import AdafactorAdapter, AdagradAdapter, RMSpropAdapter

BUILT_IN = (
    AdamAdapter(),
    AdamWAdapter(),
    SGDAdapter(),
    LionAdapter(),
    RMSpropAdapter(),
    AdagradAdapter(),
    AdafactorAdapter(),
    MuonAdapter(),
    NAdamAdapter(),
    RAdamAdapter(),
    AdamaxAdapter(),
)
