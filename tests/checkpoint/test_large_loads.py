"""Loads that are split up: among threads, or into grids of steps on the way to another capacity."""

import threading
import zlib

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.checkpoint import moving, reading
from tests.costs import functions_entered
from tests.helpers import counting, held

SPAN = 1000


@pytest.fixture(params=[1, 3], ids=["alone", "threads"])
def saved(request, tmp_path, monkeypatch):
    """A checkpoint whose rows are read in many spans, the last of which is short."""
    monkeypatch.setattr(reading, "THREADS", request.param)
    monkeypatch.setattr(reading, "_SPAN", SPAN)
    monkeypatch.setattr(reading, "_SLICE", 300)
    counting(1234).save(tmp_path)
    return tmp_path


def test_spans_arrive_in_place_and_only_the_caller_reports_progress(saved):
    before, reports = set(threading.enumerate()), []
    buffer = jr.load(saved, progress=lambda done, total: reports.append((done, total, threading.get_ident())))
    assert held(buffer) == list(range(1234))
    done, totals, threads = zip(*reports, strict=True)
    assert (list(done), done[-1], set(threads)) == (sorted(set(done)), totals[-1], {threading.get_ident()})
    assert set(threading.enumerate()) <= before


def test_each_byte_of_the_file_goes_through_a_checksum_once(saved, monkeypatch):
    lengths, crc32 = [], zlib.crc32

    def counted(data, *start):
        if start:  # the manifest's own has none
            lengths.append(len(data))
        return crc32(data, *start)

    monkeypatch.setattr(zlib, "crc32", counted)
    jr.load(saved)
    assert sum(lengths) == next(saved.glob("*.pieces")).stat().st_size


def test_a_changed_byte_in_any_span_is_refused(saved):
    (file,) = saved.glob("*.pieces")
    whole = file.read_bytes()
    assert len(whole) > 9 * SPAN
    for position in [*range(0, len(whole), SPAN // 2), len(whole) - 1]:
        damaged = bytearray(whole)
        damaged[position] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(jr.CheckpointError, match="checksum"):
            jr.load(saved)


def test_an_interrupted_load_leaves_no_thread(saved):
    def interrupt(done, total):
        if done >= SPAN:
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        jr.load(saved, progress=interrupt)
    assert set(threading.enumerate()) <= before


def test_a_load_with_another_capacity_does_no_more_work_for_more_envs(tmp_path):
    def work(envs):
        buffer = jr.ReplayBuffer(2**14, num_envs=envs, output="numpy")
        buffer.extend(x=np.zeros((2**14 // envs, envs), "f4"))
        buffer.save(tmp_path / str(envs))
        return functions_entered(lambda: jr.load(tmp_path / str(envs), capacity=2**15))

    work(2)  # compiles
    assert work(4096) < 1.5 * work(16)


@pytest.mark.parametrize("chunk", [100, 700, 2**20], ids=["few envs at once", "few steps at once", "all at once"])
def test_uneven_envs_keep_their_newest_steps_and_episodes_in_a_smaller_buffer(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(moving, "_CHUNK", chunk)
    buffer, twin = (jr.ReplayBuffer(5 * each, num_envs=5, output="numpy") for each in (20, 8))
    for env, count in [(0, 31), (2, 3), (3, 12), (4, 8)]:
        t = np.arange(count)
        for each in (buffer, twin):
            each.extend(reward=100.0 * env + t, terminated=t % 4 == 3, truncated=t == 25, envs=env)
    buffer.save(tmp_path)
    smaller = jr.load(tmp_path, capacity=40, open_episodes="continue")
    assert (smaller.ids().tolist(), held(smaller, "reward")) == (twin.ids().tolist(), held(twin, "reward"))
    assert smaller.episodes().tolist() == twin.episodes().tolist()
