"""What a collector posts for its workers, and their counts of steps. Nobody ever waits here, so a kill wedges nobody.

Each word has one writer. A message is written whole and then renamed into place, so its readers get the old or the new.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jitreplay.storage import Shared, Storage
from jitreplay.storage.claims import OWNER

# `BLOCKED` is set while the collector's caller waits with no timeout. `FLUSHES` counts its requests for a flush.
STOP, VERSION, BLOCKED, FLUSHES = range(4)
FLUSHED, LOST = 1, 2  # past a worker's count of steps: the last request that it met, and the steps that it lost
_SPACING = 16  # words, so that no two writers share a cache line


def steps_word(worker: int) -> int:
    return _SPACING * (worker + 1)


class WorkerStats:
    """The words and messages of an inline worker, within one process."""

    def __init__(self, workers: int) -> None:
        self.words: Any = np.zeros(steps_word(workers), np.int64).data
        self._messages: dict[str, bytes] = {}

    def steps(self, workers: Iterable[int]) -> int:
        return sum(self.words[steps_word(worker)] for worker in workers)

    def post(self, name: str, message: bytes) -> None:
        self._messages[name] = message

    def read(self, name: str) -> bytes | None:
        return self._messages.get(name)


class SharedWorkerStats(WorkerStats):
    """The same in shared storage, which is freed as a buffer's is. A worker opens it with the owner's `address`."""

    def __init__(self, workers: int, address: Storage | None = None) -> None:
        self._arrays: Any = (address or Shared()).open()
        self.words = self._arrays.new("words", steps_word(workers)).data
        self.address = self._arrays.for_other_processes()
        if address is None:
            self._arrays.claims.join(OWNER, self)

    def post(self, name: str, message: bytes) -> None:
        draft = self._arrays.folder / f"{name}.draft"
        try:
            draft.write_bytes(message)
            draft.replace(self._arrays.folder / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise OSError(
                error.errno,
                f"the {name} ({len(message):,} bytes) couldn't be written to {draft.parent.parent}: {error.strerror}. "
                "If that mount is full, enlarge it (in Docker, with --shm-size).",
            ) from None

    def read(self, name: str) -> bytes | None:
        try:
            return (self._arrays.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def owner_lives(self) -> bool:
        """A pipe couldn't tell, since every fork of the owner would hold its end open."""
        return self._arrays.claims.anyone(OWNER)

    def close(self) -> None:
        self._arrays.claims.leave(OWNER, self)
        self._arrays.close()
