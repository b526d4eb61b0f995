"""Storage on clusters: few open files, mounts that machines share or that have no locks, and large pages."""

import errno
import fcntl
import gc
import os
import pickle
import re
import sys
from pathlib import Path

import pytest

import jitreplay as jr
from jitreplay.storage import aligned_zeros, files, pages
from jitreplay.utils.memory import huge_page_size
from tests.helpers import counting, held, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.slow
def test_a_shared_buffer_keeps_one_file_open(tmp_path):
    code = """
        import resource, sys, jitreplay as jr
        from tests.helpers import counting, held
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        buffers = [counting(2, sampler=jr.Prioritized(), storage=jr.Shared(sys.argv[1])) for _ in range(40)]
        print(sum(held(buffer) == [0, 1] for buffer in buffers))
    """
    assert run_python(code, tmp_path) == "40"


@on_linux
def test_a_file_is_mapped_until_the_last_view_of_it_is_gone(tmp_path):
    (tmp_path / "bytes").write_bytes(b"abc")
    with open(tmp_path / "bytes", "r+b", buffering=0) as file:
        view = pages.map_shared(file, 3, huge=False)[1:]
    gc.collect()
    view[0] = ord("x")
    assert (tmp_path / "bytes").read_bytes() == b"axc"
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del view
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_handle_is_refused_on_another_machine_that_sees_the_same_folder(tmp_path, monkeypatch):
    with counting(3, storage=jr.Mapped(tmp_path)) as buffer:
        sent = [pickle.dumps(handle) for handle in (buffer.reader(), buffer.writer())]
        assert held(pickle.loads(sent[0])) == [0, 1, 2]
        monkeypatch.setattr(files, "machine_id", lambda: "another node")
        for handle in sent:
            with pytest.raises(ValueError, match=r"on another machine.*ShardedBuffer"):
                pickle.loads(handle)


@pytest.mark.parametrize("storage", [jr.Mapped, jr.Shared])
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_mount_without_locks_is_refused_by_name_and_the_folder_stays_usable(tmp_path, monkeypatch, storage, code):
    def lockf(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "lockf", lockf)
        with pytest.raises(ValueError, match=f"need file locks.*{re.escape(str(tmp_path))}.*local disk"):
            counting(3, storage=storage(tmp_path))
    assert held(counting(3, storage=storage(tmp_path))) == [0, 1, 2]


def test_the_size_of_a_huge_page_is_read_from_the_system(tmp_path):
    folder = tmp_path / "arm/sys/kernel/mm/transparent_hugepage"
    folder.mkdir(parents=True)
    (folder / "hpage_pmd_size").write_text("536870912\n")
    assert (huge_page_size(tmp_path / "arm"), huge_page_size(tmp_path / "none")) == (2**29, 2**21)


def flags_of(array):
    """The system's flags for the mapping in which an array starts."""
    mappings = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    return next(flags.split() for start, stop, flags in mappings if int(start, 16) <= array.ctypes.data < int(stop, 16))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
@pytest.mark.parametrize(
    ("page", "nbytes", "flag"), [(2**21, 2**22, "hg"), (2**29, 2**22, "nh"), (2**29, 2**30, "nh"), (2**24, 2**30, "hg")]
)
def test_larger_huge_pages_are_only_for_arrays_of_many(monkeypatch, page, nbytes, flag):
    monkeypatch.setattr(pages, "huge_page_size", lambda: page)
    array = aligned_zeros(nbytes)
    assert flag in flags_of(array)
    assert flag == "nh" or array.ctypes.data % page == 0
