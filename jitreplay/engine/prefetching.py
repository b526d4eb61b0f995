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
from queue import SimpleQueue
from typing import Any

from jitreplay.delivery.batch import Batch
from jitreplay.engine.reader import Reader
from jitreplay.utils.checks import batch_shape, check_int
from jitreplay.utils.priorities import check_beta

MAX_PREFETCH = 64

_DRAWING_AHEAD: "weakref.WeakKeyDictionary[Reader, weakref.ref[Batches]]" = weakref.WeakKeyDictionary()


class Batches:
    """Made by `buffer.batches(...)`. It ends when it is used up, closed or collected, and drops what it drew ahead.

    A buffer has one that draws ahead at a time: a new one ends the last. After a load, the first one to ask for
    batches of the same size starts with those that were queued at the save.
    """

    def __init__(self, reader: Callable[[], Reader], size: Any, count: Any, prefetch: Any, beta: Any) -> None:
        shape = batch_shape(size)
        self._reader, self._size = reader, shape if len(shape) > 1 else shape[0]
        self._left = math.inf if count is None else check_int("count", count, 0, 2**62)
        self._prefetch = check_int("prefetch", prefetch, 0, MAX_PREFETCH)
        self.beta = beta
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._process, self._replaced = os.getpid(), False
        self._stop: Any = None
        self._turn = threading.Lock()
        self._queue: deque[Any] = deque()
        self._streams: deque[Any] = deque()  # for each draw that is asked for and not handed out
        own = reader()
        own.state.check_shape(shape)
        last = _DRAWING_AHEAD.get(own, lambda: None)()
        if last is not None and last._left and self._prefetch:
            last.close()
            last._replaced = True
        if self._prefetch or (own.queue and (last is None or not last._left)):
            self._take_queue(own)

    @property
    def beta(self) -> float | None:
        """For the weights of the next draws. It may be set at any time."""
        return self._beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        self._beta = check_beta(beta)

    def _take_queue(self, reader: Reader) -> None:
        with reader.lock:
            if reader.queued_size == self._size:
                self._queue.extend(reader.queue)
                self._streams.extend([reader.delivery.stream()] * len(self._queue))
            reader.queue, reader.queued_size, reader.queue_is_taken = self._queue, self._size, True
        _DRAWING_AHEAD[reader] = weakref.ref(self)
        thread = threading.Thread(target=_serve, args=(self._jobs,), name="jitreplay-prefetch", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._jobs, thread, self._queue, self._process)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        with self._turn:
            if self._replaced:
                raise RuntimeError(
                    "this iterator was ended by a later batches(prefetch=...). Use a buffer.reader() for each."
                )
            if not self._left:
                raise StopIteration
            reader = self._reader()
            if not self._prefetch and not self._streams:
                batch = reader.sample(self._size, self.beta)
            else:
                batch = self._hand_out(reader)
            self._left -= 1
            if not self._left:
                self.close()
            return batch

    def _hand_out(self, reader: Reader) -> Batch:
        if os.getpid() != self._process:
            raise RuntimeError("an iterator's thread doesn't survive a fork: call batches() in the child")
        if reader.queue is not self._queue:
            raise RuntimeError("the buffer's content was replaced during this loop: call batches() again")
        while len(self._streams) < min(self._prefetch + 1, self._left) and self._may_draw(reader):
            self._ask(reader)
        if not self._queue:
            with reader.lock:  # which the thread holds until it has queued the batch
                pass
        batch, stream = self._queue.popleft(), self._streams.popleft()
        if isinstance(batch, BaseException):
            self.close()
            raise batch
        reader.delivery.take_over(batch, stream)
        return batch

    def _may_draw(self, reader: Reader) -> bool:
        """Wait for a rate limit only with no batch to hand out, and here: the thread would lock the writers out."""
        if not self._streams:
            reader.pace.before_sample()
            return True
        return reader.pace.may_sample_after(reader.lock)

    def _ask(self, reader: Reader) -> None:
        begun, stream = threading.Lock(), reader.delivery.stream()
        begun.acquire()
        self._jobs.put((reader, self._size, self.beta, stream, self._queue, begun))
        self._streams.append(stream)
        begun.acquire()

    def close(self) -> None:
        """Stop the thread. Closing again does nothing."""
        self._left = 0
        if self._stop is not None:
            self._stop()

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(jobs: "SimpleQueue[Any]") -> None:
    while (job := jobs.get()) is not None:
        _draw(*job)
        del job  # it would keep a closed buffer's memory


def _draw(reader: Reader, size: Any, beta: Any, stream: Any, queue: deque[Any], begun: threading.Lock) -> None:
    with reader.lock, reader.table.lock:
        begun.release()
        try:
            reader.delivery.follow(stream)
            queue.append(reader.draw(size, beta))
        except BaseException as error:
            queue.append(error)


def _stop(jobs: "SimpleQueue[Any]", thread: threading.Thread, queue: deque[Any], process: int) -> None:
    if os.getpid() == process:
        jobs.put(None)
        if thread is not threading.current_thread():
            thread.join(5)  # a collection may strike in a thread that holds the locks
        queue.clear()
