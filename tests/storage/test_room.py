"""Frames take their addresses and their room on a disk as they arrive, and are refused where there is none."""

import errno
import gc
import mmap
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.storage import aligned_zeros, arrays, files, reservations
from jitreplay.utils.memory import is_overcommit_strict
from tests.helpers import ROOT, refused, run_python
from tests.table.test_frames import assert_holds, both, film, stacks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

STORAGES = {"Heap": lambda folder: jr.Heap(), "Shared": jr.Shared, "Mapped": jr.Mapped}
each_storage = pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)


@pytest.fixture
def limited(monkeypatch):
    """Every pool is mapped as it grows."""
    for module in (arrays, files):
        monkeypatch.setattr(module, "SMALL_RESERVATION", 0)
        monkeypatch.setattr(module, "address_space_left", lambda: 2**40)


def new_buffer(capacity, compress=False, **options):
    fields = {name: jr.Frames(compress=compress, shape=(4, 40, 40), dtype="uint8") for name in ("obs", "next_obs")}
    return jr.ReplayBuffer(capacity, fields, **{"output": "numpy", "seed": 0} | options)


def by_env(envs, count):
    """Columns shaped (count, envs, ...), in which each env has a film of its own."""
    return {name: column.swapaxes(1, 2) for name, column in stacks(film(count + 4, (envs, 40, 40))).items()}


def assert_right(batch, columns):
    batch = batch.numpy()
    for name, column in columns.items():
        assert (batch[name] == column.reshape(-1, 4, 40, 40)[batch.ids]).all()


@both
@each_storage
@pytest.mark.usefixtures("limited")
def test_a_pool_that_is_mapped_as_it_grows_samples_saves_and_loads(tmp_path, storage, compress):
    buffer, columns = new_buffer(300, compress, num_envs=3, storage=storage(tmp_path)), by_env(3, 150)
    for t in range(150):
        buffer.add({name: column[t] for name, column in columns.items()})
        assert_right(buffer.sample(4), columns)
        if t % 60 == 0 or t == 149:
            buffer.save(tmp_path / "saved")
    others = [{}, {"mmap": True}, {"capacity": 60}, {"storage": jr.Mapped(tmp_path / "other")}]
    for each in (buffer, *(jr.load(tmp_path / "saved", **options) for options in others)):
        assert_right(each.get(each.ids()), columns)
    copy = new_buffer(300, compress, num_envs=3)
    copy.load_state_dict(buffer.state_dict())
    assert_right(copy.get(buffer.ids()), columns)


@pytest.mark.parametrize("transfer", ["copy", "mirror", "direct"])
@pytest.mark.usefixtures("limited")
def test_a_reader_with_a_mapping_of_its_own_keeps_up_with_the_writer(tmp_path, transfer):
    buffer, columns = new_buffer(600, num_envs=2, storage=jr.Shared(tmp_path)), by_env(2, 300)
    reader = pickle.loads(pickle.dumps(buffer.reader(output="torch", transfer=transfer)))
    for t in range(0, 300, 50):
        buffer.extend({name: column[t : t + 50] for name, column in columns.items()})
        assert_right(reader.sample(200), columns)
        assert_right(reader.get(buffer.ids()[-2:]), columns)


@both
@pytest.mark.usefixtures("limited")
def test_a_damaged_reference_to_what_is_not_mapped_is_served_as_zeros(tmp_path, compress):
    buffer = new_buffer(1000, compress)
    buffer.extend(stacks(film(5)))
    table = buffer._table
    table.rows.data[:8].view(np.int64)[0] = len(table.pools[0].memory.data) // 2
    assert buffer.get(0).obs.any(axis=(1, 2)).tolist() == [False, True, True, True]
    buffer.save(tmp_path / "saved")


def test_a_sparse_mapping_replaces_nothing_and_is_gone_with_its_last_view():
    def mapped(address):
        spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)

    page = mmap.PAGESIZE
    ours = reservations.Reservation(reservations.SparseMapping(64 * page, 64 * page, huge=False))
    start = ours.data.ctypes.data
    reservations.map_at(start + 9 * page, page, None, 0, huge=False)
    for _ in range(2):
        with pytest.raises(MemoryError, match="something else has taken the addresses"):
            ours.map("it", 0, 10 * page)
    view = ours.data[:page]
    del ours
    assert [mapped(start + number * page) for number in (0, 9, 20)] == [True, True, False]
    del view
    gc.collect()
    assert [mapped(start + number * page) for number in (0, 9)] == [False, True]
    reservations.unmap(start + 9 * page, page)


def test_a_mapping_that_was_interrupted_goes_on(monkeypatch):
    def interrupted(*args, map_at=reservations.map_at, **options):
        map_at(*args, **options)
        raise KeyboardInterrupt

    mapping = reservations.SparseMapping(2**20, 2**20, huge=False)
    with monkeypatch.context() as patch:
        patch.setattr(reservations, "map_at", interrupted)
        with pytest.raises(KeyboardInterrupt):
            mapping.map(0, 2**19)
    mapping.map(0, 2**19)
    assert not np.asarray(mapping)[: 2**19].any()


def test_strict_overcommit_is_read_from_the_system_and_has_pools_mapped_as_they_grow(tmp_path, monkeypatch):
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    for mode in "012":
        (tmp_path / "proc/sys/vm/overcommit_memory").write_text(mode + "\n")
        assert is_overcommit_strict(tmp_path) == (mode == "2")
    monkeypatch.setattr(arrays, "is_overcommit_strict", lambda: True)
    assert arrays.Arrays().reserve("pool", 2**30, run=2**30, huge=False).needs_mapping


_UNDER_ULIMIT = """
    import resource, sys, numpy as np, jitreplay as jr
    from tests.table.test_frames import assert_holds, film, stacks

    def limit(more):
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + more, resource.RLIM_INFINITY))

    columns = stacks(film(204, (84, 84)))
    limit(2**33)
    for compress in (False, True):
        storage = jr.Heap() if sys.argv[1] == "Heap" else jr.Mapped(f"{sys.argv[2]}/{compress}")
        buffer = jr.ReplayBuffer(10**6, {"obs": jr.Frames(compress=compress)}, storage=storage, output="numpy")
        buffer.extend(columns)
        assert_holds(buffer, columns)
    limit(2**27)
    try:
        while True:
            before = len(buffer)
            buffer.extend(columns)
    except MemoryError as error:
        print("address space" in str(error), len(buffer) == before, before * 84 * 84 > 0.8 * 2**27)
    limit(2**33)
    buffer.extend(columns)
    print(buffer.get(buffer.ids()[-400:]).obs.tobytes() == 2 * columns["obs"].tobytes())
"""


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["Heap", "Mapped"])
def test_a_million_atari_steps_need_no_more_address_space_than_their_frames(tmp_path, storage):
    if shutil.disk_usage(tmp_path).free < 2**33:
        pytest.skip("the disk is too small")
    assert run_python(_UNDER_ULIMIT, storage, tmp_path).split() == ["True"] * 4


@both
def test_an_extend_sets_aside_the_room_for_its_new_frames_and_little_more(tmp_path, compress):
    buffer, columns = new_buffer(2000, compress, storage=jr.Mapped(tmp_path)), stacks(film(1004))
    buffer.extend(columns)
    assert_holds(buffer, columns)
    # 1.6 MB of frames, up to a huge page. Frames that never repeat would take 13 MB.
    assert 512 * (tmp_path / "frames.0.data.array").stat().st_blocks < 2.2e6


def test_a_quota_refuses_an_add_by_name(tmp_path, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    buffer, columns = new_buffer(1000, storage=jr.Mapped(tmp_path)), stacks(film(104))
    buffer.extend(columns)
    monkeypatch.setattr(os, "posix_fallocate", over_quota)
    with refused(buffer, MemoryError, "adding to field 'obs' needs .* is at its quota"):
        buffer.extend(columns)


_AS_THE_DISK_FILLS = """
    import contextlib, os, sys, jitreplay as jr
    from tests.storage.test_room import assert_right, by_env, new_buffer

    mount, outside = sys.argv[1:]
    columns = by_env(2, 1500)

    def fill_disk(leave=0):
        with open(f"{mount}/log", "wb", 0) as log:
            with contextlib.suppress(OSError):
                while log.write(bytes(4096)):
                    pass
            log.truncate(log.tell() - leave)

    def is_refused(call):
        try:
            call()
        except MemoryError as error:
            return "has only" in str(error)

    def add_the_rest(buffer):
        for t in range(len(buffer) // 2, 1500):
            buffer.add({name: column[t] for name, column in columns.items()})

    for compress in (False, True):
        for storage in (jr.Shared(mount), jr.Mapped(f"{mount}/{compress}")):
            with new_buffer(3000, compress, num_envs=2, storage=storage) as buffer:
                buffer.add({name: column[0] for name, column in columns.items()})
                fill_disk()
                assert is_refused(lambda: add_the_rest(buffer))
                assert_right(buffer.get(buffer.ids()), columns)
                buffer.save(outside)
                os.remove(f"{mount}/log")
                add_the_rest(buffer)
                assert_right(buffer.get(buffer.ids()), columns)
                buffer.save(outside)
    fill_disk(leave=200_000)
    assert is_refused(lambda: jr.load(outside, storage=jr.Shared(mount)))
"""


@pytest.mark.slow
def test_when_something_else_fills_the_disk_an_add_is_refused_and_the_buffer_goes_on(tmp_path):
    """The mount is made in a namespace of the child's own, so it goes with the child."""
    (mount := tmp_path / "mount").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"', mount]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this system doesn't let a process mount a tmpfs of its own")
    command = [*mounted, sys.executable, "-c", textwrap.dedent(_AS_THE_DISK_FILLS), mount, tmp_path / "saved"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def test_an_array_that_the_system_refuses_is_too_large():
    with pytest.raises(MemoryError, match="of address space can't be reserved"):
        aligned_zeros(2**60)
