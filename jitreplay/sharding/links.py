"""A writer's line to one shard: its claim on the rings, its blocks in flight, and the shard's loss and return."""

import collections
import contextlib
import logging
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

from jitreplay.sharding import cluster
from jitreplay.sharding.blocks import StepBlock
from jitreplay.sharding.cluster import Address, CallFailure
from jitreplay.sharding.shard import WriterId
from jitreplay.sharding.spec import HEARTBEAT
from jitreplay.utils.machine import machine_id

_log = logging.getLogger("jitreplay")

MOST_IN_FLIGHT = 2
_LOOK_EVERY = 0.25  # seconds, for a lost shard or a held ring


def new_writer_id() -> WriterId:
    machine = socket.gethostname()
    with contextlib.suppress(OSError):  # names repeat, and containers number their processes apart
        machine += f" {machine_id()} {os.readlink('/proc/self/ns/pid')}"
    return WriterId(machine, os.getpid(), os.urandom(8).hex())


def _has_ended(process: int) -> bool:
    if os.name != "posix":
        return False
    try:
        os.kill(process, 0)
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class Link:
    """Its writer calls it from one thread at a time.

    Attributes:
        room: The steps that the rate limit still allows, as far as this writer has heard.
        is_ousted: Whether another writer has taken the rings.
    """

    def __init__(self, address: Address, shard: int, envs: list[int], writer_id: WriterId) -> None:
        self.shard, self.envs = shard, envs
        self._address, self._writer_id = address, writer_id
        self.actor: Any = None
        self.room = math.inf
        self.is_ousted = False
        self.lost_steps = 0
        self._flights: collections.deque[tuple[Any, Any, int]] = collections.deque()
        self._looked = -math.inf
        self._has_failed = False  # whether the latest answer was a failure
        self._reason = ""

    def claim(self) -> WriterId | None:
        """Take the rings, or return the live writer that holds them. A silent one is waited for."""
        self._look()
        began, dead = None, list[WriterId]()
        while self.actor is not None:
            others = cluster.answer(cluster.call(self.actor, "claim", self._writer_id, self.envs, dead))
            if isinstance(others, CallFailure) or not others:
                break  # the first block that arrives claims rings that are free
            now = time.monotonic()
            began = began or now
            ended = [
                other for other in others if other.machine == self._writer_id.machine and _has_ended(other.process)
            ]
            for other, silence in others.items():
                if other not in ended and now - silence > began + HEARTBEAT:  # later than a dead one's last blocks
                    return other
            dead += ended
            time.sleep(0 if ended else _LOOK_EVERY)
        return None

    def _look(self) -> None:
        if self.actor is None and time.monotonic() - self._looked >= _LOOK_EVERY:
            self.actor, self._looked = cluster.find(self._address, self.shard), time.monotonic()

    def send(self, number: int, block: StepBlock) -> None:
        """Blocks are numbered whether or not they arrive, so that the shard sees a gap."""
        # For a while after a failure, the name may still lead to the dead actor. No block follows another there.
        self.wait(0 if self._has_failed else MOST_IN_FLIGHT - 1)
        self._look()
        if self.actor is None or self.is_ousted:
            self._lose(sum(block.counts))
        else:
            pending = cluster.call(self.actor, "add", self._writer_id, number, block)
            self._flights.append((pending, self.actor, sum(block.counts)))
            self.room -= sum(block.counts)

    def wait(self, left: int = 0) -> None:
        """Take answers until only so many blocks are in flight."""
        while len(self._flights) > left:
            pending, actor, steps = self._flights.popleft()
            room = cluster.answer(pending)
            self._has_failed = isinstance(room, CallFailure)
            if isinstance(room, CallFailure):
                self._reason = f". Ray says: {room.reason}"
                self._lose(steps)
                if actor is self.actor:  # its name leads to the same actor if that lives, and else to the restored one
                    self.actor, self.room, self._looked = None, math.inf, -math.inf
            elif room is None:
                self.is_ousted = True
                self._lose(steps)
            else:
                self.room = room - sum(flight[2] for flight in self._flights)

    def _lose(self, steps: int) -> None:
        if steps and not self.lost_steps:
            why = "another has taken its rings" if self.is_ousted else f"the shard doesn't answer{self._reason}"
            _log.warning("a writer drops its steps for shard %d, since %s", self.shard, why)
        self.lost_steps += steps

    def release(self) -> None:
        self._look()
        if self.actor is not None:
            cluster.answer(cluster.call(self.actor, "release", self._writer_id))
