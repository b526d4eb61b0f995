"""The model test's world, with more fields and larger frames."""

from random import Random
from typing import Any

import numpy as np

import jitreplay as jr
from tests import naive
from tests.buffer.model import world
from tests.naive.varying import is_varying


def count_values(nest: Any) -> int:
    def count(leaf: Any) -> int:
        return sum(len(item.value) for item in leaf.flat) if is_varying(leaf) else leaf.size

    return sum(map(count, leaves(nest)))


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    naive.map_nests(found.append, nest)
    return found


class World(world.World):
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
        self.step_bytes = sum(np.asarray(leaf).nbytes for leaf in leaves(self.step(None)))

    def maybe_add_varying_fields(self, chance: float = 0.35, longest: int | None = None) -> None:
        longest = longest or self.random.choice([40, 40, 300, 3000])
        super().maybe_add_varying_fields(chance, longest)
        self.step_bytes += 20 * longest * bool(self.speaker)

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
