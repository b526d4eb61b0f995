"""What an audit reports, and its words."""

import textwrap
from dataclasses import dataclass

from jitreplay.utils.messages import count_of

# For each kind of finding, what was found and its likely cause.
WORDS = {
    "nan": (
        "holds NaN",
        "the simulator or the policy diverged, or a normaliser divided by a variance of zero.",
    ),
    "inf": (
        "holds an infinity",
        "an overflow, a division by zero, the log of zero, or a sensor that reports no reading as infinity.",
    ),
    "mismatch": (
        "isn't the next step's {twin} inside an episode",
        "a reset with no flag set and no end_episode(), a loop that lacks `obs = next_obs`, several envs added as "
        "one, steps skipped or shuffled, or an array that changed before it was added.",
    ),
    "unchanged": (
        "equals its {twin} throughout",
        "both are one array, which the env changes in place (copy it before stepping), or `obs = next_obs` comes "
        "before the add. It is normal for a goal.",
    ),
    "stuck": (
        "equals its {twin} for whole episodes",
        "one env has stalled or changes its array in place, or the agent never moves.",
    ),
    "unlike": (
        "differs from {twin} in shape or dtype",
        "only one of the two was declared. They are compared, at the lower precision, only if both are numbers or "
        "both strings, of one shape.",
    ),
    "broadcasts": (
        "",
        "an env or a wrapper that gives each reward an axis, so `batch.reward + batch.discount * v` is (B, B). Add "
        "scalars, as in reward=reward[..., 0], or use batch.discount.reshape(batch.reward.shape).",
    ),
    "never_set": (
        "is never set",
        "no episode has ended this way, which is normal for many envs, or the flag is lost before the add.",
    ),
    "no_flag": (
        "is named by Ends, but is no field of one number a step",
        "the flag has another name, so episodes run into each other. Pass it, as in "
        "ends=Ends(terminated='done', truncated=None), or say that there is none with Ends(None, None).",
    ),
    "constant": (
        "is constant",
        "a placeholder, or a variable that the loop never updates. It is normal for a reward that is paid for every "
        "step, or hasn't been reached yet.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """One thing that an audit found in one field.

    The kinds are:

    - `"nan"`, `"inf"`: steps that hold one. A fault.
    - `"mismatch"`: steps whose `next_obs` isn't the next step's `obs`, with no flag or cut between them. A fault.
    - `"unchanged"`: a `next_obs` that equals its `obs` in every step. A fault for a whole observation, but not for one
      entry, such as a goal.
    - `"stuck"`: episodes of 8 or more steps in which it does. The ids are their first steps.
    - `"unlike"`: a `next_obs` of another shape or dtype than `obs`. Floats are then compared at the lower precision,
      and two shapes not at all.
    - `"broadcasts"`: under `NStep`, a reward of one number whose shape isn't the discount's.
    - `"never_set"`: a flag that `Ends` names is never set.
    - `"no_flag"`: `Ends` names flags, but the buffer has none of them.
    - `"constant"`: a field that is the same in every step. A fault only for an `obs` or `next_obs` that is one array.

    Attributes:
        kind: Which check found it.
        field: The field's name, with dots inside a nest, such as `"obs.image"`.
        count: The steps that it was found in.
        ids: Up to five of those.
        fault: Whether the data is almost surely wrong. Otherwise it is only worth a look.
        message: What was found, in words.
        cause: What usually leads to it.
    """

    kind: str
    field: str
    count: int
    ids: tuple[int, ...]
    fault: bool
    message: str
    cause: str

    def __str__(self) -> str:
        examples = ", ".join(map(str, self.ids)) + (", ..." if self.count > len(self.ids) else "")
        cause = textwrap.fill(f"likely cause: {self.cause}", 100, initial_indent=" " * 7, subsequent_indent=" " * 7)
        return f"{'FAULT' if self.fault else 'note '}  {self.message}\n       ids: {examples}\n{cause}"


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found, faults first. It is true if `ok`.

    Attributes:
        steps: The steps that were read.
        skipped: The steps that left the buffer before their turn.
        findings: The faults, and then the notes.
        excluded: The held steps that are excluded.
        expired: The held steps that have expired.
    """

    steps: int
    skipped: int
    findings: tuple[Finding, ...]
    excluded: int = 0
    expired: int = 0

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings that are almost surely wrong."""
        return tuple(finding for finding in self.findings if finding.fault)

    @property
    def notes(self) -> tuple[Finding, ...]:
        """The findings that are only worth a look."""
        return tuple(finding for finding in self.findings if not finding.fault)

    @property
    def ok(self) -> bool:
        """Whether there is no fault. There may be notes."""
        return not self.faults

    def __bool__(self) -> bool:
        """The same as `ok`."""
        return self.ok

    def __repr__(self) -> str:
        skipped = f" ({self.skipped:,} more left the buffer meanwhile)" if self.skipped else ""
        if self.excluded or self.expired:
            skipped += f" (the buffer has {self.excluded:,} excluded and {self.expired:,} expired)"
        found = f"{count_of(len(self.faults), 'fault')}, {count_of(len(self.notes), 'note')}"
        return "\n".join([f"Audit of {count_of(self.steps, 'step')}{skipped}: {found}", *map(str, self.findings)])
