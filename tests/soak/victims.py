"""A writer in another process, which repeats a script of steps until it is killed."""

import mmap
import os
import time
from typing import Any

import numpy as np

import jitreplay as jr
from tests.buffer.model.varying import as_given
from tests.naive import map_nests, stack
from tests.soak import children

SCRIPT = 53  # steps: a prime above any ring's length, so that no row is overwritten with the same values
_ADDS = 8  # of the script's steps, which go one at a time
_MOST = 100 * SCRIPT  # so that a late kill leaves the model a bounded number to add
_BEGUN, _DONE = range(2)


class Victim:
    def __init__(self, writer: jr.BufferWriter, steps: list[dict[str, Any]], priorities: Any) -> None:
        self.steps, self.priorities, self._columns = steps, priorities, stack(steps)
        self._progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        self._process = children.start(self._act, writer, os.getpid())

    def arguments(self, part: int | slice) -> dict[str, Any]:
        """For the `add` or `extend` of that part of the script."""
        priority = None if self.priorities is None else self.priorities[part]
        return as_given(map_nests(lambda column: column[part], self._columns)) | {"priority": priority}

    def _act(self, writer: jr.BufferWriter, parent: int) -> None:
        calls = [(writer.add, self.arguments(i), 1) for i in range(_ADDS)]
        calls += [(writer.extend, self.arguments(slice(_ADDS, None)), SCRIPT - _ADDS)]
        while self._progress[_DONE] < _MOST:
            for call, arguments, count in calls:
                self._progress[_BEGUN] += count
                call(**arguments)
                self._progress[_DONE] += count
        while os.getppid() == parent:
            time.sleep(0.1)

    def wait_for_a_step(self) -> None:
        while not self._progress[_DONE] and self._process.is_alive():
            time.sleep(0.0002)

    def kill(self) -> tuple[int, int]:
        """The steps of the calls that had returned, and those with the steps of the call that was under way."""
        children.kill(self._process)
        return int(self._progress[_DONE]), int(self._progress[_BEGUN])
