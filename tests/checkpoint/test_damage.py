"""Damage that checksums catch, and hostile content with valid checksums. JITREPLAY_FUZZ=n tries n times as much."""

import collections
import contextlib
import copy
import dis
import faulthandler
import io
import os
import shutil
import sys
from random import Random

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.diagnostics.cli import main
from tests.helpers import counting, held, plain
from tests.stored import fed, feed, goal_reward, play, read_arrays, read_sealed, steps_of, write_arrays, write_sealed

FUZZ = int(os.environ.get("JITREPLAY_FUZZ", "1"))

pytestmark = pytest.mark.filterwarnings("ignore:.*overlap:UserWarning")


@pytest.fixture(autouse=True)
def end_a_hang():
    faulthandler.dump_traceback_later(600 * FUZZ, exit=True, file=sys.__stderr__)  # no signal can stop a kernel
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def saved(tmp_path):
    """A folder with a base, a delta and a manifest."""
    buffer = counting(70, 72)
    buffer.save(tmp_path / "saved")
    buffer.add(x=70)
    buffer.save(tmp_path / "saved")
    assert len(list((tmp_path / "saved").iterdir())) == 3
    return tmp_path / "saved"


def verify(folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as complaint:
        return main(["verify", str(folder)]), complaint.getvalue()


def assert_refused(file, cause, error=jr.CheckpointError):
    for mmap in (False, True):
        with pytest.raises(error, match=cause) as caught:
            jr.load(file.parent, mmap=mmap)
        assert file.name in str(caught.value)
        assert str(file.parent) in str(caught.value)
    assert verify(file.parent) == (1, f"jitreplay: {caught.value}\n")


@pytest.mark.parametrize("number", range(3))
def test_a_file_that_is_cut_short_too_long_or_missing_is_refused(saved, number):
    file = sorted(saved.iterdir())[number]
    whole, is_manifest = file.read_bytes(), file.suffix == ".json"
    for length in (0, 1, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        assert_refused(file, "cut short")
    file.write_bytes(whole + b" ")
    assert_refused(file, "checksum" if is_manifest else "too long")
    file.unlink()
    assert_refused(file, *(("no checkpoint", FileNotFoundError) if is_manifest else ("is missing",)))
    os.mkfifo(file)
    assert_refused(file, "isn't a regular file")


@pytest.mark.parametrize("number", range(3))
def test_any_one_changed_byte_is_refused(saved, number):
    file = sorted(saved.iterdir())[number]
    with open(file, "r+b", buffering=0) as opened:
        for at, byte in enumerate(opened.read()):
            os.pwrite(opened.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(jr.CheckpointError, match=f"{file} is (damaged|of format)"):
                jr.load(saved)
            os.pwrite(opened.fileno(), bytes([byte]), at)
    assert held(jr.load(saved)) == list(range(71))


def test_a_mapped_load_leaves_only_a_changed_step_to_verify(saved):
    base = read_sealed(saved / "manifest.json")["files"][0]
    file, position = saved / base["name"], 0
    whole = file.read_bytes()
    for name, _, length, padding, _ in base["pieces"]:
        position += padding
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 99]) + whole[position + 1 :])
        position += length
        if name == "rows":
            assert held(jr.load(saved, mmap=True))[:2] == [99, 1]
            assert f"{file} is damaged: the checksum of bytes 0 to 560 of the array 'rows'" in verify(saved)[1]
        else:
            assert_refused(file, f"checksum .* {name!r}")


def test_a_newer_format_is_refused(saved):
    write_sealed(saved / "manifest.json", {"anything": "else"}, version=3)
    assert_refused(saved / "manifest.json", r"format 3, newer than this version reads \(2\). Upgrade")


@pytest.mark.parametrize("text", [b"[]", b"{}", b'{"format":true}', b"[" * 100_000, b"\xff\xfe"], ids=lambda t: t[:9])
def test_another_programs_manifest_is_refused(saved, text):
    (saved / "manifest.json").write_bytes(text)
    assert_refused(saved / "manifest.json", "is damaged")


def put(document, place, value):
    for key in place[:-1]:
        document = document[key]
    document[place[-1]] = value


FIELD = ("buffer", "fields", "items", 0)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("files", 0, "name"), "../000001-00000000.pieces", "isn't the name of one of its files"),
        (("files",), [], "at least one file"),
        (("files", 0, "pieces", 0, 1), 10**6, "ends outside the array 'rows'"),
        (("files", 0, "pieces", 0, 1), -8, "a whole number from 0"),
        (("arrays", "reader.rng", "dtype"), "<f8", "array 'reader.rng' must be"),
        ((*FIELD, "dtype"), "|O8", "no dtype that a field can have"),
        ((*FIELD, "shape"), [2**31 - 1, 2**31 - 1], "array 'rows' must"),
        (("buffer", "capacity"), 2**31 - 1, "array 'ring.marks' must"),
        (("buffer", "sampler", "kind"), "os.system", "kind must be one of"),
        (("buffer", "complete"), False, "it has steps, but no fields"),
    ],
)
def test_a_hostile_manifest_is_refused(saved, place, value, cause):
    manifest = read_sealed(saved / "manifest.json")
    put(manifest, place, value)
    write_sealed(saved / "manifest.json", manifest)
    assert_refused(saved / "manifest.json", f"is invalid: .*{cause}")


@pytest.mark.parametrize(
    ("sampler", "name", "value"),
    [
        (jr.Uniform(), "ring.ends", 2**48),
        (jr.Uniform(), "ring.ends", 21),
        (jr.Uniform(), "ring.floors", 22),
        (jr.Uniform(), "ring.lost", 1),
        (jr.Uniform(), "ring.origins", -2),
        (jr.Uniform(), "frames.0.used", 10**6),
        (jr.Uniform(), "coverage.counts", -1),
        (plain(), "masses.values", np.nan),
        (plain(), "masses.values", 1e308),
        (plain(), "masses.taken", 22),
        (jr.Ranked(), "ranked.bands", 34),
        (jr.Epochs(), "epochs.order", 20),
        (jr.Epochs(), "epochs.cursor", 21),
    ],
)
def test_a_stored_index_that_is_out_of_range_is_refused(tmp_path, sampler, name, value):
    buffer = fed(10, sampler=sampler, track_coverage=True)
    buffer.sample(2)
    buffer.save(tmp_path)
    arrays = read_arrays(tmp_path)
    arrays[name][0] = value
    write_arrays(tmp_path, arrays)
    assert_refused(tmp_path / "manifest.json", f"the array {name!r} holds")


def test_a_reference_to_no_frame_is_refused_and_when_mapped_reads_as_zeros(tmp_path):
    fed(10).save(tmp_path)
    arrays = read_arrays(tmp_path)
    arrays["rows"][:8].view(np.int64)[0] = 2**40
    write_arrays(tmp_path, arrays)
    with pytest.raises(jr.CheckpointError, match="manifest.json is invalid: a step of env 0 refers to a frame"):
        jr.load(tmp_path)
    assert "refers to a frame" in verify(tmp_path)[1]
    mapped = jr.load(tmp_path, mmap=True)
    assert mapped.get(0).obs[:, 0].tolist() == [0, 2, 4]
    with pytest.raises(jr.CheckpointError, match="refers to a frame"):
        feed(mapped, 1)


def test_a_mapped_folder_with_steps_but_no_fields_is_refused(tmp_path):
    counting(3, storage=jr.Mapped(tmp_path)).close()
    write_sealed(tmp_path / "mapped.json", read_sealed(tmp_path / "mapped.json") | {"complete": False})
    with pytest.raises(jr.CheckpointError, match="is invalid: it has steps, but no fields"):
        jr.ReplayBuffer(3, storage=jr.Mapped(tmp_path, mode="open"))


# Fuzzing

KINDS = {
    "uniform": {"frames": "compressed", "sampler": jr.Uniform(), "views": [jr.Sequence(3, edges="pad", stride=2)]},
    "prioritized": {"sampler": jr.Prioritized(normalize="buffer"), "views": [jr.NStep(3, gamma=0.5)]},
    "distinct": {"sampler": plain(replace=False), "views": [jr.Sequence(2, edges="cross", burn_in=1)]},
    "ranked": {"frames": "compressed", "sampler": jr.Ranked(refresh_every=50), "views": [jr.Sequence(2, edges="skip")]},
    "epochs": {"frames": "none", "sampler": jr.Epochs(), "views": []},
}
LIVE_VIEWS = [[], [jr.Hindsight(goal_reward, terminated_fn=None, strategy="episode")], KINDS["uniform"]["views"]]
NUMBERS = [-1, 0, 1, 2, 3, 8, 33, 41, 255, 2**16, 2**31 - 1, 2**31, 2**48 - 4, 2**48, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 5e-324, 1e-300, 1e300, 4e306, 1.7e308, np.inf, -np.inf, np.nan]
WORDS = ["", "x", "../x", "\0", "\ud800", "<f2", "|V0", "<U999999999", "<M8[bad]", "dict", "tuple", "frames", "Ranked"]
JUNK = [*NUMBERS, *FLOATS, *WORDS, 10**400, None, True, False, [], {}, [[]], [2**31 - 1] * 3, [0, 2**31 - 1]]


def places(node, place=()):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*place, key), node
        yield from places(node[key], (*place, key))


def mutate_document(random, document):
    part = document.get("buffer", document) if random.random() < 0.6 else document
    found = list(places(part)) or list(places(document))
    options = [(place, node) for place, node in found if "options" in place[:-1]]
    if options and random.random() < 0.4:  # most other changes are refused at once, and these reach the kernels
        (*_, key), parent = random.choice(options)
        parent[key] = random.choice({bool: [True, False], int: NUMBERS[1:11]}.get(type(parent[key]), FLOATS[:7]))
        return
    (*_, key), parent = random.choice(found)
    (*_, other_key), other = random.choice(found)
    way = random.random()
    if way < 0.1:
        del parent[key]
    elif way < 0.25:
        parent[key] = copy.deepcopy(other[other_key])
    elif way < 0.6 and isinstance(parent[key], int | float):
        near = [not parent[key]] if type(parent[key]) is bool else [parent[key] + 1, parent[key] - 1, parent[key] * 2]
        parent[key] = random.choice([random.choice(near), random.choice(NUMBERS)])
    else:
        parent[key] = copy.deepcopy(random.choice(JUNK))


def mutate_array(random, name, array):
    if name == "rows" and random.random() < 0.8:  # at the references that start a row
        array = array[random.randrange(42) * (len(array) // 42) :][:24].view(np.int64)
    elif name.endswith(".data"):
        array = array[random.choice(np.flatnonzero(array)) :][:40]
    for _ in range(random.choice([1, 1, 2, len(array)])):
        at = random.randrange(len(array))
        near = array[at].item() + random.choice([-64, -42, -40, -2, -1, 1, 2, 5, 40, 42, 64, 2**47])
        extreme = random.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)
        value = random.choice([near, near, extreme, random.choice(array).item()])
        array[at] = value if array.dtype.kind == "f" else np.array(value % 2**64, np.uint64).astype(array.dtype)


def attempt(call, *args):
    """The result, or None after one of the errors that jitreplay words itself."""
    try:
        return call(*args)
    except (ValueError, TypeError, OverflowError) as error:
        frame = error.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        code = frame.tb_frame.f_code
        if "jitreplay" not in code.co_filename or code.co_code[frame.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
            raise


def exercise(random, buffer, folder):
    def learn():
        batch = buffer.sample(random.choice([1, 4, 30]))
        assert np.isin(batch.ids, buffer.ids()).all()
        assert np.isfinite(batch.weights).all()
        buffer.update_priorities(batch.ids, np.ones(len(batch.ids)))

    def add():
        buffer.extend(steps_of(np.arange(2 * random.choice([1, 25])).reshape(-1, 2)))

    def look():
        return buffer.stats(), buffer.episodes(), buffer.masses(buffer.ids()), buffer.get(buffer.ids())

    def change_views():
        buffer.views = random.choice(LIVE_VIEWS)

    def save():
        buffer.save(folder) if random.random() < 0.2 else buffer.state_dict()

    with buffer:
        for call in [*random.sample([learn, add, look, save], 4), change_views, learn]:
            attempt(call)


@pytest.mark.parametrize("target", ["manifest", "arrays"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hostile_checkpoint_is_refused_or_safe_to_use(tmp_path, kind, target):
    random, outcomes, folder = Random(f"{kind} {target}"), collections.Counter(), tmp_path / "hostile"
    buffer = fed(random.choice([8, 25]), track_coverage=True, **KINDS[kind])
    play(buffer, 3)
    buffer.save(folder)
    manifest, arrays = read_sealed(folder / "manifest.json"), read_arrays(folder)
    for _ in range(FUZZ * (60 if target == "manifest" else 30)):
        changed = copy.deepcopy(manifest if target == "manifest" else arrays)
        if target == "manifest":
            for _ in range(random.choice([1, 1, 2])):
                mutate_document(random, changed)
            write_sealed(folder / "manifest.json", changed)
        else:
            for name in random.sample(sorted(arrays), random.choice([1, 1, 3])):
                mutate_array(random, name, changed[name])
            write_arrays(folder, changed)
        is_whole = verify(folder)[0] == 0
        other = random.choice([{}, {}, {"capacity": 30}, {"sampler": jr.Ranked()}, {"sampler": plain()}])
        for options in (other, {"mmap": True}):
            loaded = attempt(lambda options: jr.load(folder, **options), options)
            outcomes[loaded is None] += 1
            if loaded is not None:
                assert is_whole or options
                exercise(random, loaded, tmp_path / "again")
    assert min(outcomes[True], outcomes[False]) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_hostile_mapped_folder_is_refused_or_safe_to_use(tmp_path, kind):
    random, outcomes, folder = Random(kind), collections.Counter(), tmp_path / "hostile"
    with fed(25, track_coverage=True, storage=jr.Mapped(tmp_path / "sound"), **KINDS[kind]) as buffer:
        play(buffer, 3)
        buffer.save(tmp_path / "saved")
    arrays = read_arrays(tmp_path / "saved")
    options = {"sampler": KINDS[kind]["sampler"], "views": KINDS[kind]["views"], "track_coverage": True}
    for _ in range(FUZZ * 25):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "sound", folder)
        name, way = random.choice(sorted(arrays)), random.random()
        file = folder / f"{name}.array"
        if way < 0.3:
            note = read_sealed(folder / "mapped.json")
            mutate_document(random, note)
            write_sealed(folder / "mapped.json", note)
        elif way < 0.4:
            os.truncate(file, random.randrange(2 * file.stat().st_size))
        else:
            mutate_array(random, name, np.memmap(file, arrays[name].dtype, "r+", shape=arrays[name].shape))
        storage = jr.Mapped(folder, mode="open")
        opened = attempt(lambda at: jr.ReplayBuffer(40, num_envs=2, output="numpy", storage=at, **options), storage)
        outcomes[opened is None] += 1
        if opened is not None:
            exercise(random, opened, tmp_path / "again")
    assert min(outcomes[True], outcomes[False]) > 2


def test_a_mapped_load_gives_no_damaged_byte_a_new_checksum(tmp_path):
    buffer = jr.ReplayBuffer(4, output="numpy")
    buffer.add(x=np.frombuffer(b"a step's value", np.uint8))
    buffer.save(tmp_path / "old")
    (file,) = (tmp_path / "old").glob("*.pieces")
    file.write_bytes(file.read_bytes().replace(b"value", b"valve"))
    mapped = jr.load(tmp_path / "old", mmap=True)
    for call in (lambda: mapped.save(tmp_path / "new"), mapped.state_dict):
        with pytest.raises(jr.CheckpointError, match=f"{file.name} is damaged"):
            call()
    assert not (tmp_path / "new").exists()
