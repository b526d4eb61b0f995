"""Windows of consecutive steps, for recurrent agents and world models."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Ends
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.windows import ExpandJob, Windows, decide_windows, expand
from jitreplay.table.columns import column_of, require_number
from jitreplay.table.plan import Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids, check_tensor, to_array
from jitreplay.utils.checks import check_choice, check_float, check_int, check_names, set_frozen
from jitreplay.views.base import View, ViewState


@dataclass(frozen=True)
class Sequence(View):
    """Each row is a window, so fields get the shape (B, burn_in + length, ...).

    A window's id is that of its first step after the burn-in, so `ids` and `weights` are (B,). `batch.step_ids` and
    `batch.mask` are (B, T). At padding they are -1 and false, and every field is zero.

    Args:
        length: The steps after the burn-in. The two together must fit in a ring (`capacity / num_envs`).
        edges: At an episode's end, `"skip"` serves no window that would pass it, `"pad"` fills with zeros, and
            `"cross"` runs on into the next episode and sets `batch.is_first`, or-ed with any stored one.
        stride: Windows start this many steps apart, from their episode's start, or with `"cross"` the env's first step.
        burn_in: Steps shown before the window. Those before the oldest step are padding, and so are those before the
            episode's start, except with `"cross"`.
        first_only: Fields, such as a recurrent state, that are given for the window's first real step alone, shaped
            (B, ...). They can't be fields that another view rewrites.
    """

    length: int
    _: KW_ONLY
    edges: str
    stride: int = 1
    burn_in: int = 0
    first_only: tuple[str, ...] = ()

    stage: ClassVar[int] = 0
    follows_rings: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("edges", self.edges, "skip", "pad", "cross")
        set_frozen(self, length=check_int("length", self.length), stride=check_int("stride", self.stride))
        set_frozen(
            self, burn_in=check_int("burn_in", self.burn_in, 0), first_only=check_names("first_only", self.first_only)
        )

    @property
    def adds(self) -> tuple[str, ...]:
        return ("mask", "step_ids", "is_first") if self.edges == "cross" else ("mask", "step_ids")

    @property
    def may_be_stored(self) -> tuple[str, ...]:
        return ("is_first",)

    @property
    def narrows(self) -> tuple[str, ...]:
        return self.first_only

    def check_ring(self, steps: int) -> None:
        if self.burn_in + self.length > steps:
            raise ValueError(
                f"a window of {self.burn_in + self.length:,} steps is longer than a ring, which holds "
                f"capacity / num_envs = {steps:,}"
            )

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        if unknown := self.first_only - layout.nest.keys():
            raise ValueError(f"first_only names {min(unknown)!r}, but the fields are {list(layout.nest)}")
        if self.edges != "cross" or "is_first" not in layout.nest:
            return set()
        require_number('Sequence(edges="cross")', "is_first", layout.nest, is_complete=True)
        return {"is_first"}

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _SequenceState(self, snapshot)


class _SequenceState(ViewState):
    def __init__(self, config: Sequence, snapshot: Snapshot) -> None:
        self._config, self._snapshot = config, snapshot
        arrived, snapshot.decided, unbroken, starts = np.zeros((4, snapshot.ring.envs), np.int64)
        snapshot.servable = snapshot.derived.new("windows.servable", snapshot.ring.slots, np.uint8, per_step=True)
        snapshot.history, snapshot.has_first_draws = config.burn_in, True
        self._windows = Windows(
            cursors=snapshot.cursors,
            length=config.length,
            stride=config.stride,
            burn_in=config.burn_in,
            pad=config.edges == "pad",
            cross=config.edges == "cross",
            servable=snapshot.servable,
            own=snapshot.own,
            arrived=arrived,
            decided=snapshot.decided,
            unbroken=unbroken,
            starts=starts,
        )
        self.followers = (new_task(decide_windows, self._windows),)

    def edit(self, plan: Plan) -> None:
        windows, shape = self._windows, (*plan.shape, self._config.burn_in + self._config.length)
        mask = plan.compute(("mask",), shape, bool)
        steps = plan.positions = plan.lasts = plan.compute(("step_ids",), shape, np.int64)
        is_first_at = plan.compute(("is_first",), shape, bool).offset if windows.cross else 0
        is_stored = windows.cross and "is_first" in plan.layout.nest
        firsts = plan.part(plan.shape, np.int64)
        plan.read_from(steps, list(plan.layout.nest))
        plan.read_from(firsts, self._config.first_only)
        job = ExpandJob(
            windows=windows,
            count=math.prod(plan.shape),
            ids_at=plan.ids.offset,
            steps_at=steps.offset,
            mask_at=mask.offset,
            firsts_at=firsts.offset,
            is_first_at=is_first_at,
            stored_firsts=(column_of(plan.table.rows, plan.layout, "is_first"),) if is_stored else (),
        )
        plan.add_task(new_task(expand, job), plan.ids)

    def stats(self) -> dict[str, Any]:
        snapshot, length = self._snapshot, self._config.length
        seen = servable = covered = 0
        window, episode = -length, 0  # where the latest of each began, among the steps seen
        for ids in snapshot.slices(2**14):
            index = seen + np.arange(len(ids))
            starts_window = snapshot.can_serve(ids)
            windows = np.maximum.accumulate(np.where(starts_window, index, window))  # the latest at or before each
            is_covered = index - windows < length
            if self._config.edges == "pad":
                following = np.maximum.accumulate(np.where(snapshot.ring.are_last(ids), index + 1, episode))
                is_covered &= np.append(episode, following[:-1]) <= windows
                episode = following[-1]
            window = windows[-1]
            seen += len(ids)
            servable += int(np.count_nonzero(starts_window))
            covered += int(np.count_nonzero(is_covered))
        return {"servable": servable, "unservable_steps": seen - covered}


def _real_numbers(name: str, value: Any, is_tensor: bool) -> Any:
    """A tensor stays where it is, and anything else becomes an array."""
    if is_tensor:
        check_tensor(name, value)
        value, is_real = value.detach(), not value.is_complex()
    else:
        value = to_array(name, value)
        is_real = value.dtype.kind in "biuf"
    if not is_real:
        raise TypeError(f"{name} must be real numbers, not {value.dtype} values")
    return value


def _mask_for(sizes: Any, given: Any, is_tensor: bool) -> Any:
    """A user's mask as bools, of the kind that `sizes` is and on its device."""
    stays_a_tensor = is_tensor and hasattr(given, "detach")
    mask = _real_numbers("mask", given, stays_a_tensor) != 0
    if tuple(mask.shape) != tuple(sizes.shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but errors has shape {tuple(sizes.shape)}")
    if stays_a_tensor:
        return mask.to(sizes.device)
    return sizes.new_tensor(mask) != 0 if is_tensor else mask


def sequence_priority(errors: Any, mask: Any = None, eta: float = 0.9) -> Any:
    """One priority per window: `eta * max + (1 - eta) * mean` of `abs(errors)` on the last axis, where `mask` is set.

    It returns a tensor with no gradient if `errors` is a tensor, and otherwise an array.

    Args:
        errors: A tensor or an array, usually (B, T).
        mask: The steps that count, shaped like `errors`, such as `batch.mask`. A window with none gets 0.
        eta: The share of the largest error, from 0 to 1.
    """
    eta, is_tensor = check_float("eta", eta, 0, 1), hasattr(errors, "detach")
    sizes = _real_numbers("errors", errors, is_tensor)
    if sizes.dtype.itemsize < 4:  # a sum of float16 overflows
        sizes = sizes.float() if is_tensor else sizes.astype(np.float32)
    sizes = abs(sizes)
    if sizes.ndim == 0 or sizes.shape[-1] == 0:
        raise ValueError(f"errors needs a last axis of steps, but has shape {tuple(sizes.shape)}")
    counts: Any = sizes.shape[-1]
    if mask is not None:
        mask = _mask_for(sizes, mask, is_tensor)
        sizes = sizes.where(mask, 0) if is_tensor else np.where(mask, sizes, 0)
        counts = mask.sum(-1).clip(1, None)
    largest = sizes.amax(-1) if is_tensor else sizes.max(-1)
    return eta * largest + (1 - eta) * sizes.sum(-1) / counts
