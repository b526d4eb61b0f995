"""The calls that the sweep of interrupts plays, what each is made on, and what a user could see of that afterwards."""

import functools
import pickle
import struct
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import jitreplay as jr
from jitreplay.buffer.calls import reader_of
from jitreplay.storage import claims

ENVS = 2
FRAMES = {"obs": jr.Frames(2)}


def steps(start, stop):
    """Columns for both envs, in episodes of 5 and 4 steps."""
    time = np.arange(start, stop)[:, None] + np.zeros(ENVS, int)
    stack = (time[..., None, None, None] + np.arange(2)[:, None, None] + np.zeros((2, 2), int)).astype(np.uint8)
    goal = time.astype(np.float32)
    return {
        "obs": stack,
        "next_obs": stack + 1,
        "reward": goal + np.arange(ENVS, dtype=np.float32) / 2,
        "achieved_goal": goal,
        "next_achieved_goal": goal + 1,
        "desired_goal": -goal,
        "label": time % 7 // 3,
        "terminated": (time + 1) % [5, 4] == 0,
        "truncated": time < 0,
    }


def step(time):
    return {name: column[0] for name, column in steps(time, time + 1).items()}


DECLARED = {name: jr.Field(value.shape[1:], value.dtype) for name, value in step(0).items()}


def plain(value):
    """Something that `==` compares in full."""
    if isinstance(value, jr.Batch):
        return plain([dict(value), value.ids, value.weights])
    if isinstance(value, jr.RaggedArray):
        return plain([value.values, value.lengths])
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return (np.asarray(value).shape, np.asarray(value).tobytes()) if hasattr(value, "__array__") else repr(value)


def attempts(**looks):
    """What each look gives, in order, or how it is refused."""
    seen = {}
    for name, look in looks.items():
        try:
            seen[name] = plain(look())
        except (ValueError, RuntimeError, FileNotFoundError, StopIteration, jr.RateLimitError) as error:
            seen[name] = type(error).__name__
    return seen


def observe_reader(reader):
    return attempts(
        views=lambda: reader.views,
        beta=lambda: reader.beta,
        fields=lambda: reader.fields,
        stats=lambda: reader.stats(),
        steps=lambda: reader.get(reader.ids()),
        masses=lambda: reader.masses(reader.ids()),
        counts=lambda: reader.sample_counts(reader.ids()),
        episodes=lambda: reader.episodes(),
        draws=lambda: reader.sample(6),
    )


def observe_buffer(buffer, writer=None, steps=steps):
    """All that it shows, and what it does next."""
    return observe_reader(buffer) | attempts(
        later_add=lambda: (writer or buffer).extend(steps(40, 45)),
        later_update=lambda: buffer.update_priorities(buffer.ids()[:3], [2.0, 0.5, 7.0]),
        later_draws=lambda: buffer.sample(6),
        later_episodes=lambda: buffer.episodes(),
        later_steps=lambda: buffer.get(buffer.ids(), ["reward"]),
    )


def locked_bytes(buffer):
    """The claims that another process would meet, other than to be alive."""
    try:
        descriptor = reader_of(buffer).table.arrays.claims._descriptor
    except (ValueError, AttributeError):  # it is closed, or on the heap
        return set()
    if sys.platform != "linux":
        return set()
    import fcntl

    def is_locked(byte):
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0)
        return struct.unpack_from("h", fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK

    return set(filter(is_locked, range(claims._RINGS + ENVS)))


class Subject:
    """Any object that pickles. `look` gives a dict of what it shows."""

    def __init__(self, folder, make, look):
        self.folder, self.it, self._look = folder, make(), look

    def claims(self):
        return set()

    def observe(self):
        return self._look(self.it)

    def save(self):
        return pickle.dumps(self.it)

    def observe_saved(self, saved):
        return self._look(pickle.loads(saved))

    def close(self):
        pass


class Buffer:
    """A buffer that has wrapped, been sampled, and since been added to. `prepare` may set up more."""

    steps = staticmethod(steps)

    @classmethod
    def step(cls, time):
        return {name: column[0] for name, column in cls.steps(time, time + 1).items()}

    def __init__(self, folder, *, storage="heap", is_empty=False, prepare=None, **options):
        self.folder, self.writer, self.reader, self.batches = folder, None, None, None
        self.storage = {"heap": jr.Heap(), "shared": jr.Shared(folder), "mapped": jr.Mapped(folder / "mapped")}[storage]
        self.options = {
            "capacity": 24,
            "num_envs": ENVS,
            "output": "numpy",
            "seed": 0,
            "track_coverage": True,
        } | options
        self.it = jr.ReplayBuffer(storage=self.storage, **self.options)
        if not is_empty:
            self.it.extend(self.steps(0, 13))
            self.it.update_priorities(self.it.sample(6).ids, np.arange(1.0, 7.0))
            self.it.add(self.step(13))
            self.ids = np.array([25, 8, 19, 0])  # the last has left
        if prepare is not None:
            prepare(self)

    def claims(self):
        return locked_bytes(self.it)

    def observe(self):
        seen = {}
        if self.batches is not None:
            seen["batches"] = attempts(left=lambda: list(self.batches))
        if self.reader is not None:
            seen["reader"] = observe_reader(self.reader)
        seen |= observe_buffer(self.it, self.writer, self.steps)
        self.close()
        if isinstance(self.storage, jr.Mapped):
            with jr.ReplayBuffer(storage=replace(self.storage, mode="open"), **self.options) as again:
                seen["reopened"] = plain(again.get(again.ids()))
        return seen | {"shared folders": len(list(self.folder.glob("jitreplay-shared-*")))}

    def save(self):
        try:
            self.it.save(self.folder / "saved")
        except ValueError as error:
            assert "closed" in str(error)  # noqa: PT017
            return None
        return self.folder / "saved"

    def observe_saved(self, path):
        if path is None:
            return {}
        code = {"views": self.it.views} if any(view.holds_code for view in self.it.views) else {}
        with jr.load(path, sampler=self.it.sampler, open_episodes="continue", **code) as loaded:
            queued = attempts(queued=lambda: list(loaded.batches(6, count=4)))
            return queued | observe_buffer(loaded, steps=self.steps)

    def close(self):
        for each in (self.batches, self.reader, self.writer, self.it):
            if each is not None:
                each.close()


class SavedBuffer(Buffer):
    """One that is being saved. Its folder must load, and take the next save."""

    def observe(self):
        path = self.folder / "saved"
        seen = attempts(checkpoint=lambda: self.observe_saved(path))
        self.it.add(step(30))
        return seen | {"next checkpoint": self.observe_saved(self.save())} | super().observe()


class Folder:
    """The folder of a `Mapped` buffer that is yet to be made, or to be opened again."""

    def __init__(self, folder, is_used):
        self.source = Buffer(folder, storage="mapped" if is_used else "heap", sampler=jr.Prioritized())
        self.saved = self.source.save()
        self.source.close()
        self.storage, self.result = jr.Mapped(folder / "mapped", "open" if is_used else "create"), None

    def claims(self):
        return set()

    def observe(self):
        self.close()
        mode = "open" if (self.source.folder / "mapped" / "mapped.json").exists() else "create"
        with jr.ReplayBuffer(storage=replace(self.storage, mode=mode), **self.source.options) as buffer:
            return observe_buffer(buffer)

    def close(self):
        if self.result is not None:
            self.result.close()


@dataclass(frozen=True)
class Case:
    """`prefixes` are calls that do a part of `call`, which it may be left at."""

    name: str
    make: Callable
    call: Callable
    saves: bool | str = True
    prefixes: tuple = ()


@dataclass(frozen=True)
class Squares(jr.CustomSampler):
    prioritized = True

    def masses(self, steps, ids):
        return np.nan_to_num(steps.priorities(ids), nan=1.0) ** 2 + steps.positions(ids)


def distance(achieved, desired):
    return -abs(achieved - desired)


SAMPLERS = {
    "Uniform": jr.Uniform(),
    "Prioritized": jr.Prioritized(),
    "Ranked": jr.Ranked(),
    "Ranked estimates": jr.Ranked(refresh_every=40),
    "Epochs": jr.Epochs(),
    "custom": Squares(),
}
WINDOWS = [jr.Sequence(3, edges="skip"), jr.NStep(2, 0.5)]
GOALS = [jr.Hindsight(distance, terminated_fn=None)]


def setting_views(views):
    return lambda s: setattr(s.it, "views", views)


def on_buffer(name, call, subject=Buffer, saves=True, prefixes=(), **options):
    return Case(name, functools.partial(subject, **options), call, saves, prefixes)


def sampler_cases():
    for kind, sampler in SAMPLERS.items():
        for shown, views in (("", []), (" with windows", WINDOWS)):
            on = functools.partial(on_buffer, sampler=sampler, views=views)
            yield on(f"sample under {kind}{shown}", lambda s: s.it.sample(6))
            yield on(f"update_priorities under {kind}{shown}", lambda s: s.it.update_priorities(IDS, ERRORS))
            yield on(f"views under {kind}{shown}", setting_views([] if views else WINDOWS))
        on = functools.partial(on_buffer, sampler=sampler, views=WINDOWS)
        yield on(f"clear under {kind}", lambda s: s.it.clear())
        yield on(f"masses and stats under {kind}", lambda s: (s.it.masses(s.ids), s.it.stats()))


IDS, ERRORS = [25, 8, 19, 0, 25, 9, 10, 11, 12], np.arange(9.0)  # more than the last update had, which needs Python


def with_writer(s):
    s.writer = s.it.writer()


def with_busy_writer(s):
    with_writer(s)
    s.writer.add(step(14))


def with_pickled_writer(s):
    with s.it.writer() as writer:
        s.handle = pickle.dumps(writer)


def with_reader(s):
    s.reader = s.it.reader(seed=1, sampler=jr.Prioritized())


def with_batches(s):
    s.batches = s.it.batches(6, count=5, prefetch=2)
    next(s.batches)


def with_state(s):
    s.state = s.it.state_dict()
    s.it.add(s.step(14))


def with_save(s):
    s.save()
    s.it.add(step(14))


def with_loaded(s):
    with s.it:
        s.it = jr.load(s.save())


def with_warm_edits(s):
    s.it.assign(s.ids, reward=np.zeros(4))
    s.it.get(s.ids[:3])


def assign(s):
    s.it.assign(s.ids, reward=np.arange(4.0), desired_goal=np.ones(4))


def storage_cases():
    for storage in ("heap", "shared", "mapped"):
        on = functools.partial(on_buffer, storage=storage, sampler=jr.Prioritized())
        yield on(f"first add on {storage}", lambda s: s.it.add(step(0)), is_empty=True, fields=FRAMES)
        yield on(f"assign on {storage}", assign)
        yield on(f"close on {storage}", lambda s: s.it.close())
        if storage == "mapped":
            continue
        yield on(f"get on {storage}", lambda s: s.it.get(s.ids[:3]))
        yield on(f"end_episode on {storage}", lambda s: s.it.end_episode([0]))
        yield on(f"load_state_dict on {storage}", lambda s: s.it.load_state_dict(s.state), prepare=with_state)
    on = functools.partial(on_buffer, storage="shared", fields=FRAMES)
    yield on("clear on shared", lambda s: s.it.clear())
    yield on("episodes", lambda s: (s.it.episodes(), s.it.episode(1)))
    yield on("state_dict", lambda s: s.it.state_dict())
    yield on("writer", lambda s: s.it.writer())
    yield on("reader", lambda s: s.it.reader().close())
    yield on("a writer's first add", lambda s: s.writer.add(step(14)), prepare=with_writer)
    yield on("a writer's extend", lambda s: s.writer.extend(steps(15, 18)), prepare=with_busy_writer)
    yield on("unpickling a writer", lambda s: pickle.loads(s.handle).close(), prepare=with_pickled_writer)
    yield on("a writer's end_episode", lambda s: s.writer.end_episode(), prepare=with_writer)
    yield on("a writer's close", lambda s: s.writer.close(), prepare=with_busy_writer)
    yield on("a reader's sample", lambda s: s.reader.sample(6), prepare=with_reader)
    yield on("a reader's update_priorities", lambda s: s.reader.update_priorities(IDS, ERRORS), prepare=with_reader)
    yield on("a reader's close", lambda s: s.reader.close(), prepare=with_reader)
    on = functools.partial(on_buffer, subject=SavedBuffer, saves="one at a time", storage="shared")
    yield on("first save", Buffer.save)
    yield on("later save", Buffer.save, prepare=with_save)
    new, used = functools.partial(Folder, is_used=False), functools.partial(Folder, is_used=True)
    for name, make in (("new", new), ("reopened", used)):
        yield Case(f"a {name} Mapped", make, lambda s: jr.ReplayBuffer(storage=s.storage, **s.source.options), False)
    yield Case("load into Mapped", new, lambda s: jr.load(s.saved, storage=s.storage), False)


def buffer_cases():
    on = functools.partial(on_buffer, sampler=jr.Prioritized())
    as_lists = {name: value.tolist() for name, value in step(14).items()}
    yield on("add", lambda s: s.it.add(step(14), priority=[3.0, 4.0]))
    yield on("add of lists", lambda s: s.it.add(as_lists, where=[True, False]), fields=FRAMES)
    yield on("add after a load", lambda s: s.it.add(step(20)), prepare=with_loaded)
    yield on("extend", lambda s: s.it.extend(steps(14, 30)), fields=FRAMES)
    yield on("assign in a kernel", assign, prepare=with_warm_edits)
    yield on("get in a kernel", lambda s: s.it.get(s.ids[:3]), prepare=with_warm_edits)
    yield on("update_priorities in a kernel", lambda s: s.it.update_priorities(s.ids, np.ones(4)))
    yield on("sample of a new shape", lambda s: s.it.sample((2, 3)))
    yield on("sample with goals", lambda s: s.it.sample(6), views=GOALS)
    yield on("sample into a mirror", lambda s: s.it.sample(6), output="torch", transfer="mirror")
    yield on("sample of a new pass", lambda s: s.it.sample((3, 8)), sampler=jr.Epochs(drop_last=True))
    yield on("sample under a rate limit", lambda s: s.it.sample(6), rate_limit=jr.RateLimit(1, 1, 100))
    yield on("views of another gamma", setting_views([WINDOWS[0], jr.NStep(2, 0.9)]), views=WINDOWS)
    yield on("views without returns", setting_views(WINDOWS[:1]), views=WINDOWS)
    yield on("views with goals", setting_views([*GOALS, *WINDOWS[1:]]), views=GOALS)
    yield on("views without goals", setting_views([]), views=GOALS)
    yield on("ids, counts and cards", lambda s: (s.it.ids(True), s.it.sample_counts(s.ids), s.it._repr_html_()))
    yield on("pickle", lambda s: pickle.dumps(s.it))
    yield on("a dataset's first batch", lambda s: next(iter(s.it.dataset(6))))
    yield on("audit", lambda s: jr.audit(s.it))
    yield on("batches", lambda s: s.it.batches(6, prefetch=1).close())
    yield on("the next of batches", lambda s: next(s.batches), prepare=with_batches)
    yield on("the next of plain batches", lambda s: next(s.it.batches(6, count=2)))
    yield on("closing batches", lambda s: s.batches.close(), prepare=with_batches)


def with_handle(s):
    s.handle = s.it.compiled()
    s.batch = s.handle.new_batch(6)


def handle_cases():
    on = functools.partial(on_buffer, sampler=jr.Prioritized())
    yield on("compiled", lambda s: s.it.compiled().__exit__())
    yield on("compiled with declared fields", lambda s: s.it.compiled(), is_empty=True, fields=DECLARED)
    yield on("a handle's new_batch", lambda s: s.handle.new_batch(4), prepare=with_handle)
    yield on("a handle's sample", lambda s: s.handle.sample(s.batch), prepare=with_handle)
    yield on("views under a handle", setting_views(WINDOWS), prepare=with_handle)


def with_beta(s):
    s.it.beta = 0.9


def with_state_of_another_beta(s):
    with_beta(s)
    with_state(s)
    s.it.beta = 0.1


def option_cases():
    for kind in ("Prioritized", "Ranked"):
        yield on_buffer(f"beta under {kind}", with_beta, sampler=SAMPLERS[kind])
    on = functools.partial(on_buffer, sampler=jr.Prioritized())
    yield on("deleting beta", lambda s: delattr(s.it, "beta"), prepare=with_beta)
    yield on("load_state_dict with beta", lambda s: s.it.load_state_dict(s.state), prepare=with_state_of_another_beta)
    yield on("a reader's beta", lambda s: setattr(s.reader, "beta", 0.9), prepare=with_reader)
    yield on("a reader's views", lambda s: setattr(s.reader, "views", WINDOWS), prepare=with_reader)
    yield on("the beta of batches", lambda s: setattr(s.batches, "beta", 0.9), prepare=with_batches)
    yield on("an assignment that does nothing", assign_alpha)


def assign_alpha(s):
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        s.it.alpha = 0.1


CASES = [*buffer_cases(), *option_cases(), *handle_cases(), *sampler_cases(), *storage_cases()]
