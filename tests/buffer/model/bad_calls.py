"""Calls that must be refused and change nothing, by name."""

import math

import numpy as np

import jitreplay as jr
from tests.buffer.model.comparing import arrange
from tests.buffer.model.options import Uneven
from tests.buffer.model.varying import as_given
from tests.buffer.model.world import reward_fn
from tests.naive import stack
from tests.naive.varying import Varying, map_varying


def plain_bad_calls(machine):
    buffer, model, world = machine.buffer, machine.model, machine.world
    lead, held = machine.lead(machine.envs), list(model.held())
    row = arrange([world.step(None) for _ in machine.envs], lead)
    step, steps, other = as_given(row), as_given(stack([row] * 3)), world.step(None)
    last_is_bad = np.ones((3, *lead))
    last_is_bad.flat[-1] = -0.5
    unissued = model.store.unissued()
    gone = machine.random.choice([-1, *(id_ for id_ in model.store.issued() if id_ not in held)])
    sevens, flag = [7.0] * len(held), world.ends.terminated

    def set_views(*views):
        buffer.views = views

    calls = {
        "an unknown field": lambda: buffer.add(step, rewrad=step["reward"]),
        "a missing field": lambda: buffer.add({name: step[name] for name in step if name != "cost"}),
        "a wrong shape": lambda: buffer.add(step | {"cost": np.ones((*lead, 5))}),
        "a fraction in an integer field": lambda: buffer.add(step | {"action": np.full(lead, 0.5)}),
        "a bad last row": lambda: buffer.extend(steps | {"action": last_is_bad}),
        "a negative priority": lambda: buffer.add(step, priority=-1),
        "a negative last priority": lambda: buffer.extend(steps, priority=last_is_bad),
        "a mask as envs": lambda: buffer.add(step, envs=[True] * len(machine.envs)),
        "an env that isn't there": lambda: buffer.end_episode([0, len(machine.envs)]),
        "a NaN error": lambda: buffer.update_priorities([gone, *held], [*sevens, math.nan]),
        "too few errors": lambda: buffer.update_priorities([*held, gone, gone, gone], [*sevens, 7, 7]),
        "an id never issued": lambda: buffer.update_priorities([gone, *held, unissued], [*sevens, 7, 7]),
        "getting a step that is gone": lambda: buffer.get([*held, gone]),
        "assigning a flag": lambda: buffer.assign((held or [gone])[0], {"cost": 9, flag: True}),
        "a negative beta": lambda: buffer.sample(1, beta=-1),
        "a window longer than a ring": lambda: set_views(jr.Sequence(model.store.env_capacity, edges="pad", burn_in=1)),
        "first_only of a rewritten field": lambda: set_views(
            jr.Sequence(1, edges="pad", first_only=("next_obs",)), jr.NStep(2, gamma=0.5)
        ),
    }
    if held:
        calls["assigning a bad value"] = lambda: buffer.assign(held[0], cost=9, action=0.5)
    if world.frames:
        calls["assigning frames"] = lambda: buffer.assign((held or [gone])[0], cost=9, obs=other["obs"])
    if world.speaker:
        calls |= bad_varying_calls(machine, stack([row] * 3))
    if not world.goals:
        calls["hindsight with no goals"] = lambda: set_views(jr.Hindsight(reward_fn, terminated_fn=None))
    return calls


def bad_varying_calls(machine, steps):
    buffer, longest = machine.buffer, machine.world.speaker.longest

    def extend_with_last(name, value):
        column = steps[name].copy()
        column.flat[-1] = Varying(value)
        buffer.extend(as_given(steps | {name: column}))

    calls = {
        "a last value that is too long": lambda: extend_with_last("tokens", np.ones(longest + 1, np.uint8)),
        "a last text of too many bytes": lambda: extend_with_last("prompt", "a" * (longest - 3) + "🙂"),
        "a lone surrogate": lambda: extend_with_last("prompt", "\ud800"),
        "a fraction among tokens": lambda: extend_with_last("tokens", np.array([1, 0.5])),
    }
    for id_, step in list(machine.model.held().items())[-1:]:
        other = as_given(map_varying(lambda text: "" if text else "a", step.values["prompt"]))
        calls["assigning another length"] = lambda id_=id_, other=other: buffer.assign(id_, cost=9, prompt=other)
    return calls


def bad_reading_calls(learner):
    """Of a buffer or of a further reader."""
    real, model = learner.real, learner.model
    held, unissued = list(model.held()), model.store.unissued()
    calls = {
        "excluding an id never issued": lambda: real.exclude([*held, unissued]),
        "including an id never issued": lambda: real.include([*held, unissued]),
        "excluding a fraction": lambda: real.exclude([*held, 0.5]),
        "a NaN version": lambda: real.advance(math.nan),
        "an infinite version": lambda: real.advance(math.inf),
        "holding out nothing": lambda: real.split(0),
        "holding out everything": lambda: real.split(1),
        "getting a field that isn't there": lambda: real.get(held, fields=["cost", "rewrad"]),
        "the moments of a field that isn't there": lambda: real.moments("rewrad"),
        "a negative count of newest steps": lambda: real.newest(-1, 0),
        "the newest of an env that isn't there": lambda: real.newest(1, model.store.num_envs),
    }
    if not model.version_field:
        calls["a version with no field"] = lambda: real.advance(10**6)
    elif model.version is not None:
        calls["a version that falls"] = lambda: real.advance(model.version - 0.5)
    if not learner.has_rings:
        calls |= {
            "a split of a pool": lambda: real.split(0.5),
            "the newest of a pool": lambda: real.newest(1, 0),
            "the episodes of a pool": real.episodes,
            "an episode of a pool": lambda: real.episode(0),
            "the grid of a pool": lambda: real.ids(grid=True),
            "windows in a pool": lambda: setattr(real, "views", [jr.Sequence(1, edges="pad")]),
            "returns in a pool": lambda: setattr(real, "views", [jr.NStep(2, 0.5)]),
        }
    return calls


def bad_buffer_calls(machine):
    buffer, model, keep = machine.buffer, machine.model, machine.keep
    held, lead = list(model.held()), machine.lead(machine.envs)
    steps = as_given(stack([arrange([machine.world.step(None) for _ in machine.envs], lead)] * 2))
    calls = {
        "no capacity": lambda: buffer.resize(0),
        "expiry by a field that isn't there": lambda: buffer.reader(expire=jr.Expire(field="bron")),
        "expiry by a nest": lambda: buffer.reader(expire=jr.Expire(field="state")),
        "a further reader that blocks": lambda: buffer.reader(sampler=jr.Fifo(block=True, timeout=0)),
        "assigning too few values": lambda: buffer.assign([*held, -1, -1, -1], cost=9, born=[0, 0]),
    }
    if (view := model.view("Sequence")) and view.burn_in + view.length > 1:
        calls["a ring shorter than a window"] = lambda: buffer.resize(len(machine.envs))
    if model.blocks:
        calls["a reader of a queue that blocks"] = buffer.reader
    for name in {model.version_field, getattr(keep, "field", None)} - {None}:
        nans = np.ones((2, *lead))
        nans.flat[-1] = math.nan
        calls[f"adding NaN as {name}"] = lambda column={name: nans}: buffer.extend(steps | column)
        if held:
            calls[f"assigning NaN to {name}"] = lambda name=name: buffer.assign(held, {"action": 9, name: math.nan})
    if keep:
        calls["resizing a pool"] = lambda: buffer.resize(2 * model.store.capacity)
        for sampler in (jr.Ranked(), Uneven(), jr.Fifo(), jr.Uniform(over="episodes")):
            calls[f"{sampler} in a pool"] = lambda sampler=sampler: buffer.reader(sampler=sampler)
    if getattr(keep, "per", None) and held:
        calls["assigning a label"] = lambda: buffer.assign(held, cost=9, label=1)
    return calls
