"""The names that a script may take for a buffer's options, and `beta`, which is one."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

from jitreplay.engine.reader import Reader
from jitreplay.samplers import Prioritized, Sampler
from jitreplay.utils.assignments import NO_VALUE
from jitreplay.utils.checks import check_float
from jitreplay.utils.commits import Change, set_attributes
from jitreplay.utils.messages import warn_caller
from jitreplay.views import NStep, View

_OF_THE_SAMPLER = "It is an option of the sampler, which is fixed once the buffer is made."
_OF_NSTEP = "It is an option of NStep, as in views=[NStep(3, gamma=0.99)]."

ADVICE = {
    **{field.name: _OF_THE_SAMPLER for field in dataclasses.fields(Prioritized)},
    **dict.fromkeys(("n", "n_steps", "gamma"), _OF_NSTEP),
    "beta": "Pass it to each sample, as in sample(n, beta=0.5).",
}


def options_of(sampler: Sampler, views: Iterable[View], *others: Any) -> dict[str, Any]:
    """The options of these parts, and those that scripts assign whichever parts there are."""
    options = dict.fromkeys(("alpha", "beta", "gamma", "n_steps"), NO_VALUE)
    for part in (*others, *views, sampler):
        if dataclasses.is_dataclass(part):
            options |= {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        if isinstance(part, NStep):
            options["n_steps"] = part.n
    return options | {"n_envs": options.get("num_envs", NO_VALUE), "sampler": sampler}


def _as_beta(value: Any) -> float | None:
    try:
        return check_float("beta", value)
    except (TypeError, ValueError):
        return None


class HasBeta:
    _reader: Reader
    _assigned_beta: Any = NO_VALUE  # it reads back even if no reader took it

    @property
    def beta(self) -> Any:
        """The exponent of the weights, unless `sample` is given one: the sampler's, until a number is assigned.

        Checkpoints, state dicts and pickles hold that number, and `del` brings the sampler's back. Assigning anything
        but a number of at least 0 warns, and leaves the exponent as it was.
        """
        return self._reader.beta if self._assigned_beta is NO_VALUE else self._assigned_beta

    @beta.setter
    def beta(self, value: Any) -> None:
        beta = _as_beta(value)
        if beta is None:
            self._assigned_beta = value
            warn_caller("assigning `beta` has no effect unless it is a finite number of at least 0")
        else:
            self._put_in_force(beta, set_attributes(self, _assigned_beta=beta))

    @beta.deleter
    def beta(self) -> None:
        self._put_in_force(None, partial(vars(self).pop, "_assigned_beta", None))

    def _put_in_force(self, beta: float | None, note: Change) -> None:
        try:
            self._reader.assign_beta(beta, note)
        except (AttributeError, ValueError):  # there is no reader yet, or none any more
            note()

    def _share_beta(self, reader: Reader) -> dict[str, float]:
        """Give a new reader the exponent that was assigned here, or return the attributes for one that it brings."""
        brought, own = reader.assigned_beta, _as_beta(self._assigned_beta)
        if brought is None:
            reader.assign_beta(own)
        elif own is not None or self._assigned_beta is NO_VALUE:
            return {"_assigned_beta": brought}
        return {}

    def _adopt_pickled_beta(self) -> None:
        """In a pickle of version 0.1.0, `beta` is an attribute of the user's own."""
        if "beta" in vars(self) and type(self).beta is HasBeta.beta:
            self._assigned_beta = vars(self).pop("beta")
            vars(self).update(self._share_beta(self._reader))
