"""What a learner and an actor may ask of whatever they are given."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from jitreplay.delivery.batch import Batch
from jitreplay.engine.prefetching import Batches

_W = TypeVar("_W", bound="Writable")

# Both list only methods, since `isinstance` may read a property, and those of a closed buffer raise.


@runtime_checkable
class Readable(Protocol):
    """What a learner draws from: a `ReplayBuffer`, a `BufferReader`, a `Mix` or a `ShardedBuffer`.

    An id means something only to the object whose batch held it. A batch never changes once it is handed out, and bad
    arguments raise before anything has changed. `isinstance` tells only whether an object has these methods.
    """

    def __len__(self) -> int:
        """The steps that are held, whether or not they can be drawn."""

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw `n` rows, or with `(k, n)`, k such batches. It raises `ValueError` if too few steps can be drawn."""

    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator over `count` samples, or endless ones, which itself draws at most `prefetch` ahead."""

    def dataset(self, batch_size: int | tuple[int, int], *, count: int | None = None, beta: float | None = None) -> Any:
        """The same samples as a torch `IterableDataset`, for `DataLoader(dataset, batch_size=None)`."""

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`, if there are priorities. -1 and ids that have left are skipped."""

    def get(self, ids: Any) -> Batch:
        """The steps with these ids, of any shape, without views. It raises `ValueError` unless all are still held."""

    def stats(self) -> dict[str, Any]:
        """A new dict of figures. A mix has each source's dict under its name."""


@runtime_checkable
class Writable(Protocol):
    """What an actor adds to: a `ReplayBuffer`, a `BufferWriter`, a `ShardedWriter` or a `RolloutBuffer`.

    Values are checked and copied at the call, and a refused call changes nothing. `isinstance` tells only whether an
    object has these methods.
    """

    def add(
        self, values: Mapping[str, Any] | None = None, /, *, where: Any = None, envs: Any = None, **named: Any
    ) -> None:
        """Add one step for each env, or for those in the mask `where` or the list `envs`. Fields go by name."""

    def end_episode(self, envs: Any = None) -> None:
        """Say that these envs, or all, were reset with no flag set."""

    def close(self) -> None:
        """Stop writing. A writer's steps stay in its buffer. Closing again does nothing, and adding raises."""

    def __enter__(self: _W) -> _W:
        """Itself, to be closed at the block's end."""

    def __exit__(self, *_: object) -> None: ...
