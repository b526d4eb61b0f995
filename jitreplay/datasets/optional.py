"""The error for a library that isn't installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed_by(call: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f'{call}() lacks a library: install jitreplay with its "datasets" extra ({error})') from error
