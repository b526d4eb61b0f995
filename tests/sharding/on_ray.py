"""`ShardedBuffer` on a real cluster. Run: python examples/local_ray.py python -m pytest tests/sharding/on_ray.py

A shard takes a second or two to start, so each test follows one buffer through several things.
"""

import faulthandler
import functools
import importlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import jitreplay as jr
from examples.local_ray import local_cluster
from jitreplay.checkpoint.sharing import only_saver
from tests.buffer import test_protocols as protocols
from tests.helpers import ROOT, plain
from tests.sharding.ray_actor import count
from tests.varying import FIELDS, assert_follows_from_x, steps

X = {"x": jr.Field((), "int64")}
STEP = X | {"terminated": jr.Field((), bool), "truncated": jr.Field((), bool)}
PAIRS = [jr.Sequence(2, edges="skip")]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def deadline():
    faulthandler.dump_traceback_later(240, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def sharded(capacity, fields=X, **options):
    defaults = {"num_shards": 2, "num_envs": 2, "output": "numpy", "seed": 0}
    return jr.ShardedBuffer(capacity, fields, **defaults | options)


def fill(buffer, env, x, priority=None):
    with buffer.writer(env) as writer:
        writer.extend(x=x, priority=priority)


def until(condition):
    while not condition():
        time.sleep(0.05)


def seen(buffer):
    """Every value or window that can be drawn."""
    buffer.flush()
    return np.unique(buffer.sample(4096).x, axis=0).tolist()


def ids_of(buffer):
    buffer.flush()
    batch = buffer.sample(4096)
    return dict(zip(batch.x.tolist(), batch.ids.tolist()))


def collector(buffer, num_workers, **options):
    def policy(obs):
        time.sleep(0.02)
        return np.zeros(2, int)

    def transform(step):
        return {"x": step["action"], "terminated": step["terminated"], "truncated": step["truncated"]}

    make_env = functools.partial(gym.make_vec, "CartPole-v1", 2)
    return jr.Collector(make_env, policy, buffer, num_workers=num_workers, transform=transform, **options)


def kill(buffer, shard):
    os.kill(buffer.stats()["shards"][shard]["pid"], signal.SIGKILL)


@pytest.mark.parametrize(
    "sampler", [jr.Uniform(), jr.Prioritized(alpha=0.7, normalize="buffer"), jr.Prioritized(stratified=False)], ids=repr
)
def test_draws_and_weights_match_one_buffers(sampler):
    """Shard 0 has envs 0 and 2, with 45 steps of low priority. Shard 1 has 15 steps and most of the mass."""
    one = jr.ReplayBuffer(90, X, num_envs=3, sampler=sampler, output="numpy", seed=1)
    with sharded(90, num_envs=3, sampler=sampler) as buffer:
        assert len({shard["node"] for shard in buffer.stats()["shards"].values()}) == 2
        for env, x, scale in [(0, np.arange(30), 0.1), (1, np.arange(30, 45), 5), (2, np.arange(45, 60), 0.3)]:
            one.extend(x=x, envs=env, priority=scale * (1 + x % 7))
            fill(buffer, env, x, scale * (1 + x % 7))
        ours, theirs = buffer.sample((1500, 50), beta=0.5), one.sample((1500, 50))
        masses = one.masses(one.ids())

        counts = [np.bincount(batch.x.ravel(), minlength=60) for batch in (ours, theirs)]
        assert stats.chi2_contingency(counts).pvalue > 0.001
        assert stats.chisquare(counts[0], 75_000 * masses / masses.sum()).pvalue > 0.001
        for place in (0, -1):  # the rows are shuffled
            assert (
                stats.chisquare(
                    np.bincount(ours.x[:, place] // 15), 1500 * masses.reshape(4, 15).sum(1) / masses.sum()
                ).pvalue
                > 0.001
            )

        for batch, beta in [(ours, 0.5), (buffer.sample(3, beta=1), 1), (buffer.sample(3), 0.4)]:
            drawn = masses[batch.x]
            least = masses.min() if getattr(sampler, "normalize", "") == "buffer" else drawn.min(-1, keepdims=True)
            assert batch.weights == pytest.approx((drawn / least) ** -beta, rel=1e-5)


def test_a_sharded_buffer_and_its_writer_keep_the_protocols():
    with sharded(16, protocols.FIELDS, sampler=plain(), prefetch=0) as buffer:
        writer = buffer.writer()

        def stored():
            writer.flush()
            batch = buffer.sample(4096) if len(buffer) else {"x": []}
            return np.unique(batch["x"]).tolist()

        protocols.check_writable(writer, stored)
        with buffer.writer() as writer:
            writer.extend(protocols.FULL)
        protocols.check_readable(buffer, 16)
        protocols.check_readable(jr.mix({"a": (protocols.filled(), 0.5), "b": (buffer, 0.5)}, seed=0), 32)

        with pytest.raises(TypeError, match="Use num_workers=0"):
            list(DataLoader(buffer.dataset(2, count=1), None, num_workers=1, multiprocessing_context="fork"))
        old = ids_of(buffer)[3]
        with buffer.writer() as writer:
            writer.extend(protocols.FULL)
        with pytest.raises(ValueError, match=f"id {old} has left"):
            buffer.get([old])
    with pytest.raises(ValueError, match="closed"):
        buffer.get([old])


def test_uniform_without_replacement_draws_evenly_among_the_windows_that_can_be_served():
    with sharded(
        40, STEP, sampler=jr.Uniform(replace=False), views=[jr.Sequence(2, edges="skip", burn_in=1)]
    ) as buffer:
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
        with buffer.writer(0) as first, buffer.writer(1) as second:
            count(first, range(7))
            for x in range(20, 30):  # episodes of one step, which hold no window
                count(second, [x])
                second.end_episode()
            count(second, [7, 8, 9])
        assert (len(buffer), buffer.stats()["unservable_steps"]) == (20, 10)
        with pytest.raises(ValueError, match="9 distinct steps was asked for, but only 8"):
            buffer.sample(9)
        batch = buffer.sample((1000, 4))
        starts, counts = np.unique(batch.x[..., 1], return_counts=True)
        assert starts.tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
        assert stats.chisquare(counts).pvalue > 0.001
        assert all(len(set(ids)) == 4 for ids in batch.ids.tolist())
        assert (batch.step_ids[..., 1] == batch.ids).all()
        assert ((batch.step_ids == -1) == ~batch.mask).all()
        assert not batch.mask.all()


def test_priorities_reach_their_shards_and_bad_ones_are_refused_at_the_call():
    with sharded(8, sampler=plain(), prefetch=6) as buffer:
        fill(buffer, 0, [0, 1], priority=[1, 2])
        fill(buffer, 1, [10], priority=8)
        ids = ids_of(buffer)
        buffer.flush()
        fill(buffer, 0, [2])  # it gets the other shard's largest mass
        assert buffer.stats()["total_mass"] == 1 + 2 + 8 + 8

        before = buffer.stats()
        for bad, errors, match in [
            (ids[1], [5, np.nan], "must be finite, but holds nan"),
            (ids[1], [5, 1e308], "could overflow"),
            (ids[1], [5, 5, 5], "one error for each id"),
            *((bad, [5, 5], "never issued") for bad in (ids[10] + 1, 2 << 48, 1 << 54, 1 << 59, -2)),
        ]:
            with pytest.raises(ValueError, match=match):
                buffer.update_priorities([ids[0], bad], errors)
        assert buffer.stats() == before

        given, errors = np.array([ids[10], -1, ids[0], ids[0]]), torch.tensor([[-3.0], [9], [9], [4]])
        buffer.update_priorities(given, errors)
        given[:], errors[:] = -1, 0
        assert (buffer.stats()["total_mass"], buffer.stats()["max_mass"]) == (4 + 2 + 8 + 3, 8)

        fill(buffer, 1, [11, 12, 13, 14], priority=1)
        buffer.update_priorities([ids[10]], [100])
        assert (buffer.stats()["stale_updates"], buffer.stats()["max_mass"]) == (1, 8)

        ids = ids_of(buffer)
        for turn, (x, other) in enumerate([(0, 11), (11, 1), (1, 12), (12, 2), (2, 0)]):
            buffer.update_priorities(list(ids.values()), [float(each in (x, other)) for each in ids])
            batches = [buffer.sample(16) for _ in range(8 + turn)]
            assert all(set(batch.x.tolist()) <= {x, other} for batch in batches[6:])  # stale for at most `prefetch`

        mixed = jr.mix({"a": (buffer, 0.5), "b": (buffer, 0.5)}, seed=0)
        mixed.update_priorities(mixed.sample(256).ids, np.full(256, 0.5))
        assert buffer.stats()["total_mass"] == 1
    with pytest.raises(ValueError, match="closed"):
        buffer.sample(1)


def test_steps_arrive_as_one_buffer_would_hold_them():
    """Nested fields, frames, masks, cuts and an extension longer than a block, read through two views."""
    frames = jr.Frames(3, axis=-1, compress=True, shape=(4, 6), dtype="uint16")
    fields = STEP | {"obs": frames, "reward": jr.Field(), "info": {"pair": (jr.Field(2, "float16"), jr.Field(0))}}
    options = {"num_envs": 3, "views": [jr.NStep(2, 0.5), jr.Sequence(2, edges="pad")], "seed": 0}
    one, rng = jr.ReplayBuffer(60, fields, **options), np.random.default_rng(0)

    def step(t):
        x = 3 * t[..., None] + np.arange(3)
        obs = x[..., None, None] + 3 * (np.arange(6) // 2) + 500 * np.arange(4)[:, None]
        flags = {"terminated": x % 11 == 0, "truncated": x % 13 == 0}
        info = {"pair": (np.stack([x, -x], -1), np.zeros((*x.shape, 0)))}
        return {"x": x, "obs": obs, "next_obs": obs + 3, "reward": x / 2, "info": info} | flags

    with sharded(60, fields, output="torch", block=12, **options) as buffer, buffer.writer() as writer:
        for t in range(16):
            values, where, cuts = step(np.array(t)), rng.random(3) < 0.8, rng.random(3) < 0.25
            for each in (one, writer):
                each.add(values, where=where)
            values["obs"][:] = 0
            if t % 5 == 0:
                writer.flush()
            for each in (one, writer):
                each.end_episode(cuts)
        for bad, match in [
            ({"x": [0, 0.5, 0]}, "can't hold 0.5"),
            ({"y": 0}, "no field 'y'"),
            ({"priority": -1}, "negative"),
        ]:
            with pytest.raises(ValueError, match=match):
                writer.add(**step(np.array(0)) | bad)
        for each in (one, writer):
            each.extend(step(np.arange(16, 26)))
        writer.flush()
        assert (len(buffer), buffer.stats()["added"], buffer.fields) == (len(one), one.stats()["added"], one.fields)

        def windows(batch):
            leaves = [
                leaf for path, leaf in jr.utils.nests.leaves(dict(sorted(batch.items()))) if path != ("step_ids",)
            ]
            return {tuple(leaf[i].numpy().tobytes() for leaf in leaves) for i in range(batch.batch_size)}

        assert windows(buffer.sample(1024)) == windows(one.sample(1024))
        drawn = buffer.sample(64)
        steps = buffer.get(drawn.ids)
        assert torch.equal(steps.obs, drawn.obs[:, 0])
        assert torch.equal(steps.info["pair"][0], drawn.info["pair"][0][:, 0])
        assert buffer.get(drawn.ids[0]).x.shape == ()
        batches = [buffer.sample(4) for _ in range(40)]
        assert all(batch.obs.is_contiguous() and batch.weights.tolist() == [1] * 4 for batch in batches)
        batches[20].obs.numpy()[:] = 9999
        assert [(batch.obs.numpy() == 9999).any() for batch in batches] == [i == 20 for i in range(40)]


def test_writers_work_in_tasks_and_processes_and_one_takes_over_from_a_killed_one(tmp_path):
    import ray

    with sharded(4000, STEP, views=PAIRS, flush_after=0.1) as buffer:
        (tmp_path / "writer").write_bytes(pickle.dumps(buffer.writer(0)))
        with subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.ray_actor", tmp_path / "writer"], cwd=ROOT
        ) as process:
            try:
                ray.get(ray.remote(count).remote(buffer.writer(1), [-3, -2, -1]))  # it never closes its writer
                until(lambda: min(shard["size"] for shard in buffer.stats()["shards"].values()) >= 3)
                with pytest.raises(ValueError, match=f"already has a live writer, in process {process.pid}"):
                    count(buffer.writer(0), [7777])
            finally:
                process.kill()
        with buffer.writer(0) as writer:
            count(writer, [9000, 9001])
        pairs = seen(buffer)
        assert pairs[:3] == [[-3, -2], [-2, -1], [0, 1]]
        assert pairs[-1] == [9000, 9001]
        assert all(second == first + 1 for first, second in pairs)

        # A block that never arrives leaves two episodes. Only the inside can lose one while the shard lives.
        with buffer.writer(0) as writer:
            count(writer, [9100, 9101])
            writer.flush()
            writer._sender._blocks += 1
            count(writer, [9104, 9105])
        assert seen(buffer)[-2:] == [[9100, 9101], [9104, 9105]]
        late = buffer.writer(0)
        unsent = buffer.writer(0)
        unsent._sender._lock.acquire()  # or its thread would send the step in time
        count(unsent, [0])
    with pytest.raises(ValueError, match="the buffer is closed"):
        count(late, [0])
    with pytest.raises(ValueError, match="the buffer is closed"):
        unsent.close()
    unsent._sender._lock.release()
    unsent.close()


def test_a_lost_shard_is_reported_and_returns_from_its_checkpoint(tmp_path, caplog):
    with sharded(40, STEP, sampler=plain(), views=PAIRS, flush_after=5) as buffer, buffer.writer(1) as writer:
        with buffer.writer(0) as first:
            count(first, [0, 1, 2])
        count(writer, [10, 11])
        writer.flush()
        buffer.save(tmp_path / "a")  # to be replaced by the newer one in "b"
        count(writer, [12])
        writer.flush()
        buffer.save(tmp_path / "b")
        count(writer, [13])
        writer.flush()
        old = [buffer.sample(64) for _ in range(8)][-1]
        kill(buffer, 1)

        assert [buffer.sample(64) for _ in range(40)][-1].x.max() == 2
        assert (buffer.stats()["lost_shards"], len(buffer)) == ([1], 3)
        assert "shard 1 is lost" in caplog.text
        kept = old[old.x[:, 0] < 10]
        assert buffer.get(kept.ids).x.tolist() == kept.x[:, 0].tolist()
        with pytest.raises(RuntimeError, match=r"on shard 1, which is lost.*Ray says: The actor"):
            buffer.get(old.ids)
        count(writer, [14, 14])
        writer.flush()
        assert writer.lost_steps == 2
        for name in "bca":
            buffer.save(tmp_path / name)

        with pytest.raises(FileNotFoundError, match="no sharded buffer"):
            buffer.restore(tmp_path / "nothing")
        assert (buffer.restore(), buffer.restore(), buffer.stats()["lost_shards"]) == ([1], [], [])
        count(writer, [15, 16])
        writer.flush()
        assert seen(buffer) == [[0, 1], [1, 2], [10, 11], [11, 12], [15, 16]]
        with pytest.raises(ValueError, match="has left"):
            buffer.get(old.ids)
        buffer.update_priorities(old.ids, np.full(64, 5))
        assert buffer.stats()["stale_updates"] == (old.x[:, 0] >= 10).sum() > 0
        assert buffer.stats()["total_mass"] == 5 + 5 + 1 + 1 + 1
        assert "starts empty" not in caplog.text

        with only_saver(tmp_path / "a"), pytest.raises(BlockingIOError, match="being saved"):
            buffer.save(tmp_path / "a")
        buffer.save(tmp_path / "a")
        with jr.ShardedBuffer.load(tmp_path / "a", output="numpy") as loaded:
            assert (loaded.views, loaded.stats()["sampled"]) == (buffer.views, buffer.stats()["sampled"])
            for _ in range(20):
                ours, theirs = buffer.sample(8), loaded.sample(8)
                assert (ours.ids.tolist(), ours.weights.tolist()) == (theirs.ids.tolist(), theirs.weights.tolist())
                for each in (buffer, loaded):
                    each.update_priorities(ours.ids, 1 + np.arange(8))

        # A collector's steps arrive before it returns, long before `flush_after`, and those that are lost are counted.
        writer.close()
        with collector(buffer, 0) as inline:
            inline.collect(4)
            assert len(buffer) == 8 + 4
        with collector(buffer, 1) as workers:
            workers.collect(4)
            assert len(buffer) >= 8 + 4 + 4
            kill(buffer, 1)
            workers.collect(4)
            assert workers.stats()["lost_steps"] > 0
        summary = collector(buffer, 0, steps=6).run()
        assert (summary["steps"], summary["lost_steps"]) == (6, 3)

        shutil.rmtree(tmp_path / "a")
        buffer.save(tmp_path / "b")
        assert buffer.restore() == [1]
        assert re.search(r"(?s)its checkpoint at .* is gone.*shard 1 starts empty", caplog.text)


def test_a_writer_finds_its_shard_again_after_a_failure_that_ray_does_not_call_a_death(caplog):
    import ray

    @ray.remote(num_cpus=0)
    class KilledForMemory:
        def add(self, *_):
            raise ray.exceptions.OutOfMemoryError("the node was running low on memory")

    with sharded(8, num_shards=1, flush_after=5) as buffer, buffer.writer(0) as writer:
        writer.add(x=0)
        with writer._sender._lock:
            writer.flush()
            [link] = writer._sender.links
            link.actor = KilledForMemory.remote()
            for x in (1, 2):
                writer.add(x=x)
                writer.flush()
        assert (seen(buffer), writer.lost_steps) == ([0, 2], 1)
    assert "Ray says: the node was running low on memory" in caplog.text


def test_values_that_vary_in_length_are_added_drawn_saved_and_loaded(tmp_path):
    with sharded(40, FIELDS, output="torch", block=4, sampler=jr.Prioritized()) as buffer:
        with buffer.writer(0) as writer:
            writer.extend(steps(range(11)))  # in several blocks
        with buffer.writer([0, 1]) as writer:
            writer.add(steps([11, 12]))
            writer.add(steps([13, 14]), where=np.array([False, True]))
        for size in (5, 5, 5, 5, 1, (3, 4), 512):
            assert_follows_from_x(batch := buffer.sample(size))
        assert set(batch.x.tolist()) == {*range(13), 14}
        for ids in (batch.ids[:24].reshape(4, 6), batch.ids[0], batch.ids[:0]):
            assert_follows_from_x(buffer.get(ids))
        buffer.save(tmp_path)
    with jr.ShardedBuffer.load(tmp_path, output="numpy") as loaded:
        assert loaded.fields == FIELDS
        assert_follows_from_x(again := loaded.get(batch.ids))
        assert again.x.tolist() == batch.x.tolist()
        with loaded.writer(1) as writer:  # more bytes than a block takes
            large = [np.full((2**19, 2), x, "float32") for x in (20, 21, 22)]
            writer.extend(steps([20, 21, 22]) | {"points": large})
        loaded.flush()
        last = loaded.get(batch.ids[batch.x == 14][0].item() + np.arange(1, 4))
        assert np.array_equal(last.points.values, np.concatenate(large))


class NotOnTheNodes(jr.Sequence):
    def __reduce__(self):
        return importlib.import_module, ("a_module_of_the_learner",)


def test_a_shard_that_dies_as_it_starts_is_reported_with_rays_reason():
    with pytest.raises(RuntimeError, match=r"(?s)died as it started.*No module named 'a_module_of_the_learner'"):
        sharded(8, STEP, num_shards=1, views=[NotOnTheNodes(2, edges="skip")])


def test_a_rate_limit_holds_back_whichever_side_is_ahead():
    with sharded(1000, rate_limit=jr.RateLimit(2, 10, 8, timeout=0.2)) as buffer:
        with buffer.writer(0) as writer:

            def until_held(call):
                for done in range(100):
                    try:
                        call()
                    except jr.RateLimitError as error:
                        return done, error.peer_gone

            assert until_held(lambda: buffer.sample(4)) == (0, False)
            assert until_held(lambda: writer.add(x=0)) == (15, False)  # 10 rows ahead
            assert until_held(lambda: buffer.sample(4)) == (5, False)  # 10 rows behind
            assert until_held(lambda: writer.add(x=0)) == (10, False)
        with collector(buffer, 0):
            assert until_held(lambda: buffer.sample(4)) == (5, False)  # no writer lives, as during a restart
        assert until_held(lambda: buffer.sample(4)) == (0, True)


def test_what_a_shard_refuses_is_raised_by_the_constructor():
    with pytest.raises(ValueError, match="reward"):
        sharded(8, STEP, num_shards=1, views=[jr.NStep(3, 0.9)])


def test_the_docs_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r'```python title="ray"\n(.*?)```', (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), names := {"__name__": "docs"})
    assert names["batch"].obs.shape == (64, *gym.make("CartPole-v1").observation_space.shape)


def test_ray_is_never_started_by_the_library():
    """This is last, since it leaves the cluster."""
    import ray

    ray.shutdown()
    with pytest.raises(RuntimeError, match=r"never starts one: call ray.init"):
        sharded(8)
    assert not ray.is_initialized()
