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
        """Draw a batch. It raises `ValueError` if too few steps can be drawn.

        Args:
            n: The number of rows, or `(k, n)` for k such batches.
            beta: The exponent of the weights, in place of the sampler's.
        """

    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator over samples.

        Args:
            size: As `sample`'s `n`.
            count: How many to give. By default it never ends.
            prefetch: The most that it may draw ahead.
            beta: As for `sample`.
        """

    def dataset(self, batch_size: int | tuple[int, int], *, count: int | None = None, beta: float | None = None) -> Any:
        """The same samples as a torch `IterableDataset`, for `DataLoader(dataset, batch_size=None)`.

        Args:
            batch_size: As `sample`'s `n`.
            count: The batches of an epoch. By default it never ends.
            beta: As for `sample`.
        """

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`, if there are priorities.

        Args:
            ids: From its own batches. -1 is skipped, and so are ids that have left.
            errors: One for each id.
        """

    def get(self, ids: Any) -> Batch:
        """The steps with these ids, without views.

        Args:
            ids: Of any shape. It raises `ValueError` unless all are still held.
        """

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
        """Add one step for each env, or for some of them.

        Args:
            values: The fields as a mapping, instead of keywords or beside them.
            where: A mask over the envs, for values of full length.
            envs: The numbers of the envs that the values belong to.
            **named: Each field's value.
        """

    def end_episode(self, envs: Any = None) -> None:
        """Say that some envs were reset with no flag set.

        Args:
            envs: Their numbers, or a mask. By default, all.
        """

    def close(self) -> None:
        """Stop writing. A writer's steps stay in its buffer. Closing again does nothing, and adding raises."""

    def __enter__(self: _W) -> _W:
        """Itself, to be closed at the block's end."""

    def __exit__(self, *_: object) -> None: ...
