"""Throw wrong values at every public call, under a cap on memory and time: `python -m tests.soak.misuse`.

A call may succeed, or raise an error that the library worded and leave its object unchanged. Anything else is a fault.
The calls run in a child process, and after a crash or a hang a new child goes on. It needs Linux.
"""

import argparse
import contextlib
import dis
import inspect
import itertools
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

import jitreplay as jr
from jitreplay.diagnostics import cli
from jitreplay.samplers import Sampler, SamplerState
from tests.released import test_public
from tests.soak import calls, calls_choosing, calls_sharded, calls_varying
from tests.soak.calls_table import Call, Place, invoke, replaced, use
from tests.soak.calls_values import WRONG

ROOT = Path(__file__).parents[2]
MEMORY = 2**31  # bytes of address space, beyond what the libraries of earlier calls have kept
SECONDS = 20.0  # of the processor, for a call that may have a kernel to compile. It may wait six times as long.
GOOD = "the good call"

_FIRST_SECONDS = 120.0  # for a good call, which may have to compile
_OPERATORS = ("__bool__", "__enter__", "__iter__", "__len__", "__next__")  # which take no argument
_KINDS = (ValueError, TypeError, MemoryError, LookupError, OSError, RuntimeError)


class Outcome(NamedTuple):
    """`kind` is "accepted", "refused", "refused later" (when its result was used) or "FAULT"."""

    call: str
    place: str
    value: str
    kind: str
    detail: str = ""


def table() -> list[Call]:
    """The calls that need no cluster."""
    from tests.soak import calls_extras

    return [*calls.CALLS, *calls_choosing.CALLS, *calls_varying.CALLS, *calls_extras.CALLS, *calls_sharded.CALLS]


def missing(entries: Sequence[Call]) -> list[str]:
    """The public calls with no entry. A sampler's methods are for a buffer to call, and a protocol's do nothing."""
    needed = {f"cli.{line.split()[1]}" for line in list(test_public.command_lines(cli.parser(), "jitreplay"))[1:]}
    for name, value in test_public.exports().items():
        if inspect.isfunction(value) or (inspect.isclass(value) and test_public.has_constructor(name, value)):
            needed.add(name)
        if value in (jr.Readable, jr.Writable):
            continue
        if inspect.isclass(value) and not issubclass(value, Sampler | SamplerState):
            for member, each in test_public.members(value).items():
                if isinstance(each, property) and each.fset:
                    needed.add(f"{name}.{member}=")
                elif inspect.isfunction(each) or isinstance(each, classmethod):
                    needed.add(f"{name}.{member}")
    return sorted(name for name in needed - {call.name for call in entries} if not name.endswith(_OPERATORS))


def complaint(error: BaseException) -> str | None:
    """What is unclear about an error. A clear one comes from a `raise` in the library, or names a file."""
    *_, (frame, line) = traceback.walk_tb(last := error.__traceback__)
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    package = str(Path(jr.__file__).parent)
    is_raised = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if isinstance(error, OSError) and error.filename is not None:
        return None
    if isinstance(error, _KINDS) and is_raised and frame.f_code.co_filename.startswith(package):
        return None
    inside = [(f, n) for f, n in traceback.walk_tb(error.__traceback__) if f.f_code.co_filename.startswith(package)]
    frame, line = inside[-1] if inside else (frame, line)
    return f"{os.path.relpath(frame.f_code.co_filename, ROOT)}:{line} {type(error).__name__}: {str(error)[:100]!r}"


class _Trial:
    """One entry's subject, which is made again only after a call that may have changed it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.renew()

    def renew(self) -> None:
        self.subject = self.call.subject()
        self.function, self.arguments = self.call.function(self.subject), self.call.arguments(self.subject)
        self.before: Any = None

    def good(self) -> tuple[str, str]:
        """Call the subject that the refusals left behind."""
        try:
            self._use(invoke(self.function, self.arguments))
        except Exception as error:
            if not self._stops(error):
                return "FAULT", complaint(error) or repr(error)
        finally:
            self.renew()
        return "accepted", ""

    def wrong(self, place: Place, value: str) -> tuple[str, str]:
        call, arguments = self.call, replaced(self.arguments, place, WRONG[value])
        self.before = self.before or [call.state(self.subject)]
        try:
            result = invoke(self.function, arguments)
        except Exception as error:
            if self._stops(error):
                return "accepted", ""
            fault = complaint(error) or ([call.state(self.subject)] != self.before and "it changed its object")
            if fault:
                self.renew()
            return ("FAULT", fault) if fault else ("refused", str(error))
        try:
            self._use(result)
        except Exception as error:
            return ("FAULT", f"later, {fault}") if (fault := complaint(error)) else ("refused later", str(error))
        finally:
            self.renew()
        return "accepted", ""

    def _use(self, result: Any) -> None:
        self.call.then(result)
        if not self.call.name.endswith(".close"):
            use(self.subject)

    def _stops(self, error: Exception) -> bool:
        return self.call.stops_at is not None and self.call.stops_at in str(error)


def _child(
    entries: Sequence[Call],
    values: Sequence[str],
    start: tuple[int, int],
    seconds: float,
    on_ray: bool,
    pipe: Connection,
) -> None:
    """Before each case it sends where it is, and afterwards the outcome. An overrun timer ends the process."""

    def begin(position: tuple[int, int], limit: float, *names: str) -> None:
        pipe.send((position, names))
        signal.setitimer(signal.ITIMER_PROF, limit)
        signal.setitimer(signal.ITIMER_REAL, 6 * limit)

    os.setsid()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if on_ray:
            from examples.local_ray import local_cluster

            stack.enter_context(local_cluster())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number, call in list(enumerate(entries))[start[0] :]:
            begin((number + 1, -1), _FIRST_SECONDS, str(call), "", GOOD)
            size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))
            trial = _Trial(call)
            pipe.send(Outcome(str(call), "", GOOD, *(first := trial.good())))
            chosen = [value for value in values if call.values is None or value in call.values]
            cases = [(place, value) for place in call.places(trial.subject) for value in (*chosen, GOOD)]
            for case, (place, value) in enumerate([] if first[0] == "FAULT" else cases):
                if (number, case) >= start:
                    begin((number, case), seconds, *(names := (str(call), ".".join(map(str, place)), value)))
                    pipe.send(Outcome(*names, *(trial.good() if value == GOOD else trial.wrong(place, value))))
        begin((len(entries), -1), _FIRST_SECONDS, "the end", "", GOOD)


def _inside(folder: str, run: Callable[..., None], *arguments: Any) -> None:
    os.chdir(folder)
    os.environ |= {"MINARI_DATASETS_PATH": os.path.join(folder, "minari"), "MPLBACKEND": "agg"}
    run(*arguments)


def sweep(
    entries: Sequence[Call], values: Sequence[str] = tuple(WRONG), seconds: float = SECONDS, *, on_ray: bool = False
) -> Iterator[Outcome]:
    """Each wrong value in each place of each call. After a place's values, the good call must still work."""
    context, start = multiprocessing.get_context("fork"), (0, 0)
    while start[0] < len(entries):
        ours, theirs = context.Pipe(duplex=False)
        position, names = (len(entries), -1), ("the start", "", GOOD)
        with tempfile.TemporaryDirectory(prefix="misuse-") as folder, ours:
            arguments = folder, _child, entries, values, start, seconds, on_ray, theirs
            (child := context.Process(target=_inside, args=arguments)).start()
            theirs.close()
            try:
                with contextlib.suppress(EOFError):
                    while True:
                        if isinstance(message := ours.recv(), Outcome):
                            yield message
                        else:
                            position, names = message
                os.waitid(os.P_PID, child.pid or 0, os.WEXITED | os.WNOWAIT)  # its id stays taken
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid or 0, signal.SIGKILL)  # with whatever it started
                child.join()
        if child.exitcode:
            hung = -child.exitcode in (signal.SIGPROF, signal.SIGALRM)
            yield Outcome(*names, "FAULT", "it hung" if hung else f"it crashed, with exit code {child.exitcode}")
        start = position[0], position[1] + 1


def report(outcomes: Sequence[Outcome], listed: Sequence[str]) -> None:
    """Print one call's faults, and its wrong values of the `listed` kinds."""
    groups = defaultdict(list)
    for each in outcomes:
        if each.kind == "FAULT" or (each.kind in listed and each.value != GOOD):
            detail = each.detail if each.kind == "FAULT" else ""
            groups[each.kind, each.call, each.place, detail.split(": ")[0]].append(each)
    for (kind, call, place, _), group in groups.items():
        detail = f"\n    {group[0].detail}" if kind == "FAULT" else ""
        print(f"{kind}: {call}, {place} = {', '.join(each.value for each in group)}{detail}", flush=True)


def summarize(outcomes: Sequence[Outcome]) -> None:
    tried = [each for each in outcomes if each.value != GOOD]
    counts, faults = Counter(each.kind for each in tried), sum(each.kind == "FAULT" for each in outcomes)
    print(
        f"{len({each.call for each in outcomes}):,} calls, {len({each[:2] for each in tried}):,} arguments, "
        f"{len(tried):,} wrong values: {counts['refused']:,} refused, {counts['refused later']:,} refused at first "
        f"use, {counts['accepted']:,} accepted, {faults:,} faults"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.soak.misuse", description=__doc__)
    parser.add_argument("--calls", default="", metavar="REGEX", help="only the calls whose names match")
    parser.add_argument("--values", default="", metavar="REGEX", help="only the wrong values whose names match")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the processor time that a call may take")
    parser.add_argument("--accepted", action="store_true", help="list the wrong values that were accepted")
    parser.add_argument("--on-ray", action="store_true", help=argparse.SUPPRESS)
    given, began = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the child is ended too
    entries = calls_sharded.ON_RAY if given.on_ray else table()
    absent = [] if given.on_ray else missing([*entries, *calls_sharded.ON_RAY])
    for name in absent:
        print(f"FAULT: {name} is public, but has no entry in tests/soak/calls*.py")
    values = [name for name in WRONG if re.search(given.values, name)]
    chosen = [call for call in entries if re.search(given.calls, str(call))]
    print("On Ray:" if given.on_ray else "In one process:", flush=True)
    outcomes: list[Outcome] = []
    for _, group in itertools.groupby(
        sweep(chosen, values, given.seconds, on_ray=given.on_ray), lambda each: each.call
    ):
        report(found := list(group), ("accepted", "refused later") if given.accepted else ())
        outcomes += found
    summarize(outcomes)
    print(f"{time.monotonic() - began:.0f} s", flush=True)
    failed = bool(absent) or any(each.kind == "FAULT" for each in outcomes)
    if not given.on_ray and any(re.search(given.calls, str(call)) for call in calls_sharded.ON_RAY):
        command = [sys.executable, "examples/local_ray.py", sys.executable, "-m", "tests.soak.misuse", "--on-ray"]
        failed |= subprocess.run([*command, *sys.argv[1:]], cwd=ROOT).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
