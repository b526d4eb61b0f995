"""Demonstrations into a buffer. A new one gets them as they are read, and an existing one after a dry run."""

import heapq
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.robots.demonstrations import Demonstrations, leave_out, without_empty_groups
from jitreplay.datasets.steps import length_of, rows
from jitreplay.datasets.target import Target, warn_of_overflow, without_none
from jitreplay.datasets.tree import Tree, is_under, key_of, leaves, place, tree_of
from jitreplay.fields.specs import Ends, Field, Frames, Text, plain_field
from jitreplay.utils import nests
from jitreplay.utils.commits import with_cleanup
from jitreplay.utils.messages import count_of, describe
from jitreplay.utils.progress import Progress

_LONGEST_TEXT = 2**20  # bytes, which cost no memory


class Loader:
    """The arguments that all readers of demonstrations share, and the load itself.

    Attributes:
        fields: What is declared, with None for the keys that are left out.
    """

    def __init__(self, into: ReplayBuffer | None, capacity: Any, fields: Any, options: dict[str, Any]) -> None:
        if into is None:
            self._target = Target(None, capacity, fields, {"ends": Ends(None, None)} | options)
            self.fields = tree_of(fields or {})
        else:
            self._target = Target(into, capacity, None, options)
            fields = {} if fields is None else fields
            if not isinstance(fields, Mapping) or any(spec is not None for _, spec in nests.leaves(fields)):
                raise TypeError(f"with into=, fields can only leave keys out with None, but it is {describe(fields)}")
            self.fields = tree_of(into.fields)
            for key in leaves(tree_of(fields)):
                if any(is_under(name, [key]) for name in leaves(self.fields)):
                    raise ValueError(f"fields leaves {key!r} out, but the buffer in into= needs it")
                place(self.fields, key, None)
        self._added = 0

    def fill(self, source: Demonstrations) -> ReplayBuffer:
        target = self._target
        envs, fullest = _spread(source.lengths, target.num_envs or 1)
        needed = fullest * (target.num_envs or 1)
        source.check()
        first = source.first_row()
        declared = self._declared(first)
        specs = _inferred(declared, first)
        if target.into is not None:
            self._dry_run(source, target.into, first, specs)
            warn_of_overflow(target.into, needed)
        buffer = target.into
        try:
            if buffer is None:
                capacity = needed if target.capacity is None else target.capacity
                buffer = ReplayBuffer(capacity, declared, **target.options)
            with_cleanup(partial(self._add, source, buffer, envs, specs), buffer.end_episode)
        except BaseException as error:
            if buffer is not None:
                self._clean_up(buffer, source, error)
            raise
        return buffer

    def _declared(self, first: Tree) -> Tree:
        """The declared fields, with a `Text` for each other key that holds text."""
        declared = without_empty_groups(without_none(self.fields))
        known = leaves(declared)
        for path, value in nests.leaves(first):
            key = key_of(path)
            if key not in known and isinstance(value, np.ndarray) and value.dtype.kind == "U" and value.ndim <= 2:
                if self._target.into is not None:
                    raise ValueError(
                        f"key {key!r} holds text, but the buffer in into= has no Text of that name. {leave_out(key)}"
                    )
                group = declared
                for name in path[:-1]:
                    group = group.setdefault(name, {})
                group[path[-1]] = Text(max_length=_LONGEST_TEXT, count=value.shape[1] if value.ndim == 2 else None)
        return declared

    def _dry_run(self, source: Demonstrations, into: ReplayBuffer, first: Tree, specs: Tree) -> None:
        """Offer all but the pictures to a stand-in, which refuses what the buffer would."""
        if into._table.layout is not None and (extra := leaves(first).keys() - leaves(into.fields).keys()):
            left_out = dict.fromkeys(sorted(extra))
            raise ValueError(f"the buffer in into= lacks some of the data's keys. Leave them out: fields={left_out}.")
        trial = None
        with Progress(f"Checking {source.name}", True) as progress:
            for block in source.blocks(pictures=False):
                if trial is None:
                    fields = nests.fill(block, (nests.at(specs, path) for path, _ in nests.leaves(block)))
                    trial, size = _stand_in(fields), _step_bytes(fields)
                    progress.expect(sum(source.lengths) * size)
                trial.extend(_narrowed(block, specs))
                progress.advance(length_of(block) * size)

    def _add(self, source: Demonstrations, buffer: ReplayBuffer, envs: list[int], specs: Tree) -> None:
        size = _step_bytes(specs)
        buffer.end_episode()
        with Progress(f"Loading {source.name}", True) as progress:
            progress.expect(sum(source.lengths) * size)
            blocks = (_narrowed(block, specs) for block in source.blocks())
            for episode, columns, is_last in _runs(blocks, source.lengths):
                env = None if buffer.num_envs is None else envs[episode]
                buffer.extend(columns, envs=env)
                self._added += length_of(columns)
                if is_last:
                    buffer.end_episode(env)
                progress.advance(length_of(columns) * size)

    def _clean_up(self, buffer: ReplayBuffer, source: Demonstrations, error: BaseException) -> None:
        """Leave nothing of a new buffer, and say what an older one has gained."""
        is_own, arrays = buffer is not self._target.into, buffer._table.arrays
        is_new = is_own and not arrays.reopened
        if is_new:
            with_cleanup(arrays.erase, buffer.close)
        elif is_own:
            buffer.close()
        if is_new or not self._added:
            return
        whole = int(np.searchsorted(np.cumsum(source.lengths), self._added, "right"))
        rest = self._added - sum(source.lengths[:whole])
        about = "" if isinstance(error, Exception) else "at least "  # an interrupt may precede the count of an add
        note = f"The buffer keeps what was added before this: {about}the data's first {count_of(whole, 'episode')}"
        note += f", and {count_of(rest, 'step')} of the next, which is cut there." if rest else "."
        if isinstance(error, Exception) and error.args == (str(error),):
            error.args = (f"{str(error).removesuffix('.')}. {note}",)
        else:
            vars(error).setdefault("__notes__", []).append(note)


def _spread(lengths: list[int], num_envs: int) -> tuple[list[int], int]:
    """Each episode's env, which is the emptiest, and the most steps that one env gets."""
    counts, envs = [(0, env) for env in range(min(num_envs, len(lengths)))], []
    for length in lengths:
        count, env = counts[0]
        heapq.heapreplace(counts, (count + length, env))
        envs.append(env)
    return envs, max(counts)[0]


def _runs(blocks: Iterator[Tree], lengths: list[int]) -> Iterator[tuple[int, Tree, bool]]:
    """The blocks, split where episodes end: the episode, its next rows, and whether they are its last."""
    episode, done = 0, 0
    for block in blocks:
        start, stop = 0, length_of(block)
        while start < stop:
            count = min(lengths[episode] - done, stop - start)
            done += count
            yield episode, rows(block, slice(start, start + count)), done == lengths[episode]
            start += count
            if done == lengths[episode]:
                episode, done = episode + 1, 0


def _stand_in(fields: Tree) -> ReplayBuffer:
    return ReplayBuffer(1, fields, ends=Ends(None, None), output="numpy")


def _inferred(declared: Tree, first: Tree) -> Tree:
    """Every field as the buffer will have it, but with no `Frames`."""
    for path, spec in nests.leaves(declared):
        if isinstance(spec, Frames) and spec.stack > 1 and spec.shape is None:
            shape = np.shape(nests.at(first, path))[1:]
            if -len(shape) <= spec.axis < len(shape) and shape[spec.axis] % spec.stack:
                raise ValueError(
                    f"key {key_of(path)!r} has shape {shape}, which isn't a stack of {spec.stack} frames. "
                    "For single images, declare Frames(stack=1)."
                )
    trial = _stand_in(declared)
    trial.extend(first)
    return nests.map_leaves(plain_field, trial.fields)


def _step_bytes(specs: Tree) -> int:
    return max(sum(spec.nbytes for spec in leaves(specs).values() if isinstance(spec, Field)), 1)


def _narrowed(block: Tree, specs: Tree) -> Tree:
    """With floats as their field's small integers where that is exact, which is quicker than the buffer's check."""
    arrays = []
    for path, array in nests.leaves(block):
        spec = nests.at(specs, path)
        if isinstance(spec, Field) and spec.dtype.kind in "iu" and spec.dtype.itemsize <= 2 and array.dtype.kind == "f":
            with np.errstate(all="ignore"):
                narrow = array.astype(spec.dtype)
            array = narrow if (narrow == array).all() else array
        arrays.append(array)
    return nests.fill(block, iter(arrays))
