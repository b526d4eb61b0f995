"""Files that were written in format 1, which every later version must open. Their `make.py` says what went in."""

import pickle
import shutil

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.diagnostics.cli import main
from tests.helpers import ROOT, all_masses, held, plain
from tests.stored import read_arrays, read_sealed, sizes_of

FORMAT_1 = ROOT / "tests/fixtures/format-1"

both = pytest.mark.parametrize("mmap", [False, True])


def next_batches(buffer):
    return [buffer.sample(4).ids.tolist() for _ in range(2)]


def numbers(stacks):
    """Each frame is blank but for its number in the first pixel."""
    assert not stacks.reshape(-1, 32)[:, 1:].any()
    return stacks[..., 0, 0].tolist()


@pytest.mark.parametrize("name", ["nests", "frames", "ranked", "epochs", "queued"])
def test_each_checkpoint_verifies(name):
    assert main(["verify", str(FORMAT_1 / name)]) == 0


@both
def test_nests_odd_dtypes_and_a_rate_limit(mmap):
    buffer = jr.load(FORMAT_1 / "nests", mmap=mmap)
    batch = buffer.get([1, 2, 3])
    assert (batch.half.dtype, batch.half.tolist()) == (np.float16, [[1, 0.5], [2, 1], [3, 1.5]])
    times, pose = batch.nest[7][0], batch.nest[7][1]["pose"]
    assert (times.tolist(), pose.place.tolist(), pose.name.tolist()) == ([1, 2, 3], [0.25, 0.5, 0.75], ["b", "c", "d"])
    assert (batch.record["a"].tolist(), batch.record["b"].tolist()) == ([1, 2, 3], [[1, -1], [2, -2], [3, -3]])
    assert next_batches(buffer) == [[1, 3, 3, 3], [3, 2, 2, 2]]
    buffer.sample(92)
    with pytest.raises(jr.RateLimitError, match="samples_per_insert=2.0, min_size=1, tolerance=99.0"):
        buffer.sample(1)


@both
def test_frames_envs_views_a_cut_and_coverage_in_a_base_and_two_deltas(mmap):
    assert len(sizes_of(FORMAT_1 / "frames")) == 3
    buffer = jr.load(FORMAT_1 / "frames", mmap=mmap)
    ids, firsts = buffer.ids(), [*range(4, 104), *range(124, 224)]
    steps = buffer.get(ids)
    assert ids.tolist() == [*range(8, 208, 2), *range(9, 208, 2)]
    assert steps.reward.tolist() == firsts
    assert numbers(steps.obs) == [[n, n + 1, n + 2] for n in firsts]
    assert numbers(steps.next_obs) == [[n + 1, n + 2, n + 3] for n in firsts]
    assert numbers(steps.depth) == [[n, n + 1] for n in firsts]
    episodes = [(0, 46, "terminated"), (0, 54, "open"), (1, 99, "cut"), (1, 1, "open")]
    assert buffer.episodes()[["env", "length", "end"]].tolist() == episodes
    assert all_masses(buffer) == [{98: 300, 205: 500, 206: 0, 207: 0}.get(step, 1) for step in ids.tolist()]
    assert ids[buffer.sample_counts(ids) == 1].tolist() == [18, 20, 22, 86, 88, 90, 134, 136, 138, 167, 169, 171]
    assert buffer.stats()["mean_sample_age"] == 49.5

    batch = buffer.sample(4)
    assert batch.ids.tolist() == [205, 205, 141, 205]
    assert batch.weights == pytest.approx([1 / 500, 1 / 500, 1, 1 / 500])
    assert batch.reward[1:3].tolist() == [[221 + 222 / 2, 222, 0], [189 + 190 / 2, 190 + 191 / 2, 191 + 192 / 2]]
    assert numbers(batch.depth[1:3]) == [[221, 222], [189, 190]]
    assert buffer.sample(4).ids.tolist() == [205, 79, 205, 98]


@both
def test_ranks_and_a_pass_that_has_begun(mmap):
    ranked, epochs = (jr.load(FORMAT_1 / name, mmap=mmap) for name in ("ranked", "epochs"))
    assert held(ranked) == held(epochs) == [2, 3, 4, 5]
    assert (ranked.sampler, all_masses(ranked)) == (jr.Ranked(alpha=1, refresh_every=3), [1 / 2, 1, 1 / 4, 1 / 3])
    assert next_batches(ranked) == [[2, 4, 3, 3], [3, 5, 3, 4]]
    assert next_batches(epochs) == [[2, 5, 4], [2, 3, 5, 4]]


def test_a_pickle():
    buffer = pickle.loads((FORMAT_1 / "buffer.pickle").read_bytes())
    assert (held(buffer), all_masses(buffer)) == ([2, 3, 4, 5], [3, 4, 1, 2])
    assert buffer.sample(6).x.tolist() == [5, 2, 4, 3, 2, 3]


def test_a_mapped_folder(tmp_path):
    storage = jr.Mapped(shutil.copytree(FORMAT_1 / "mapped", tmp_path / "mapped"), mode="open")
    buffer = jr.ReplayBuffer(4, sampler=plain(), storage=storage, output="numpy", track_coverage=True)
    assert (all_masses(buffer), buffer.sample_counts([2, 3, 4, 5]).tolist()) == ([2, 3, 4, 5], [0, 1, 1, 1])
    assert buffer.sample(6).ids.tolist() == [5, 2, 5, 4, 3, 4]
    buffer.add(obs=buffer.get(2).obs)
    assert numbers(buffer.get(buffer.ids()).obs) == [[3, 4], [4, 5], [5, 6], [2, 3]]


def test_an_old_checkpoint_takes_new_steps_and_saves_in_place(tmp_path):
    buffer = jr.load(folder := shutil.copytree(FORMAT_1 / "frames", tmp_path / "frames"))
    buffer.add(buffer.get([8, 9]))
    buffer.save(folder)
    assert numbers(jr.load(folder).get([10, 208, 209]).obs) == [[5, 6, 7], [4, 5, 6], [124, 125, 126]]


def decode(record, key):
    """A compressed frame, by docs/format.md."""
    if len(record) == len(key):
        return record
    stream, out = list(record), bytearray()

    def varint():
        byte = stream.pop(0)
        return byte if byte < 128 else byte - 128 + 128 * varint()

    while stream:
        literals, repeats = divmod(varint(), 2)
        out += bytes(stream.pop(0) for _ in range(literals))
        length, distance = varint(), stream.pop(0) + 256 * stream.pop(0) if repeats else 0
        for _ in range(length):
            out.append(out[-distance] if repeats else key[len(out)])
    return out


def test_the_formats_page_is_enough_to_read_the_steps():
    arrays, stored = read_arrays(FORMAT_1 / "frames"), read_sealed(FORMAT_1 / "frames/manifest.json")["buffer"]
    assert (stored["capacity"], stored["fields"]["keys"]) == (200, ["obs", "depth", "next_obs", "reward", "done"])
    row = np.dtype([("obs", "i8", 3), ("depth", "i8", 2), ("next_obs", "i8", 3), ("reward", "f4"), ("done", "?")])
    packed, raw = arrays["frames.0.data"].tobytes(), arrays["frames.1.data"].tobytes()

    def record(at):
        return packed[at + 4 :][: int.from_bytes(packed[at : at + 4], "little")]

    def frame(at):
        key = decode(record(at - at % 72), bytes(32))
        return bytes(decode(record(at), key) if at % 72 else key)

    assert arrays["ring.ends"].tolist() == [208, 209]
    for step in range(8, 208):
        values, number = arrays["rows"].view(row)[step % 202], step // 2 + 120 * (step % 2)
        expected = [bytes([number + k]) + bytes(31) for k in range(4)]
        assert (values["reward"], arrays["ring.marks"][step % 202]) == (number, 8 + {98: 1, 205: 4}.get(step, 0))
        assert [frame(at) for at in (*values["obs"], values["next_obs"][-1])] == expected
        assert [raw[at : at + 32] for at in values["depth"]] == expected[:2]


@both
def test_batches_that_were_drawn_ahead(mmap):
    batches = jr.load(FORMAT_1 / "queued", mmap=mmap).batches(3, count=3)
    assert [batch.x.tolist() for batch in batches] == [[2], [0, 1, 3], [7, 7, 7]]
