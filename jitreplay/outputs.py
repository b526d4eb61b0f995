"""Keep IPython's output cache (`Out`, `_`, `_7`) from holding a buffer that its owner has let go.

Nothing here runs until IPython shows a buffer. From then on, after each cell, the cache's references to a buffer
that the user's variables hold become weak proxies. A buffer that only the cache holds stays there.
"""

import collections
import gc
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

_DEPTH = 5  # references from a variable to a buffer, which is enough for `run.agents[0].buffer`
_MOST_ITEMS = 1000  # a longer container holds data, and isn't searched
_MOST_OBJECTS = 100_000
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)


def watch(buffer: object) -> None:
    """Note that a buffer is being shown, which may put it into the cache."""
    ipython = sys.modules.get("IPython")
    if (shell := ipython and ipython.get_ipython()) is None:
        return
    watcher = next((each for each in shell.events.callbacks["post_run_cell"] if isinstance(each, _Watcher)), None)
    if watcher is None:
        shell.events.register("post_run_cell", watcher := _Watcher(shell))
    proxy = weakref.proxy(buffer)  # the same object for as long as it is held
    watcher.shown[id(proxy)] = (proxy, weakref.ref(buffer), f"<a {type(buffer).__name__} that has been freed>")


class _Watcher:
    """Objects are told apart by `id` and `type`, since comparing one runs its code, and a dead proxy raises."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.shown: dict[int, tuple[Any, weakref.ref[Any], str]] = {}

    def __call__(self, result: Any) -> None:
        if not self.shown:
            return
        names, hidden = self.shell.user_ns, self.shell.user_ns_hidden
        own = {name: value for name, value in list(names.items()) if name not in hidden or hidden[name] is not value}
        last = [vars(result)] if result is not None else []
        caches = [self.shell.history_manager.output_hist, hidden, vars(self.shell.displayhook), *last]
        entries = [(cache, key, value) for cache in caches for key, value in list(cache.items())]
        entries += [(names, name, value) for name, value in list(names.items()) if name not in own]

        swaps: dict[int, Any] = {}
        for key, (proxy, reference, note) in list(self.shown.items()):
            if (buffer := reference()) is None:
                swaps[key] = note  # a dead proxy would break whatever lists the variables
                del self.shown[key]
                continue
            for name in [name for name, value in own.items() if value is proxy and name.strip("_")]:
                names[name] = own[name] = buffer  # `kept = _` must keep it
            if any(value is buffer for _, _, value in entries):
                variables = [value for name, value in own.items() if name.strip("_")]
                if any(each is buffer for each in _reachable(variables, [self.shell, names, *caches])):
                    swaps[id(buffer)] = proxy
        for cache, key, value in entries:
            if id(value) in swaps:
                cache[key] = swaps[id(value)]


def _reachable(level: list[Any], barred: list[Any]) -> Iterator[Any]:
    """These objects, and those that their attributes and items hold, nearest first."""
    seen = set(map(id, barred))
    for _ in range(_DEPTH):
        below: list[Any] = []
        for each in level:
            if id(each) not in seen:
                seen.add(id(each))
                yield each
                if len(seen) + len(below) < _MOST_OBJECTS and not issubclass(type(each), _CODE) and _is_short(each):
                    below += gc.get_referents(each)
        level = below


def _is_short(value: Any) -> bool:
    return not any(issubclass(type(value), kind) and kind.__len__(value) > _MOST_ITEMS for kind in _CONTAINERS)
