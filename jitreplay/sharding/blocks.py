"""Steps on their way to a shard. A frame that repeats within a block travels once."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged_casting import as_added
from jitreplay.utils.arrays import Floats, Ids, Mask


class StepBlock(NamedTuple):
    """Consecutive steps of some of a shard's envs, env by env."""

    envs: list[int]
    counts: list[int]
    cut_first: list[bool]  # per env: whether its episode was cut before these steps
    cuts: Mask  # per step: whether it was cut after it
    priorities: Floats  # NaN for a step that was given none
    columns: list[Any]  # per leaf: its values as `read_steps` gives them, or for `Frames`, positions in `frames`
    frames: list[bytes]  # per pool of the layout, deflated if the pool compresses

    def runs(self) -> Iterator[tuple[int, slice, bool]]:
        """Each env's steps between cuts, which may be none, and whether a cut follows them."""
        start = 0
        for env, count, cut_first in zip(self.envs, self.counts, self.cut_first, strict=True):
            stop = start + count
            yield env, slice(start, start), cut_first
            for end in (np.flatnonzero(self.cuts[start:stop]) + start + 1).tolist():
                yield env, slice(start, end), True
                start = end
            yield env, slice(start, stop), False
            start = stop


def _compresses(pool: list[Leaf]) -> bool:
    return pool[0].frames is not None and pool[0].frames.compress


def share_frames(layout: Layout, values: list[Any]) -> tuple[list[Any], list[bytes]]:
    """A block's `columns` and `frames`, from each leaf's values.

    A table's pool won't do here: it compares a frame only with those of the same env's last step.
    """
    columns, pools = dict(zip(layout.leaves, values, strict=True)), []
    for leaves in layout.pools:
        seen: dict[bytes, int] = {}
        for leaf in leaves:
            shape = leaf.stack_shape
            stacks = np.ascontiguousarray(columns[leaf.path]).view(np.uint8).reshape(-1, *shape).swapaxes(1, 2)
            found = [seen.setdefault(frame.tobytes(), len(seen)) for stack in stacks for frame in stack]
            columns[leaf.path] = np.array(found, np.int64).reshape(-1, shape[1])
        pools.append(zlib.compress(b"".join(seen), 1) if _compresses(leaves) else b"".join(seen))
    return list(columns.values()), pools


def values_of(layout: Layout, block: StepBlock) -> list[Any]:
    """Each leaf's values, as they were added."""
    columns = dict(zip(layout.leaves, block.columns, strict=True))
    for leaves, pool in zip(layout.pools, block.frames, strict=True):
        frames = np.frombuffer(zlib.decompress(pool) if _compresses(leaves) else pool, np.uint8)
        for leaf in leaves:
            runs, _, piece = leaf.stack_shape
            positions: Ids = columns[leaf.path]
            stacks = frames.reshape(-1, runs, piece)[positions].swapaxes(1, 2)
            flat = np.ascontiguousarray(stacks).reshape(-1)
            columns[leaf.path] = flat.view(leaf.field.dtype).reshape(-1, *leaf.field.shape)
    return [as_added(leaf, columns[path]) for path, leaf in layout.leaves.items()]
