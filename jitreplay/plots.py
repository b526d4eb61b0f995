"""Pictures of what a buffer holds and what it serves. They draw no samples and change nothing.

They need the `plots` extra, and import matplotlib only when called. A plot of an empty buffer, or of one that lacks
what the plot needs, raises `ValueError`. Each reads the ids of all held steps, so its time and memory grow with the
buffer. What it hands to matplotlib doesn't.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.calls import ReadCalls, reader_of
from jitreplay.buffer.cards import Adapter
from jitreplay.delivery.batch import Batch
from jitreplay.fields.specs import Field, Frames, Ragged, Text
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids, check_item_count, to_int_array
from jitreplay.utils.checks import check_int
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import count_of, describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ages", "coverage", "frames", "priorities", "returns"]

_BINS = 50
_MOST_DOTS = 2000
_MOST_LINES = 10
_MOST_FRAMES = 64
_LEAST_SIDE = 8  # of a matrix that is taken for an image unasked
_DIGIT_INCHES = 0.09
_GREY = (0.5, 0.5, 0.5, 0.4)


def priorities(buffer: ReadCalls | Adapter, *, ax: "Axes | None" = None) -> "Axes":
    """The share of steps at each mass, beside the share of draws that they will get.

    The title says how lopsided the draws are, and the axis label gives the share of steps with no mass.

    Args:
        buffer: A `ReplayBuffer`, a reader or an adapter, with a sampler that has priorities, such as `Prioritized`.
        ax: The axes to draw on, which are returned. By default, those of a new figure.
    """
    buffer = _checked_buffer("priorities", buffer)
    ids = buffer.ids()
    if not buffer.sampler.prioritized:
        raise ValueError(f"priorities() needs a sampler such as Prioritized(), but the buffer's is {buffer.sampler}")
    masses = _masses("priorities", buffer, ids)
    masses = masses[masses > 0]
    ax = _axes(ax)
    logs = np.log10(masses).clip(-100, 100)
    span = logs.min() - 0.5, logs.max() + 0.5
    steps, edges = np.histogram(logs, _BINS, span)
    draws, _ = np.histogram(logs, _BINS, span, weights=masses / masses.sum())
    _compare(ax, 10**edges, steps / len(ids), draws, "draws")
    massless = 1 - len(masses) / len(ids)
    ax.set(xscale="log", xlabel="mass of a step" + (f" ({_percent(massless)} have none)" if massless else ""))
    top = math.ceil(len(ids) / 100)
    share = np.sort(masses)[-top:].sum() / masses.sum()
    return _titled(ax, f"The top {_percent(top / len(ids))} of steps get {_percent(share)} of draws")


def coverage(buffer: ReadCalls | Adapter, *, ax: "Axes | None" = None) -> "Axes":
    """The share of held steps by how often they have been sampled.

    Args:
        buffer: A `ReplayBuffer`, a reader or an adapter, made with `track_coverage=True`.
        ax: The axes to draw on, which are returned. By default, those of a new figure.
    """
    buffer = _checked_buffer("coverage", buffer)
    ids = buffer.ids()
    if reader_of(buffer).coverage is None:
        raise ValueError("coverage() needs a buffer made with track_coverage=True")
    counts = buffer.sample_counts(ids)
    ax = _axes(ax)
    most = int(counts.max())
    bars = _bars_of_counts(most)
    shares = np.histogram(counts, [*bars, most + 1])[0] / len(counts)
    ax.bar(range(len(bars)), shares, color=["C3"] + ["C0"] * (len(bars) - 1))
    ax.set_xticks(range(len(bars)), list(bars.values()))
    ax.set(xlabel=f"times sampled (at most {most:,})", ylabel="share of steps")
    _in_percent(ax)
    return _titled(ax, f"Never sampled: {_percent(shares[0])} of steps")


def ages(buffer: ReadCalls | Adapter, samples: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """How old samples are, beside how old the held steps are. An age is the steps that an env has added since.

    Args:
        buffer: A `ReplayBuffer`, a reader or an adapter.
        samples: A batch, ids, or a list of either, whose ages are taken now. By default it is the draws that the
            masses imply.
        ax: The axes to draw on, which are returned. By default, those of a new figure.
    """
    buffer = _checked_buffer("ages", buffer)
    reader_of(buffer).table.keep.require_order("ages()")
    ids = buffer.ids()
    if samples is None:
        drawn, weights = ids, _masses("ages", buffer, ids)
    else:
        drawn = reader_of(buffer).snapshot.issued(_ids_of("samples", samples))
        drawn = drawn[drawn >= 0]
        if not len(drawn):
            raise ValueError("ages() was given no samples. Leave them out to see what the masses imply.")
        weights = np.ones(len(drawn))
    ax = _axes(ax)
    weights = weights / weights.sum()
    ends = reader_of(buffer).table.ring.ends.copy()  # each env's next id
    held, shown = ((ends[each % len(ends)] - each) // len(ends) - 1 for each in (ids, drawn))
    count = int(max(held.max(), shown.max())) + 1
    width = math.ceil(count / _BINS)
    edges = np.append(np.arange(0, count, width), count)
    # The last bin may be narrower, and is scaled up so that even ages look even.
    steps, draws = (
        np.bincount(each // width, by, len(edges) - 1) * width / np.diff(edges)
        for each, by in ((held, None), (shown, weights))
    )
    _compare(ax, edges, steps / len(held), draws, "draws" if samples is None else f"{len(drawn):,} samples")
    ax.set(xlabel="age in env steps")
    _in_steps(ax)
    return _titled(ax, f"Mean age: {(shown * weights).sum():,.0f} drawn, {held.mean():,.0f} held")


def returns(buffer: ReadCalls | Adapter, *, ax: "Axes | None" = None) -> "Axes":
    """The return of each episode that has ended and is held whole, by when it ended, with a running mean.

    A reward of several numbers gets a line for each of the first 10. Beyond 2,000 episodes, a band from the lowest
    to the highest stands for the dots. The mean runs over a twentieth of the episodes.

    Args:
        buffer: A `ReplayBuffer`, a reader or an adapter, with a field `reward`.
        ax: The axes to draw on, which are returned. By default, those of a new figure.
    """
    buffer = _checked_buffer("returns", buffer)
    reward = buffer.fields.get("reward")
    if not (isinstance(reward, Field) and reward.dtype.kind in "biuf" and reward.nbytes):
        raise ValueError(
            f"returns() needs a field 'reward' of numbers, but the fields are {describe(list(buffer.fields))}"
        )
    with np.errstate(all="ignore"):
        episodes = buffer.episodes()
    kept = episodes["whole"] & (episodes["end"] != "open")
    if not kept.any():
        raise ValueError(
            f"returns() needs an episode that has ended and is held whole, but there is none. Episodes end at the "
            f"flags that {buffer.ends} names, and at end_episode()."
        )
    ax = _axes(ax)
    times = (episodes["first_id"] // (buffer.num_envs or 1) + episodes["length"])[kept]
    values = episodes["return"][kept].reshape(len(times), -1)[:, :_MOST_LINES]
    order = np.argsort(times, kind="stable")
    order = order[np.isfinite(values).all(axis=1)[order]]
    for i, column in enumerate(values[order].T if len(order) else ()):
        _trend(ax, times[order], column, f"C{i}", f"reward[{i}]")
    if values.shape[1] > 1 and len(order):
        ax.legend(frameon=False, ncols=2)
    ax.set(xlabel="env step at the episode's end", ylabel="return")
    _in_steps(ax)
    lost = f", and {len(times) - len(order):,} not finite" if len(order) < len(times) else ""
    return _titled(ax, f"Returns of {count_of(len(order), 'episode')}{lost}")


def frames(
    buffer: ReadCalls | Adapter, ids: Any = None, *, field: str | None = None, count: int = 8, ax: "Axes | None" = None
) -> "Axes":
    """A strip of images, one for each step. Of a stack it shows the last frame.

    Images may be grey or RGB, with channels first or last. Outside `Frames`, three channels are taken for RGB, and any
    other number for a stack. All but uint8 RGB are scaled to the strip's own range.

    Args:
        buffer: A `ReplayBuffer`, a reader or an adapter.
        ids: The steps, as ids or a batch, of which the first `count` are shown. By default they are one env's newest.
        field: Its name, with dots inside a nest. By default it is the first that is `Frames`, or at least 8 by 8.
        count: The most steps to show, up to 64.
        ax: The axes to draw on, which are returned. By default, those of a new figure.
    """
    buffer = _checked_buffer("frames", buffer)
    count = check_int("count", count, 1, _MOST_FRAMES)
    path, spec = _image_field(buffer.fields, field)
    if ids is None:
        held, envs = buffer.ids(), buffer.num_envs or 1
        ids = held[held % envs == held[0] % envs][-count:]
    ids = _ids_of("ids", ids)
    ids = ids[ids != -1][:count]
    if not len(ids):
        raise ValueError("frames() was given no ids. Leave them out to see the newest steps.")
    steps = dict(nests.leaves(dict(buffer.get(ids).numpy())))[path]
    images = np.stack([_picture(step, spec) for step in steps])
    height, width = images.shape[1:3]
    if images.ndim == 3 or images.dtype != np.uint8:
        images = _from_0_to_1(images)
    inches = min(1.1, 14 / len(ids))
    ax = _axes(ax, (max(inches * len(ids), 2.5), inches * min(height / width, 3) + 0.8))
    for i, image in enumerate(images):
        left, right, top = i - 0.47, i + 0.47, 0.94 * height / width
        ax.imshow(image, "gray", vmin=0, vmax=1, extent=(left, right, 0, top))
        ax.fill([left, right, right, left], [0, 0, top, top], fill=False, edgecolor="0.4", clip_on=False)
    room = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi / len(ids)
    every = 1 + int(_DIGIT_INCHES * (len(str(ids.max())) + 1) / room)
    ax.set_xticks(range(0, len(ids), every), map(str, ids[::every]))
    ax.set(xlim=(-0.5, len(ids) - 0.5), yticks=[], xlabel="id", frame_on=False)
    ax.tick_params(length=0)
    return _titled(ax, describe(nests.dotted(path))[1:-1])


def _checked_buffer(call: str, given: Any) -> ReadCalls:
    buffer = given.buffer if isinstance(given, Adapter) else given
    if not isinstance(buffer, ReadCalls):
        raise TypeError(f"{call}() takes a ReplayBuffer or its reader(), not {describe(buffer)}")
    if not len(buffer):
        raise ValueError(f"the buffer is empty: add steps before calling {call}()")
    return buffer


def _masses(call: str, buffer: ReadCalls, ids: Ids) -> Floats:
    masses = buffer.masses(ids)
    if not masses.any():
        raise ValueError(
            f"{call}() has nothing to show: none of the {len(ids):,} steps held can be drawn, since their "
            "priorities are zero or the views can't serve them yet"
        )
    return masses


def _ids_of(name: str, given: Any) -> Ids:
    if isinstance(given, Batch):
        given = given.ids
    elif isinstance(given, Iterable) and not isinstance(given, str | range) and not hasattr(given, "dtype"):
        check_item_count(name, given)
        if not hasattr(given, "__len__"):
            raise TypeError(f"{name} must be a batch, ids, or a list of either, not the iterator {describe(given)}")
        if not all(isinstance(each, int | np.integer) for each in given):
            return np.concatenate([_ids_of(name, each) for each in given])
    return to_int_array(name, given).ravel()


def _axes(ax: Any, size: tuple[float, float] = (5, 3)) -> "Axes":
    with needed_by("jitreplay.plots", extra="plots"):
        from matplotlib.axes import Axes
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {describe(ax)}")
    return ax


def _titled(ax: "Axes", title: str) -> "Axes":
    ax.set_title(title, fontsize="medium", parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _compare(ax: "Axes", edges: Any, steps: Any, draws: Any, label: str) -> None:
    ax.stairs(steps, edges, fill=True, color=_GREY, linewidth=0, label="held steps")
    ax.stairs(draws, edges, color="C0", linewidth=1.5, label=label)
    ax.set(ylabel="share", ylim=(0, 1.3 * max(steps.max(), draws.max())))
    ax.legend(frameon=False, ncols=2, loc="upper center", fontsize="small")
    _in_percent(ax)


def _bars_of_counts(most: int) -> dict[int, str]:
    """Each bar's least count, and its label. A dozen counts get a bar each, and more are grouped by powers."""
    if most < 12:
        return {count: str(count) for count in range(most + 1)}
    base = next(base for base, limit in ((2, 64), (4, 1024), (10, 10**6), (100, 10**12)) if most < limit)
    starts = [0, *(base**i for i in range(6) if base**i <= most)]
    widths = np.diff(starts, append=np.inf)
    return {
        start: _short(start).replace(",000", "k") + ("+" if width > 1 else "")
        for start, width in zip(starts, widths, strict=True)
    }


def _trend(ax: "Axes", times: Ids, values: Floats, colour: str, label: str) -> None:
    picks = np.unique(np.linspace(0, len(values) - 1, _MOST_DOTS // 4).astype(np.int64))
    if len(values) <= _MOST_DOTS:
        ax.scatter(times, values, 8, colour, alpha=0.35, linewidths=0)
    else:
        lows, highs = np.minimum.reduceat(values, picks[:-1]), np.maximum.reduceat(values, picks[:-1])
        ax.stairs(highs, times[picks], baseline=lows, fill=True, color=colour, alpha=0.25)
    window = math.ceil(len(values) / 20)
    means = [values[max(pick + 1 - window, 0) : pick + 1].mean() for pick in picks]
    ax.plot(times[picks], means, colour, label=label)


def _in_steps(ax: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(lambda count, _: _short(count))


def _in_percent(ax: "Axes") -> None:
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%" if share < 1.001 else "")


def _percent(share: float) -> str:
    """It says 0% and 100% only when they are exact."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _short(count: float) -> str:
    if count >= 10**6 and count % 10**4 == 0:
        return f"{count / 10**6:g}M"
    return f"{count / 1000:,.0f}k" if count >= 10**4 and count % 1000 == 0 else f"{count:,.0f}"


def _image_field(fields: dict[str, Any], name: str | None) -> tuple[nests.Path, Field | Frames]:
    """The field of that name, or else the first that looks like images."""
    leaves = list(nests.leaves(fields))
    for path, spec in leaves:
        if isinstance(name, str) and name == nests.dotted(path):
            if isinstance(spec, Ragged | Text):
                raise ValueError(f"frames() needs images of one shape, but {nests.label(path)} is {spec}")
            if not _shorter_side(spec):
                raise ValueError(f"{nests.label(path)} holds no images, but {spec.dtype} of shape {spec.shape}")
            return path, spec
        if name is None and isinstance(spec, Field | Frames):
            least = 1 if isinstance(spec, Frames) else _LEAST_SIDE
            if _shorter_side(spec) >= least:
                return path, spec
    shapes = describe(
        {nests.dotted(path): spec if isinstance(spec, Ragged | Text) else spec.shape for path, spec in leaves}
    )
    if name is not None:
        raise ValueError(f"there is no field {describe(name)} among {shapes}")
    raise ValueError(f"frames() found no field of images among {shapes}. Name a small one with field=.")


def _shorter_side(spec: Any) -> int:
    """Of the pictures that a `Field` or `Frames` holds, or 0 if its values make none."""
    if spec.dtype.kind not in "biuf" or 0 in spec.shape:
        return 0
    sides = _picture(np.broadcast_to(0, spec.shape), spec).shape[:2]
    return min(sides) if len(sides) == 2 else 0


def _from_0_to_1(images: NDArray[Any]) -> NDArray[Any]:
    """What isn't finite is left blank in grey images, and is 0 in RGB."""
    finite = np.ma.masked_invalid(images.astype(np.float64))
    return ((finite - finite.min()) / (np.ma.ptp(finite) or 1)).filled(np.nan if images.ndim == 3 else 0)


def _picture(value: NDArray[Any], spec: Field | Frames) -> NDArray[Any]:
    """One step's value as (height, width) or (height, width, 3), or with fewer axes if it is no image."""
    if isinstance(spec, Frames):
        value = np.split(value, spec.stack, spec.axis)[-1]
    if value.ndim > 2:
        value = value.squeeze() if value.squeeze().ndim >= 2 else value
    while value.ndim > 3:
        value = value[-1]
    if value.ndim == 3 and value.shape[-1] != 3:
        value = np.moveaxis(value, 0, -1) if value.shape[0] <= value.shape[-1] else value
        value = value if value.shape[-1] == 3 else value[..., -1]
    return value
