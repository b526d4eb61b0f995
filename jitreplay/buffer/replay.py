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
    """A store of steps to sample from.

    Any call is safe from any thread, and a refused one raises `ValueError` or `TypeError` and changes nothing.

    Args:
        capacity: Steps over all envs, rounded up so that each env's ring is as long. `1e6` is fine.
        fields: A `Field`, `Frames`, `Ragged` or `Text` for each name, in dicts and tuples that may nest. The first add
            infers the rest.
        num_envs: If given, each added value has a leading axis of envs, and each env has a ring of its own.
        sampler: Which steps are drawn: `Uniform`, `Prioritized`, `Ranked`, `Epochs`, `Fifo` or a `CustomSampler`.
        views: What is read around them: `NStep`, `Sequence`, `Offsets`, `Hindsight` or a `CustomView`. They can be
            changed at any time, and their order doesn't matter.
        ends: The names of the fields that end an episode.
        storage: Where the bytes live: `Heap()` is the process's own memory, taken as it is first written, `Shared()`
            reaches other processes, and `Mapped(path)` is a folder.
        device: Where batches arrive.
        transfer: How they get to a GPU. Under `"copy"` and `"auto"`, the CPU gathers a batch and sends it. The GPU
            gathers under `"direct"`, from the host's rows in place, and under `"mirror"`, from a copy in its own
            memory, which catches up at each sample.
        output: `"torch"` for tensors, or `"numpy"`, which never imports torch.
        seed: Repeats a run, given the same calls in the same order.
        track_coverage: Count how often each step is sampled, for `sample_counts` and `stats`.
        rate_limit: A `RateLimit`, which holds samples and adds, from all threads and processes, to a ratio.
        expire: An `Expire`, which limits how often a step is drawn, and how stale it may be.
        keep: Which steps stay once it is full: `Newest()`, `Reservoir()` or `Best(field)`.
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
        """A buffer for an env's `obs`, `action`, `reward`, `next_obs` and flags, in which float64 becomes float32.

        Args:
            env: A Gymnasium env. A vector env sets `num_envs`. A PettingZoo parallel env gets the fields that `record`
                stores, and `per_agent` ends.
            capacity: Steps over all envs.
            fields: Overrides the env's fields or adds more, as in `{"obs": Frames()}`.
            **options: The other arguments of `ReplayBuffer`.
        """
        ends = options.get("ends", Ends())
        check_instance("ends", ends, Ends, "Ends()")
        options.setdefault("num_envs", env_count(env))
        fields, options["ends"] = fields_and_ends(env, fields, ends)
        return cls(capacity, fields, **options)

    def assign(self, ids: Any, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Overwrite fields of held steps, or some entries of a dict. Episode flags and `Frames` are refused.

        Args:
            ids: Of any shape. -1 is skipped, and so are ids that have left. Among equal ids the last wins.
            values: The fields as a mapping, instead of keywords or beside them.
            **named: Each has the ids' shape before its field's, or is one step's value, which goes to every id.
        """
        reader = self._reader
        with reader.lock:
            try:
                reader.awaits_table = True  # `with_table`, written out so that this call is one frame
                with reader.table.lock:
                    reader.awaits_table = False
                    if reader.assign_at_once(ids, values, named):
                        return
            finally:
                reader.awaits_table = False
        editing.assign(reader, ids, named if values is None else merge_values("assign", values, named))

    def clear(self) -> None:
        """Drop every step. The fields stay, the memory is kept for new steps, and no id is ever issued again."""
        editing.clear(self._reader)

    def resize(self, capacity: int | float) -> None:
        """Change the capacity in place. Each env keeps its newest steps, with their ids and priorities.

        Open episodes go on, batches that were drawn ahead are still handed out, and the views, `beta` and your own
        attributes stay. Other threads' calls wait, and then act on the resized buffer. A resize that fails or is
        interrupted changes nothing.

        - The old steps and the new need room at the same time: in memory, or under `Mapped`, on the disk.
        - It is refused while a writer or a reader is open in any process, and for good once one has been pickled.
          Save the buffer then, and load it with `capacity=`.
        - A buffer that was loaded with `mmap=True` moves to the heap.
        - Under `Mapped` the old files wait in the subfolder `before-resize` until the new ones are whole. If the
          process is killed before the folder has its `mapped.json` again, move them back to get the old buffer.
        - Once a ring that had wrapped has grown, the strides of `Sequence(edges="cross")` count from its oldest step.
        - A queue keeps its newest steps, drawn or not, so empty it before you shrink it.

        Args:
            capacity: Steps over all envs, rounded up so that each env's ring is as long.
        """
        reader = self._reader
        if reader.lock._is_owned() or reader.table.lock._is_owned():
            raise RuntimeError("resize() can't run inside another call of this buffer, as in a signal's handler")

        def replace() -> None:
            require_no_handles("resize()", self._parts.table)
            resize(self._parts, capacity, self._wiring)

        reader.with_table(replace)

    def writer(self, envs: Any = None) -> BufferWriter:
        """A handle that adds steps, for another thread or process. It pickles, unless the storage is `Heap`.

        Args:
            envs: Whose rings it writes to, by default every env's. For one env's number its values have no env axis.
                For a list they have one of that length, and `where=` and `envs=` choose by position in the list.
        """
        with self._table.lock:  # so that no resize comes in between
            return lend_writer(self._parts, envs)

    def reader(self, *, seed: int | None = None, **overrides: Any) -> BufferReader:
        """A second learner on the same steps, with its own priorities. It pickles, unless the storage is `Heap`.

        It starts from the buffer's exclusions and version, with no uses spent. Priorities given to `add` reach it only
        if the buffer's own sampler has priorities. A checkpoint holds the buffer's own reader alone.

        Args:
            seed: That of its own random stream. A forked reader that had none gets a new stream.
            **overrides: `sampler`, `views`, `expire`, `device`, `transfer`, `output` and `track_coverage`, which
                default to the buffer's. Under an `expire` with another field, it has no version yet.
        """
        with self._table.lock:
            return lend_reader(self._parts, overrides | {"seed": seed})

    def split(self, fraction: float, *, seed: int | None = None) -> tuple[BufferReader, BufferReader]:
        """Two readers that share no episode, such as a training set and a validation set.

        An open episode's later steps follow it, and episodes that begin later go to the first. Every call of a half
        sees only its own steps, so `get` raises for the other's. Under `Sequence(edges="cross")`, a window that would
        run into the other half isn't served, and a burn-in there is padding.

        Args:
            fraction: The second gets `round(fraction * episodes)` of those held, and each gets at least one.
            seed: Fixes the split, and the samples of both. Halves aren't saved: the same steps and seed split alike.
        """
        return self._reader.with_table(lambda: lend_halves(self._parts, fraction, seed))

    def compiled(self) -> "CompiledBuffer":
        """A handle that `@njit` functions can add to, sample from and update, until its `with` block ends.

        The fields must be known from an add, or else those declared are taken for all.
        """
        from jitreplay.buffer.compiled import CompiledBuffer

        return CompiledBuffer(self, parts_of)

    def save(self, path: str | os.PathLike[str], *, progress: bool | Callable[[int, int], Any] = True) -> None:
        """Write a checkpoint, whole or not at all, and sync it. Other threads' calls wait.

        Saving to the same folder again, or to the one that the buffer was loaded from, adds a file of what changed. A
        full save replaces the files once they would take 1.5 times its size, or number more than 64. They stay until it
        is complete, so leave room for 2.5 times a full save. A save is also full if the folder isn't among this
        buffer's last 8, if another buffer has saved there meanwhile, or if a file is missing or of another size.

        Older files aren't read again: `jitreplay verify` does that. A dtype that another library adds to numpy is
        refused, and so is a structured one with titles.

        Args:
            path: A folder. One that holds other things and no checkpoint is refused, but files that are put beside a
                checkpoint are left alone.
            progress: Whether a save of over 2 s shows its progress on standard error, or a function of the bytes done
                and the bytes in all.

        Raises:
            BlockingIOError: In one of two buffers that save to a folder at once, from any machines. That is the later
                where the file system has locks, and otherwise the earlier, or rarely both. The checkpoint still loads.
        """
        folder = as_path(path)
        with Progress(f"Saving {path}", progress) as shown:
            checkpoint.save(self._parts, folder, shown)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, which `torch.save` can write and `torch.load` reads with its defaults."""
        return checkpoint.capture(self._parts, self._reader.delivery.wrap_bytes)

    def load_state_dict(self, state: Mapping[str, Any], *, open_episodes: str = "continue") -> None:
        """Replace the steps, the priorities and the random stream. Its own arguments act as `load`'s overrides.

        It is refused once the buffer has made a writer or a reader. Under `Mapped` it empties the folder before it
        fills it, so a kill or an interrupt in between leaves an empty folder and a closed buffer.

        Args:
            state: What `state_dict` gave.
            open_episodes: `"continue"`, `"cut"` or `"auto"`, as for `load`.
        """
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
    """The buffer that `save` wrote, which continues bit for bit. No code is run from it.

    Overrides take effect as follows. Another capacity, sampler, views or seed drops the batches drawn ahead.

    - `capacity` keeps each env's newest steps, with their ids, priorities and counts. `Epochs` starts a new pass.
    - `sampler` keeps the priorities, between all samplers that have them and at any alpha. Under `Prioritized`, a step
      that never had one gets the largest. From a `Prioritized` checkpoint, a priority under its `floor` comes back as
      the floor less `eps`, and with alpha 0 only those given to `add` come back. A `reader()` starts from those given
      to `add`, unless the new sampler keeps none.
    - `seed` starts a new random stream, and `storage` is `Heap()` unless it is given.
    - `fields` only gives named tuples their own classes back. Otherwise they get a class with the same names.
    - `views` act as if they were set on the live buffer. Pass a `Hindsight` or a `CustomView` again, and a
      `CustomSampler` too, since code isn't stored.
    - `track_coverage=True` starts counts that leave out the steps already gone.

    `nbytes` may differ from the saved buffer's, since compressed frames start a new chunk.

    Args:
        path: The checkpoint's folder.
        mmap: Leave the steps in the files, where all processes share one copy. Changes stay in this process. It takes
            no other `capacity` or `storage`.
        open_episodes: `"continue"` if the envs go on where they were, or `"cut"` if they were reset, which ends the
            episodes at once. Under `"auto"`, an env's next step continues its episode only if the buffer has both
            fields and its `obs` equals the saved `next_obs`.
        progress: As for `save`.
        **overrides: Arguments of `ReplayBuffer` to change: any but `num_envs`, `ends` and `keep`.

    Raises:
        CheckpointError: If the checkpoint is damaged. It names the file and the cause.
        FileNotFoundError: If the folder has no manifest.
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
