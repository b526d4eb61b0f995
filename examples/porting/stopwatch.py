"""The share of a training step that is spent in the buffer. Every script in this folder is timed with it."""

from collections.abc import Iterator
from time import perf_counter


class Stopwatch:
    """It times the second half of a loop's steps, and the `with` blocks in them. The first half is a warm-up."""

    def __init__(self) -> None:
        self.step_seconds = self.buffer_seconds = self._entered = self._inside = 0.0

    def steps(self, count: int) -> Iterator[int]:
        """The numbers of `range(count)`. Once they run out, the two means are set."""
        timed = range(count // 2, count)
        yield from range(timed.start)
        self._inside, began = 0.0, perf_counter()
        yield from timed
        if timed:
            self.step_seconds, self.buffer_seconds = (perf_counter() - began) / len(timed), self._inside / len(timed)

    def __enter__(self) -> None:
        self._entered = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._inside += perf_counter() - self._entered

    @property
    def share(self) -> float:
        return self.buffer_seconds / self.step_seconds if self.step_seconds else 0.0

    def __str__(self) -> str:
        inside, step = self.buffer_seconds * 1e6, self.step_seconds * 1e6
        return f"The buffer takes {inside:,.1f} µs of a step's {step:,.0f} µs, or {self.share:.1%}."
