"""The stress test with ragged fields and `Offsets`. A value and its length both follow from the step's id."""

import argparse
import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

import jitreplay as jr
from tests.soak import stress
from tests.soak.stress import BATCH, CREWS, ENVS, RING

FIELDS = {"tokens": jr.Ragged("int64", max_length=2000, count=2), "text": jr.Text(max_length=100)}
_NAMED = ("k", "wide", "plain", "packed", "tokens", "text")
_VIEWS = [
    [],
    [jr.Sequence(3, edges="pad", burn_in=1)],
    [jr.Offsets(dict.fromkeys(_NAMED, range(-2, 3)), edges="repeat", drop_last=1)],
    [jr.Offsets(dict.fromkeys(_NAMED, (3, -3, 0)), edges="zero"), jr.NStep(2, 0.5)],
    [jr.Offsets(dict.fromkeys(_NAMED, (-2, 1)), edges="skip")],
]


def tokens(numbers: Any) -> jr.RaggedArray:
    """By spells they are short and long, so that their memory grows and shrinks. A negative number has none."""
    numbers = np.asarray(numbers)[..., None]
    longest = np.array([4, 60, 1, 2000, 16])[numbers // 1000 % 5]
    lengths = (numbers * [7, 11] + [0, 1]) % longest * (numbers >= 0)
    flat = lengths.ravel()
    firsts = (numbers * 4096 + [0, 2048]).ravel() - (flat.cumsum() - flat)
    return jr.RaggedArray(np.repeat(firsts, flat) + np.arange(flat.sum()), lengths)


def texts(numbers: Any) -> Any:
    if np.ndim(numbers):
        return [texts(number) for number in numbers]
    return f"{numbers}\0🙂" * int(numbers % 4) if numbers >= 0 else ""


def varying_steps(numbers: Any) -> dict[str, Any]:
    return {"tokens": tokens(numbers), "text": texts(numbers)}


def varying_faults(batch: jr.Batch, numbers: Any) -> Iterator[str]:
    got, expected = batch.tokens, tokens(numbers)
    if not (np.array_equal(got.lengths, expected.lengths) and np.array_equal(got.values, expected.values)):
        yield "tokens"
    if batch.text != texts(numbers):
        yield "text"


def steps(ids: Any, is_varying: bool) -> dict[str, Any]:
    return stress.steps(ids, frames=True) | (varying_steps(ids) if is_varying else {})


def act(writer: jr.BufferWriter, ids: Any, parent: int) -> None:
    is_varying = "tokens" in writer.fields
    os.nice(5)  # the checks need the processor more
    while os.getppid() == parent:
        writer.add(steps(ids, is_varying))
        writer.extend(steps(ids + ENVS * np.arange(1, 32)[:, None], is_varying))
        ids = ids + 32 * ENVS


def _without_varying(view: Any) -> Any:
    if not isinstance(view, jr.Offsets):
        return view
    fields = {path: offsets for path, offsets in view.fields if path[0] not in FIELDS}
    return jr.Offsets(fields, edges=view.edges, drop_last=view.drop_last)


class Contest:
    """One buffer and its readers. Without ragged fields, their samples take the compiled path."""

    def __init__(self, is_varying: bool, random: Random, folder: Any = None) -> None:
        self._is_varying, self._random, self._resources = is_varying, random, contextlib.ExitStack()
        keep, fields = self._resources.enter_context, stress.FRAMES | (FIELDS if is_varying else {})
        storage = jr.Shared(folder)
        self._buffer = keep(jr.ReplayBuffer(RING * ENVS, fields, num_envs=ENVS, storage=storage, output="numpy"))
        self._buffer.extend(steps(np.arange(RING * ENVS).reshape(RING, ENVS), is_varying))
        self._buffer.end_episode()
        sets = _VIEWS if is_varying else [list(map(_without_varying, views)) for views in _VIEWS[2:]]
        pairs = itertools.product(stress.SAMPLERS, sets)
        readers = [keep(self._buffer.reader(sampler=sampler, views=views, seed=0)) for sampler, views in pairs]
        random.shuffle(readers)
        self._readers = itertools.cycle(readers)
        self._actors = keep(contextlib.closing(stress.Actors(self._buffer, act)))
        self._actors.close()

    def close(self) -> None:
        self._resources.close()

    def play(self, counts: Counter[str]) -> None:
        """`counts` gets the rows, and each kind of fault under a name that starts with "wrong"."""
        self._actors.start()
        for reader in itertools.islice(self._readers, 4):
            for _ in range(4):
                self._sample(reader, counts)
            if self._random.random() < 0.5:
                self._actors.replace(self._random.randrange(len(CREWS)))
                counts["kills"] += 1
            stress.forget_rare_shapes(reader)
        self._actors.close()
        counts["kills"] += len(CREWS)
        held = self._buffer.get(self._buffer.ids())
        counts.update(f"wrong {name} after a kill" for name in self._value_faults(held, held.ids))

    def _sample(self, reader: jr.BufferReader, counts: Counter[str]) -> None:
        try:
            batch = reader.sample(BATCH)
        except (RuntimeError, ValueError) as error:
            if not stress.is_fair_refusal(error):
                raise
            counts["samples refused"] += 1
            return
        counts["rows"] += len(batch.ids)
        counts.update(f"wrong {name} under {reader.views}" for name in self._faults(batch, reader.views))

    def _faults(self, batch: jr.Batch, views: Any) -> Iterator[str]:
        view = next((view for view in views if isinstance(view, jr.Offsets)), None)
        if view is None:
            yield from self._value_faults(batch, batch.step_ids if views else batch.ids)
            return
        valid = batch.valid["k"]
        yield from self._value_faults(batch, np.where(valid, batch.k, -1) if view.edges == "zero" else batch.k)
        ids, oldest = batch.ids[:, None], stress.held_ends(self._buffer)[0][batch.ids % ENVS, None]
        places, (start, stop) = ids + ENVS * np.array(view.fields[0][1]), self._actors.episodes(ids)
        inside = (start <= places) & (places <= stop)
        checks = {
            "place": valid & (~inside | (batch.k != places)),
            "padding": ~valid & (inside & (places >= np.minimum(oldest, ids)) | (view.edges == "skip")),
            "last steps": ids + ENVS * view.drop_last > stop,
            "valid": np.array([(mask != valid).any() for mask in batch.valid.values()]),
            "field without offsets": batch.state != batch.ids,
        }
        if view.edges == "repeat":
            first = np.where(valid, batch.k, ids).min(1, keepdims=True)  # the offsets have no gaps
            checks["repeat"] = ~valid & (batch.k != np.where(places > ids, stop, first))
        yield from (name for name, wrong in checks.items() if wrong.any())

    def _value_faults(self, batch: jr.Batch, shown: Any) -> Iterator[str]:
        """`shown` has the id of the step that each place must show, or -1 for padding."""
        expected = stress.steps(shown, frames=True)
        for name in _NAMED[:4]:
            if (batch[name] != expected[name])[shown >= 0].any() or batch[name][shown < 0].any():
                yield name
        if self._is_varying:
            yield from varying_faults(batch, shown)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e6, help="the sampled rows to check, of each kind of buffer")
    rows, is_faulty = parser.parse_args().rows, False
    for name, is_varying in {"Offsets": False, "with ragged fields": True}.items():
        counts: Counter[str] = Counter()
        with contextlib.closing(Contest(is_varying, Random(0))) as contest:
            while counts["rows"] < rows:
                contest.play(counts)
        print(f"{name}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}", flush=True)
        is_faulty |= any(what.startswith("wrong") for what in counts)
    raise SystemExit(is_faulty)


if __name__ == "__main__":
    main()
