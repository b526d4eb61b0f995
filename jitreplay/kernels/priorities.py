"""From errors to priorities, from priorities to masses, and from masses to weights."""

import math

from jitreplay.kernels.arguments import Bytes, Floats, Ints, Singles, Struct
from jitreplay.kernels.compiler import helper, kernel
from jitreplay.kernels.power import exp2, log2
from jitreplay.kernels.primitives import bits_of, floats_at, from_bits, ints_at, part, pick, singles_at
from jitreplay.kernels.ring import HAS_PRIORITY, ID_LIMIT, Snapshot, env_of, id_in, slot_of, slots_to_ids
from jitreplay.kernels.tree import FAN, Tree, bound_leaf, find, refresh, scatter_points, set_leaf


class Update(Struct):
    """Room for the held steps of one update."""

    slots: Ints
    values: Floats
    stale: Ints  # one word: a running count of ids that had left the buffer
    limit: float  # the largest priority allowed


class Masses(Struct):
    """A tree over the rings' slots, and how far it has followed them.

    A step's leaf is its `kept` mass while it can be served, and 0 otherwise. Where every step can be served,
    `servable` is empty and `kept` is the leaves.
    """

    seen: Snapshot
    tree: Tree
    kept: Floats
    servable: Bytes
    settled: Ints  # per env: the first id that may yet become servable
    taken: Ints  # per env: the first id that has no mass yet
    opened: Ints  # per env: `settled`, when the tree last followed it
    dropped: Ints  # per env: its oldest id, when the tree last followed it
    touched: Ints  # scratch for `refresh`


@kernel
def read_update(seen: Snapshot, update: Update, ids_at: int, errors_at: int, wide: bool, count: int) -> int:
    """Check int64 ids and float errors (float64 if `wide`), given by address, and keep those of held steps.

    Returns how many were kept, or `~i` if item i is bad.
    """
    ring, ids = seen.ring, ints_at(ids_at, count)
    kept = stale = 0
    for i in range(count):
        priority = abs(floats_at(errors_at, count)[i] if wide else singles_at(errors_at, count)[i])
        if not priority <= update.limit or ids[i] < -1 or ids[i] >= ID_LIMIT:
            return ~i
        if ids[i] >= 0:
            env = env_of(ring, ids[i])
            if ids[i] >= seen.ends[env]:
                return ~i
            update.slots[kept], update.values[kept] = slot_of(ring, ids[i]), priority
            held = ids[i] >= seen.oldest[env]
            kept += held
            stale += not held
    update.stale[0] += stale
    return kept


@helper
def _mass(priority: float, alpha: float, eps: float, floor: float) -> float:
    base = pick(priority + eps, priority + eps > floor, floor)
    if alpha == 1:
        return base
    if alpha == 0.5:
        return math.sqrt(base)
    return pick(exp2(alpha * log2(base)), base > 0, 0.0)


@kernel
def to_masses(values: Floats, count: int, alpha: float, eps: float, floor: float) -> None:
    """Replace priorities by `max(priority + eps, floor) ** alpha`. Zero stays zero."""
    for i in range(count):
        values[i] = _mass(values[i], alpha, eps, floor)


@kernel
def set_masses(masses: Masses, slots: Ints, values: Floats, count: int) -> None:
    """Give held steps new masses. The last of equal slots wins. `slots` is overwritten."""
    for i in range(count):
        masses.kept[slots[i]] = values[i]
        if len(masses.servable) == 0 or masses.servable[slots[i]]:
            set_leaf(masses.tree, slots[i], values[i])
    refresh(masses.tree, slots, count)


@kernel
def set_priorities(
    masses: Masses, slots: Ints, values: Floats, count: int, alpha: float, eps: float, floor: float
) -> None:
    to_masses(values, count, alpha, eps, floor)
    set_masses(masses, slots, values, count)


@kernel
def draw_steps(masses: Masses, rng: Ints, points: Floats, strata: int, ids: Ints, found: Floats) -> bool:
    """A whole draw with replacement, in one call. Returns False, with nothing drawn, if no step has mass."""
    if not scatter_points(masses.tree, rng, points, strata):
        return False
    find(masses.tree, points, ids, found)
    slots_to_ids(masses.seen, ids)
    return True


@helper
def _touch(touched: Ints, count: int, slot: int) -> int:
    """Note a slot for `refresh`, unless the last one noted has the same parent. Returns the new count."""
    if 0 < count <= len(touched) and touched[count - 1] // FAN == slot // FAN:
        return count
    touched[min(count, len(touched) - 1)] = slot
    return count + 1


@kernel
def follow(masses: Masses, first_mass: float, alpha: float, eps: float, floor: float, limit: float) -> None:
    """Catch up with the snapshot. A new step gets the mass of its priority, up to `limit`, or else `first_mass`."""
    seen, ring, touched = masses.seen, masses.seen.ring, masses.touched
    gated, count = len(masses.servable) > 0, 0
    for env in range(ring.envs):
        end, oldest = seen.ends[env], seen.oldest[env]
        if masses.taken[env] < end or masses.dropped[env] < oldest:
            # First the steps that left and whose slots no held step has, such as the spare row's. Then the new ones.
            step, fresh = max(masses.dropped[env], end - ring.slots), max(masses.taken[env], oldest)
            while (step := fresh if step == oldest else step) < end:
                slot, mass = slot_of(ring, step), first_mass
                if step < oldest:
                    mass = 0.0
                elif len(ring.priorities) > 0 and ring.marks[slot] & HAS_PRIORITY:
                    priority = abs(ring.priorities[slot])
                    mass = _mass(pick(priority, priority <= limit, limit), alpha, eps, floor)
                masses.kept[slot] = mass
                set_leaf(masses.tree, slot, 0.0 if gated else mass)
                count = _touch(touched, count, slot)
                step += ring.envs
            masses.dropped[env] = oldest
            masses.taken[env] = end
        if gated:
            for step in range(max(masses.opened[env], oldest), masses.settled[env], ring.envs):
                slot = slot_of(ring, step)
                if masses.servable[slot]:
                    set_leaf(masses.tree, slot, masses.kept[slot])
                    count = _touch(touched, count, slot)
            masses.opened[env] = masses.settled[env]
    refresh(masses.tree, touched, count)


@kernel
def replant(masses: Masses) -> None:
    """Fill a tree that has no sums or bounds from `kept`, in which only steps that are held and taken keep a mass.

    The leaves of a gated tree are left for `follow`.
    """
    seen, ring = masses.seen, masses.seen.ring
    for slot in range(ring.slots):
        if masses.kept[slot] != 0:
            env = env_of(ring, slot)
            if id_in(seen, env, slot) >= masses.taken[env]:
                masses.kept[slot] = 0.0
            elif len(masses.servable) == 0:
                if masses.tree.leaves[slot] != masses.kept[slot]:  # a write would copy a page that a mapped load shares
                    masses.tree.leaves[slot] = masses.kept[slot]
                bound_leaf(masses.tree, slot, masses.kept[slot])
    for env in range(ring.envs):
        masses.dropped[env], masses.opened[env] = seen.oldest[env], 0
    refresh(masses.tree, masses.touched, len(masses.touched) + 1)


@kernel
def weigh(masses: Floats, weights: Singles, size: int, beta: float, smallest: float) -> None:
    """Set `(mass / least) ** -beta`, where `least` is the smallest of `smallest` and each run of `size` masses."""
    for start in range(0, len(masses), size):
        run, out, least = part(masses, start, size), part(weights, start, size), bits_of(smallest)
        for i in range(size):
            least = min(least, bits_of(run[i]))  # positive floats are ordered as their bits are, and this vectorises
        shift = log2(from_bits(least))
        for i in range(size):
            out[i] = exp2(beta * (shift - log2(run[i])))
