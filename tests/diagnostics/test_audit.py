import threading
import tracemalloc

import gymnasium
import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import SAMPLERS, observe


def filled(fields=None, options=None, **columns):
    buffer = jr.ReplayBuffer(1000, fields, **{"output": "numpy", "ends": jr.Ends(None, None)} | (options or {}))
    buffer.extend(**columns)
    return buffer


def found(buffer):
    """Each finding as (kind, field, count, fault, the positions of its examples in `buffer.ids()`)."""
    ids = buffer.ids().tolist()
    return [(f.kind, f.field, f.count, f.fault, [ids.index(i) for i in f.ids]) for f in jr.audit(buffer).findings]


FLAGS = {"ends": jr.Ends()}


def test_a_healthy_cartpole_run_is_ok_with_two_notes():
    env = gymnasium.make("CartPole-v1")
    buffer = jr.ReplayBuffer.from_env(env, 200, views=[jr.NStep(3, gamma=0.9)])
    env = jr.record(env, buffer)
    env.reset(seed=0)
    for step in range(300):
        if any(env.step(step % 2)[2:4]) or step == 250:
            env.reset()
    report = jr.audit(buffer)
    assert (report.ok, bool(report), report.steps, report.skipped, report.faults) == (True, True, 200, 0, ())
    assert [(note.kind, note.field) for note in report.notes] == [("never_set", "truncated"), ("constant", "reward")]


def test_the_report_reads_well():
    report = jr.audit(filled(reward=[1, 1, 1], x=[0, np.nan, 2]))
    assert (report.ok, bool(report), str(report)) == (False, False, repr(report))
    assert str(report).splitlines()[:7] == [
        "Audit of 3 steps: 1 fault, 1 note",
        "FAULT  x holds NaN (1 of 3 steps)",
        "       ids: 1",
        "       likely cause: the simulator or the policy diverged, or a normaliser divided by a variance of",
        "       zero.",
        "note   reward is constant at 1.0 (all 3 steps)",
        "       ids: 0, 1, 2",
    ]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_nans_and_infinities_are_counted_by_step(dtype, output):
    x = np.array([[0, 1], [np.nan, np.nan], [-np.inf, 2], [np.inf, np.nan]], dtype)
    buffer = filled({"obs": {"arm": (jr.Field(2, dtype),)}}, {"output": output}, obs={"arm": (x,)})
    assert found(buffer) == [("nan", "obs.arm.0", 2, True, [1, 3]), ("inf", "obs.arm.0", 2, True, [2, 3])]


def test_only_the_first_five_examples_are_kept():
    assert found(filled(x=[0] + [np.inf] * 9)) == [("inf", "x", 9, True, [1, 2, 3, 4, 5])]


def test_next_obs_may_jump_only_where_an_episode_ends():
    flags = {"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 1, 0, 0, 0]}
    buffer = filled(None, FLAGS, obs=[0, 1, 10, 20, 30, 31], next_obs=[1, 2, 11, 21, 31, 32], **flags)
    buffer.end_episode()
    buffer.add(obs=40, next_obs=41, terminated=0, truncated=0)
    assert found(buffer) == [("mismatch", "next_obs", 1, True, [3])]


def test_each_env_is_followed_by_itself_after_its_ring_wraps():
    buffer = jr.ReplayBuffer(12, num_envs=3, ends=jr.Ends(None, None))
    for t in range(10):
        obs = np.array([0, 100, 200]) + t
        buffer.add(obs=obs, next_obs=obs + 1 + [0, t == 7, 0], where=[t < 2, True, True])
    (finding,) = jr.audit(buffer).findings
    assert (finding.kind, buffer.get(finding.ids).obs.tolist()) == ("mismatch", [107])


def test_nan_in_both_is_no_mismatch_but_in_one_is():
    buffer = filled(obs=[0, np.nan, 2, 3], next_obs=[np.nan, 2, np.nan, 4])
    assert [entry for entry in found(buffer) if entry[0] != "nan"] == [("mismatch", "next_obs", 1, True, [2])]


def test_an_obs_that_is_its_next_obs_throughout_is_a_fault():
    assert found(filled(obs=[1, 2, 3], next_obs=[1, 2, 3])) == [
        ("mismatch", "next_obs", 2, True, [0, 1]),
        ("unchanged", "next_obs", 3, True, [0, 1, 2]),
    ]
    assert found(filled(obs=[1, 1, 2], next_obs=[1, 2, 2])) == []


def test_a_goal_that_stays_is_only_a_note():
    options, goal = {"ends": jr.Ends("done", None)}, [7, 7, 8]
    steps = {"obs": {"x": [0, 1, 0], "goal": goal}, "next_obs": {"x": [1, 2, 1], "goal": goal}}
    assert found(filled(None, options, **steps, done=[0, 1, 0], aim=goal, next_aim=goal)) == [
        ("unchanged", "next_obs.goal", 3, False, [0, 1, 2]),
        ("unchanged", "next_aim", 3, False, [0, 1, 2]),
    ]


def test_one_stalled_env_among_others_is_noted():
    obs = np.arange(11)[:, None] * [1, 0]
    buffer = filled(None, {"num_envs": 2}, obs=obs[:-1], next_obs=obs[1:])
    assert found(buffer) == [("stuck", "next_obs", 10, False, [10])]


def test_twins_of_two_precisions_are_compared_at_the_lower():
    buffer = filled({"obs": jr.Field((), "float16")}, obs=[0.1, 0.2, 0.4], next_obs=[0.2, 0.3, 0.5])
    assert found(buffer) == [("mismatch", "next_obs", 1, True, [1]), ("unlike", "next_obs", 3, False, [0, 1, 2])]


def test_twins_of_two_shapes_are_noted_and_not_compared():
    assert found(filled(obs=[0, 1], next_obs=[[5, 5], [6, 6]])) == [("unlike", "next_obs", 2, False, [0, 1])]


def test_flags_go_by_the_names_in_ends():
    assert found(filled(None, {"ends": jr.Ends("done", None)}, done=[0, 0])) == [
        ("never_set", "done", 2, False, [0, 1])
    ]
    assert found(filled(None, FLAGS, done=[0, 1])) == [("no_flag", "terminated", 2, False, [0, 1])]
    assert found(filled(None, FLAGS, terminated=[1, 1])) == [("constant", "terminated", 2, False, [0, 1])]


def test_a_constant_field_is_a_note_and_a_constant_obs_a_fault():
    assert found(filled(action=[[1, 2], [1, 2]], obs=[[0, 0], [0, 0]], x=[[1, 2], [1, 3]])) == [
        ("constant", "obs", 2, True, [0, 1]),
        ("constant", "action", 2, False, [0, 1]),
    ]


def test_strings_dates_records_and_empty_arrays_are_read():
    record = np.array([(0, 1), (np.nan, 2), (2, 3)], [("speed", "f4"), ("lane", "i2")])
    days = np.array(["2020-01-01"] * 3, "M8[D]")
    buffer = filled(obs=["a", "b", "x"], next_obs=["b", "c", "d"], day=days, car=record, none=np.zeros((3, 0)))
    assert found(buffer) == [
        ("nan", "car.speed", 1, True, [1]),
        ("mismatch", "next_obs", 1, True, [1]),
        ("constant", "day", 3, False, [0, 1, 2]),
    ]


def test_a_buffer_with_one_step_or_none_is_ok():
    buffer = filled(obs=[1], next_obs=[1])
    assert repr(jr.audit(buffer)) == "Audit of 1 step: 0 faults, 0 notes"
    buffer.clear()
    assert repr(jr.audit(buffer)) == repr(jr.audit(jr.ReplayBuffer(4))) == "Audit of 0 steps: 0 faults, 0 notes"


def test_only_an_open_buffer_is_taken():
    buffer = filled(x=[1])
    with pytest.raises(TypeError, match="takes a ReplayBuffer"):
        jr.audit(buffer.sample(1))
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        jr.audit(buffer)


def test_every_step_counts_once_across_chunks():
    count = 150_000
    buffer = jr.ReplayBuffer(count, ends=jr.Ends(None, None), output="numpy")
    x = np.arange(count)
    buffer.extend(obs=x, next_obs=-x - 1, error=np.where(x, np.nan, 0), late=x == count - 1)
    report = jr.audit(buffer)
    assert [(f.kind, f.count) for f in report.findings] == [("nan", count - 1), ("mismatch", count - 1)]
    assert report.steps == count


def test_frames_are_read_in_far_less_memory_than_they_fill():
    buffer = jr.ReplayBuffer(400, {"obs": jr.Frames(compress=True)}, ends=jr.Ends(None, None), output="numpy")
    frames = np.arange(405).astype(np.uint8)[:, None, None] * np.ones((256, 256), np.uint8)
    for t in range(400):
        buffer.add(obs=frames[t : t + 4], next_obs=frames[t + 1 : t + 5] + (t == 300))
    buffer.get(buffer.ids()[:1])
    tracemalloc.start()
    try:
        findings = found(buffer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert findings == [("mismatch", "next_obs", 1, True, [300])]
    assert peak < 40e6  # of 210e6


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_an_audit_changes_nothing(sampler):
    audited, other = (filled(None, {"sampler": sampler, "seed": 0}, x=np.arange(20)) for _ in range(2))
    jr.audit(audited)
    assert observe(audited) == observe(other)
    assert audited.sample(8).x.tolist() == other.sample(8).x.tolist()


class Busy(jr.ReplayBuffer):
    """A buffer of two healthy envs, which take `pace` more steps before each of its first `turns` reads."""

    def __init__(self, pace, turns):
        super().__init__(200, num_envs=2, ends=jr.Ends("done", None), output="numpy")
        self.time, self.pace, self.turns = 0, pace, turns
        self.advance(100)

    def advance(self, steps):
        time = np.arange(self.time, self.time + steps)[:, None] + [0, 3]
        self.extend(obs=time % 7, next_obs=time % 7 + 1, done=time % 7 == 6)
        self.time += steps

    def get(self, ids):
        if self.turns:
            self.turns -= 1
            self.advance(self.pace)
        return super().get(ids)


@pytest.mark.parametrize(("pace", "turns", "skipped"), [(10, 1, 20), (5, 3, 30), (100, 1, 200), (60, 1000, 200)])
def test_steps_that_leave_meanwhile_are_skipped(pace, turns, skipped):
    report = jr.audit(Busy(pace, turns))
    assert (report.steps, report.skipped, report.findings) == (200 - skipped, skipped, ())


def test_a_writer_in_another_thread_raises_no_alarm():
    buffer, stop = Busy(0, 0), threading.Event()

    def write():
        while not stop.wait(0.0001):
            buffer.advance(1)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        reports = [jr.audit(buffer) for _ in range(100)]
    finally:
        stop.set()
        writer.join()
    assert all(report.ok and report.steps + report.skipped == 200 for report in reports)
