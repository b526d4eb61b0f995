"""A seeded part of `python -m tests.soak.interrupts`, and proof that it can fail."""

import functools
import threading

import pytest

import jitreplay as jr
from tests.soak import interrupts
from tests.soak.interrupted_calls import Case, Subject

#: Short calls that change several things, each with all of its points.
WHOLE = ["beta under Prioritized", "views of another gamma", "Scenarios's load_state_dict", "a classic tree's add"]


@pytest.mark.slow
def test_every_public_call_is_whole_at_a_seeded_point():
    with interrupts.scratch_folder() as root:
        parts = (interrupts.sweep(case, root, None if case.name in WHOLE else 1) for case in interrupts.CASES)
        outcome = sum(parts, interrupts.Outcome())
    assert outcome.faults == []
    assert min(outcome.interrupts, outcome.saves) > 300
    assert interrupts.missing(outcome.entered) == []
    assert interrupts.missing(outcome.entered - {jr.Mix.shares.fset.__code__}) == ["Mix.shares"]


def test_the_sweep_finds_a_call_that_changes_things_one_by_one(tmp_path):
    make = functools.partial(Subject, make=lambda: jr.SumTree(2), look=lambda tree: {"masses": tree[:].tolist()})
    whole = Case("whole", make, lambda s: s.it.update([0, 1], 1.0))
    assert interrupts.sweep(whole, tmp_path).faults == []
    torn = Case("torn", make, lambda s: [s.it.update(slot, 1.0) for slot in (0, 1)])
    assert {fault.split(" at ")[0] for fault in interrupts.sweep(torn, tmp_path).faults} == {
        "torn: an interrupt",
        "torn: a save",
    }


def test_the_sweep_finds_a_lock_that_is_kept(tmp_path):
    def look(pair):
        return {"is free": not pair[1].locked()}

    def call(subject):
        tree, lock = subject.it
        lock.acquire()
        tree.sample(1)
        lock.release()

    def new_pair():
        tree = jr.SumTree(1)
        tree.update(0, 1.0)
        return tree, threading.Lock()

    case = Case("kept", functools.partial(Subject, make=new_pair, look=look), call, saves=False)
    outcome = interrupts.sweep(case, tmp_path)
    assert len(outcome.faults) == outcome.interrupts > 0
