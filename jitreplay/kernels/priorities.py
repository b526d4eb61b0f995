"""From errors to priorities, from priorities to masses, and from masses to weights."""

import math

from jitreplay.kernels.compiler.arguments import ByteArray, Float32Array, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.intrinsics.primitives import (
    bits_of,
    float32s_at,
    float64s_at,
    from_bits,
    int64s_at,
    local_ints,
    select,
    slice_of,
    start_of,
)
from jitreplay.kernels.power import exp2, log2
from jitreplay.kernels.ring import (
    HAS_PRIORITY,
    ID_LIMIT,
    Cursors,
    Ring,
    env_of,
    id_in,
    is_bag,
    is_in_bag,
    is_still_held,
    slot_of,
    slots_to_ids,
    was_issued,
)
from jitreplay.kernels.trails import ARRIVED, REGATED
from jitreplay.kernels.tree import (
    FAN,
    Tree,
    bound_leaf,
    draw_distinct,
    extreme_mass,
    refresh_sums,
    scatter_points,
    set_leaf,
)


class Update(Struct):
    """Room for the held steps of one update."""

    slots: Int64Array
    values: Float64Array
    stale: Int64Array  # one word: a running count of ids that had left the buffer
    limit: float  # the largest priority allowed


class MassTree(Struct):
    """A tree over the rings' slots, and how far it has followed them.

    A step's leaf is its `kept` mass while it can be served, and 0 otherwise. Where every step can be served,
    `servable` is empty and `kept` is the leaves.
    """

    cursors: Cursors
    tree: Tree
    kept: Float64Array
    servable: ByteArray
    decided: Int64Array  # per env: the first id that may yet become servable
    narrowing: int  # `Snapshot.narrowing`
    taken: Int64Array  # per env: the first id that has no mass yet
    opened: Int64Array  # per env: `decided`, when the tree last followed it
    dropped: Int64Array  # per env: its oldest id, when the tree last followed it
    touched: Int64Array  # scratch for `refresh_sums`
    first: Float64Array  # the mass for new steps, or after a sample or an update 0, until it is read off the tree


class PriorityJob(Struct):
    """The options of `Prioritized`, for its tree."""

    masses: MassTree
    alpha: float
    beta: float
    assigned_beta: Float64Array  # one word, which replaces `beta` unless it is NaN
    eps: float
    floor: float
    limit: float  # the largest priority allowed


class MassDraw(Struct):
    masses: MassTree
    rng: Int64Array
    is_stratified: bool
    search: Task  # `find_some`


class DistinctDraw(Struct):
    masses: MassTree
    rng: Int64Array
    points: Float64Array  # scratch for a batch
    slots: Int64Array


@kernel
def read_update(cursors: Cursors, update: Update, ids_at: int, errors_at: int, wide: bool, count: int) -> int:
    """Check int64 ids and float errors (float64 if `wide`), given by address, and keep those of held steps.

    Returns how many were kept, or `~i` if item i is bad.
    """
    ring, ids = cursors.ring, int64s_at(ids_at, count)
    kept = stale = 0
    for i in range(count):
        priority = abs(float64s_at(errors_at, count)[i] if wide else float32s_at(errors_at, count)[i])
        step = ids[i]  # read once, since another thread may be changing the user's array
        if not priority <= update.limit or step < -1 or step >= ID_LIMIT:
            return ~i
        if step >= 0:
            if not was_issued(cursors, step):
                return ~i
            update.slots[kept], update.values[kept] = slot_of(ring, step), priority
            held = is_still_held(cursors, step)
            kept += held
            stale += not held
    update.stale[0] += stale
    return kept


@helper
def _mass(priority: float, alpha: float, eps: float, floor: float) -> float:
    base = select(priority + eps, priority + eps > floor, floor)
    if alpha == 1:
        return base
    if alpha == 0.5:
        return math.sqrt(base)
    return select(exp2(alpha * log2(base)), base > 0, 0.0)


@kernel
def to_masses(values: Float64Array, count: int, alpha: float, eps: float, floor: float) -> None:
    """Replace priorities by `max(priority + eps, floor) ** alpha`. Zero stays zero."""
    for i in range(count):
        values[i] = _mass(values[i], alpha, eps, floor)


@helper
def _mass_on_arrival(
    ring: Ring, slot: int, first_mass: float, alpha: float, eps: float, floor: float, limit: float
) -> float:
    if len(ring.priorities) == 0 or not ring.marks[slot] & HAS_PRIORITY:
        return first_mass
    priority = abs(ring.priorities[slot])
    return _mass(select(priority, priority <= limit, limit), alpha, eps, floor)


@kernel
def refresh_leaves(masses: MassTree, slots: Int64Array, kind: int) -> int:
    """Follow these slots' gates and kept masses."""
    touched = slice_of(local_ints(), 0, len(slots))
    for i in range(len(slots)):
        slot = touched[i] = slots[i]
        set_leaf(masses.tree, slot, masses.kept[slot] if len(masses.servable) == 0 or masses.servable[slot] else 0.0)
    refresh_sums(masses.tree, touched, len(slots))
    return 0


class Tally(Struct):
    count: Int64Array  # one word


@kernel
def count_regated(job: Tally, slots: Int64Array, kind: int) -> int:
    job.count[0] += len(slots) if kind == REGATED else 0
    return 0


@kernel
def follow_bag(job: PriorityJob, slots: Int64Array, kind: int) -> int:
    """A bag's `follow_priorities`, for a trail."""
    masses, first = job.masses, fix_first_mass(job.masses)
    for i in range(len(slots)):
        mass = _mass_on_arrival(masses.cursors.ring, slots[i], first, job.alpha, job.eps, job.floor, job.limit)
        masses.kept[slots[i]] = select(mass, kind == ARRIVED, 0.0)
    return refresh_leaves(masses, slots, kind)


@kernel
def set_masses(masses: MassTree, slots: Int64Array, values: Float64Array, count: int) -> None:
    """Give held steps new masses. The last of equal slots wins. `slots` is overwritten."""
    for i in range(count):
        masses.kept[slots[i]] = values[i]
        if len(masses.servable) == 0 or masses.servable[slots[i]]:
            set_leaf(masses.tree, slots[i], values[i])
    refresh_sums(masses.tree, slots, count)


@kernel
def set_priorities(job: PriorityJob, slots: Int64Array, values: Float64Array, count: int) -> int:
    job.masses.first[0] = 0.0
    to_masses(values, count, job.alpha, job.eps, job.floor)
    set_masses(job.masses, slots, values, count)
    return 0


@kernel
def draw_steps(job: MassDraw, ids: Int64Array, found: Float64Array, size: int) -> int:
    """Draw with replacement. Returns False, with nothing drawn, if no step has mass."""
    masses, addresses = job.masses, local_ints()
    if not scatter_points(masses.tree, job.rng, found, size if job.is_stratified else 1):
        return False
    addresses[0], addresses[1] = start_of(ids), start_of(found)
    run(job.search, start_of(addresses), 0, len(ids))
    slots_to_ids(masses.cursors, ids)
    masses.first[0] = 0.0
    return True


@kernel
def draw_distinct_steps(job: DistinctDraw, ids: Int64Array, found: Float64Array, size: int) -> int:
    """Draw runs of `size` distinct steps. Returns False, with nothing drawn, if too few have mass."""
    masses, before = job.masses, job.rng[0]
    for start in range(0, len(ids), size):
        slots, run_masses = slice_of(ids, start, size), slice_of(found, start, size)
        if not draw_distinct(masses.tree, job.rng, job.points, slots, run_masses, job.slots):
            job.rng[0] = before
            return False
    slots_to_ids(masses.cursors, ids)
    masses.first[0] = 0.0
    return True


@helper
def _touch(touched: Int64Array, count: int, slot: int) -> int:
    """Note a slot for `refresh_sums`, unless the last one noted has the same parent. Returns the new count."""
    if 0 < count <= len(touched) and touched[count - 1] // FAN == slot // FAN:
        return count
    touched[min(count, len(touched) - 1)] = slot
    return count + 1


@kernel
def follow_rings(masses: MassTree, first_mass: float, alpha: float, eps: float, floor: float, limit: float) -> None:
    """Catch up with the snapshot. A new step gets the mass of its priority, up to `limit`, or else `first_mass`."""
    cursors, ring, touched = masses.cursors, masses.cursors.ring, masses.touched
    gated, count = len(masses.servable) > 0, 0
    for env in range(ring.envs):
        end, oldest = cursors.ends[env], cursors.oldest[env]
        if masses.taken[env] < end or masses.dropped[env] < oldest:
            # First the steps that left and whose slots no held step has, such as the spare row's. Then the new ones.
            step, fresh = max(masses.dropped[env], end - ring.slots), max(masses.taken[env], oldest)
            while (step := fresh if step == oldest else step) < end:
                slot = slot_of(ring, step)
                mass = 0.0 if step < oldest else _mass_on_arrival(ring, slot, first_mass, alpha, eps, floor, limit)
                masses.kept[slot] = mass
                set_leaf(masses.tree, slot, 0.0 if gated else mass)
                count = _touch(touched, count, slot)
                step += ring.envs
            for step in range(oldest, min(oldest + masses.narrowing * ring.envs, end), ring.envs):
                if not masses.servable[slot_of(ring, step)]:
                    set_leaf(masses.tree, slot_of(ring, step), 0.0)
                    count = _touch(touched, count, slot_of(ring, step))
            masses.dropped[env] = oldest
            masses.taken[env] = end
        if gated:
            for step in range(max(masses.opened[env], oldest), masses.decided[env], ring.envs):
                slot = slot_of(ring, step)
                if masses.servable[slot]:
                    set_leaf(masses.tree, slot, masses.kept[slot])
                    count = _touch(touched, count, slot)
            masses.opened[env] = masses.decided[env]
    refresh_sums(masses.tree, touched, count)


@kernel
def follow_flat(masses: MassTree) -> int:
    """Catch up, with a mass of 1 for every step."""
    follow_rings(masses, 1.0, 0.0, 1.0, 0.0, 0.0)
    return 0


@kernel
def fix_first_mass(masses: MassTree) -> float:
    if masses.first[0] == 0:
        largest = extreme_mass(masses.tree, masses.tree.highs, 1.0)
        masses.first[0] = largest if largest > 0 else 1.0
    return masses.first[0]


@kernel
def fix_first(masses: MassTree) -> int:
    fix_first_mass(masses)
    return 0


@kernel
def follow_priorities(job: PriorityJob) -> int:
    follow_rings(job.masses, fix_first_mass(job.masses), job.alpha, job.eps, job.floor, job.limit)
    return 0


@helper
def _has_mass(masses: MassTree, slot: int) -> bool:
    """Whether a slot's step is held, and has been given its mass."""
    cursors, ring = masses.cursors, masses.cursors.ring
    if is_bag(ring):
        return is_in_bag(cursors, slot) and ring.arrivals[slot] <= masses.taken[0]
    env = env_of(ring, slot)
    return id_in(cursors, env, slot) < masses.taken[env]


@kernel
def rebuild_tree(masses: MassTree) -> None:
    """Fill a tree that has no sums or bounds from `kept`, in which only steps that are held and taken keep a mass."""
    cursors, ring = masses.cursors, masses.cursors.ring
    for slot in range(ring.slots):
        if masses.kept[slot] != 0:
            if not _has_mass(masses, slot):
                masses.kept[slot] = 0.0
            elif len(masses.servable) == 0 or masses.servable[slot]:
                if masses.tree.leaves[slot] != masses.kept[slot]:  # a write would copy a page that a mapped load shares
                    masses.tree.leaves[slot] = masses.kept[slot]
                bound_leaf(masses.tree, slot, masses.kept[slot])
    for env in range(ring.envs):
        masses.dropped[env], masses.opened[env] = cursors.oldest[env], 0
    refresh_sums(masses.tree, masses.touched, len(masses.touched) + 1)


@kernel
def weigh(masses: Float64Array, weights: Float32Array, size: int, beta: float, smallest: float) -> None:
    """Set `(mass / least) ** -beta`, where `least` is the smallest of `smallest` and each run of `size` masses."""
    for start in range(0, len(masses), size):
        run, out, least = slice_of(masses, start, size), slice_of(weights, start, size), bits_of(smallest)
        for i in range(size):
            least = min(least, bits_of(run[i]))  # positive floats are ordered as their bits are, and this vectorises
        shift = log2(from_bits(least))
        for i in range(size):
            out[i] = exp2(beta * (shift - log2(run[i])))


@kernel
def weigh_priorities(job: PriorityJob, masses: Float64Array, weights: Float32Array, size: int, beta: float) -> int:
    """A `beta` of NaN stands for the assigned one, or else the sampler's own."""
    beta = beta if beta >= 0 else job.assigned_beta[0]
    tree = job.masses.tree
    smallest = extreme_mass(tree, tree.lows, -1.0) if len(tree.lows) > 0 else math.inf
    weigh(masses, weights, size, beta if beta >= 0 else job.beta, smallest)
    return 0
