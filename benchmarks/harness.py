"""Interleaved timing, and the floor that a time is set against.

Contenders take turns for 30 rounds of about 10 ms in one process; `race` has the details. Everyone returns torch
tensors, and a call's result is held until the next one returns, as in a training loop. The floor races like any
contender. It draws no rows and misses no caches to find them, but two threads can beat it on a large batch. An add's
floor is the copy alone.
"""

import contextlib
import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import from_numpy

from benchmarks.workload import SIZES, STEPS, sized

K = TypeVar("K")
Call = Callable[[], object]

ROUNDS = sized(30, 2)
WAY = " / "  # in a contender's name, it parts a peer from one way to call it
_ROUND_SECONDS = sized(0.01, 0.001)
_PAUSE = 0.005  # longer than a scheduler's tick, at which a running thread's CPU time is brought up to date


def settle() -> None:
    """Wait, for up to 40 pauses, until this process's other threads are idle. Workers spin after their last job."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """Without it, a full collection would charge a deque's million tuples to whoever triggered it."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def read_every_page(draw: Callable[[int], object]) -> None:
    """Draw a quarter of the standard steps. On a virtual machine, a page's first read can take microseconds."""
    for _ in range(STEPS // 4 // max(SIZES)):
        draw(max(SIZES))


def seconds_per_call(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()  # noqa: F841 (a training loop holds its last batch while it draws the next)
    return (time.perf_counter() - start) / repeats


def typical(times: list[float]) -> float:
    """The mean of the middle half. Where a host changes speed, a best round goes to whoever met a fast moment."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


def race(calls: Mapping[K, Call], rounds: int = ROUNDS) -> dict[K, float]:
    """Each one's typical microseconds per call. They take turns, so that noise falls on all alike.

    Every other round runs with one torch thread, since more can stall a peer tenfold on busy cores, and each keeps its
    better setting. A turn starts once the last one's threads are idle, with an untimed call that wakes this one's.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    repeats, times = {}, {name: [] for name in calls}
    with frozen_heap():
        for name, call in calls.items():
            seconds_per_call(call, 3)
            repeats[name] = max(1, round(_ROUND_SECONDS / min(seconds_per_call(call, 2), seconds_per_call(call, 2))))
        for turn in range(rounds):
            torch.set_num_threads(threads if turn % 2 else 1)
            for name, call in calls.items():
                settle()
                if repeats[name] > 1:
                    call()
                times[name].append(1e6 * seconds_per_call(call, repeats[name]))
    torch.set_num_threads(threads)
    return {name: min(typical(each[0::2]), typical(each[1::2])) for name, each in times.items()}


@dataclass
class Burst:
    """A call that uses its buffer up, so that it can run only so many times before an untimed `prepare`."""

    call: Call
    repeats: int
    prepare: Call = lambda: None


def race_bursts(bursts: Mapping[K, Burst], rounds: int = ROUNDS, per_turn: int = 1) -> dict[K, float]:
    """As `race`, on one torch thread, for calls that change what they measure. The first round only warms up."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times: dict[K, list[float]] = {name: [] for name in bursts}
    with frozen_heap():
        for _ in range(1 + rounds):
            for name, burst in bursts.items():
                settle()
                turn = []
                for _ in range(per_turn):
                    burst.prepare()
                    turn.append(seconds_per_call(burst.call, burst.repeats))
                times[name].append(1e6 * fmean(turn))
    torch.set_num_threads(threads)
    return {name: typical(each[1:]) for name, each in times.items()}


def best_ways(times: Mapping[str, float]) -> dict[str, float]:
    """Each peer's least time over its ways, which are named as in "numpy arrays / reused memory"."""
    best: dict[str, float] = {}
    for name, value in times.items():
        peer = name.partition(WAY)[0]
        best[peer] = min(value, best.get(peer, value))
    return best


def _tensors(nest: Any) -> Iterator[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, Mapping | tuple | list):
        for child in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors(child)


def bare_copy(nbytes: int) -> Call:
    """The floor of a call that stores so many bytes: one contiguous copy into reused memory, on one thread."""
    source, target = (memoryview(np.ones(nbytes, np.uint8)) for _ in range(2))

    def call() -> None:
        target[:] = source

    return call


def floor_of(result: Any) -> Callable[[], list[torch.Tensor]]:
    """The floor of the call that gave `result`: a bare copy of its tensors' bytes, and as many new tensors."""
    arrays = [tensor.numpy() for tensor in _tensors(result)]
    starts = np.cumsum([0, *(-(-array.nbytes // 8) * 8 for array in arrays)])
    block = np.zeros(starts[-1], np.uint8)
    views = [np.ndarray(each.shape, each.dtype, block, start) for each, start in zip(arrays, starts, strict=False)]
    for view, array in zip(views, arrays, strict=True):
        view[...] = array
    source, target = memoryview(block.copy()), memoryview(block)

    def call() -> list[torch.Tensor]:
        target[:] = source
        return [*map(from_numpy, views)]

    return call


def in_new_process(module: str, *args: object, **environment: str) -> Any:
    """Run a module of this package in a new interpreter, and read the JSON on its last line."""
    command = [sys.executable, "-m", module, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])
