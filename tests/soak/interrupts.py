"""Interrupt every public call at each point in turn, and save from a handler at each. All must stay whole."""

import argparse
import collections
import contextlib
import faulthandler
import gc
import inspect
import itertools
import multiprocessing
import random
import re
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.released import test_public
from tests.soak import (
    interrupted_calls,
    interrupted_choosing,
    interrupted_extras,
    interrupted_lookups,
    interrupted_varying,
)
from tests.soak.points import Run, interrupt

_PATIENCE = 120  # seconds, which must cover compiling

CASES = [*interrupted_calls.CASES, *interrupted_choosing.CASES, *interrupted_extras.CASES, *interrupted_lookups.CASES]
CASES += interrupted_varying.CASES

_NO_STATE = (
    r"(Audit|Batch|Candidates|CustomSampler|CustomView|RaggedArray|Readable|Writable)\..*|gae|pack|sequence_priority|current_worker"
    r"|.*\.(__bool__|__enter__|__len__|share)|Batches.__iter__|Mix.split|Scenarios.coverage"
    r"|(ReplayBuffer|BufferWriter)\.(append|push|store)"
)
_LEFT_OUT = (
    r"(Collector|ShardedBuffer|ShardedWriter|plots|adapters.sb3.Prioritized\w+)\..*"
    r"|datasets\.(from|to)_minari|adapters.torchrl.ReplayBuffer.(append|insert)_transform"
)


@dataclass
class Outcome:
    interrupts: int = 0
    saves: int = 0
    faults: list = field(default_factory=list)
    entered: set = field(default_factory=set)

    def __add__(self, other):
        counts = self.interrupts + other.interrupts, self.saves + other.saves
        return Outcome(*counts, self.faults + other.faults, self.entered | other.entered)

    def __str__(self):
        return f"{self.interrupts:,} interrupts, {self.saves:,} saves, {len(self.faults):,} faults"


def missing(entered):
    """The public functions, methods and setters that no case entered, and that aren't known to be left out."""
    calls = {}
    for name, value in test_public.exports().items():
        members = test_public.members(value) if inspect.isclass(value) else {}
        calls |= {name: value} | {f"{name}.{member}": each for member, each in members.items()}
    functions = {name: getattr(each, "fset", getattr(each, "__func__", each)) for name, each in calls.items()}
    unseen = (name for name, each in functions.items() if inspect.isfunction(each) and each.__code__ not in entered)
    return sorted(name for name in unseen if not re.fullmatch(f"{_NO_STATE}|{_LEFT_OUT}", name))


def _on_another_thread(look):
    """What `look` returns or raises. A lock that this thread has kept would stop it."""
    found = ["a lock is still held"]

    def run():
        try:
            found[0] = look()
        except Exception as error:
            found[0] = f"{type(error).__name__}: {error}"

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return found[0]


def _difference(found, allowed):
    if isinstance(found, str):
        return found
    return " and ".join(
        f"{[name for name in found | state if found.get(name) != state.get(name)]} unlike {when}"
        for when, state in zip(("before", "after")[-len(allowed) :], allowed)
    )


class Sweep:
    """One case. Its states before and after the call are those of twins that nothing interrupts."""

    def __init__(self, case, root):
        self._case, self._root, self.outcome = case, root, Outcome()
        self._states, self._saved, self._claims = [], [], set()
        for calls in ([], [case.call], *([each] for each in case.prefixes)):
            with self._subject() as subject:
                for call in calls:
                    subject.result = call(subject)
                self._claims |= subject.claims()
                self._states.append(subject.observe())
            if case.saves:
                with self._subject() as subject:
                    for call in calls:
                        call(subject)
                    self._saved.append(subject.observe_saved(subject.save()))
        with self._subject() as subject:
            run = Run(lambda: case.call(subject))
            assert run.error is None, run.error
        self.places, self.outcome.entered = run.places, run.entered

    def points(self, seed):
        """All of them, shuffled. Each place in the code has one turn before any has a second."""
        points, visits = list(range(len(self.places))), collections.defaultdict(itertools.count)
        random.Random(seed).shuffle(points)
        return sorted(points, key=lambda point: next(visits[self.places[point]]))

    @contextlib.contextmanager
    def _subject(self):
        folder = Path(tempfile.mkdtemp(dir=self._root))
        subject = self._case.make(folder)
        yield subject
        subject.close()
        shutil.rmtree(folder)

    def _require(self, found, allowed, what, run):
        if found not in allowed:
            self.outcome.faults.append(f"{self._case.name}: {what} at {run.where}: {_difference(found, allowed)}")

    def interrupt_at(self, point):
        with self._subject() as subject:
            run = Run(lambda: self._case.call(subject), interrupt, point.__eq__)
            subject.result = run.result  # CPython drops an interrupt that lands in a finalizer, and the call goes on
            self.outcome.interrupts += len(run.places) > point
            if not isinstance(run.error, KeyboardInterrupt | None):
                self._require(f"it raised {run.error!r}", [], "an interrupt", run)
            if extra := subject.claims() - self._claims:
                self._require(f"it still claims {sorted(extra)}", [], "an interrupt", run)
            self._require(_on_another_thread(subject.observe), self._states, "an interrupt", run)

    def save_at(self, points):
        """Save at all of these points of one call, which must then end as if nothing had happened."""
        saved = []
        with self._subject() as subject:
            run = Run.__new__(Run)

            def save():
                self.outcome.saves += 1
                try:
                    saved.append(subject.observe_saved(subject.save()))
                except Exception as error:
                    saved.append(f"{type(error).__name__}: {error}")
                self._require(saved.pop(), self._saved, "a save", run)

            run.__init__(lambda: self._case.call(subject), save, points.__contains__)
            found = f"it raised {run.error!r}" if run.error else _on_another_thread(subject.observe)
            self._require(found, self._states[1:2], "the call after a save", run)

    def play(self, points):
        for point in points:
            self.interrupt_at(point)
        if self._case.saves == "one at a time":
            for point in points:
                self.save_at({point})
        elif self._case.saves:
            self.save_at(set(points))
        return self.outcome


def sweep(case, root, most=None, seed=0):
    """Play a case at all of its points, or at `most` that the seed chooses."""
    each = Sweep(case, root)
    return each.play(each.points(seed)[:most])


def scratch_folder():
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)  # a sync is free there


def _sweep_by_number(number, most, seed):
    """In a worker. Code objects can't leave it, so it gives the names of the calls that the case didn't enter."""
    gc.freeze()  # as the suite does
    faulthandler.enable()
    faulthandler.dump_traceback_later(30 * _PATIENCE, exit=True)
    with scratch_folder() as root:
        found = sweep(CASES[number], root, most, seed)
    faulthandler.cancel_dump_traceback_later()
    return replace(found, entered=set()), missing(found.entered)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.interrupts", description=__doc__)
    parser.add_argument("--calls", default="", help="a regular expression that chooses cases by name")
    parser.add_argument("--most", type=int, help="points of each case, chosen at random; by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="cases at a time; by default, one for each core")
    options = parser.parse_args()
    cases = [number for number, case in enumerate(CASES) if re.search(options.calls, case.name)]
    total, unseen = Outcome(), set(missing(set()))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(_sweep_by_number, n, options.most, options.seed): CASES[n].name for n in cases}
        for done in as_completed(names):
            found, not_entered = done.result()
            print(f"{names[done]}: {found}", *found.faults[:5], sep="\n  ", flush=True)
            total += found
            unseen &= set(not_entered)
    if unseen and not options.calls:
        total.faults.append(f"no case enters {', '.join(sorted(unseen))}")
        print(total.faults[-1])
    print(f"{len(cases)} cases: {total}")
    return 1 if total.faults or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
