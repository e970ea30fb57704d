"""Makes `Trainer(strategy="raygrad")` work after `import raygrad`, which must not import Lightning.

Lightning has no entry point for strategies, so the name is added to its registry now, or when that is imported.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REGISTRIES = ("lightning.pytorch.strategies", "pytorch_lightning.strategies")


def _strategy() -> Any:
    return sys.modules["raygrad"].ShardedStrategy()


def _register(module: ModuleType) -> None:
    module.StrategyRegistry.register("raygrad", _strategy, "DDP with a sharded optimizer", override=True)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _REGISTRIES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_strategy() -> None:
    sys.meta_path.insert(0, _OnImport())
    for name in _REGISTRIES:
        if hasattr(sys.modules.get(name), "StrategyRegistry"):
            _register(sys.modules[name])
