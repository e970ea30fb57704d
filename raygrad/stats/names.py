"""Parameter names, and the modules that they group into."""

from collections.abc import Sequence

import numpy as np

from raygrad.stats.record import Floats

WHOLE_MODEL = ""


def belongs_to(parameter: str, name: str) -> bool:
    """Whether `name` is this parameter, a module around it, or the whole model."""
    return name in (WHOLE_MODEL, parameter) or parameter.startswith(name + ".")


class Groups:
    """What has a series of norms: each parameter, then each module, then the whole model."""

    def __init__(self, parameters: Sequence[str]) -> None:
        modules: dict[str, list[int]] = {}
        for index, parameter in enumerate(parameters):
            path = parameter.split(".")
            for depth in range(1, len(path)):
                modules.setdefault(".".join(path[:depth]), []).append(index)
        modules[WHOLE_MODEL] = list(range(len(parameters)))
        self.names = [*parameters, *modules]
        self._members = np.concatenate(list(modules.values()))
        self._starts = np.cumsum([0, *map(len, modules.values())])[:-1]

    def norms(self, parameter_norms: Floats) -> Floats:
        """[n, parameters] -> [n, names]. NaN means no gradient, and a module has none if no member has one."""
        squares = np.square(parameter_norms)
        absent = np.isnan(squares)
        squares[absent] = 0
        totals = np.add.reduceat(squares[:, self._members], self._starts, axis=1)
        if absent.any():
            totals[np.logical_and.reduceat(absent[:, self._members], self._starts, axis=1)] = np.nan
        return np.concatenate([parameter_norms, np.sqrt(totals)], axis=1)
