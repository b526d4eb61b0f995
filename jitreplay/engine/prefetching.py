"""An iterator over samples, whose thread draws and delivers ahead.

A draw belongs to the moment at which it is asked for: the caller goes on only once the thread holds the buffer's
locks, so whatever it does to the buffer next comes after that draw, however the threads are scheduled.
"""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from jitreplay.delivery.batch import Batch
from jitreplay.engine.reader import Reader
from jitreplay.samplers.base import TooFewError
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.background import beyond_interrupts
from jitreplay.utils.checks import batch_shape, check_int
from jitreplay.utils.commits import Change, commit, finish, set_attributes, with_cleanup
from jitreplay.utils.finalizers import finalize_now, when_collected
from jitreplay.utils.priorities import check_beta

MAX_PREFETCH = 64


class Batches(WatchedOptions):
    """Made by `batches(...)`. It ends when it is used up, closed or collected, and drops what it drew ahead.

    A buffer has one that draws ahead at a time: a new one ends the last. After a load, the first one to ask for
    batches of the same size starts with those that were queued at the save.
    """

    def __init__(self, source: Callable[[], Any], size: Any, count: Any, prefetch: Any, beta: Any) -> None:
        """`source` gives what is sampled, which a load may replace. Only a `Reader` is drawn from ahead."""
        shape = batch_shape(size)
        self._source = source
        self._size = shape if len(shape) > 1 else shape[0]
        self._left = math.inf if count is None else check_int("count", count, 0, 2**62)
        prefetch = check_int("prefetch", prefetch, 0, MAX_PREFETCH)
        self._count, self._prefetch = count, prefetch
        self.beta = beta
        self._turn = threading.Lock()
        self._prefetcher: _Prefetcher | None = None
        reader = source()
        if isinstance(reader, Reader):
            reader.state.check_shape(shape)
            last = _drawing_ahead(reader)
            if prefetch or (reader.queue and last is None):
                self._prefetcher = _Prefetcher(reader, self._size, prefetch, last, is_open=self._left > 0)

    def _options_in_force(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "batch_size": self._size,
            "count": self._count,
            "prefetch": self._prefetch,
            "beta": self._beta,
        }

    @property
    def beta(self) -> float | None:
        """For the weights of the next draws. It may be set at any time."""
        return self._beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        self._beta = check_beta(beta)

    def __iter__(self) -> "Batches":
        """Itself, so a second loop goes on where the first stopped."""
        return self

    def __next__(self) -> Batch:
        """The next batch. An error of the thread's is raised when its batch is due, and ends the iterator."""
        with self._turn:
            prefetcher = self._prefetcher
            if prefetcher is not None and prefetcher.is_replaced:
                raise RuntimeError(
                    "this iterator was ended by a later batches(prefetch=...). Use a buffer.reader() for each."
                )
            if not self._left or (prefetcher is not None and not prefetcher.is_open):
                raise StopIteration
            if prefetcher is None or prefetcher.is_spent:
                batch: Batch = self._source().sample(self._size, self.beta)
                vars(self)["_left"] -= 1  # past `__setattr__`
            else:
                counted = set_attributes(self, _left=self._left - 1)
                batch = prefetcher.hand_out(self._source(), self.beta, self._left, counted)
            if not self._left:
                self.close()
            return batch

    def close(self) -> None:
        """Stop the thread. Closing again does nothing."""
        finish(self._close)

    def _close(self) -> None:
        self._left = 0
        if self._prefetcher is not None:
            self._prefetcher.close()

    def __enter__(self) -> "Batches":
        """Itself, to be closed at the block's end."""
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _drawing_ahead(reader: Reader) -> "_Prefetcher | None":
    last = None if reader.prefetcher is None else reader.prefetcher()
    return last if last is not None and last.is_open else None


class _Prefetcher:
    """A reader's queue of batches, and the thread that keeps `depth` of them drawn. With 0 it only empties it."""

    def __init__(self, reader: Reader, size: Any, depth: int, last: "_Prefetcher | None", *, is_open: bool) -> None:
        """It takes the queue from the `last`, which ends."""
        self._size, self._depth = size, depth
        self.is_open = self.is_replaced = False
        self._process = os.getpid()
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._queue: deque[Any] = deque()
        self._streams: deque[Any] = deque()  # for each draw that is asked for and not handed out
        self._begun = threading.Lock()  # held until the thread has begun the latest draw
        thread = threading.Thread(target=_serve, args=(self._jobs,), name="jitreplay-prefetch", daemon=True)
        self._stop = when_collected(self, _stop, self._jobs, thread, self._queue, self._process)
        beyond_interrupts(thread.start)
        if last is not None:
            finish(last.give_way)
        with reader.lock:
            reader = reader.latest()
            if reader.queued_size == size:
                self._queue.extend(reader.queue)
                self._streams.extend([reader.delivery.stream()] * len(self._queue))
            taken = set_attributes(reader, queue=self._queue, queued_size=size, prefetcher=weakref.ref(self))
            commit(taken, set_attributes(self, is_open=is_open))

    @property
    def is_spent(self) -> bool:
        """Whether it was only to empty the queue, and has."""
        return not self._depth and not self._streams

    def hand_out(self, reader: Reader, beta: float | None, wanted: float, counted: Change) -> Batch:
        """The next of the `wanted` batches that are left, which leaves the queue in one step with `counted`."""
        if os.getpid() != self._process:
            raise RuntimeError("an iterator's thread doesn't survive a fork: call batches() in the child")
        if reader.queue is not self._queue:
            raise RuntimeError("the buffer's content was replaced during this loop: call batches() again")
        self._wait_until_begun()
        self._drop_early_draws(reader)
        while len(self._streams) < min(self._depth + 1, wanted) and self._may_draw(reader.latest()):
            self._ask(reader, beta)
        self._wait_for_front(reader)
        batch, stream, _ = commit(partial(self._queue.popleft), partial(self._streams.popleft), counted)
        if isinstance(batch, BaseException):
            self.close()
            raise batch
        reader.delivery.take_over(batch, stream)
        return batch

    def _drop_early_draws(self, reader: Reader) -> None:
        """One that found too few steps has changed nothing, and more may have come since."""
        while self._streams:
            self._wait_for_front(reader)
            if not isinstance(self._queue[0], TooFewError):
                return
            commit(partial(self._queue.popleft), partial(self._streams.popleft))

    def _wait_for_front(self, reader: Reader) -> None:
        if not self._queue:
            with reader.lock:  # which the thread holds until it has queued the batch
                pass

    def _may_draw(self, reader: Reader) -> bool:
        """Wait for a rate limit only with no batch to hand out, and here: the thread would lock the writers out."""
        if not self._streams:
            reader.wait_to_sample(self._size)
            return True
        return reader.pace.may_sample_after(reader.lock, partial(reader.has_rows, self._size))

    def _ask(self, reader: Reader, beta: float | None) -> None:
        begun, stream = threading.Lock(), reader.delivery.stream()
        begun.acquire()
        ask = partial(self._jobs.put, (reader, self._size, beta, stream, self._queue, begun))
        changes = ask, partial(self._streams.append, stream), set_attributes(self, _begun=begun)
        with_cleanup(partial(commit, *changes), self._wait_until_begun)

    def _wait_until_begun(self) -> None:
        with self._begun:
            pass

    def give_way(self) -> None:
        self.is_replaced = True
        self.close()

    def close(self) -> None:
        self.is_open = False
        finalize_now(self._stop)


def _serve(jobs: "SimpleQueue[Any]") -> None:
    while (job := jobs.get()) is not None:
        _draw(*job)
        del job  # it would keep a closed buffer's memory


def _draw(reader: Reader, size: Any, beta: Any, stream: Any, queue: deque[Any], begun: threading.Lock) -> None:
    def draw() -> None:
        begun.release()
        try:
            reader.delivery.follow(stream)
            queue.append(reader.draw(size, beta))
        except BaseException as error:
            queue.append(error)

    reader.with_table(draw)


def _stop(jobs: "SimpleQueue[Any]", thread: threading.Thread, queue: deque[Any], process: int) -> None:
    if os.getpid() == process:
        jobs.put(None)
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(5)  # a collection may strike in a thread that holds the locks
        queue.clear()
