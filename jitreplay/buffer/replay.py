"""`ReplayBuffer`, which only wires its parts together, and `load`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jitreplay import checkpoint
from jitreplay.buffer.calls import CLOSED, ReadCalls, WriteCalls
from jitreplay.buffer.handles import (
    BufferReader,
    BufferWriter,
    lend_halves,
    lend_reader,
    lend_writer,
    require_no_handles,
)
from jitreplay.checkpoint.resizing import resize
from jitreplay.delivery.batch import describe_leaves
from jitreplay.delivery.devices import unpickled_overrides
from jitreplay.engine import editing
from jitreplay.engine.config import Config
from jitreplay.engine.pacing import RateLimit
from jitreplay.engine.parts import Parts, open_parts
from jitreplay.engine.writer import merge_values
from jitreplay.fields.agent_spaces import fields_and_ends
from jitreplay.fields.spaces import env_count
from jitreplay.fields.specs import Ends
from jitreplay.samplers import Sampler, Uniform
from jitreplay.samplers.expiry import Expire
from jitreplay.storage import Heap, Storage
from jitreplay.storage.disk import as_path
from jitreplay.table.keeping import Keep, Newest
from jitreplay.utils.checks import check_instance
from jitreplay.utils.commits import Change, commit, finish, set_attributes, with_cleanup
from jitreplay.utils.memory import format_bytes
from jitreplay.utils.progress import Progress
from jitreplay.views import View

if TYPE_CHECKING:
    from jitreplay.buffer.compiled import CompiledBuffer

_B = TypeVar("_B", bound="ReplayBuffer")
_WIRES = ("_parts", "_config", "_table", "_reader", "_writer")


class ReplayBuffer(ReadCalls, WriteCalls):
    """A store of `capacity` steps. Any call is safe from any thread, and a refused call changes nothing.

    Args:
        capacity: Steps over all envs, rounded up so that each env's ring is as long.
        fields: A `Field` for each name, in dicts and tuples that may nest. The first add infers the rest.
        num_envs: If given, each added value has a leading axis of envs, and each env has a ring of its own.
        sampler: Which steps are drawn.
        views: What is read around them. They can be changed at any time, and their order doesn't matter.
        ends: The names of the fields that end an episode.
        storage: Where the bytes live.
        device: Where batches arrive.
        transfer: How they get to a GPU.
        output: `"torch"` for tensors, or `"numpy"`, which never imports torch.
        seed: Repeats a run, given the same calls in the same order.
        track_coverage: Count how often each step is sampled, for `sample_counts` and `stats`.
        rate_limit: Holds samples and adds, from all threads and processes, to a ratio.
        expire: Limits how often a step is drawn, and how stale it may be.
        keep: Which steps stay once it is full: by default, the latest.
    """

    _parts: Parts

    def __init__(
        self,
        capacity: int | float,
        fields: Mapping[str, Any] | None = None,
        *,
        num_envs: int | None = None,
        sampler: Sampler = Uniform(),
        views: Sequence[View] = (),
        ends: Ends = Ends(),
        storage: Storage = Heap(),
        device: Any = "cpu",
        transfer: str = "auto",
        output: str = "torch",
        seed: int | None = None,
        track_coverage: bool = False,
        rate_limit: RateLimit | None = None,
        expire: Expire | None = None,
        keep: Keep = Newest(),
    ) -> None:
        config = Config(
            capacity,
            fields,
            num_envs,
            sampler,
            views,
            ends,
            storage,
            device,
            transfer,
            output,
            seed,
            track_coverage,
            rate_limit,
            expire,
            keep,
        )
        parts = open_parts(config)
        try:
            self._wire(parts)
        except BaseException:  # its traceback would keep a folder in use
            parts.close()
            raise

    def _wire(self, parts: Parts) -> None:
        commit(self._wiring(parts))

    def _wiring(self, parts: Parts) -> Change:
        wires = parts, parts.config, parts.table, parts.reader, parts.writer
        return partial(vars(self).update, zip(_WIRES, wires, strict=True), **self._share_beta(parts.reader))

    @classmethod
    def from_env(
        cls: type[_B], env: Any, capacity: int | float, fields: Mapping[str, Any] | None = None, **options: Any
    ) -> _B:
        """A buffer for a Gymnasium env's `obs`, `action`, `reward`, `next_obs` and flags. A vector env sets `num_envs`.

        `fields` overrides those or adds more, as in `{"obs": Frames()}`. As when inferring, float64 becomes float32.
        A PettingZoo parallel env gets the fields that `record` stores, and `per_agent` ends.
        """
        ends = options.get("ends", Ends())
        check_instance("ends", ends, Ends, "Ends()")
        options.setdefault("num_envs", env_count(env))
        fields, options["ends"] = fields_and_ends(env, fields, ends)
        return cls(capacity, fields, **options)

    def assign(self, ids: Any, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Overwrite fields of these steps, skipping -1 and ids that have left. Among equal ids the last wins.

        Each value has the ids' shape before its field's, or is one step's value, which goes to every id.
        """
        reader = self._reader
        with reader.lock:
            try:
                reader.awaits_table = True  # as in `Reader.with_table`
                with reader.table.lock:
                    reader.awaits_table = False
                    if reader.assign_at_once(ids, values, named):
                        return
            finally:
                reader.awaits_table = False
        editing.assign(reader, ids, named if values is None else merge_values("assign", values, named))

    def clear(self) -> None:
        """Drop every step. The fields stay, and no id is ever issued again."""
        editing.clear(self._reader)

    def resize(self, capacity: int | float) -> None:
        """Change the capacity, as a load with that capacity does: each env keeps its newest steps, with their ids.

        It needs room for both the old steps and the new, and is refused while the buffer has writers or readers.
        """
        reader = self._reader
        if reader.lock._is_owned() or reader.table.lock._is_owned():
            raise RuntimeError("resize() can't run inside another call of this buffer, as in a signal's handler")

        def replace() -> None:
            require_no_handles("resize()", self._parts.table)
            resize(self._parts, capacity, self._wiring)

        reader.with_table(replace)

    def writer(self, envs: Any = None) -> BufferWriter:
        """A handle that adds to one env's ring, to a list of them, or to all. It pickles, unless the storage is `Heap`.

        For one env's number its values have no env axis, and for a list they have one of that length.
        """
        with self._table.lock:  # so that no resize comes in between
            return lend_writer(self._parts, envs)

    def reader(self, *, seed: int | None = None, **overrides: Any) -> BufferReader:
        """A second learner on the same steps, with its own priorities. It pickles, unless the storage is `Heap`.

        It takes `sampler`, `views`, `expire`, `device`, `transfer`, `output` and `track_coverage`, which default to the
        buffer's, and starts from the buffer's exclusions and version.
        """
        with self._table.lock:
            return lend_reader(self._parts, overrides | {"seed": seed})

    def split(self, fraction: float, *, seed: int | None = None) -> tuple[BufferReader, BufferReader]:
        """Two readers that share no episode. The second gets that fraction of those held, and each at least one.

        An open episode's later steps follow it, and episodes that begin later go to the first.
        """
        return self._reader.with_table(lambda: lend_halves(self._parts, fraction, seed))

    def compiled(self) -> "CompiledBuffer":
        """A handle that `@njit` functions can add to, sample from and update, until its `with` block ends.

        The fields must be known from an add, or else those declared are taken for all.
        """
        from jitreplay.buffer.compiled import CompiledBuffer

        return CompiledBuffer(self, parts_of)

    def save(self, path: str | os.PathLike[str], *, progress: bool | Callable[[int, int], Any] = True) -> None:
        """Write a checkpoint into the folder `path`, whole or not at all. Saving there again writes only what changed.

        Args:
            progress: Whether a long save shows its progress, or a function of the bytes done and the bytes in all.
        """
        folder = as_path(path)
        with Progress(f"Saving {path}", progress) as shown:
            checkpoint.save(self._parts, folder, shown)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, which `torch.save` can write and `torch.load` reads with its defaults."""
        return checkpoint.capture(self._parts, self._reader.delivery.wrap_bytes)

    def load_state_dict(self, state: Mapping[str, Any], *, open_episodes: str = "continue") -> None:
        """Replace the steps, the priorities and the random stream. The buffer keeps its own arguments."""
        old, source = self._parts, checkpoint.StateDictSource(state)

        def replace() -> None:
            new = checkpoint.replace_content(old, source, open_episodes)
            try:
                self._wire(new)
            finally:
                if self._parts is not new:
                    new.close()

        def close_old() -> None:
            if self._parts is not old:
                old.close()
            elif old.closed:  # a mapped folder was emptied, and then couldn't be filled
                self.close()

        with_cleanup(replace, close_old)

    def __getstate__(self) -> dict[str, Any]:
        code = {"fields": self.fields, "sampler": self.sampler, "views": self.views}
        extra = {name: value for name, value in vars(self).items() if name not in _WIRES}
        return {"state": checkpoint.capture(self._parts, np.ndarray.tobytes), "overrides": code, "attributes": extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source = checkpoint.StateDictSource(state["state"])
        overrides = state["overrides"] | unpickled_overrides(source.manifest.description.config.device)
        self._wire(checkpoint.restore(source, overrides, Progress(), mmap=False, open_episodes="continue"))
        vars(self).update(state["attributes"])
        self._adopt_pickled_beta()

    def close(self) -> None:
        """Free the memory. Batches stay valid, closing again does nothing, and any other use raises."""
        finish(self._close)

    def _close(self) -> None:
        if self._parts is not CLOSED:
            self._parts.close()
        commit(set_attributes(self, _parts=CLOSED, _table=CLOSED, _reader=CLOSED, _writer=CLOSED))

    def __repr__(self) -> str:
        if self._table is CLOSED:
            return f"<ReplayBuffer of {self.capacity:,} steps, closed>"
        envs = "" if self.num_envs is None else f" in {self.num_envs:,} envs"
        lines = [f"<ReplayBuffer: {len(self):,} of {self.capacity:,} steps{envs}, {format_bytes(self.nbytes)}"]
        lines += [f"sampler: {self.sampler}", *(f"view: {view}" for view in self.views)]
        lines += [f"{name}: {option}" for name, option in self._config.choices.items()]
        lines += [f"fields: {', '.join(describe_leaves(self.fields)) or 'set by the first add'}"]
        return "\n  ".join(lines) + ">"


def parts_of(buffer: ReplayBuffer) -> Parts:
    """As `reader_of`, for those that need the writer too."""
    return buffer._parts


def _send(buffer: ReplayBuffer) -> Any:
    if parts_of(buffer).table.arrays.outlives_process:
        raise TypeError(
            "another process would get only a copy of this buffer. Pass it buffer.writer(env) or buffer.reader()."
        )
    return buffer.__reduce_ex__(4)


ForkingPickler.register(ReplayBuffer, _send)


def load(
    path: str | os.PathLike[str],
    *,
    mmap: bool = False,
    open_episodes: str = "auto",
    progress: bool | Callable[[int, int], Any] = True,
    **overrides: Any,
) -> ReplayBuffer:
    """The buffer that `save` wrote into the folder `path`, which continues bit for bit. No code is run from it.

    Args:
        mmap: Leave the steps in the files, where all processes share one copy. Changes stay in this process.
        open_episodes: `"continue"` if the envs go on where they were, `"cut"` if they were reset, or `"auto"`: an
            env's next step continues its episode only if its `obs` equals the saved `next_obs`.
        progress: As in `save`.
        overrides: Arguments of `ReplayBuffer` to change. `storage` is `Heap()` unless it is given.
    """
    folder = as_path(path)
    buffer, parts = ReplayBuffer.__new__(ReplayBuffer), None
    try:
        with Progress(f"Loading {path}", progress) as shown, checkpoint.open_folder(folder) as source:
            parts = checkpoint.restore(source, overrides, shown, mmap=mmap, open_episodes=open_episodes)
        buffer._wire(parts)
    except BaseException:  # its traceback would keep a folder in use
        if parts is not None:
            parts.close()
        raise
    return buffer
