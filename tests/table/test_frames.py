import os
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitreplay as jr
from jitreplay.kernels.codec import HASH_BITS, SLACK, decode, encode
from jitreplay.utils import memory
from tests.helpers import refused, run_python

both = pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])


def film(count, shape=(40, 40)):
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype="uint8")


def stacks(frames, stack=4):
    """The obs and next_obs of each step."""
    every = np.stack([frames[k : len(frames) - stack + 1 + k] for k in range(stack)], 1)
    return {"obs": every[:-1], "next_obs": every[1:]}


def assert_holds(buffer, columns):
    batch = buffer.get(buffer.ids())
    for name, column in columns.items():
        assert batch[name].tobytes() == column[-len(buffer) :].tobytes()


def frames_buffer(capacity, *args, **options):
    return jr.ReplayBuffer(capacity, {"obs": jr.Frames(*args, **options)}, output="numpy", seed=0)


@both
@pytest.mark.parametrize("padding", ["zero", "first", "previous"])
def test_stacks_come_back_as_added_with_any_padding_as_the_ring_wraps(padding, compress):
    buffer, added, stack = frames_buffer(3, 3, compress=compress), [], [0, 0, 0]
    for first, *rest in [[1, 2], [7, 8], [1, 2, 3, 3, 3, 3, 4], [7, 8]]:
        stack = {"zero": [0, 0], "first": [first] * 2, "previous": stack[1:]}[padding] + [first]
        for frame in rest:
            added.append((stack, stack := [*stack[1:], frame]))
            obs, next_obs = np.multiply.outer(added[-1], np.ones((5, 5))).astype("uint8")
            buffer.add(obs=obs, next_obs=next_obs, step=len(added) - 1, truncated=frame == rest[-1])
            batch = buffer.sample(8)
            assert list(zip(batch.obs[..., 4, 4].tolist(), batch.next_obs[..., 0, 0].tolist())) == [
                added[i] for i in batch.step
            ]


@pytest.mark.parametrize(
    ("shape", "axis", "stack"), [((40, 40), 0, 4), ((40, 40), -1, 4), ((20, 30, 3), 2, 3), ((20, 80), 1, 2)]
)
def test_a_step_takes_one_frame_along_any_axis(shape, axis, stack):
    frames = film(200 + stack, shape)
    every = np.stack([np.concatenate(frames[t : t + stack], axis) for t in range(201)])
    buffer, columns = frames_buffer(50, stack, axis), {"obs": every[:-1], "next_obs": every[1:]}
    buffer.extend(columns)
    assert_holds(buffer, columns)
    assert 50 * frames[0].size < buffer.nbytes < 62 * frames[0].size


@both
def test_memory_stays_flat_with_a_frame_that_never_changes(compress):
    buffer, sizes = frames_buffer(20, 2, compress=compress), []
    obs = film(1000)[:, None].repeat(2, 1)
    obs[:, 0] = obs[0, 0]
    for lap in np.split(obs, 10):
        buffer.extend(obs=lap)
        assert_holds(buffer, {"obs": lap})
        sizes.append(buffer.nbytes)
    assert sizes[1] == sizes[-1] < 40 * 1600


@both
def test_data_that_does_not_overlap_costs_memory_and_one_warning(compress):
    buffer = frames_buffer(10, compress=compress)
    columns = dict(zip(("obs", "next_obs"), film(2, (60, 4, 9, 9))))
    with pytest.warns(UserWarning, match="'obs' don't overlap") as caught:  # noqa: PT031
        for t in range(60):
            buffer.add({name: column[t] for name, column in columns.items()})
    assert [warning.filename for warning in caught] == [__file__]
    assert len(buffer) == 10
    assert_holds(buffer, columns)


@both
def test_floats_nest_and_are_compared_as_bytes(compress):
    frames = np.array([0.0, -0.0, np.nan, 0.0, np.nan, 1.0], "f4").repeat(8).reshape(6, 8)
    columns = stacks(frames, 2)
    buffer = jr.ReplayBuffer(9, {"obs": {"pixels": jr.Frames(2, compress=compress)}}, output="numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        buffer.extend({name: {"pixels": column, "speed": np.ones(4)} for name, column in columns.items()})
    assert buffer.fields["next_obs"]["pixels"] == jr.Frames(2, 0, compress, (2, 8), "float32")
    assert buffer.get(buffer.ids()).next_obs["pixels"].tobytes() == columns["next_obs"].tobytes()


def test_compression_shrinks_a_moving_sprite():
    frames = film(1, (84, 84)).repeat(504, 0)
    for t, frame in enumerate(frames):
        frame[t % 80 : t % 80 + 4, t // 7 : t // 7 + 4] = 255
    buffer, columns = frames_buffer(500, compress=True), stacks(frames)
    buffer.extend(columns)
    assert_holds(buffer, columns)
    assert buffer.nbytes < 500 * 500


def test_bad_frames_are_refused():
    with pytest.raises(ValueError, match=r"'obs': shape \(3, 8\) can't be cut into stack=4"):
        frames_buffer(4).add(obs=np.zeros((3, 8)))
    with pytest.raises(ValueError, match="axis=2"):
        jr.Frames(axis=2, shape=(4, 4))
    with pytest.raises(MemoryError, match="7 TB"):
        frames_buffer(10**9, shape=(4, 84, 84), dtype="uint8")
    buffer, columns = frames_buffer(2), stacks(film(6))
    buffer.extend(columns)
    with refused(buffer, ValueError, "'next_obs' has shape"):
        buffer.add(obs=columns["obs"][0] + 1, next_obs=columns["obs"][0, :3])
    with refused(buffer, ValueError, "is Frames"):
        buffer.assign(buffer.ids(), next_obs=columns["obs"])


@both
def test_an_add_that_cannot_get_its_pages_changes_nothing(monkeypatch, compress):
    buffer, columns = frames_buffer(1000, compress=compress), stacks(film(104))
    monkeypatch.setattr(memory, "free_memory", lambda: 100_000)
    with refused(buffer, MemoryError, "only 100 kB of memory is free"):
        buffer.extend(columns)
    buffer.extend({name: column[:2] for name, column in columns.items()})
    with refused(buffer, MemoryError, "'obs' may need"):
        buffer.extend(columns)


def test_free_memory_counts_the_containers_room_and_its_caches(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 50 kB\n",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.current": "900",
        "sys/fs/cgroup/memory.stat": "anon 870\nactive_file 10\ninactive_file 20\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_memory(tmp_path) == 130
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max")
    assert memory.free_memory(tmp_path) == 51200


def padded(data):
    return np.append(np.asarray(data, "uint8"), np.full(SLACK, 0xAA, "uint8"))


@given(st.sampled_from([1, 7, 40, 300, 7056, 70_000]), st.integers(0, 2**32))
def test_the_codec_round_trips_and_survives_damage(size, seed):
    rng = np.random.default_rng(seed)
    key = rng.integers(rng.choice([1, 3, 256]), size=size)
    frame = key.copy()
    for _ in range(rng.integers(30)):
        run = frame[rng.integers(size) :][: rng.choice([1, 5, 17, 200, 20_000])]
        run[:] = np.resize(rng.integers(256, size=rng.choice([1, 2, 3, 15, 16, 84, 1000])), len(run))
    packed, out = padded(np.zeros(size)), padded(np.zeros(size))
    length = encode(padded(frame), padded(key), size, packed, np.zeros(2**HASH_BITS, "int32"))
    if length < size:
        assert decode(padded(packed[:length]), length, padded(key), size, out)
        assert out[:size].tolist() == frame.tolist()
        assert not decode(padded(packed[: length - 1]), length - 1, padded(key), size, out)
    for _ in range(20):
        packed[rng.integers(length)] = rng.choice([0, 1, 127, 255])
        guarded = np.append(out, np.full(64, 7, "uint8"))
        decode(padded(packed[:length]), length, padded(key), size, guarded[:-64])
        assert (guarded[-64:] == 7).all()


@both
@pytest.mark.parametrize("shape", [(84, 84), (83, 85)])
def test_a_large_gather_on_two_threads_is_exact(shape, compress):
    columns = stacks(film(204, shape) // 255)
    buffer = frames_buffer(200, compress=compress)
    buffer.extend(columns, step=np.arange(200))
    for size in (203, 37, 203):
        batch = buffer.sample(size)
        assert all(np.array_equal(batch[name], column[batch.step]) for name, column in columns.items())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_can_gather_on_two_threads():
    code = """
        import os, numpy as np, jitreplay as jr
        buffer = jr.ReplayBuffer(4, {"obs": jr.Frames()}, output="numpy")
        buffer.add(obs=np.ones((4, 84, 84), "uint8"))
        buffer.sample(512)
        if os.fork() == 0:
            os._exit(int(buffer.sample(512).obs.min()) + 40)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "41"
