"""`transfer="mirror"`: the device gathers from a copy of the rows and frames, which catches up before each sample."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitreplay.delivery.gathering import GatheringDelivery
from jitreplay.delivery.staging import Stage
from jitreplay.fields.layout import Layout
from jitreplay.kernels.ring import finished_edits
from jitreplay.table.frames import FramePool
from jitreplay.table.ring import id_slices
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table, step_bytes
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.memory import TooLargeError, format_bytes, memory_limit

_STAGE = 2**22  # bytes that are sent at a time
_SPARE_FRAMES = 1.05  # a ring's room for frames at first, over its steps
_GROWTH = 1.25


class MirrorDelivery(GatheringDelivery):
    """Compressed frames aren't mirrored: the host decodes them, as under `"copy"`."""

    def __init__(self, table: Table, device: Any) -> None:
        super().__init__(table, device)
        self._copies: dict[str, Tensor] = {}
        self._stages: list[Stage] = []
        self._followed: tuple[bytes, int] | None = None  # the snapshot's ends and the count of edits
        self._edits = 0
        self._taken = np.zeros(table.ring.envs, np.int64)  # per env: the first id that the mirror lacks

    def accept(self, layout: Layout) -> None:
        super().accept(layout)
        each = 0 if self._copies else step_bytes(layout)
        on_the_host = self.device.type == "cpu" and self.table.arrays.in_memory
        self._require(self.table.ring.slots * each, taken=self.table.ring.slots * each * on_the_host)

    def _require(self, nbytes: int, taken: int = 0) -> None:
        room = None
        if self.is_cuda:
            cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            room = torch.cuda.mem_get_info(self.device)[0] + cached
        elif self.device.type == "cpu" and (limit := memory_limit()) is not None:
            room = max(limit - taken, 0)
        if room is not None and nbytes > room:
            raise TooLargeError(
                f"transfer='mirror' needs about {format_bytes(nbytes)} ({nbytes:,} bytes) on {self.device}, which has "
                f"{format_bytes(room)} free. Use transfer='direct' or 'copy', or a smaller capacity."
            )

    def free_device_memory(self) -> None:
        self.finish()
        self._copies, self._followed = {}, None

    def _allocate(self, name: str, count: int, width: int) -> None:
        if self._copies.pop(name, None) is not None and self.is_cuda:
            self.stream().synchronize()  # it may have been made on another stream, which could reuse it at once
        self._taken[:] = 0
        self._require(count * width)
        with torch.inference_mode(False):
            self._copies[name] = torch.empty((count, width), dtype=torch.uint8, device=self.device)
        self._copies[name][-1 if name == "rows" else 0] = 0

    def catch_up(self, snapshot: Snapshot) -> None:
        table, cursors, ring = self.table, snapshot.cursors, self.table.ring
        if self._followed == (now := (cursors.ends.tobytes(), int(ring.version[1]))):
            return
        width, pools = table.rows.width, [pool for pool in table.pools if not pool.is_compressed]
        if "rows" not in self._copies:
            self._allocate("rows", ring.slots + 1, width)
        for pool in pools:
            if (used := int(pool.memory.used.max())) >= self._room(pool):
                room = max(_GROWTH * used, _SPARE_FRAMES * ring.slots / ring.envs) + 4 * pool.memory.stack
                self._allocate(pool.name, ring.envs * min(math.ceil(room), pool.memory.chunks), pool.memory.size)
        rows = table.rows.data[: ring.slots * width].reshape(ring.slots, width)
        for ids in snapshot.slices_since(self._taken, 2**16):
            slots = ring.slots_of(ids)
            self._send("rows", rows, slots, slots)
            for pool in pools:
                chunks, size = pool.chunks_of(slots), pool.memory.size
                chunks = chunks[chunks % pool.memory.chunks < self._room(pool)]  # others are from overwritten rows
                self.renumber(pool, places := chunks.copy())
                self._send(
                    pool.name, pool.memory.data[: len(pool.memory.users) * size].reshape(-1, size), chunks, places
                )
        if now[1] != self._edits:
            for slots in id_slices(*table.edited_since(self._edits), 2**16, step=1):
                self._send("rows", rows, slots, slots)
        self._taken[:], self._edits = cursors.ends, finished_edits(now[1])
        self._followed = now if now[1] == self._edits else None

    def _send(self, name: str, source: Bytes, items: Ids, places: Ids) -> None:
        """Copy items of the host's array to these places in the mirror's, each lot with its index in one transfer."""
        width = source.shape[1]
        lot = _STAGE // (width + 8) + 1
        for start in range(0, len(items), lot):
            count = min(lot, len(items) - start)
            stage = self._stage(count * (width + 8))
            stage.memory[: 8 * count].view(np.int64)[:] = places[start : start + count]
            values = stage.memory[8 * count :][: count * width].reshape(count, width)
            source.take(items[start : start + count], 0, values, "clip")  # "raise" would fill a copy first
            sent = stage.send(count * (width + 8))
            self._copies[name].index_copy_(0, sent[: 8 * count].view(torch.int64), sent[8 * count :].view(count, width))

    def _stage(self, nbytes: int) -> Stage:
        """Four take turns, so that one's copy has usually ended when its turn comes."""
        stage = self._stages.pop(0) if len(self._stages) == 4 else None
        if stage is None or len(stage.memory) < nbytes:
            stage = Stage(1 << (nbytes - 1).bit_length(), self.device)
        stage.wait()
        self._stages.append(stage)
        return stage

    def _room(self, pool: FramePool) -> int:
        """The frames that the mirror has for each ring."""
        return len(self._copies.get(pool.name, ())) // self.table.ring.envs

    def rows(self) -> Tensor:
        return self._copies["rows"].view(-1)

    def frames(self, pool: FramePool) -> Tensor:
        return self._copies[pool.name].view(-1)

    def renumber(self, pool: FramePool, chunks: Ids) -> None:
        envs, within = np.divmod(chunks, pool.memory.chunks)
        chunks[:] = envs * self._room(pool) + np.minimum(within, self._room(pool) - 1)
