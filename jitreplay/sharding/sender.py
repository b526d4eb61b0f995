"""Keep a writer's steps in a small table, and send them on to their shards in blocks."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jitreplay.engine.appending import Appender
from jitreplay.engine.lease import RingLease
from jitreplay.engine.pacing import Pace, RateLimit, RateLimitError, hold_back, peer_gone_error
from jitreplay.fields.layout import Layout
from jitreplay.fields.ragged_casting import appended_values
from jitreplay.fields.specs import plain_field
from jitreplay.kernels.ring import CUT
from jitreplay.sharding import cluster
from jitreplay.sharding.blocks import StepBlock, share_frames
from jitreplay.sharding.cluster import Address
from jitreplay.sharding.links import Link, new_writer_id
from jitreplay.sharding.spec import HEARTBEAT, PAUSES, Spec
from jitreplay.storage import Heap
from jitreplay.table.plan import read_steps
from jitreplay.table.ring import id_ranges
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids

_BLOCK_BYTES = 2**23  # before frames are shared


class Sender(Pace):
    """The sink and the pace of a sharded writer.

    Its table holds `_depth` unsent steps for each env, and in the spare row the last one that was sent.
    """

    def __init__(self, spec: Spec, address: Address, envs: Ids) -> None:
        self._spec, self._address, self._envs, self._layout = spec, address, envs.ravel(), Layout(spec.fields)
        plain = Layout(nests.map_leaves(plain_field, spec.fields))
        count = envs.size
        self._depth = max(min(spec.block, _BLOCK_BYTES // max(plain.width, 1)) // count, 1)
        table = Table(Heap().open(), self._depth * count, count, plain.nest, spec.ends, priorities=True, bookkeeping=9)
        table.allocate(plain)
        table.is_viewed[0] = spec.has_views
        self.lease = RingLease(table, np.arange(count, dtype=np.int64), is_own=True)
        self._table, self._lock, self._appender = table, table.lock, Appender(self.lease)
        self._stored = {path: table.column(leaf) for path, leaf in plain.leaves.items() if leaf.ragged is None}
        self._ragged = plain.ragged
        self._unsent_bytes = 0  # of ragged values
        self._sent = table.ring.ends.copy()
        self._unsent = 0  # at most, of one env
        self._blocks = 0
        self._was_cut = self._is_released = False
        self._last_send = 0.0
        self._room = math.inf
        self._fault: Exception | None = None
        self._reported_losses = 0  # the lost steps, when a fault was last raised
        self.last_fault: Exception | None = None  # of the final send, if it cost steps
        self._process = 0
        self.links: dict[Link, Ids] = {}  # with the positions of each one's envs among the writer's
        self.stopping = threading.Event()

    def cut(self, lanes: Ids) -> None:
        self._check()
        self._appender.cut(lanes)
        self._was_cut = True

    def add(self, call: str, write: Callable[[], None]) -> None:
        if self._process != os.getpid() or self._fault is not None:
            self._check()
        limit = self._spec.rate_limit
        if self._room < 0 and limit is not None:
            hold_back(call, "reader", limit, lambda: self._has_room(limit), PAUSES)
        write()

    def _has_room(self, limit: RateLimit) -> bool:
        if self.stopping.is_set():
            raise peer_gone_error("add", limit)
        self.flush()
        return self._room >= 0

    def append(self, sources: Ids, steps: int, lanes: Ids, priorities: Floats) -> None:
        if not self.links:
            self._open()
        width = len(lanes)
        sizes = self._ragged_bytes(sources, steps, width) if self._ragged and steps else None
        while steps:
            if self._unsent == self._depth or self._unsent_bytes >= _BLOCK_BYTES:
                self._send()
            count = min(steps, self._depth - self._unsent)
            if sizes is not None:
                totals = self._unsent_bytes + sizes[-steps:][:count].cumsum()
                count = min(count, int(totals.searchsorted(_BLOCK_BYTES)) + 1)
                self._unsent_bytes = int(totals[count - 1])
            self._unsent += count
            self._room -= count * width
            self._appender.append(sources, count, lanes, priorities[: count * width])
            steps -= count
            if steps:
                sources = sources + count * width * self._layout.source_strides
                priorities = priorities[count * width :]

    def _ragged_bytes(self, sources: Ids, steps: int, width: int) -> Ids:
        """What each step of an append has outside its rows."""
        sizes = np.zeros(steps, np.int64)
        for leaf in self._layout.ragged if width else ():
            lengths = appended_values(self._layout, leaf, sources, steps * width).lengths
            sizes += lengths.reshape(steps, -1).sum(axis=1) * leaf.entry.nbytes
        return sizes

    def _open(self) -> None:
        cluster.join(self._address)
        writer_id, links, shards = new_writer_id(), {}, self._envs % self._spec.num_shards
        for shard in np.unique(shards).tolist():
            lanes = np.flatnonzero(shards == shard)
            link = Link(self._address, shard, (self._envs[lanes] // self._spec.num_shards).tolist(), writer_id)
            links[link] = lanes
            other = link.claim()
            if other is not None:
                for each in links:
                    each.release()
                raise ValueError(
                    f"one of the envs {self._envs[lanes].tolist()} already has a live writer, in process "
                    f"{other.process} on {other.machine.split()[0]}. Close that one first."
                )
        if self._is_alone(links):
            self._raise_gone()
        self.links, self._process, self._last_send = links, os.getpid(), time.monotonic()
        self._room = math.inf if self._spec.rate_limit is None else 0
        atexit.register(self.close)
        threading.Thread(target=self._send_in_background, name="jitreplay writer", daemon=True).start()

    def _is_alone(self, links: dict[Link, Ids]) -> bool:
        return all(link.actor is None for link in links) and not any(
            cluster.find(self._address, shard) is not None for shard in range(self._spec.num_shards)
        )

    def _raise_gone(self) -> NoReturn:
        message = "the buffer is closed, or all of its shards are lost"
        raise ValueError(message) if self._spec.rate_limit is None else RateLimitError(message, True)

    def _check(self) -> None:
        if self._process not in (0, os.getpid()):
            cluster.connected()
        if self._fault is not None:
            fault = self._fault
            if not any(link.is_ousted for link in self.links):  # only that fault lasts
                self._fault = None
            self._reported_losses = self.lost_steps
            raise fault

    @property
    def lost_steps(self) -> int:
        return sum(link.lost_steps for link in self.links)

    def _send_in_background(self) -> None:
        """Send steps that have waited, and signs of life. Close once the handle is dropped."""
        pause = 0.0
        while not self.stopping.wait(min(pause, HEARTBEAT)) and cluster.is_connected():
            with self._lock:
                silence, is_idle = time.monotonic() - self._last_send, not (self._unsent or self._was_cut)
                if silence >= (HEARTBEAT if is_idle else self._spec.flush_after) and not self._is_released:
                    self._send()
                pause = self._last_send + self._spec.flush_after - time.monotonic()
                pause = pause if pause > 0 else self._spec.flush_after
        self.close()

    def _send(self, *, wait: bool = False) -> None:
        """What goes wrong is kept for the next call, which can still be refused whole."""
        self._blocks += 1
        starts, self._sent = self._sent, self._table.ring.ends.copy()
        self._unsent, self._unsent_bytes, self._was_cut, self._last_send = 0, 0, False, time.monotonic()
        try:
            for link, lanes in self.links.items():
                link.send(self._blocks, self._block(link.envs, lanes, starts))
            if wait:
                for link in self.links:
                    link.wait()
            self._room = min(link.room for link in self.links)
            if any(link.is_ousted for link in self.links):
                raise ValueError("this writer was silent for too long, and another has taken its rings")
            if self._is_alone(self.links):
                self._raise_gone()
            self._fault = None
        except Exception as error:
            self._fault = error

    def _block(self, envs: list[int], lanes: Ids, starts: Ids) -> StepBlock:
        ring, stops = self._table.ring, starts.copy()
        stops[lanes] = self._sent[lanes]
        ids = id_ranges(starts, stops)
        slots, marks, before = ring.slots_of(ids), ring.marks_of(ids), ring.marks_of(starts[lanes] - ring.envs)
        return StepBlock(
            envs,
            ((stops - starts)[lanes] // ring.envs).tolist(),
            (before & CUT != 0).tolist(),
            marks & CUT != 0,
            ring.given_priorities(ids),
            *share_frames(self._layout, self._columns(ids, slots)),
        )

    def _columns(self, ids: Ids, slots: Ids) -> list[Any]:
        ragged = iter(read_steps(self._table, self._ragged, ids) if self._ragged else ())
        return [self._stored[path][slots] if path in self._stored else next(ragged) for path in self._layout.leaves]

    def deliver(self) -> None:
        """Flush, but keep a fault for the writer's next call."""
        with self._lock:
            if self.links and self._process == os.getpid() and not self._is_released:
                self._send(wait=True)

    def flush(self) -> None:
        with self._lock:
            self.deliver()
            self._check()

    def close(self) -> None:
        self.stopping.set()
        atexit.unregister(self.close)
        if self._process == os.getpid():
            with self._lock:
                if self._is_released:
                    return
                self._is_released = True
                had_steps = bool((self._table.ring.ends != self._sent).any())
                if cluster.is_connected():
                    self._send(wait=True)
                    for link in self.links:
                        link.release()
                else:
                    self._fault = ValueError("Ray was shut down before this writer sent its last steps")
                if had_steps or self.lost_steps > self._reported_losses:
                    self.last_fault = self._fault
