"""`ShardedBuffer`, which wires the shards, the batches fetched ahead and the writers together."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jitreplay.buffer.calls import CLOSED
from jitreplay.buffer.looping import LoopCalls
from jitreplay.buffer.options import ADVICE, options_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.checkpoint.sharing import only_saver
from jitreplay.delivery.batch import Batch
from jitreplay.delivery.varying import is_varying, join_varying
from jitreplay.engine.description import CodeStandIn
from jitreplay.engine.pacing import RateLimit, hold_back, peer_gone_error
from jitreplay.engine.writer import env_numbers
from jitreplay.fields.agent_spaces import fields_and_ends
from jitreplay.fields.spaces import env_count
from jitreplay.fields.specs import Ends
from jitreplay.samplers import Prioritized, Sampler, Uniform
from jitreplay.sharding import folders
from jitreplay.sharding.actors import ShardActors
from jitreplay.sharding.rounds import Drawn, Rounds
from jitreplay.sharding.spec import PAUSES, Spec
from jitreplay.sharding.writer import ShardedWriter
from jitreplay.storage.disk import as_path
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_int_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import batch_shape, check_instance, check_int, first_rng_state
from jitreplay.utils.priorities import check_beta_of_sample
from jitreplay.views import View
from jitreplay.views.base import as_views
from jitreplay.views.custom import CustomView

_FIXED = ("capacity", "fields", "num_shards", "num_envs", "ends")
_SUMMED = ("size", "added", "nbytes", "servable", "unservable_steps")


class ShardedBuffer(LoopCalls, WatchedOptions):
    """One learner's buffer, whose rings are spread over Ray actors. Any call is safe from any thread.

    It never starts Ray. `batches` and `dataset` loop over `sample`, so only the `prefetch` given here says how far they
    draw ahead, and a `DataLoader` needs `num_workers=0`.

    Args:
        capacity: Steps over all envs, rounded up so that each env's ring is as long.
        fields: All of them, since no first add can tell the other processes.
        num_shards: At most 64, and at most `num_envs`. They go round the nodes, and env e lives on shard `e %
            num_shards`.
        num_envs: The envs of all writers.
        sampler: `Uniform` over steps, or `Prioritized` with replacement.
        views: What is read around the drawn steps. A `CustomView` is refused.
        ends: The names of the fields that end an episode.
        device: Where batches arrive.
        output: `"torch"` for tensors, or `"numpy"`.
        seed: Seeds the draws.
        rate_limit: Holds samples and adds to a ratio in the long run, but less tightly than on one machine.
        prefetch: The most batches that are drawn ahead of their use. One call to each shard fetches up to half of them,
            or 4 MB, and up to four such rounds are in flight. With 0, each sample waits for two calls.
        block: The most steps that a writer collects before it sends them. It also sends once it has 8 MB.
        flush_after: The seconds after which it sends fewer.
        actor_options: Ray's options for each shard, such as `{"resources": {"replay": 1}}`. By default a shard reserves
            no CPU.
    """

    _saved: tuple[Path, folders.Saved] | None = None
    _is_saving = False
    _advice = ADVICE

    def __init__(
        self,
        capacity: int | float,
        fields: Mapping[str, Any] | None = None,
        *,
        num_shards: int,
        num_envs: int,
        sampler: Sampler = Uniform(),
        views: Sequence[View] = (),
        ends: Ends = Ends(),
        device: Any = "cpu",
        output: str = "torch",
        seed: int | None = None,
        rate_limit: RateLimit | None = None,
        prefetch: int = 32,
        block: int = 512,
        flush_after: float = 0.5,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        size: Any = capacity
        self._views = as_views(views)
        self._spec = spec = Spec(
            size, fields, num_shards, num_envs, sampler, ends, rate_limit, block, flush_after, bool(self._views)
        )
        ReplayBuffer(1, spec.fields, sampler=sampler, ends=ends, device=device, output=output).close()  # its checks
        if any(isinstance(view, CustomView) for view in self._views):
            raise ValueError(
                "a ShardedBuffer can't have a CustomView: it could only choose among the steps of one shard. "
                "Use a ReplayBuffer with storage=Shared()."
            )
        actor_options = {} if actor_options is None else actor_options
        check_instance("actor_options", actor_options, Mapping, "{'num_cpus': 1}")
        self._device = None if output == "numpy" else device or "cpu"
        self._given = {"device": device, "output": output, "seed": seed, "prefetch": prefetch}
        self._lock = threading.RLock()
        self._collectors: set[object] = set()  # those that run, and so will replace a writer that dies
        prefetch = check_int("prefetch", prefetch, 0, 1024)
        rng = np.random.default_rng(first_rng_state(seed) % 2**64)
        own_seed, *self._seeds = rng.integers(2**63, size=1 + spec.num_shards).tolist()
        self._actors = ShardActors(spec, self._views, dict(actor_options), [0] * spec.num_shards)
        if self._saved is None:
            self._actors.start({shard: (each, None) for shard, each in enumerate(self._seeds)})
        else:
            self._start_from(self._saved, keeps_streams=seed is None)
            own_seed = self._saved[1].seed if seed is None else own_seed
        self._rounds = Rounds(self._actors, prefetch, own_seed)

    def _start_from(self, save: tuple[Path, folders.Saved], *, keeps_streams: bool) -> None:
        """With `keeps_streams`, a shard that has a checkpoint goes on with the random stream in it."""
        actors, saved = self._actors, save[1]
        actors.restores, actors.sampled, actors.stale = saved.restores[:], saved.sampled, saved.stale
        sources = {}
        for shard, seed in enumerate(self._seeds):
            path = folders.source_of(shard, save)
            sources[shard] = (None if keeps_streams and path is not None else seed, path)
        actors.start(sources)
        actors.mark_paid()
        actors.refresh()

    def _options_in_force(self) -> dict[str, Any]:
        spec = self._spec
        options = options_of(spec.sampler, self._views, spec.rate_limit, spec)
        return options | self._given | {"views": self._views, "actor_options": NO_VALUE}

    @classmethod
    def from_env(
        cls, env: Any, capacity: int | float, fields: Mapping[str, Any] | None = None, **options: Any
    ) -> "ShardedBuffer":
        """A sharded buffer with the fields that `ReplayBuffer.from_env` finds.

        Args:
            env: A Gymnasium env or vector env, or a PettingZoo parallel env.
            capacity: Steps over all envs.
            fields: Overrides the env's, or adds to them.
            **options: The constructor's. `num_envs` counts the envs of all writers, and defaults to those of `env`.
        """
        ends = options.get("ends", Ends())
        check_instance("ends", ends, Ends, "Ends()")
        options.setdefault("num_envs", env_count(env) or 1)
        fields, options["ends"] = fields_and_ends(env, fields, ends)
        return cls(capacity, fields, **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "ShardedBuffer":
        """The buffer that `save` wrote, with its open episodes cut.

        A shard with no checkpoint starts empty, and a warning is logged.

        Args:
            path: The folder, which all nodes must share.
            **options: The constructor's, except `capacity`, `fields`, `num_shards`, `num_envs` and `ends`. `sampler`
                and `views` default to the saved ones, and the others to the constructor's defaults.
        """
        folder = as_path(path)
        saved = folders.read(folder)
        for name in _FIXED:
            if name in options:
                raise TypeError(f"load() can't change {name}: the shards are loaded as they were saved")
        arguments = folders.stored_arguments(folder, saved) | options
        if "views" not in options and any(isinstance(view, CodeStandIn) for view in arguments["views"]):
            raise ValueError(f"a checkpoint holds no code, so pass the views again: views={list(arguments['views'])}")
        buffer = cls.__new__(cls)
        buffer._saved = folder, saved
        cls.__init__(buffer, **arguments)
        return buffer

    def writer(self, envs: Any = None) -> ShardedWriter:
        """A `ShardedWriter`. It pickles into Ray tasks and actors, and spawned processes on the cluster's nodes.

        Args:
            envs: One env's number, for values with no env axis, or a list, for values with one of that length. By
                default, all.
        """
        chosen = np.arange(self.num_envs, dtype=np.int64) if envs is None else env_numbers(envs, self.num_envs)
        if not chosen.size:
            raise ValueError("a writer needs at least one env")
        return ShardedWriter(self._spec, self._actors.address, chosen)

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a batch, whose rows come from all shards in random order. Its `ids` and `step_ids` name the shard too.

        Args:
            n: The rows, or `(k, n)` for k independent batches along a leading axis.
            beta: The weights' exponent, which applies even to batches that were drawn ahead. By default, the sampler's.
        """
        *count, size = batch_shape(n)
        beta = check_beta_of_sample(beta)
        if beta is None:
            beta = getattr(self.sampler, "beta", 0.0)
        limit = self._spec.rate_limit
        if limit is not None:
            with self._lock:
                is_held = self._actors.lead(limit) < -limit.tolerance
            if is_held:
                hold_back("sample", "writer", limit, lambda: self._may_sample(limit), PAUSES)
        with self._lock:
            take = self._rounds.take
            fields, ids, odds = _stack([take(size) for _ in range(count[0])]) if count else take(size)
            self._actors.sampled += ids.size
        weights = np.ones(ids.shape, np.float32) if odds is None else np.exp(-beta * odds).astype(np.float32)
        return self._deliver(Batch(fields, ids, weights))

    def get(self, ids: Any) -> Batch:
        """Read steps as they were added, with one call to each shard that the ids name.

        Args:
            ids: Of any shape. All must still be held, by living shards.
        """
        ids = to_int_array("ids", ids).copy()
        with self._lock:
            fields = self._actors.get(ids)
        return self._deliver(Batch(fields, ids, np.ones(ids.shape, np.float32)))

    def _deliver(self, batch: Batch) -> Batch:
        return batch if self._device is None else batch.to(self._device)

    def _may_sample(self, limit: RateLimit) -> bool:
        with self._lock:
            if self._actors is CLOSED:
                raise peer_gone_error("sample", limit)
            self._actors.refresh()
            if self._actors.lead(limit) >= -limit.tolerance:
                return True
            writers = {report.writers for report in self._actors.living.values()}
            if writers != {None} and not any(writers) and not self._collectors:
                raise peer_gone_error("sample", limit, "writer")
            return False

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set priorities to `abs(errors)`. They are checked now, and travel with the next call to the shards.

        Updates for a lost shard, or for ids from before its return, are skipped and counted in `stale_updates`. An id
        tells the last 32 restores of its shard apart.

        Args:
            ids: A batch's `ids`.
            errors: One for each id.
        """
        with self._lock:
            self._actors.update(ids, errors)

    def flush(self) -> None:
        """Apply the updates and drop what was drawn ahead, so that the next sample sees the shards as they are."""
        with self._lock:
            self._actors.refresh()
            self._actors.refresh()  # now each shard hears of the others
            self._rounds.restart()

    def stats(self) -> dict[str, Any]:
        """A buffer's figures over the living shards. It waits for every shard.

        It adds `lost_shards`, and under `shards` each living one's own figures, with its `node` and `pid`.
        """
        with self._lock:
            actors = self._actors
            actors.refresh()
            shards = actors.ask("stats", dict.fromkeys(range(self.num_shards), ()))
            stats = {name: sum(shard[name] for shard in shards.values()) for name in _SUMMED}
            stale = actors.stale + sum(shard["stale_updates"] for shard in shards.values())
            stats |= {"capacity": self.capacity, "sampled": actors.sampled, "stale_updates": stale}
            if isinstance(self.sampler, Prioritized):
                stats["total_mass"] = sum(shard["total_mass"] for shard in shards.values())
                stats["max_mass"] = max((shard["max_mass"] for shard in shards.values()), default=0.0)
            return stats | {"lost_shards": sorted(actors.lost), "shards": shards}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Have each shard write an ordinary checkpoint, whole or not at all.

        An interrupted save leaves shards of different ages, which load together. For a lost shard, its checkpoint in
        the last save or load is copied, or a warning is logged if that is gone. Where the file system has locks, a
        second buffer's save to the same folder meanwhile raises `BlockingIOError`.

        Args:
            path: A folder that all nodes share.
        """
        with self._lock:
            folder = as_path(path)
            folders.prepare(folder)
            if self._is_saving:  # so this is a signal's handler, and the save that it interrupted has the lock
                self._save(folder)
                return
            try:
                self._is_saving = True
                with only_saver(folder):
                    self._save(folder)
            finally:
                self._is_saving = False

    def _save(self, folder: Path) -> None:
        actors = self._actors
        self.flush()
        paths = {shard: (folders.shard_folder(folder, shard),) for shard in range(self.num_shards)}
        kept = set(actors.ask("save", paths))
        if not kept:
            raise RuntimeError(f"every shard is lost, so nothing was saved. {actors.why_lost(0)}")
        if self._saved is not None:
            last_folder, last = self._saved
            for shard in set(last.kept) - kept:
                if folders.carry(shard, last_folder, folder):
                    kept.add(shard)
        restores = [count + (shard in actors.lost) for shard, count in enumerate(actors.restores)]
        seed = self._rounds.restart()
        saved = folders.Saved(self.capacity, self.num_envs, restores, sorted(kept), seed, actors.sampled, actors.stale)
        folders.write(folder, saved)
        self._saved = folder, saved

    def restore(self, path: str | os.PathLike[str] | None = None) -> list[int]:
        """Bring the lost shards back, and return their numbers. Their writers go on by themselves, in new episodes.

        Args:
            path: The save that they come from. By default, the last save or load. A shard with no checkpoint starts
                empty, and a warning is logged.
        """
        with self._lock:
            actors = self._actors
            source = self._saved if path is None else (as_path(path), folders.read(as_path(path)))
            if source is not None:
                folder, saved = source
                if (len(saved.restores), saved.capacity) != (self.num_shards, self.capacity):
                    raise ValueError(
                        f"{folder} holds {saved.capacity:,} steps in {len(saved.restores)} shards, "
                        f"but this buffer has {self.capacity:,} in {self.num_shards}"
                    )
            actors.refresh()
            lost = sorted(actors.lost)
            if lost:
                paths = {shard: folders.source_of(shard, source) for shard in lost}
                self._rounds.restart()
                actors.start({shard: (self._seeds[shard] + actors.restores[shard] + 1, paths[shard]) for shard in lost})
                actors.refresh()
            return lost

    def __len__(self) -> int:
        """The steps that the living shards hold. It waits for every shard."""
        with self._lock:
            self._actors.refresh()
            return sum(report.size for report in self._actors.living.values())

    @property
    def capacity(self) -> int:
        """The most steps that it holds, over all shards."""
        return self._spec.capacity

    @property
    def num_envs(self) -> int:
        """The envs of all writers, each of which has a ring."""
        return self._spec.num_envs

    @property
    def num_shards(self) -> int:
        """How many shards it has, living or lost."""
        return self._spec.num_shards

    @property
    def fields(self) -> dict[str, Any]:
        """Each field's declaration, by name."""
        return dict(nests.map_leaves(lambda field: field, self._spec.fields))

    @property
    def ends(self) -> Ends:
        """The names of the fields that end an episode."""
        return self._spec.ends

    @property
    def sampler(self) -> Sampler:
        """Which steps are drawn."""
        return self._spec.sampler

    @property
    def views(self) -> tuple[View, ...]:
        """What is read around them. They can't be changed."""
        return self._views

    def close(self) -> None:
        """Stop the shards, which also stop with the process that made them.

        Batches stay valid, closing again does nothing, and any other use raises.
        """
        with self._lock:
            if self._actors is not CLOSED:
                self._actors.close()
            self._actors = self._rounds = CLOSED

    def __enter__(self) -> "ShardedBuffer":
        """Leaving the block closes the buffer."""
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ShardedBuffer stays with its learner. Pass buffer.writer(env) to others, or use save().")

    def __repr__(self) -> str:
        closed = ", closed" if self._actors is CLOSED else ""
        return f"<ShardedBuffer of {self.capacity:,} steps, {self.num_envs:,} envs, {self.num_shards} shards{closed}>"


@contextlib.contextmanager
def counting_as_writer(buffer: ShardedBuffer) -> Iterator[None]:
    """The door for a collector. Meanwhile a rate limit waits for writers even if none lives, as during a restart."""
    collectors, token = buffer._collectors, object()
    collectors.add(token)
    try:
        yield
    finally:
        collectors.discard(token)


def _stack(batches: list[Drawn]) -> Drawn:
    fields, ids, odds = zip(*batches, strict=True)
    by_batch = [[leaf for _, leaf in nests.leaves(each)] for each in fields]
    order = np.arange(len(ids) * len(ids[0])).reshape(len(ids), -1)
    leaves = (
        join_varying(each, order) if is_varying(each[0]) else np.stack(each) for each in zip(*by_batch, strict=True)
    )
    return Drawn(nests.fill(fields[0], leaves), np.stack(ids), None if odds[0] is None else np.stack(odds))
