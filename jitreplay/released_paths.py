"""The module paths of release 0.1.0, which users' imports and pickles name. Each loads only when it is asked for."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: For each released module, where its contents are now. `jitreplay.buffer` and `jitreplay.fields` export theirs.
MOVED = {
    "advantages": "buffer.advantages",
    "auditing": "diagnostics.auditing",
    "batch": "delivery.batch",
    "checks": "utils.stored",
    "cli": "diagnostics.cli",
    "collecting.crew": "collecting.pool",
    "config": "engine.config",
    "dataset": "buffer.dataset",
    "findings": "diagnostics.findings",
    "handles": "buffer.handles",
    "memory": "utils.memory",
    "mixing": "buffer.mixing",
    "nests": "utils.nests",
    "pacing": "engine.pacing",
    "prefetching": "engine.prefetching",
    "rollout": "buffer.rollout",
    "scenarios": "collecting.scenarios",
    "sumtree": "samplers.sumtree",
}


class _Aliases:
    """A finder and loader for the import system, which makes each released path another name of today's module."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == "jitreplay" and path in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"jitreplay.{MOVED[module.__name__.partition('.')[2]]}")


def moved_module(name: str) -> ModuleType:
    """The package's `__getattr__`, for `jitreplay.batch.Batch` after a plain `import jitreplay`."""
    if name not in MOVED:
        raise AttributeError(f"module 'jitreplay' has no attribute {name!r}")
    return importlib.import_module(f"jitreplay.{name}")


sys.meta_path.insert(0, _Aliases())
