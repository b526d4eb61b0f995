"""Each test runs its function in a new process, which warms up once and then forks the children that get killed."""

import collections
import itertools
import json
import os
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from random import Random

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import all_masses, counting, plain, run_python
from tests.stored import assert_steps_follow_from_ids, content, fed, feed, play, sizes_of, steps_of

pytestmark = pytest.mark.slow

SAVES = ("first", "delta", "base")


def in_a_new_process(function, *args):
    code = f"import json, sys, {__name__} as m; print(json.dumps(m.{function.__name__}(*sys.argv[1:])))"
    return json.loads(run_python(code, *args))


def run_child(work, kill_after=None, prepare=tuple):
    """Fork, and kill the child this long after its work has begun. Returns whether it was killed inside the work."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            prepared = prepare()
            os.write(theirs, b"<")
            work(*prepared)
            os.write(theirs, b">")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        assert pipe.read(1) == b"<"
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
        return pipe.read() == b""


class Saver:
    def __init__(self, folder):
        self.path = Path(folder) / "buffer"
        self.buffer = fed(1000, 2000, sampler=jr.Prioritized(), track_coverage=True)
        self.buffer.save(self.path)
        self.outcomes = collections.Counter()

    def attempt(self, kind, run):
        """Have `run` save some changes in a child. Whatever earlier children left lying around stays there."""
        old, buffer = content(self.buffer), self.buffer
        play(feed(buffer, 700 if kind == "base" else 0), 1)
        if kind == "first":
            shutil.rmtree(self.path)
        was_killed = run(lambda: buffer.save(self.path))
        new = content(buffer)
        if kind == "first" and not self.path.exists():
            outcome = "old"
            buffer.save(self.path)
        else:
            self.buffer = jr.load(self.path, open_episodes="continue")
            outcome = ("old", "new")[[old, new].index(content(self.buffer))]
        assert was_killed or outcome == "new"
        self.outcomes[f"{kind} {outcome}"] += was_killed
        return was_killed

    def finish(self):
        self.buffer.save(self.path)
        listed = json.loads((self.path / "manifest.json").read_text())["files"]
        assert len(list(self.path.parent.rglob("*"))) == 2 + len(listed) == 2 + len(sizes_of(self.path))
        return self.outcomes


def kill_saves_at_random(folder):
    saver, random, spans = Saver(folder), Random(0), dict.fromkeys(SAVES, 0.02)
    while (kills := saver.outcomes.total()) < 100:
        kind = SAVES[kills % 3]
        was_killed = saver.attempt(kind, lambda save, span=spans[kind]: run_child(save, random.random() * span))
        spans[kind] *= 1.05 if was_killed else 0.8  # so that it stays a little longer than a save, on any machine
    return saver.finish()


def test_a_save_that_is_killed_at_100_random_moments_leaves_the_old_or_the_new_checkpoint(tmp_path):
    outcomes = in_a_new_process(kill_saves_at_random, tmp_path)
    assert [outcomes.get(f"{kind} old", 0) + outcomes.get(f"{kind} new", 0) for kind in SAVES] == [34, 33, 33]


def dying_at(number, work):
    """The same work, killed just before one of the calls that change files."""
    calls = itertools.count()

    def watch(frame, event, function):
        changes = ("mkdir", "write", "fsync", "replace", "rename", "unlink", "ftruncate")
        if event == "c_call" and function.__name__ in changes and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: (sys.setprofile(watch), work(), sys.setprofile(None))


def kill_saves_at_each_call(folder):
    saver = Saver(folder)
    for kind in SAVES:
        for number in itertools.count():
            saver.finish()
            if not saver.attempt(kind, lambda save, number=number: run_child(dying_at(number, save))):
                break
    return saver.finish()


def test_a_save_that_is_killed_between_any_two_of_its_writes_leaves_the_old_or_the_new_checkpoint(tmp_path):
    outcomes = in_a_new_process(kill_saves_at_each_call, tmp_path)
    assert all(outcomes[f"{kind} {outcome}"] for kind in SAVES for outcome in ("old", "new"))


def kill_a_mapped_buffer_at_random(folder, frames, sampler):
    sampler = {"prioritized": plain(), "ranked": jr.Ranked()}[sampler]
    options = {"num_envs": 2, "sampler": sampler, "output": "numpy", "track_coverage": True}
    storage, random = jr.Mapped(Path(folder) / "mapped", mode="open"), Random(0)
    fed(0, 400, frames, storage=jr.Mapped(storage.path), **options).close()
    told = np.memmap(Path(folder) / "told", np.int64, "w+", shape=2)  # the ids that each env has surely reached

    def work(rounds):
        with jr.ReplayBuffer(400, storage=storage, **options) as buffer:
            ids = buffer.ids()
            ends = np.array([ids[ids % 2 == env].max(initial=env - 2) + 2 for env in (0, 1)])
            told[:] = ends
            for _ in rounds:
                ids = ends + 2 * np.arange(60)[:, None]
                buffer.extend(steps_of(ids), priority=1 + ids % 7)
                told[:] = ends = ends + 120
                ids = buffer.sample(100).ids
                buffer.update_priorities(ids, 11 + ids % 7)

    work(range(4))
    wait, moved = 0.01, 0
    while moved < 15:
        before = told.copy()
        assert run_child(lambda: work(itertools.count()), wait * (1 + random.random()))
        has_moved = bool((told > before).all())
        moved, wait = moved + has_moved, wait * (0.9 if has_moved else 1.5)
        with jr.ReplayBuffer(400, storage=storage, **options) as buffer:
            ids = buffer.ids()
            by_env = [ids[ids % 2 == env] for env in (0, 1)]
            assert all(len(each) >= 199 and set(np.diff(each)) == {2} for each in by_env)
            assert all(0 <= each[-1] + 2 - end <= 120 for each, end in zip(by_env, told))
            assert_steps_follow_from_ids(buffer)
            assert "open" not in buffer.episodes()["end"]
            if isinstance(sampler, jr.Prioritized):
                assert set(all_masses(buffer) - ids % 7) <= {1, 11}
                assert buffer.stats()["total_mass"] == sum(all_masses(buffer))
            assert np.isin(buffer.sample(50).ids, ids).all()
    return moved


@pytest.mark.parametrize(
    ("frames", "sampler"), [("plain", "prioritized"), ("compressed", "prioritized"), ("compressed", "ranked")]
)
def test_a_mapped_buffer_that_is_killed_at_random_moments_reopens_with_its_steps(tmp_path, frames, sampler):
    assert in_a_new_process(kill_a_mapped_buffer_at_random, tmp_path, frames, sampler) == 15


def kill_distinct_draws(folder):
    """Such a draw takes each step's mass away until its batch is complete."""
    sampler, storage, totals = plain(replace=False), jr.Mapped(folder, mode="open"), []
    with counting(2000, sampler=sampler, storage=jr.Mapped(folder)) as buffer:
        buffer.sample(5)

    def prepare():
        buffer = jr.ReplayBuffer(2000, sampler=sampler, storage=storage, output="numpy")
        buffer.sample((20, 2000))
        return [buffer]

    def work(buffer):
        while True:
            buffer.sample((20, 2000))

    for _ in range(3):
        run_child(work, 0.02, prepare)
        with jr.ReplayBuffer(2000, sampler=sampler, storage=storage, output="numpy") as buffer:
            totals.append(buffer.stats()["total_mass"])
    return totals


def test_a_mapped_buffer_that_is_killed_in_a_draw_without_replacement_loses_no_mass(tmp_path):
    assert in_a_new_process(kill_distinct_draws, tmp_path) == [2000] * 3


def kill_a_new_mapped_buffer_at_each_call(folder):
    fed(3, storage=jr.Mapped(Path(folder) / "warm")).close()
    modes = []
    for number in itertools.count():
        path = Path(folder) / str(number)
        if not run_child(dying_at(number, lambda path=path: fed(3, storage=jr.Mapped(path)))):
            return modes
        modes.append("open" if (path / "mapped.json").exists() else "create")
        with fed(30, storage=jr.Mapped(path, mode=modes[-1])) as buffer:
            assert len(buffer) == 40
            assert_steps_follow_from_ids(buffer)


def test_a_mapped_buffer_that_is_killed_while_it_is_made_can_be_made_or_opened(tmp_path):
    assert set(in_a_new_process(kill_a_new_mapped_buffer_at_each_call, tmp_path)) == {"create", "open"}
