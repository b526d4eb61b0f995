"""The error for a library that isn't installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed_by(what: str, *, extra: str) -> Iterator[None]:
    """Around the imports that `what` needs, which `extra` installs."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f'{what} lacks a library: install jitreplay with its "{extra}" extra ({error})') from error
