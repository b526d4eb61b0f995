"""A sharded buffer's writer holds steps back in blocks, and may lose them. Here it is flushed, and losses counted."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from jitreplay.collecting.stats import FLUSHED, FLUSHES, LOST, WorkerStats, steps_word
from jitreplay.sharding.writer import sender_of

_LOOK_EVERY = 0.01  # seconds


def is_remote(writer: Any) -> bool:
    return hasattr(writer, "lost_steps")


@contextlib.contextmanager
def delivering(writer: Any, stats: WorkerStats, worker: int) -> Iterator[None]:
    """Close a worker's writer at the end. Until then a thread flushes it on request, since a step may take long."""
    if not is_remote(writer):
        with contextlib.closing(writer):
            yield
        return
    words, word, over = stats.words, steps_word(worker), threading.Event()
    earlier = words[word + LOST]  # by the workers that this one replaces

    def serve() -> None:
        while not over.wait(_LOOK_EVERY):
            asked = words[FLUSHES]
            if asked > words[word + FLUSHED]:
                sender_of(writer).deliver()
            words[word + LOST] = earlier + writer.lost_steps
            words[word + FLUSHED] = asked

    thread = threading.Thread(target=serve, name="jitreplay-delivery", daemon=True)
    thread.start()
    try:
        with contextlib.closing(writer):
            yield
    finally:
        over.set()
        thread.join()
        words[word + LOST] = earlier + writer.lost_steps
