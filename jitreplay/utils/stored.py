"""Checks of what a file gave, and the error that they raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.messages import describe


class CheckpointError(ValueError):
    """A checkpoint, a state dict or a mapped folder is damaged, or is of a format that this version can't read."""


def check_stored(name: str, array: NDArray[Any], lowest: Any, highest: Any) -> None:
    """Refuse a stored array unless it lies within the bounds, each of which is a number or an array. NaN never does."""
    if np.ndim(lowest) or np.ndim(highest) or (array.size and not lowest <= array.min() <= array.max() <= highest):
        outside = array[~((array >= lowest) & (array <= highest))]
        if outside.size:
            raise CheckpointError(f"the array {name!r} holds {describe(outside[0])}, which is out of range")


@contextmanager
def as_checkpoint_error(name: object) -> Iterator[None]:
    """Report whatever is wrong with a file's content as that file's fault."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(str(error) if str(name) in str(error) else f"{name} is invalid: {error}") from None
    except KeyError as error:
        raise CheckpointError(f"{name} is invalid: it lacks {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError, SyntaxError) as error:
        raise CheckpointError(f"{name} is invalid: {error}") from None


def check_list(value: Any, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        raise ValueError(f"a list of up to {most:,} items is needed, not {describe(value)}")
    return value


def check_short_name(value: Any) -> str:
    if not isinstance(value, str) or len(value) > 200 or not value.isprintable():
        raise ValueError(f"a short name is needed, not {describe(value)}")
    return value
