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

    The arguments that are not listed are those of `ReplayBuffer`.

    Args:
        fields: All of them, since no first add can tell the other processes.
        num_shards: Env e lives on shard `e % num_shards`.
        sampler: `Uniform`, or `Prioritized` with replacement.
        prefetch: The most batches that are drawn ahead of their use. 0 makes each sample wait for the shards.
        block: The most steps that a writer collects before it sends them.
        flush_after: The seconds after which it sends fewer.
        actor_options: Ray's options for each shard, such as `{"resources": {"replay": 1}}`.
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
        self._spec = spec = Spec(
            size, fields, num_shards, num_envs, sampler, ends, rate_limit, block, flush_after, bool(as_views(views))
        )
        ReplayBuffer(1, spec.fields, sampler=sampler, ends=ends, device=device, output=output).close()  # its checks
        if any(isinstance(view, CustomView) for view in as_views(views)):
            raise ValueError(
                "a ShardedBuffer can't have a CustomView: it could only choose among the steps of one shard. "
                "Use a ReplayBuffer with storage=Shared()."
            )
        actor_options = {} if actor_options is None else actor_options
        check_instance("actor_options", actor_options, Mapping, "{'num_cpus': 1}")
        self._device = None if output == "numpy" else device or "cpu"
        self._views = as_views(views)
        self._given = {"device": device, "output": output, "seed": seed, "prefetch": prefetch}
        self._lock = threading.RLock()
        self._collectors: set[object] = set()  # those that run, and so will replace a writer that dies
        prefetch = check_int("prefetch", prefetch, 0, 1024)
        rng = np.random.default_rng(first_rng_state(seed) % 2**64)
        own_seed, *self._seeds = rng.integers(2**63, size=1 + spec.num_shards).tolist()
        self._actors = actors = ShardActors(spec, self._views, dict(actor_options), [0] * spec.num_shards)
        sources: dict[int, tuple[int | None, Path | None]] = {i: (each, None) for i, each in enumerate(self._seeds)}
        if self._saved is not None:
            saved = self._saved[1]
            actors.restores, actors.sampled, actors.stale = saved.restores[:], saved.sampled, saved.stale
            if seed is None:
                own_seed = saved.seed
            for shard, shard_seed in enumerate(self._seeds):
                path = folders.source_of(shard, self._saved)
                if path is not None:
                    sources[shard] = (None if seed is None else shard_seed, path)
        self._rounds = Rounds(actors, prefetch, own_seed)
        actors.start(sources)
        if self._saved is not None:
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
        """As `ReplayBuffer.from_env`. `num_envs` counts the envs of all writers, and defaults to a vector env's."""
        ends = options.get("ends", Ends())
        check_instance("ends", ends, Ends, "Ends()")
        options.setdefault("num_envs", env_count(env) or 1)
        fields, options["ends"] = fields_and_ends(env, fields, ends)
        return cls(capacity, fields, **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "ShardedBuffer":
        """The buffer that `save` wrote, with its open episodes cut.

        `sampler` and `views` default to the saved ones, and the other options to the constructor's defaults.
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
        """A handle that adds to one env's ring, to a list of them, or to all. It pickles.

        For one env's number its values have no env axis, and for a list they have one of that length.
        """
        chosen = np.arange(self.num_envs, dtype=np.int64) if envs is None else env_numbers(envs, self.num_envs)
        if not chosen.size:
            raise ValueError("a writer needs at least one env")
        return ShardedWriter(self._spec, self._actors.address, chosen)

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a batch of `n` rows in random order, or with `(k, n)`, k independent batches along a leading axis."""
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
        """The steps with these ids, of any shape, as they were added. All must still be held, by living shards."""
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
        """As for a buffer. The updates are checked and copied now, and travel with the next call to the shards.

        Those for a lost shard, or for ids from before its return, are skipped and counted as stale.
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
        """A buffer's figures over the living shards, the `lost_shards`, and under `shards` each living one's own."""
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
        """Have each shard write its checkpoint into the folder `path`, which all nodes must share.

        Each is written whole or not at all. For a lost shard, its checkpoint in the last save or load is copied.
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

        They come from the save at `path`, which defaults to the last save or load. With none, they start empty.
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
        with self._lock:
            self._actors.refresh()
            return sum(report.size for report in self._actors.living.values())

    @property
    def capacity(self) -> int:
        return self._spec.capacity

    @property
    def num_envs(self) -> int:
        return self._spec.num_envs

    @property
    def num_shards(self) -> int:
        return self._spec.num_shards

    @property
    def fields(self) -> dict[str, Any]:
        return dict(nests.map_leaves(lambda field: field, self._spec.fields))

    @property
    def ends(self) -> Ends:
        return self._spec.ends

    @property
    def sampler(self) -> Sampler:
        return self._spec.sampler

    @property
    def views(self) -> tuple[View, ...]:
        return self._views

    def close(self) -> None:
        """Stop the shards. Batches stay valid, closing again does nothing, and any other use raises."""
        with self._lock:
            if self._actors is not CLOSED:
                self._actors.close()
            self._actors = self._rounds = CLOSED

    def __enter__(self) -> "ShardedBuffer":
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
