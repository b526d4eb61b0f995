"""Run a handler at the points of a call where CPython could: a function's entry, after a call, a loop's back edge.

Those are the points in this package, and in the modules that hold its locks and finalizers. Any other Python function
that it calls counts with its entry and its return, as do those of its own modules that only check and build values.
"""

import _thread
import contextlib
import dis
import functools
import gc
import itertools
import signal
import sys
import threading
import weakref
from pathlib import Path

import jitreplay

_PACKAGE = Path(jitreplay.__file__).parent
_TRACED = (str(_PACKAGE), contextlib.__file__, threading.__file__, weakref.__file__)
_STATELESS = {
    *(
        _PACKAGE / f"fields/{name}.py"
        for name in ("casting", "declaring", "layout", "ragged_casting", "serializing", "specs")
    ),
    *(_PACKAGE / f"datasets/{name}.py" for name in ("columns", "spellings", "steps", "tree")),
    *(_PACKAGE / f"datasets/robots/{name}.py" for name in ("demonstrations", "folder", "hdf5", "lerobot_meta")),
    *(_PACKAGE / f"utils/{name}.py" for name in ("arrays", "checks", "memory", "messages", "nests", "ranges")),
    *(_PACKAGE / f"kernels/{name}.py" for name in ("compiler/arguments", "warming")),
}
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD"}
_SIGNAL = signal.SIGTERM


@functools.cache
def _is_traced(file):
    return file.startswith(_TRACED) and Path(file) not in _STATELESS


@functools.cache
def _calls_in(code):
    """For each call's offset, whether it is the last thing that its `try` or `with` covers."""
    bytecode = dis.Bytecode(code)

    def catcher(offset):
        return next((e.target for e in getattr(bytecode, "exception_entries", ()) if e.start <= offset < e.end), None)

    steps = list(bytecode)
    return {
        a.offset: catcher(a.offset) != catcher(b.offset) for a, b in itertools.pairwise(steps) if a.opname in _CALLS
    }


class _Signals:
    """`_Signals()[number]` leaves a signal pending, where a call would have its handler run at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


class Run:
    """One traced call, in which `handler` runs at the points for whose numbers `chosen` is true.

    Attributes:
        places: For each point that was passed, where its frame and the calling one stood.
        entered: The code of the functions that were passed.
        where: The innermost frames at the latest of the chosen ones.
        error: What the call raised. It keeps the call's frames alive, as a notebook does.
    """

    def __init__(self, call, handler=None, chosen=lambda number: False):
        self._handler, self._chosen = handler, chosen
        self.places, self.where, self.error, self.result = [], "", None, None
        self.entered = set()
        before = signal.signal(_SIGNAL, lambda *_: handler()), sys.unraisablehook, sys.gettrace()
        sys.unraisablehook = lambda _: None  # CPython drops what is raised in a finalizer
        gc.disable()
        try:
            sys._getframe().f_trace_opcodes = True  # without which Python 3.12 reports none
            sys.settrace(self._enter)
            self.result = call()
        except BaseException as error:
            self.error = error
        finally:
            sys.settrace(before[2])
            gc.enable()
            signal.signal(_SIGNAL, before[0])
            sys.unraisablehook = before[1]

    def _is_chosen(self, frame):
        self.places.append((frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti))
        if not self._chosen(len(self.places) - 1):
            return False
        places = []
        while frame is not None and frame.f_code.co_filename != __file__ and len(places) < 5:
            places.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
            frame = frame.f_back
        self.where = " < ".join(places)
        return True

    def _enter(self, frame, event, argument):
        if not _is_traced(frame.f_code.co_filename):
            if _is_traced(frame.f_back.f_code.co_filename) and self._is_chosen(frame):
                self._handler()
            return None
        self.entered.add(frame.f_code)
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        # Weakly, since `error` may lead to a generator's frame, and a cycle through its tracer is never collected.
        return functools.partial(Run._step, weakref.proxy(self), _calls_in(frame.f_code), [sys.maxsize])

    def _step(self, calls, last, frame, event, argument):
        if event == "exception":
            last[0] = -1
        elif event == "opcode":
            previous, last[0] = last[0], frame.f_lasti
            if (last[0] < previous or calls.get(previous) is False) and self._is_chosen(frame):
                self._handler()
            # What is raised after such a call belongs inside the block, and only a real signal can put it there.
            if calls.get(last[0]) and self._is_chosen(frame):
                if self._handler is not interrupt:
                    self._handler()
                else:
                    sys.settrace(None)
                    frame.f_trace = None
                    _Signals()[_SIGNAL]
        return None if frame.f_trace is None else frame.f_trace


def interrupt():
    raise KeyboardInterrupt
