"""Other processes and threads for tests to command. Spawned ones import this, so it needs neither torch nor pytest."""

import contextlib
import multiprocessing
import threading
import time

import numpy as np

import jitreplay as jr

PATIENCE = 120  # seconds; enough to compile on a busy machine
FIELDS = {"x": jr.Field((), "int64"), "terminated": jr.Field((), bool), "truncated": jr.Field((), bool)}


def new_buffer(storage, capacity=16, **options):
    options = {"fields": FIELDS, "num_envs": 2, "output": "numpy", "seed": 0} | options
    return jr.ReplayBuffer(capacity, storage=storage, **options)


def write(writer, *xs, **options):
    for x in xs:
        flags = np.zeros(np.shape(x), bool)
        writer.add(x=x, terminated=flags, truncated=flags, **options)


def draw(reader, size):
    return reader.sample(size).x.tolist()


def close(handle):
    handle.close()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def _serve(handle, pipe):
    while job := pipe.recv():
        try:
            pipe.send((job[0](handle, *job[1]), None))
        except Exception as error:
            pipe.send((None, error))
    handle.close()


class Actor:
    """Holds a handle in another process or thread. `actor(function, *args)` runs `function(handle, *args)` there."""

    def __init__(self, handle, method="fork"):
        self._pipe, theirs = multiprocessing.Pipe()
        kind = threading.Thread if method == "thread" else multiprocessing.get_context(method).Process
        self.process = kind(target=_serve, args=(handle, theirs), daemon=True)
        self.process.start()

    def begin(self, function, *args):
        self._pipe.send((function, args))

    def is_done(self, seconds=0.0):
        return self._pipe.poll(seconds)

    def result(self):
        assert self.is_done(PATIENCE), "the actor never answered"
        value, error = self._pipe.recv()
        if error is not None:
            raise error
        return value

    def __call__(self, function, *args):
        self.begin(function, *args)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if isinstance(self.process, threading.Thread):
            self._pipe.send(None)
            self.process.join(PATIENCE)
        else:
            self.kill()


@contextlib.contextmanager
def running(function):
    """Call a function again and again on another thread, for as long as the block runs."""
    stop, errors = threading.Event(), []

    def loop():
        try:
            while not stop.is_set():
                function()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(PATIENCE)
    assert not errors
