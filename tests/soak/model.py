"""The model test's world and naive buffer, with more fields, with coverage, and with nothing that grows."""

from collections import Counter
from random import Random
from typing import Any

import numpy as np

import jitreplay as jr
from tests import naive
from tests.buffer import test_model


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    naive.map_nests(found.append, nest)
    return found


class World(test_model.World):
    """Steps also have a wide field and, with `Frames`, a second stack that is compressed if the first is not."""

    def __init__(self, random: Random, *, everything: bool) -> None:
        super().__init__(random, needs_goals=everything)
        if everything:
            self.goals, self.frames, self.has_discount, self.ends = "nested", "compressed", True, jr.Ends()
            self.frame_shape, self.depth, self.axis, self.pixel_type = (1, 20, 20), 4, 0, np.uint8
            self.noise, self.end_chance = 0.05, 0.05
        elif random.random() < 0.2:
            self.frame_shape, self.depth, self.axis = random.choice([((1, 84, 84), 4, 0), ((41, 43, 1), 4, 2)])
            self.pixel_type = np.uint8
        self.step_bytes = sum(leaf.nbytes for leaf in leaves(self.step(None)))

    def fields(self) -> dict[str, Any]:
        second = jr.Frames(stack=self.depth, axis=self.axis, compress=self.frames == "plain")
        return super().fields() | ({"camera": second} if self.frames else {})

    def unassignable(self) -> set[str]:
        return super().unassignable() | ({"camera", "next_camera"} if self.frames else set())

    def step(self, env: int | None) -> dict[str, Any]:
        step = super().step(env)
        step["features"] = np.frombuffer(self.random.randbytes(204), np.int32)
        if self.frames:
            for prefix in ("", "next_"):
                obs = step[f"{prefix}obs"]
                step[f"{prefix}camera"] = 255 - (obs["pixels"] if self.goals == "nested" else obs)
        return step


class Model(naive.Buffer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.counts: Counter[int] = Counter()  # by id, of steps that were held at the last sample
        self.ever_shown = self.shown = self.ages = 0

    def issued(self) -> list[int]:
        """The ids of the last two laps, and older ones at doubling distances, back to the first."""
        recent = 2 * self.env_capacity
        ages = [*range(1, recent + 1), *(recent << shift for shift in range(1, 48))]
        return [
            naive.step_id(env, time, len(self.envs))
            for env, count in enumerate(self.written)
            for time in sorted({max(count - age, 0) for age in ages if count})
        ]

    def accept_draw(self, ids: list[int], n: int) -> None:
        super().accept_draw(ids, n)
        held = self.held()
        self.counts = Counter({id_: count for id_, count in self.counts.items() if id_ in held})
        for id_, times in Counter(ids).items():
            for step in filter(None, self.window(held[id_])):
                self.ever_shown += step.id not in self.counts
                self.counts[step.id] += times
                self.shown += times
                self.ages += times * (self.envs[step.env][-1].in_env - step.in_env)

    def sample_counts(self, ids: list[int]) -> list[int]:
        held = self.held()
        return [self.counts[id_] if id_ in held else 0 for id_ in ids]

    def coverage(self) -> dict[str, float]:
        counts, added = self.sample_counts(list(self.held())), sum(self.written)
        gone, gone_shown = added - len(counts), self.ever_shown - sum(map(bool, counts))
        ratios = {
            "never_sampled": (counts.count(0), len(counts)),
            "evicted_unseen": (gone - gone_shown, gone),
            "replay_ratio": (self.shown, added),
            "mean_sample_age": (self.ages, self.shown),
            "effective_sample_size": (sum(counts) ** 2, sum(count**2 for count in counts)),
        }
        return {name: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()}
