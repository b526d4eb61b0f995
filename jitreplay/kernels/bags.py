"""Offer steps to a bag, which lets a rule choose the step that leaves.

A rule is a task that is given the address of the new step's number, if it reads one, the spare slot, and whether the
bag is full. It returns the slot that is spare afterwards: the next one, one whose step leaves, or the same one if the
new step isn't kept. The new step's arrival has been written.
"""

from jitreplay.kernels.columns import NumberColumn, key_at, key_in
from jitreplay.kernels.compiler.arguments import Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.intrinsics.primitives import fetch_add, finish_writes, store_release
from jitreplay.kernels.lowest import Tournament, lowest_key, lowest_leaf, replay, replay_all, set_key
from jitreplay.kernels.random import fraction_after
from jitreplay.kernels.ring import ID_LIMIT, Cursors, Ring, read_cursors
from jitreplay.kernels.writing import AppendJob, write_row

MOST_WRITES = 2**31 - 1  # of one slot


class Rule(Struct):
    choose: Task
    leaf: int  # of the field that it reads, or -1
    cursors: Cursors
    catch_up: tuple[Task, ...]  # brings what it knows of the held steps up to `cursors`
    edits: Int64Array  # `Table.edits`
    # How far that knowledge has come, in one word each.
    taken: Int64Array
    dropped: Int64Array
    seen_edits: Int64Array


class BagJob(Struct):
    target: AppendJob
    rule: Rule


@helper
def _catch_up(rule: Rule) -> None:
    """After a load, a clear, an assign or another process's writes."""
    ring = rule.cursors.ring
    if (rule.taken[0] != ring.ends[0]) | (rule.dropped[0] != ring.origins[0]) | (rule.seen_edits[0] != rule.edits[0]):
        read_cursors(rule.cursors)
        for i in range(len(rule.catch_up)):
            run(rule.catch_up[i])
        rule.dropped[0], rule.seen_edits[0] = ring.origins[0], rule.edits[0]


@kernel
def offer(job: BagJob, sources: Int64Array, steps: int, envs: Int64Array, priorities: Float64Array) -> int:
    """A bag's `append`. It returns False at the step for which ids run out."""
    ring, rule, end = job.target.rows.ring, job.rule, job.target.rows.ring.ends[0]
    if end + steps * len(envs) >= ID_LIMIT:
        return False
    _catch_up(rule)
    spare = ring.spares[end % len(ring.spares)]
    for item in range(steps * len(envs)):
        if envs[item % len(envs)] < 0:
            continue
        if (ring.writes[spare] == MOST_WRITES) | ((ring.writes[spare] + 1) * ring.slots > ID_LIMIT):
            return False
        finish_writes()
        ring.arrivals[spare] = end + 1
        finish_writes()  # a reader that sees any of a row's new bytes must also see that its old step has left
        number = sources[rule.leaf] + item * job.target.sizes[rule.leaf] if rule.leaf >= 0 else 0
        following = run(rule.choose, number, spare, end - ring.floors[0] >= ring.slots - 1)
        if following != spare:
            ring.writes[spare] += 1
            write_row(job.target, spare, sources, item, priorities)
        spare, end = following, end + 1
        ring.spares[end % len(ring.spares)], rule.taken[0] = spare, end
        store_release(ring.ends, 0, end)
        fetch_add(ring.version, 0, 1)
    return True


class Lottery(Struct):
    ring: Ring
    seed: Int64Array  # one word


@kernel
def choose_at_random(job: Lottery, number: int, spare: int, is_full: bool) -> int:
    """Vitter's Algorithm R."""
    ring = job.ring
    if not is_full:
        return spare + 1
    place = int(fraction_after(job.seed[0], ring.ends[0] + 1) * (ring.ends[0] - ring.floors[0] + 1))
    return place + (place >= spare) if place < ring.slots - 1 else spare


class Ranking(Struct):
    cursors: Cursors
    column: NumberColumn
    tree: Tournament  # over the slots, with their arrivals as ties


@kernel
def choose_worst(job: Ranking, number: int, spare: int, is_full: bool) -> int:
    tree, key = job.tree, key_at(job.column, number)
    if is_full and key < lowest_key(tree):
        return spare
    following = lowest_leaf(tree) if is_full else spare + 1
    set_key(tree, spare, key)
    replay(tree, spare, following)
    replay(tree, following, following)
    return following


@kernel
def follow_ranking(job: Ranking, slots: Int64Array, kind: int) -> int:
    """Slots that hold no step may take part with any key: all but the spare one get a step before one has to leave."""
    for i in range(len(slots)):
        set_key(job.tree, slots[i], key_in(job.column, slots[i]))
    replay_all(job.tree, slots, job.cursors.spare[0])
    return 0
