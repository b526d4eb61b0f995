"""The calls that need nothing but `sample`."""

from typing import Any

from jitreplay.engine.prefetching import Batches


class LoopCalls:
    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator over `count` samples, or endless ones.

        It calls `sample` as each batch is asked for, whatever `prefetch` allows: only one buffer's locks can keep a
        thread's draws in the order that a seed repeats.
        """
        return Batches(lambda: self, size, count, prefetch, beta)

    def dataset(self, batch_size: int | tuple[int, int], *, count: int | None = None, beta: float | None = None) -> Any:
        """A torch `IterableDataset` of `count` batches, or endless ones, for `DataLoader(dataset, batch_size=None)`.

        Each of the loader's workers draws batches of its own, and they share the count. Workers can read buffers,
        readers and mixes of those.
        """
        from jitreplay.buffer.dataset import BufferDataset

        return BufferDataset(self, batch_size, count, beta)
