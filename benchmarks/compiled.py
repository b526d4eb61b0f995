"""A loop of add, sample and update that is compiled whole: ours by Numba, and Flashbax's under `lax.scan`.

A loop has 1,000 steps, each with a sample of 32. Flashbax counts with the faster of two of JAX's generators.
"""

import contextlib
from collections import namedtuple
from functools import partial
from typing import Any

import numba

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import WAY, Call, best_ways, race
from benchmarks.report import US, Cell, Report, reporting
from benchmarks.workload import ALPHA, BETA, EPS, Columns, sized

BATCH, LOOP = 32, sized(1000, 10)  # rows in a sample, and steps in one call of a loop
TARGETS = {f"uniform {BATCH}": 6, f"prioritized {BATCH}": 10}
GENERATORS = ("threefry2x32", "unsafe_rbg")  # JAX's default, and a cheaper one

Step = namedtuple("Step", "obs action reward next_obs terminated")


@numba.njit
def train(handle: Any, new: Step, batch: Any, prioritized: bool) -> None:
    """The batch's weighted rewards stand in for its errors."""
    for t in range(len(new.obs)):
        handle.add(Step(new.obs[t], new.action[t], new.reward[t], new.next_obs[t], new.terminated[t]))
        handle.sample(batch)
        if prioritized:
            handle.update_priorities(batch.ids, batch.reward * batch.weights)


def our_loop(data: Columns, prioritized: bool, stack: contextlib.ExitStack) -> Call:
    sampler = jr.Prioritized(ALPHA, BETA, EPS) if prioritized else jr.Uniform()
    buffer = jr.ReplayBuffer(len(data["obs"]), sampler=sampler, seed=0)
    buffer.extend(data)
    handle = stack.enter_context(buffer.compiled())
    return partial(train, handle, Step(**workload.columns(LOOP)), handle.new_batch(BATCH), prioritized)


def flashbax_loop(data: Columns, prioritized: bool, generator: str) -> Call:
    """The state is donated. Each batch is carried to the next step, or XLA would leave its gather out.

    Errors that don't depend on the weights would have XLA copy the whole tree at each step, which is many times slower.
    """
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    import flashbax

    make = flashbax.make_item_buffer
    if prioritized:
        make = partial(flashbax.make_prioritised_item_buffer, priority_exponent=ALPHA)
    buffer = make(len(data["obs"]), 1, BATCH, add_sequences=True)

    def draw(state: Any, key: Any) -> tuple[Any, Any]:
        batch = buffer.sample(state, key)
        if not prioritized:
            return state, batch.experience
        weights = jax.numpy.where(batch.probabilities > 0, batch.probabilities**-BETA, 0)
        weights /= weights.max()
        state = buffer.set_priorities(state, batch.indices, abs(batch.experience["reward"] * weights) + EPS)
        return state, (batch.experience, weights)

    @partial(jax.jit, donate_argnums=0)
    def scan(carried: Any, new: Columns) -> Any:
        def step(carry: Any, given: Any) -> Any:
            return draw(buffer.add(carry[0], given[0]), given[1]), None

        keys = jax.random.split(carried[1], LOOP + 1)
        return jax.lax.scan(step, carried[0], (new, keys[1:]))[0], keys[0]

    state = buffer.add(buffer.init({name: jax.numpy.asarray(column[0]) for name, column in data.items()}), data)
    key, new = jax.random.key(0, impl=generator), jax.device_put(workload.columns(LOOP, 1))
    carried = jax.jit(draw, donate_argnums=0)(state, key), key

    def call() -> None:
        nonlocal carried
        carried = jax.block_until_ready(scan(carried, new))

    return call


def measure(report: Report, data: Columns, prioritized: bool) -> Cell:
    with contextlib.ExitStack() as stack:
        peers = {f"Flashbax{WAY}{name}": partial(flashbax_loop, data, prioritized, name) for name in GENERATORS}
        times = best_ways(race(report.build({US: partial(our_loop, data, prioritized, stack), **peers})))
    label = f"{'prioritized' if prioritized else 'uniform'} {BATCH}"
    return Cell(label, {name: time / LOOP for name, time in times.items()})


def show(report: Report, cells: list[Cell]) -> None:
    rows = [[name, *(cell.times[name] for cell in cells)] for name in cells[0].times]
    rows.append(["speed-up", *(report.judge(cell, TARGETS[cell.label]) for cell in cells)])
    report.table(["µs per step of a compiled loop", *(cell.label for cell in cells)], rows)


def main() -> None:
    data = workload.columns(workload.STEPS)
    with reporting("flashbax", "jax") as report:
        show(report, [measure(report, data, prioritized) for prioritized in (False, True)])


if __name__ == "__main__":
    main()
