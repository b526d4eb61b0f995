"""What a step is: its fields, declared or inferred, and their places in a packed row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitreplay import nests
from jitreplay.checks import count_items, flag, settle, show, to_array, whole
from jitreplay.nests import Path, label

MAX_LEAVES = 4096
MAX_RANK = 24
MAX_STACK = 256

RESERVED_NAMES = frozenset(
    "batch_size envs get ids items keys numpy priority to to_tensordict unpack values weights where".split()
)


@dataclass(frozen=True, init=False)
class Field:
    """The shape and dtype of one value of one step. The dtype may be given in numpy's terms or torch's."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any = (), dtype: DTypeLike | Any = "float32") -> None:
        settle(self, shape=check_shape(shape), dtype=check_dtype(dtype))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {str(self.dtype)!r})"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Frames:
    """A field of stacked frames, each of which is kept once. It covers the field's `next_` twin too.

    Steps are added whole, as to any buffer. A frame is shared where its bytes repeat within a step or from that env's
    previous step, so data that doesn't overlap costs memory, never correctness.

    Args:
        stack: The number of equal frames that `axis` is cut into. 1 is a single image.
        axis: The axis of one step's value along which they are stacked.
        compress: Keep the frames compressed, losslessly.
        shape: Of the whole stack. The first add infers it otherwise.
        dtype: The first add infers it otherwise.
    """

    stack: int = 4
    axis: int = 0
    compress: bool = False
    shape: tuple[int, ...] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        settle(self, stack=whole("stack", self.stack, 1, MAX_STACK), axis=whole("axis", self.axis, -MAX_RANK, MAX_RANK))
        settle(
            self,
            compress=flag("compress", self.compress),
            dtype=None if self.dtype is None else check_dtype(self.dtype),
        )
        if self.shape is None:
            return
        settle(self, shape=(shape := check_shape(self.shape)))
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] % self.stack or 0 in shape:
            raise ValueError(f"shape {shape} can't be cut into stack={self.stack} equal frames along axis={self.axis}")
        if math.prod(shape) * (self.dtype.itemsize if self.dtype else 1) >= 2**30:
            raise ValueError(f"a stack of frames must be under 1 GiB, but has shape {shape}")

    @property
    def field(self) -> Field | None:
        """The whole stack's shape and dtype, once both are known."""
        return None if self.shape is None or self.dtype is None else Field(self.shape, self.dtype)


def plain_field(spec: Any) -> Any:
    """A field as batches show it, whether or not it is kept as `Frames`."""
    return spec.field if isinstance(spec, Frames) else spec


def twin_of(path: Path) -> Path:
    return (f"next_{path[0]}", *path[1:])


def check_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if len(sizes) > MAX_RANK:
        raise ValueError(f"a field can have at most {MAX_RANK} axes, not {len(sizes)}")
    return tuple(whole("each size in a field's shape", size, 0) for size in sizes)


def check_dtype(given: Any) -> np.dtype[Any]:
    name = str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given
    try:
        if isinstance(name, list | tuple):
            count_items("a field's dtype", name)  # numpy would put the whole of it into its own error
        dtype = np.dtype(name)
    except (TypeError, ValueError, SyntaxError, OverflowError, RuntimeError):
        raise TypeError(f"a field's dtype must be one that numpy has, such as 'float32', not {show(given)}") from None
    if given is None or dtype.hasobject or dtype.itemsize == 0 or dtype.subdtype:
        raise TypeError(f"a field's dtype must be of a fixed size and hold no objects, not {show(given)}")
    if dtype.kind in "iu":  # `long long` equals int64, but is a type of its own, which torch may not know
        return np.dtype(f"{dtype.kind}{dtype.itemsize}")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


@dataclass(frozen=True)
class Ends:
    """The names of the two fields that end an episode. `None` says that the data has no such flag.

    After `terminated` nothing follows, so nothing is bootstrapped. After `truncated` the episode was only cut short.
    """

    terminated: str | None = "terminated"
    truncated: str | None = "truncated"

    def __post_init__(self) -> None:
        for name in (self.terminated, self.truncated):
            if name is not None and not isinstance(name, str):
                raise TypeError(f"Ends takes the names of fields, or None, not {show(name)}")
        if self.terminated is not None and self.terminated == self.truncated:
            raise ValueError(
                f"{self.terminated!r} can't be both flags. Write Ends(terminated={self.terminated!r}, truncated=None)."
            )


def is_flag(spec: object) -> bool:
    """Whether a field is one number a step, as an episode flag must be."""
    return isinstance(spec, Field) and math.prod(spec.shape) == 1 and spec.dtype.kind in "biuf" and spec.nbytes <= 8


def _check_container(path: Path, node: Any) -> None:
    if len(path) >= nests.MAX_DEPTH:
        raise nests.too_deep(path)
    for key, _ in nests.children(node):
        if not isinstance(key, str) and not (path and type(key) is int):
            where = f"the keys in {label(path)} must be strings or integers" if path else "field names must be strings"
            raise TypeError(f"{where}, not {show(key)}")
        if not path and (key in RESERVED_NAMES or str(key).startswith("_")):
            raise ValueError(
                f"a field can't be named {key!r}. Names that start with an underscore are reserved, "
                f"and so are: {', '.join(sorted(RESERVED_NAMES))}."
            )


def declare(fields: Any, path: Path = ()) -> Any:
    """Check a user's `fields` argument, and return a copy that they can't change."""
    if path and isinstance(fields, Field | Frames):
        return fields
    if not (nests.is_container(fields) if path else isinstance(fields, Mapping)):
        wanted = (
            f"{label(path)} must be a Field or Frames, or a dict or tuple of them" if path else "fields must be a dict"
        )
        raise TypeError(f"{wanted}, not {show(fields)}. For example: fields={{'obs': Field((17,), 'float32')}}")
    _check_container(path, fields)
    return nests.like(fields, [declare(child, (*path, key)) for key, child in nests.children(fields)])


def infer(declared: dict[str, Any], values: dict[str, Any], lead: int) -> dict[str, Any]:
    """Complete `declared` from the first values, whose first `lead` axes are for time and envs."""
    nest = _infer(declared, values, lead, ())
    known = dict(nests.leaves(declared))
    specs = dict(nests.leaves(nest))
    for path, spec in list(specs.items()):
        if isinstance(spec, Frames) and (twin := twin_of(path)) in specs and twin not in known:
            specs[twin] = spec
    return nests.fill(nest, iter(specs.values()))


def complete(declared: dict[str, Any]) -> dict[str, Any]:
    """`declared` as all the fields that there are, with the `next_` twins that its `Frames` cover."""
    nest = dict(declared)
    for path, spec in nests.leaves(declared):
        if isinstance(spec, Frames):
            if spec.field is None:
                raise ValueError(
                    f"{label(path)} needs its shape and dtype, as in Frames(shape=(4, 84, 84), dtype='uint8')"
                )
            if not str(path[0]).startswith("next_"):
                nest.setdefault(str(twin_of(path)[0]), declared[str(path[0])])
    return nest


def _infer(declared: Any, values: Any, lead: int, path: Path) -> Any:
    if isinstance(declared, Field):
        return declared
    if isinstance(declared, Frames):
        seen = _infer_leaf(path, values, lead)
        try:
            return replace(declared, shape=declared.shape or seen.shape, dtype=declared.dtype or seen.dtype)
        except ValueError as error:
            raise ValueError(f"{label(path)}: {error}") from None
    if not nests.is_container(values):
        return _infer_leaf(path, values, lead) if declared is None else declared
    _check_container(path, values)
    if declared is None:
        return nests.like(values, [_infer(None, child, lead, (*path, key)) for key, child in nests.children(values)])
    if isinstance(declared, tuple) != isinstance(values, tuple):
        return declared  # the values are refused when they are matched against it
    known, given = dict(nests.children(declared)), dict(nests.children(values))
    keys = list(known) if isinstance(declared, tuple) else [*known, *(key for key in given if key not in known)]
    found = [_infer(known.get(key), given[key], lead, (*path, key)) if key in given else known[key] for key in keys]
    return nests.like(declared, found) if isinstance(declared, tuple) else dict(zip(keys, found, strict=True))


def _infer_leaf(path: Path, value: Any, lead: int) -> Field:
    array = to_array(label(path), value)
    is_float = array.dtype.kind == "f" or (path[0] == "reward" and array.dtype.kind in "biu")
    if array.dtype.itemsize == 0:
        raise TypeError(f"{label(path)} must hold numbers, not {show(value)}")
    return Field(array.shape[lead:], np.float32 if is_float else array.dtype)


@dataclass(frozen=True)
class Leaf:
    """One array-valued field, and where it lies in a row."""

    path: Path
    field: Field
    offset: int
    frames: Frames | None = None

    @property
    def size(self) -> int:
        """The bytes that it takes in a row: its value, or a reference to each of its frames."""
        return self.field.nbytes if self.frames is None else 8 * self.frames.stack


class Layout:
    """A nest of fields, packed in order into a row of `width` bytes. `Frames` of unknown shape or dtype have no leaf.

    Attributes:
        pools: Each `Frames` leaf, with its `next_` twin if they can share frames.
    """

    def __init__(self, nest: dict[str, Any]) -> None:
        self.nest = nest
        self.leaves: dict[Path, Leaf] = {}
        self.width = 0
        for path, spec in nests.leaves(nest):
            field, frames = (spec.field, spec) if isinstance(spec, Frames) else (spec, None)
            if field is not None:
                self.leaves[path] = Leaf(path, field, self.width, frames)
                self.width += self.leaves[path].size
        self.pools: list[list[Leaf]] = []
        framed = {path: leaf for path, leaf in self.leaves.items() if leaf.frames}
        for path in sorted(framed, key=lambda path: len(str(path[0]))):  # a field comes before its twin
            if (leaf := framed.pop(path, None)) is not None:
                is_pair = twin_of(path) in framed and framed[twin_of(path)].frames == leaf.frames
                self.pools.append([leaf, framed.pop(twin_of(path))] if is_pair else [leaf])
        if len(self.leaves) > MAX_LEAVES:
            raise ValueError(f"a step can have at most {MAX_LEAVES} arrays, not {len(self.leaves)}")
