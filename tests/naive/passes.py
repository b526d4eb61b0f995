"""The passes of `Epochs`, whose order is hidden."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pass:
    """One way that a pass may stand."""

    number: int = 0
    due: frozenset = frozenset()  # ids whose turn is still to come
    doubtful: frozenset = frozenset()  # ids that were unservable at a sample, and may have lost their turn in it


def after_batch(passes, ids, n, servable, drop_last):
    """The ways that it may stand once `sample(n)` has given these ids."""
    servable, drawn = frozenset(servable), frozenset(ids)
    least = n if drop_last else 1
    assert least <= len(drawn) == len(ids) <= n
    before = passes | {Pass(old.number + 1, servable) for old in passes if len(old.due & servable) < least}
    after = set()
    for old in before:
        left, due = old.due | old.doubtful, (old.due & servable) - drawn
        if drawn <= left and len(ids) == n:
            after.add(Pass(old.number, due, left - due - drawn))
        elif drawn <= left and not due:  # a short batch uses up the pass
            after.add(Pass(old.number))
    assert after, f"{ids} fits none of {before}"
    return after
