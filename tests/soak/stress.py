"""Look for torn or mixed values while writers lap small rings, and are killed and replaced.

Every value follows from its step's id, so a batch can be checked with nothing but the ids where episodes were cut.
"""

import argparse
import collections
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

import jitreplay as jr
from jitreplay.buffer.calls import reader_of
from tests.soak import children

ENVS, RING, BATCH = 3, 96, 64
CREWS = ([0, 1], [2])  # the envs of each writer
LIFE = 4  # readers that take their turn between two kills, on average

# Episodes of 7, 1 and 15 steps take turns. The first terminates, and the others are truncated.
_PERIOD = 23
_STARTS, _STOPS = (np.repeat(times, [7, 1, 15]) for times in ([0, 7, 8], [6, 7, 22]))
_STACK, _WORDS = 3, 9
FRAMES = {"plain": jr.Frames(stack=_STACK), "packed": jr.Frames(stack=_STACK, compress=True)}

SAMPLERS = [
    jr.Uniform(),
    jr.Uniform(replace=False),
    jr.Prioritized(),
    jr.Prioritized(replace=False, normalize="buffer"),
    jr.Ranked(),
    jr.Epochs(),
]


def distance(achieved: Any, desired: Any) -> Any:
    return desired - achieved


VIEWS = [
    [],
    [jr.NStep(3, 0.5)],
    [jr.Sequence(4, edges="skip", stride=2, burn_in=2, first_only=("state",))],
    [jr.Sequence(5, edges="pad", stride=3, burn_in=1), jr.NStep(2, 0.5)],
    [jr.Sequence(4, edges="cross", stride=2, burn_in=2)],
    [jr.Hindsight(distance, terminated_fn=None)],
    [jr.Hindsight(distance, terminated_fn=None, strategy="final"), jr.NStep(3, 0.5)],
    [jr.Hindsight(distance, terminated_fn=None, strategy="episode"), jr.Sequence(3, edges="pad")],
]


def _wide(values: Any) -> Any:
    return np.broadcast_to(values[..., None], (*values.shape, _WORDS))


def steps(ids: Any, frames: bool) -> dict[str, Any]:
    """The values of the steps with these ids."""
    phase = ids // ENVS % _PERIOD
    values = {"k": ids, "next_k": ids, "state": ids, "wide": _wide(ids)}
    values |= {"achieved_goal": ids - ENVS, "next_achieved_goal": ids, "desired_goal": -ids}
    values |= {"reward": ids.astype(np.float64), "terminated": phase == 6, "truncated": (phase == 7) | (phase == 22)}
    if frames:
        stack = _wide(ids[..., None] + ENVS * np.arange(_STACK + 1))
        values |= dict.fromkeys(FRAMES, stack[..., :-1, :]) | {f"next_{name}": stack[..., 1:, :] for name in FRAMES}
    return values


def new_buffer(frames: bool, ring: int = RING, **options: Any) -> jr.ReplayBuffer:
    """A buffer that holds each env's first steps."""
    fields = {"reward": jr.Field((), "float64")} | (FRAMES if frames else {})
    options = {"storage": jr.Shared(), "sampler": jr.Prioritized(), "output": "numpy", "seed": 0} | options
    buffer = jr.ReplayBuffer(ring * ENVS, fields, num_envs=ENVS, **options)
    buffer.extend(steps(np.arange(ring * ENVS).reshape(ring, ENVS), frames))
    return buffer


def forget_rare_shapes(reader: Any) -> None:
    """Free the plans that are kept for redrawn rows and for `get`. They are bounded, but fill too slowly for a soak."""
    reader_of(reader).planner.host_pools.clear()
    reader_of(reader).getters.clear()


def new_readers(buffer: jr.ReplayBuffer) -> list[jr.BufferReader]:
    return [buffer.reader(sampler=sampler, views=views, seed=0) for sampler in SAMPLERS for views in VIEWS]


def act(writer: jr.BufferWriter, ids: Any, parent: int) -> None:
    """Write from these ids on, by turns one step and many, for as long as the parent lives."""
    frames = "plain" in writer.fields
    os.nice(5)  # the checks need the processor more
    while os.getppid() == parent:
        writer.add(steps(ids, frames), priority=1 + ids % 5)
        writer.extend(steps(ids + ENVS * np.arange(1, 32)[:, None], frames))
        ids = ids + 32 * ENVS


def held_ends(buffer: Any) -> tuple[Any, Any]:
    """Each env's oldest and newest id."""
    ids = buffer.ids()
    firsts = np.flatnonzero(np.diff(ids % ENVS, prepend=-1))
    return ids[firsts], ids[np.append(firsts[1:], 0) - 1]


class Actors:
    """Forked writers, and the steps at which each took over."""

    def __init__(self, buffer: jr.ReplayBuffer, act: Any = act) -> None:
        self._buffer, self._act = buffer, act
        self._processes: dict[int, Any] = {}
        self._cuts = [[-ENVS + env] for env in range(ENVS)]
        self.start()

    def start(self) -> None:
        for crew in range(len(CREWS)):
            self._start(crew)

    def _start(self, crew: int) -> None:
        newest = held_ends(self._buffer)[1][CREWS[crew]]
        reach = self._buffer.capacity + _PERIOD * ENVS  # no held step's episode began before this
        for env, step in zip(CREWS[crew], newest.tolist(), strict=True):
            self._cuts[env][1:] = [*(cut for cut in self._cuts[env][1:] if cut >= step - reach), step]
        self._processes[crew] = children.start(self._act, self._buffer.writer(CREWS[crew]), newest + ENVS, os.getpid())

    def _kill(self, crew: int) -> None:
        children.kill(self._processes.pop(crew))

    def replace(self, crew: int) -> None:
        self._kill(crew)
        self._start(crew)

    def close(self) -> None:
        for crew in list(self._processes):
            self._kill(crew)

    def episodes(self, ids: Any) -> tuple[Any, Any]:
        """The first and the last id of each step's episode."""
        phase = ids // ENVS % _PERIOD
        start, stop = ids + (_STARTS[phase] - phase) * ENVS, ids + (_STOPS[phase] - phase) * ENVS
        for env, known in enumerate(self._cuts):
            cuts, here = np.array([*known, 2**62]), ids % ENVS == env
            after = np.searchsorted(cuts, ids[here])
            start[here], stop[here] = (
                np.maximum(start[here], cuts[after - 1] + ENVS),
                np.minimum(stop[here], cuts[after]),
            )
        return start, stop


def faults(batch: jr.Batch, views: Any, actors: Actors, oldest: Any, newest: Any) -> Iterator[tuple[str, Any]]:
    """For each check, its name and where it fails. `newest` is from before the sample, and `oldest` from after it."""
    by_kind = {type(view): view for view in views}
    window, nstep, hindsight = (by_kind.get(kind) for kind in (jr.Sequence, jr.NStep, jr.Hindsight))
    shown = batch.step_ids if window else batch.ids
    real, at = shown >= 0, np.maximum(shown, 0)
    start, stop = actors.episodes(at)
    horizon = nstep.n if nstep else 1

    # A return or a final goal may stop short of the episode's end only at what was then the newest step.
    last, furthest = batch.next_k if nstep else at, np.minimum(stop, at + (horizon - 1) * ENVS)
    least = np.maximum(at, np.minimum(furthest, newest[at % ENVS]))
    yield "last step", real & ((last < least) | (last > furthest) | ((last - at) % ENVS != 0))
    first = steps(at, "plain" in batch)
    final = steps(last, "plain" in batch) if nstep else first
    expected = {name: (final if name.startswith(("next_", "t")) else first)[name] for name in first}

    chain = at[..., None] + ENVS * np.arange(horizon)
    rewards = chain
    if hindsight:
        goal, chosen = batch.desired_goal, (batch.relabelled[:, None] if window else batch.relabelled) & real
        least = {"future": at, "episode": start, "final": np.maximum(at, np.minimum(stop, newest[at % ENVS]))}
        yield "goal", chosen & ((goal < least[hindsight.strategy]) | (goal > stop) | ((goal - at) % ENVS != 0))
        expected["desired_goal"] = np.where(chosen, goal, -at)
        rewards = np.where(chosen[..., None], goal[..., None] - chain, chain)
    summed = chain <= last[..., None]
    expected["reward"] = (rewards * summed * 0.5 ** np.arange(horizon)).sum(-1)
    if nstep:
        expected["discount"] = 0.5 ** summed.sum(-1) * ~final["terminated"]

    if window:
        yield from _window_faults(batch, window, actors, oldest)
        expected |= {"mask": real} | ({"is_first": at == start} if window.edges == "cross" else {})
        for name in window.first_only:
            del expected[name]
            yield name, batch[name] != shown[np.arange(len(shown)), real.argmax(1)]
    padding = np.nonzero(~real)
    for name, values in expected.items():
        wrong = batch[name] != values
        wrong[padding] = batch[name][padding] != 0
        yield name, wrong


def _window_faults(batch: jr.Batch, window: jr.Sequence, actors: Actors, oldest: Any) -> Iterator[tuple[str, Any]]:
    ids, real = batch.ids[:, None], batch.step_ids >= 0
    places = ids + ENVS * np.arange(-window.burn_in, window.length)
    start, stop = (ids % ENVS, 2**62) if window.edges == "cross" else actors.episodes(ids)
    inside = (start <= places) & (places <= stop)
    yield "step ids", real & ((batch.step_ids != places) | ~inside)
    yield "padding", ~real & inside & (places >= np.minimum(oldest[ids % ENVS], ids))
    yield "holes", (real[:, :-1] & ~real[:, 1:])[:, : window.burn_in]
    yield "stride", (ids - start) % (window.stride * ENVS) != 0
    if window.edges == "skip":
        yield "short window", places > stop


@contextlib.contextmanager
def _watching(counts: Any, redraw: bool) -> Iterator[None]:
    """Count the rows that readers draw again, or keep them from doing so."""
    replacements = jr.engine.redrawing._replacements

    def counted(*arguments: Any) -> Any:
        ids, masses = replacements(*arguments)
        counts["rows redrawn"] += len(ids)
        return ids, masses

    mend = jr.engine.reader.redraw if redraw else lambda reader, plan, block, edits: (plan, block)
    with patch.object(jr.engine.redrawing, "_replacements", counted), patch.object(jr.engine.reader, "redraw", mend):
        yield


def run(rows: int, frames: bool, redraw: bool) -> dict[str, int]:
    """Check at least `rows` steps or windows, with every reader, and go on until some were overwritten.

    With no redraw, stop at the first fault.
    """
    counts = collections.Counter(dict.fromkeys(("rows", "steps", "rows redrawn", "faulty rows", "kills"), 0))
    rng, many = np.random.default_rng(0), (min(2 + rows // 50_000, 24), BATCH)
    with new_buffer(frames) as buffer, _watching(counts, redraw):
        readers = new_readers(buffer)
        buffer.end_episode()  # the first writers would anyway, and this way they find its kernel loaded
        actors = Actors(buffer)
        try:
            for turn, reader in enumerate(itertools.cycle(readers), 1):
                if rng.integers(LIFE) == 0:
                    actors.replace(rng.integers(len(CREWS)))
                    counts["kills"] += 1
                for shape in (BATCH, many, many):
                    check_a_sample(reader, shape, buffer, actors, counts)
                is_enough = turn >= len(readers) and counts["rows"] >= rows and counts["rows redrawn"]
                if is_enough if redraw else counts["faulty rows"]:
                    break
        finally:
            actors.close()
        return {**counts, "laps": buffer.stats()["added"] // buffer.capacity}


def is_fair_refusal(error: Exception) -> bool:
    """Whether the reader was lapped time after time, or found too few windows in so small a ring."""
    return any(words in str(error) for words in ("times in a row", "can be drawn", "can serve"))


def check_a_sample(reader: jr.BufferReader, shape: Any, buffer: jr.ReplayBuffer, actors: Actors, counts: Any) -> None:
    newest = held_ends(buffer)[1]
    try:
        drawn = reader.sample(BATCH if isinstance(reader.sampler, jr.Epochs) else shape)
    except (RuntimeError, ValueError) as error:
        if not is_fair_refusal(error):
            raise
        counts["samples refused"] += 1
        return
    batch = drawn[np.ones(drawn.ids.shape, bool)]
    checks = [*faults(batch, reader.views, actors, held_ends(buffer)[0], newest)]
    checks += [("weight", ~((batch.weights > 0) & (batch.weights <= 1)))]
    checks += [("repeat", np.diff(np.sort(drawn.ids), prepend=-1) == 0)] * reader.sampler.distinct
    size = len(batch.ids)
    faulty = np.zeros(size, bool)
    for name, wrong in checks:
        if wrong.any():
            faulty |= wrong.reshape(size, -1).any(1)
            counts[f"wrong {name}"] += 1
    counts.update({"rows": size, "steps": int(batch.mask.sum()) if "mask" in batch else size})
    counts["faulty rows"] += int(faulty.sum())
    reader.update_priorities(batch.ids, 1.0 + batch.ids % 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e7, help="the sampled steps and windows to check")
    parser.add_argument("--no-redraw", action="store_true", help="switch the protection off, to see the check fail")
    options = parser.parse_args()
    halves = {"rows only": False, "with Frames": True}
    faulty = 0
    for name, frames in halves.items():
        counts = run(int(options.rows) // 2, frames, not options.no_redraw)
        print(f"{name}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}", flush=True)
        faulty += counts["faulty rows"]
    raise SystemExit(faulty > 0)


if __name__ == "__main__":
    main()
