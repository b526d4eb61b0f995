"""The sweep's cases for the calls that choose what is drawn and what is kept."""

import functools
import pickle

import numpy as np

import jitreplay as jr
from tests.soak.interrupted_calls import (
    FRAMES,
    SAMPLERS,
    WINDOWS,
    Buffer,
    assign,
    on_buffer,
    setting_views,
    step,
    steps,
    with_reader,
    with_state,
)

USES, STALE = jr.Expire(uses=2), jr.Expire(field="reward", lag=1)
BOTH = jr.Expire(uses=2, field="reward", lag=1)
QUEUE = jr.Fifo(block=True, timeout=0)
GATED = {name: SAMPLERS[name] for name in ("Uniform", "Prioritized", "Ranked", "Epochs", "custom")}
GATED |= {"Fifo": jr.Fifo(), "episodes": jr.Uniform(over="episodes")}
POOLS = {"Reservoir": jr.Reservoir(), "Reservoir per label": jr.Reservoir(per="label"), "Best": jr.Best("reward")}


class Pool(Buffer):
    def __init__(self, folder, *, prepare=None, **options):
        super().__init__(folder, **options)
        self.ids = np.sort(self.it.ids())[[3, 0, 19, 7]]
        if prepare is not None:
            prepare(self)


class Ungated(Buffer):
    """A first `exclude` that is cut short may have taken the memory for its gates, which `nbytes` shows."""

    def observe(self):
        seen = super().observe()
        del seen["stats"]["nbytes"]
        return seen


def with_exclusions(s):
    s.it.exclude(s.ids)


def with_version(s):
    with_exclusions(s)
    s.it.advance(5)


def with_half(s):
    s.reader, other = s.it.split(0.3, seed=0)
    other.close()


def with_pickled_half(s):
    with_half(s)
    s.handle = pickle.dumps(s.reader)


def with_room(s):
    s.it.extend(steps(0, 12))
    s.it.sample(6)


def split(source):
    for half in source.split(0.3, seed=0):
        half.close()


def gate_cases():
    for kind, sampler in GATED.items():
        on = functools.partial(on_buffer, sampler=sampler)
        yield on(f"the first exclude under {kind}", with_exclusions, Ungated)
        yield on(f"include under {kind}", lambda s: s.it.include(s.ids), views=WINDOWS, prepare=with_exclusions)
        yield on(f"advance under {kind}", lambda s: s.it.advance(9), expire=STALE, prepare=with_version)
        yield on(f"sample with uses under {kind}", lambda s: s.it.sample(8), expire=USES)
    on = functools.partial(on_buffer, sampler=jr.Prioritized(), expire=BOTH, prepare=with_version)
    yield on("a later exclude", lambda s: s.it.exclude([20, 21, 25]))
    yield on("the first advance", lambda s: s.it.advance(9), prepare=None)
    yield on("assign to the field of versions", assign)
    yield on("batches with uses in one sample", lambda s: s.it.sample((2, 3)), sampler=jr.Uniform(replace=False))
    yield on("views with gates", setting_views(WINDOWS))
    yield on("clear with gates", lambda s: s.it.clear())
    yield on("a new reader with gates", lambda s: s.it.reader().close())
    yield on("moments with gates", lambda s: s.it.moments("reward"))
    yield on("resize to less with gates", lambda s: s.it.resize(16), fields=FRAMES)
    yield on("resize to more with gates", lambda s: s.it.resize(40), sampler=jr.Fifo())


def queue_cases():
    for kind in ("Fifo", "episodes"):
        on = functools.partial(on_buffer, sampler=GATED[kind])
        yield on(f"sample under {kind}", lambda s: s.it.sample(6))
        yield on(f"views under {kind}", setting_views(WINDOWS))
        yield on(f"clear under {kind}", lambda s: s.it.clear())
    on = functools.partial(on_buffer, sampler=QUEUE, is_empty=True, prepare=with_room, storage="shared")
    yield on("sample of a queue that blocks", lambda s: s.it.sample(6))
    yield on("add to a queue that blocks", lambda s: s.it.add(step(12)))
    yield on("exclude from a queue that blocks", lambda s: s.it.exclude(np.arange(6, 12)))


def reader_cases():
    on = functools.partial(on_buffer, storage="shared", sampler=jr.Prioritized(), expire=BOTH)
    yield on("split", lambda s: split(s.it))
    yield on("a half's split", lambda s: split(s.reader), prepare=with_half)
    yield on("a half's sample", lambda s: s.reader.sample(6), prepare=with_half)
    yield on("unpickling a half", lambda s: pickle.loads(s.handle).close(), prepare=with_pickled_half)
    yield on("a reader's exclude", lambda s: s.reader.exclude(s.ids), prepare=with_reader)
    yield on("a reader's advance", lambda s: s.reader.advance(9), prepare=with_reader)


def pool_cases():
    for kind, keep in POOLS.items():
        on = functools.partial(on_buffer, subject=Pool, keep=keep, sampler=jr.Prioritized())
        yield on(f"first add under {kind}", lambda s: s.it.add(step(0)), subject=Buffer, is_empty=True)
        yield on(f"add under {kind}", lambda s: s.it.add(step(14), priority=[3.0, 4.0]))
        yield on(f"extend under {kind}", lambda s: s.it.extend(steps(14, 30)), storage="shared")
        yield on(f"sample under {kind}", lambda s: s.it.sample(6), expire=USES)
        yield on(f"assign under {kind}", assign)
        yield on(f"clear under {kind}", lambda s: s.it.clear())
    yield on("exclude from a pool", lambda s: s.it.exclude(s.it.ids()[:9]), prepare=with_exclusions)
    yield on("load_state_dict of a pool", lambda s: s.it.load_state_dict(s.state), prepare=with_state)


CASES = [*gate_cases(), *queue_cases(), *reader_cases(), *pool_cases()]
