"""What an entry in the table of calls is, and how its object is watched and put to use."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import jitreplay as jr
from jitreplay.buffer.calls import ReadCalls
from jitreplay.utils import nests
from tests.released.test_public import MODULES, exports

Place = tuple[Any, ...]  # an argument's name, then any keys and positions inside it


def state_of(subject: Any) -> Any:
    """All that a refused call must leave as it was."""
    subject = getattr(subject, "watched", subject)
    if isinstance(subject, jr.RolloutBuffer):
        return repr(subject), state_of(subject._buffer)
    if not isinstance(subject, ReadCalls):
        return pickle.dumps(subject)
    ids, kept = subject.ids(), subject._reader.arrays.kept
    steps = repr(subject.fields), subject._table.ring.marks.tobytes(), subject.stats(), subject.views
    rows = [pickle.dumps(value) for _, value in nests.leaves(dict(subject.get(ids).numpy()))] if len(ids) else []
    return steps, rows, ids.tobytes(), subject.masses(ids).tobytes(), kept["reader.rng"].tobytes()


def use(thing: Any) -> None:
    """Put a result to work, since a value that was let in may only strike later."""
    if isinstance(thing, Iterator):
        next(thing, None)
    thing = getattr(thing, "watched", thing)
    if isinstance(thing, ReadCalls | jr.Mix) and (isinstance(thing, jr.Mix) or len(thing)):
        use(batch := thing.sample(2))
        thing.update_priorities(batch.ids, np.arange(len(batch.ids)) / 2 + 0.5)
    elif isinstance(thing, jr.Batch):
        weights = np.asarray(thing.weights)
        assert ((weights >= 0) & (weights <= 1)).all(), f"the weights are {weights}"
    if type(thing).__module__.startswith("jitreplay"):
        repr(thing)


@dataclass(frozen=True)
class Call:
    """One good call. Each parameter is replaced in turn, whether it is among `given` or not.

    Attributes:
        name: As in `tests/public.txt`. A setter's ends with `=`, and its one argument is `value`.
        given: The arguments by name, or a function from the subject to them.
        subject: Makes the object that is called, or that a function is given. A refusal must leave it unchanged.
        then: Uses the result of a call that was accepted.
        inside: The arguments whose items are replaced too, to any depth.
        only: The only arguments to replace, where the rest are another library's or another entry's.
        values: The only wrong values that can reach it.
        note: Tells entries of one name apart.
        stops_at: The words of an error that comes only once the arguments have been accepted.
    """

    name: str
    given: Any = None
    subject: Callable[[], Any] = lambda: None
    then: Callable[[Any], Any] = use
    state: Callable[[Any], Any] = state_of
    inside: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    values: tuple[str, ...] | None = None
    note: str = ""
    stops_at: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name

    def function(self, subject: Any) -> Callable[..., Any]:
        owner, _, member = self.name.rpartition(".")
        if member.endswith("="):
            return lambda value: setattr(subject, member[:-1], value)
        if owner == "cli":
            return lambda path: subject(member, path)
        if owner in MODULES:
            return exports((owner,))[self.name]
        return getattr(getattr(jr, owner) if subject is None else subject, member)

    def arguments(self, subject: Any) -> dict[str, Any]:
        return dict((self.given(subject) if callable(self.given) else self.given) or {})

    def places(self, subject: Any) -> list[Place]:
        given, parameters = self.arguments(subject), inspect.signature(self.function(subject)).parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        starred = {each.name for each in parameters if each.kind == each.VAR_POSITIONAL}
        names = [name for name in dict.fromkeys([*named, *given]) if name not in starred]
        places: list[Place] = [(name,) for name in (names if self.only is None else self.only)]
        return places + [place for name in self.inside for place in _inside(given[name], (name,))]


def _inside(value: Any, place: Place) -> Iterator[Place]:
    """Of a list, the first item stands for all."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, tuple | list) else ()
    for key in list(keys)[: 1 if isinstance(value, list) else None]:
        yield (*place, key)
        yield from _inside(value[key], (*place, key))


def replaced(holder: Any, place: Place, wrong: Callable[[Any], Any]) -> Any:
    """A copy of the arguments, with a wrong value at one place."""
    key, items = place[0], dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))
    items[key] = replaced(items[key], place[1:], wrong) if place[1:] else wrong(items.get(key))
    return items if isinstance(holder, dict) else type(holder)(items.values())


def invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    named, positional = dict(arguments), []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.POSITIONAL_ONLY and each.name in named:
            positional.append(named.pop(each.name))
        elif each.kind == each.VAR_POSITIONAL:
            positional += named.pop(each.name, ())
    return function(*positional, **named)


def plain(owner: str, subject: Callable[[], Any], members: str, **options: Any) -> list[Call]:
    """Methods whose good call has no arguments."""
    return [Call(f"{owner}.{member}", None, subject, **options) for member in members.split()]
