"""Ordinary ways to make a call, each beside the fastest way, on the standard buffer under `Prioritized`.

The sample with a new size each time draws 200 to 311 rows.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, race
from benchmarks.report import figure, reporting
from benchmarks.workload import STEPS, Columns

ENVS = 8


class Group(NamedTuple):
    """Calls that may each take `limit` times as long as the base."""

    base_name: str
    base: Call
    limit: float
    calls: dict[str, Call]


def filled(envs: int | None = None, **options: Any) -> jr.ReplayBuffer:
    buffer = jr.ReplayBuffer(STEPS, num_envs=envs, sampler=jr.Prioritized(), seed=0, **options)
    data = workload.columns(STEPS // envs, envs) if envs else workload.columns(STEPS)
    buffer.extend(data | {"truncated": np.zeros_like(data["terminated"])} if "views" in options else data)
    return buffer


def tensors(values: Columns, requires_grad: bool = False) -> Columns:
    made = {name: torch.as_tensor(value) for name, value in values.items()}
    return {name: each.requires_grad_(requires_grad and each.is_floating_point()) for name, each in made.items()}


def adds(buffer: jr.ReplayBuffer) -> Iterator[Group]:
    step = dict(zip(workload.columns(1), workload.one_step(), strict=True))
    forms = {
        "one tensor": step | tensors({"action": step["action"]}),
        "tensors": tensors(step),
        "tensors that require a gradient": tensors(step, requires_grad=True),
        "lists": {name: np.asarray(value).tolist() for name, value in step.items()},
    }
    plain = partial(buffer.add, **step)
    yield Group("add with numpy", plain, 3, {how: partial(buffer.add, **values) for how, values in forms.items()})
    yield Group("add with numpy", plain, 1, {"`len`": partial(len, buffer)})

    several, steps = filled(ENVS), workload.columns(ENVS)
    calls = {
        "`where=`": partial(several.add, where=np.arange(ENVS) > 0, **steps),
        "`envs=`": partial(several.add, envs=np.arange(ENVS)[::-1].copy(), **steps),
        "tensors": partial(several.add, **tensors(steps)),
        "`extend` of 8": partial(buffer.extend, **steps),
    }
    yield Group("8-env add", partial(several.add, **steps), 3, calls)


def reads(buffer: jr.ReplayBuffer) -> Iterator[Group]:
    ids, rewards, sample = buffer.sample(32).ids, np.ones(32, np.float32), partial(buffer.sample, 32)
    calls = {"`get`": partial(buffer.get, ids), "`assign`": partial(buffer.assign, ids, reward=rewards)}
    yield Group("sample of 32", sample, 3, calls)
    calls = {"a numpy float": partial(sample, beta=np.float32(0.5))}
    yield Group("sample of 32 with beta", partial(sample, beta=0.5), 1.5, calls)

    sizes = itertools.cycle(np.random.default_rng(0).integers(200, 312, 997).tolist())
    mix = jr.mix({"first": (buffer, 0.5), "second": (filled(), 0.5)})
    calls = {"a new size each time": lambda: buffer.sample(next(sizes)), "a mix of two": partial(mix.sample, 256)}
    yield Group("sample of 256", partial(buffer.sample, 256), 3, calls)


def updates(buffer: jr.ReplayBuffer) -> Iterator[Group]:
    update, errors = partial(buffer.update_priorities, buffer.sample(32).ids), torch.rand(32) + 0.01
    forms = {
        "numpy": errors.numpy(),
        "float64": errors.double(),
        "bfloat16": errors.bfloat16(),
        "a strided tensor": errors.repeat_interleave(2)[::2],
    }
    calls = {name: partial(update, each) for name, each in forms.items()}
    yield Group("update of 32", partial(update, errors), 1.5, calls)


def annealing() -> Iterator[Group]:
    buffer = filled(views=[jr.NStep(3, 0.99)])
    schedule = itertools.cycle((3 + step % 8, 0.97 + step * 1e-6) for step in range(20_000))

    def anneal() -> None:
        buffer.views = [jr.NStep(*next(schedule))]

    yield Group("sample of 32 under NStep", partial(buffer.sample, 32), 5, {"a new n and gamma": anneal})


def main() -> None:
    rows = []
    with reporting() as report:
        for group in itertools.chain(adds(filled()), reads(filled()), updates(filled()), annealing()):
            times = race({None: group.base, **group.calls})
            ratios = {
                f"{name} {figure(times[name])}:": report.at_most(
                    f"{group.base_name}: {name}", times[name] / times[None], group.limit
                )
                for name in group.calls
            }
            rows.append([group.base_name, times[None], f"≤ {group.limit:g}×", report.listed(ratios)])
        report.table(["call", "µs", "target", "other forms: their µs, and ratio"], rows)


if __name__ == "__main__":
    main()
