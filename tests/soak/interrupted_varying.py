"""The sweep's cases for values that vary in length, `Offsets` and `CustomView`."""

import functools
from dataclasses import dataclass

import numpy as np

import jitreplay as jr
from tests.soak.interrupted_calls import ENVS, FRAMES, WINDOWS, Buffer, on_buffer, setting_views, steps, with_state
from tests.soak.interrupted_choosing import Ungated

FIELDS = {"tokens": jr.Ragged("int32", max_length=10**5), "text": jr.Text(max_length=16)}
CHUNKS = [jr.Offsets({"obs": [-1, 0], "label": range(3)}, edges="repeat", drop_last=1)]


def varying_steps(start, stop, scale=1):
    times = [[time + env for env in range(ENVS)] for time in range(start, stop)]
    tokens = [[np.arange(time % 4 * scale) + time for time in row] for row in times]
    return steps(start, stop) | {"tokens": tokens, "text": [["🙂" * (time % 3) for time in row] for row in times]}


class Varying(Buffer):
    steps = staticmethod(varying_steps)

    def __init__(self, folder, **options):
        super().__init__(folder, fields=FIELDS, **options)


class Growing(Varying, Ungated):
    """A write that is cut short may have taken the memory for its values, which `nbytes` shows."""


@dataclass(frozen=True)
class Goals(jr.CustomView):
    reads = ("reward",)

    def choose(self, drawn, rng):
        return {"goal": np.where(rng.random(len(drawn.ids)) < 0.5, drawn.at(drawn.after), drawn.random())}

    def compute(self, rows, chosen):
        return {"goal": chosen["goal"]["reward"]}


def with_long_values(s):
    s.it.extend(varying_steps(14, 26, scale=3000))


def with_new_values(s):
    s.ids = np.sort(s.it.ids())[[3, 0, 19]]
    held = s.it.get(s.ids)
    s.tokens = jr.RaggedArray(held.tokens.values + 1, held.tokens.lengths)
    s.text = [text.replace("🙂", "four") for text in held.text]


def assign(s):
    s.it.assign(s.ids, reward=np.arange(3.0), tokens=s.tokens, text=s.text)


def ragged_cases():
    step, few, long = Varying.step(14), varying_steps(14, 19), varying_steps(14, 17, scale=3000)
    kinds = {"on heap": {}, "on shared": {"storage": "shared"}, "under Best": {"keep": jr.Best("reward")}}
    for kind, options in kinds.items():
        on = functools.partial(on_buffer, subject=Varying, **options)
        yield on(f"ragged first add {kind}", lambda s: s.it.add(step), is_empty=True)
        yield on(f"ragged add {kind}", lambda s: s.it.add(step))
        yield on(f"ragged extend that grows {kind}", lambda s: s.it.extend(long), subject=Growing)
        yield on(f"ragged assign {kind}", assign, prepare=with_new_values)
        yield on(f"ragged clear {kind}", lambda s: s.it.clear())
    on = functools.partial(on_buffer, subject=Varying)
    yield on("ragged extend on mapped", lambda s: s.it.extend(long), subject=Growing, storage="mapped")
    yield on("ragged extend that frees", lambda s: s.it.extend(few), prepare=with_long_values)
    yield on("ragged sample", lambda s: s.it.sample(6), views=WINDOWS, sampler=jr.Prioritized())
    yield on("ragged resize", lambda s: s.it.resize(16))
    yield on("ragged load_state_dict", lambda s: s.it.load_state_dict(s.state), prepare=with_state)


def view_cases():
    for kind, views in {"Offsets": CHUNKS, "a CustomView": [Goals()]}.items():
        on = functools.partial(on_buffer, sampler=jr.Prioritized(), fields=FRAMES)
        yield on(f"sample with {kind}", lambda s: s.it.sample(6), views=views)
        yield on(f"views with {kind}", setting_views(views))


CASES = [*ragged_cases(), *view_cases()]
