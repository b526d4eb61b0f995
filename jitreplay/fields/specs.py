"""The kinds of field that a step can have, and the names of its episode flags."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitreplay.utils.arrays import check_item_count
from jitreplay.utils.checks import check_bool, check_int, set_frozen
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

MAX_RANK = 24
MAX_STACK = 256
MAX_COUNT = 2**20
MAX_RAGGED_BYTES = 2**32 - 16


@dataclass(frozen=True, init=False)
class Field:
    """The shape and dtype of one value of one step.

    Args:
        shape: Without any axis of steps or envs, and with up to 24 axes. An integer `n` stands for `(n,)`.
        dtype: In numpy's terms or torch's. It must be one that numpy has, of a fixed size and with no objects.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any = (), dtype: DTypeLike | Any = "float32") -> None:
        set_frozen(self, shape=check_shape(shape), dtype=check_dtype(dtype))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {str(self.dtype)!r})"

    @property
    def nbytes(self) -> int:
        """The bytes of one value."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Frames:
    """A field of stacked frames, each of which is kept once. It covers the field's `next_` twin too.

    Steps are added whole, as to any buffer. A frame is shared where its bytes repeat within a step or from that env's
    previous step, so data that doesn't overlap costs memory, never correctness.

    Args:
        stack: The number of equal frames that `axis` is cut into, up to 256. 1 is a single image.
        axis: The axis of one step's value along which they are stacked. The first is the fastest.
        compress: Keep the frames compressed, losslessly.
        shape: The whole stack's shape. By default the first add infers it.
        dtype: In numpy's terms or torch's. By default the first add infers it.
    """

    stack: int = 4
    axis: int = 0
    compress: bool = False
    shape: tuple[int, ...] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        set_frozen(
            self,
            stack=check_int("stack", self.stack, 1, MAX_STACK),
            axis=check_int("axis", self.axis, -MAX_RANK, MAX_RANK),
            compress=check_bool("compress", self.compress),
            dtype=None if self.dtype is None else check_dtype(self.dtype),
            shape=None if self.shape is None else check_shape(self.shape),
        )
        if (shape := self.shape) is None:
            return
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] % self.stack or 0 in shape:
            raise ValueError(f"shape {shape} can't be cut into stack={self.stack} equal frames along axis={self.axis}")
        if math.prod(shape) * (self.dtype.itemsize if self.dtype else 1) >= 2**30:
            raise ValueError(f"a stack of frames must be under 1 GiB, but has shape {shape}")

    @property
    def field(self) -> Field | None:
        """The whole stack's shape and dtype, once both are known."""
        return None if self.shape is None or self.dtype is None else Field(self.shape, self.dtype)


@dataclass(frozen=True, init=False)
class Ragged:
    """A field whose value has shape `(length, *shape)`, for any length up to `max_length`. No padding is stored.

    A value is an array, a tensor or a list, and a batch gives the field as a `RaggedArray`. One step's values can take
    just under 4 GiB. Another trailing shape is refused, and so is a number that the dtype can't hold.

    Args:
        dtype: In numpy's terms or torch's.
        max_length: A longer value is refused. It costs no memory.
        shape: The shape of each entry.
        count: If given, a step holds a list of exactly so many values, up to `2**20`.
    """

    dtype: np.dtype[Any]
    max_length: int
    shape: tuple[int, ...]
    count: int | None

    def __init__(self, dtype: DTypeLike | Any, *, max_length: int, shape: Any = (), count: int | None = None) -> None:
        set_frozen(self, dtype=check_dtype(dtype), shape=check_shape(shape), max_length=max_length, count=count)
        if 0 in self.shape:
            raise ValueError(f"each entry of a Ragged needs at least one number, but shape is {self.shape}")
        _check_sizes(self)

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        count = "" if self.count is None else f", count={self.count}"
        return f"Ragged({str(self.dtype)!r}, max_length={self.max_length}{shape}{count})"


@dataclass(frozen=True, kw_only=True)
class Text:
    """A field that holds a `str`. A batch gives nested lists of them, under torch output too.

    `bytes` are refused, and so is a lone surrogate, which UTF-8 can't hold.

    Args:
        max_length: In bytes of UTF-8. A longer one is refused. It costs no memory.
        count: If given, a step holds a list of exactly so many, up to `2**20`.
    """

    max_length: int
    count: int | None = None

    def __post_init__(self) -> None:
        _check_sizes(self)


def entry_of(spec: Ragged | Text) -> Field:
    """The shape and dtype of one entry of a value."""
    return Field((), np.uint8) if isinstance(spec, Text) else Field(spec.shape, spec.dtype)


def _check_sizes(spec: Ragged | Text) -> None:
    set_frozen(spec, max_length=check_int("max_length", spec.max_length, 0))
    set_frozen(spec, count=None if spec.count is None else check_int("count", spec.count, 1, MAX_COUNT))
    if (nbytes := spec.max_length * (spec.count or 1) * entry_of(spec).nbytes) > MAX_RAGGED_BYTES:
        raise ValueError(
            f"a step's values of one field can take {MAX_RAGGED_BYTES:,} bytes, but {spec} allows {nbytes:,}"
        )


def plain_field(spec: Any) -> Any:
    """A field as batches show it, whether or not it is kept as `Frames`."""
    return spec.field if isinstance(spec, Frames) else spec


def complete_frames(frames: Frames, field: Field) -> Frames:
    """`frames` with the field's shape and dtype, where it has none of its own."""
    return replace(frames, shape=frames.shape or field.shape, dtype=frames.dtype or field.dtype)


def twin_of(path: Path) -> Path:
    """The same path under the field's `next_` name."""
    return (f"next_{path[0]}", *path[1:])


def check_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if len(sizes) > MAX_RANK:
        raise ValueError(f"a field can have at most {MAX_RANK} axes, not {len(sizes)}")
    return tuple(check_int("each size in a field's shape", size, 0) for size in sizes)


def check_dtype(given: Any) -> np.dtype[Any]:
    name = str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given
    try:
        if isinstance(name, list | tuple):
            check_item_count("a field's dtype", name)  # numpy would put the whole of it into its own error
        dtype = np.dtype(name)
    except (TypeError, ValueError, SyntaxError, OverflowError, RuntimeError):
        raise TypeError(
            f"a field's dtype must be one that numpy has, such as 'float32', not {describe(given)}"
        ) from None
    if given is None or dtype.hasobject or dtype.itemsize == 0 or dtype.subdtype:
        raise TypeError(f"a field's dtype must be of a fixed size and hold no objects, not {describe(given)}")
    if dtype.kind in "iu":  # `long long` equals int64, but is a type of its own, which torch may not know
        return np.dtype(f"{dtype.kind}{dtype.itemsize}")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


@dataclass(frozen=True)
class Ends:
    """The names of the two fields that end an episode, each one number a step. `None` says that there is no such flag.

    A flag that is NaN would count as set. So once a buffer or any of its readers has had a view, such a flag is
    refused, and while one is held, so is the first view. A `RolloutBuffer` always refuses it.

    Args:
        terminated: The flag after which nothing follows, so that nothing is bootstrapped.
        truncated: The flag of an episode that was only cut short, as by a time limit, so that it is bootstrapped.
        per_agent: The flags have the shape (agents,), which is the first axis of the reward too, or of each array in a
            dict of rewards. Repeat a flag or a reward that the agents share. An episode ends at a step where every
            agent is terminated, or any is truncated. NaN in such a flag is always refused.
    """

    terminated: str | None = "terminated"
    truncated: str | None = "truncated"
    _: KW_ONLY
    per_agent: bool = False

    def __post_init__(self) -> None:
        set_frozen(self, per_agent=check_bool("per_agent", self.per_agent))
        for name in (self.terminated, self.truncated):
            if name is not None and not isinstance(name, str):
                raise TypeError(f"Ends takes the names of fields, or None, not {describe(name)}")
        if self.terminated is not None and self.terminated == self.truncated:
            raise ValueError(
                f"{self.terminated!r} can't be both flags. Write Ends(terminated={self.terminated!r}, truncated=None)."
            )
        if self.per_agent and self.terminated is None and self.truncated is None:
            raise ValueError("per_agent=True gives the flags an axis of agents, so it needs the name of at least one")

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments, with `per_agent` only if it is set, so that older versions can read the rest."""
        names = {"terminated": self.terminated, "truncated": self.truncated}
        return names | {"per_agent": True} if self.per_agent else names

    def __repr__(self) -> str:
        return f"Ends({', '.join(f'{name}={value!r}' for name, value in self.__getstate__().items())})"


def is_flag(spec: object, per_agent: bool = False) -> bool:
    """Whether a field is one number a step, or one for each agent, as an episode flag must be."""
    if not isinstance(spec, Field) or spec.dtype.kind not in "biuf" or spec.dtype.itemsize > 8:
        return False
    return len(spec.shape) == 1 and spec.shape[0] > 0 if per_agent else math.prod(spec.shape) == 1


def float_flags(nest: dict[str, Any], ends: Ends) -> list[str]:
    """The names of the episode flags that can hold NaN."""
    names = [name for name in (ends.terminated, ends.truncated) if name is not None]
    return [name for name in names if is_flag(nest.get(name), ends.per_agent) and nest[name].dtype.kind == "f"]
