"""The calls that need nothing but `sample`."""

from typing import Any

from jitreplay.engine.prefetching import Batches


class LoopCalls:
    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator that calls `sample` as each batch is asked for.

        Args:
            size: The rows of each, or `(k, n)`, as for `sample`.
            count: How many to give. By default it never ends.
            prefetch: It is checked, but nothing is drawn ahead: only one buffer's locks can keep a thread's draws in
                the order that a seed repeats.
            beta: The exponent of the weights. It is an attribute of the iterator, and may be annealed.
        """
        return Batches(lambda: self, size, count, prefetch, beta)

    def dataset(self, batch_size: int | tuple[int, int], *, count: int | None = None, beta: float | None = None) -> Any:
        """A torch `IterableDataset` of whole batches, for `DataLoader(dataset, batch_size=None)`.

        Each of the loader's workers draws batches of its own, on the CPU. Workers can read buffers, readers that
        deliver to the CPU, and mixes of those. They refuse anything else, such as a `ShardedBuffer`, and also `Fifo`
        and `Expire(uses=)`, since each would count for itself. Each has its own copy of a mix, with its own rounding
        of the shares and its own passes under `Epochs`.

        Workers start from the buffer's priorities, which `update_priorities` then doesn't reach. On `Mapped` storage,
        and when spawned on `Shared` storage, they start from those given to `add`.

        Args:
            batch_size: The rows of each, or `(k, n)`, as for `sample`.
            count: The batches of an epoch, over all workers. By default it never ends.
            beta: The exponent of the weights, as for `sample`.
        """
        from jitreplay.buffer.dataset import BufferDataset

        return BufferDataset(self, batch_size, count, beta)
