"""A reservoir for each label, all of which share one bag equally.

Each step has a random key, and a label holds the steps with its highest keys. A label grows only while it holds two
fewer than the largest. One that has lost a step never does again, so what it holds stays a fair sample.
"""

from jitreplay.kernels.columns import HIGHEST, NumberColumn, key_at, key_in
from jitreplay.kernels.compiler.arguments import Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import wrapping_product
from jitreplay.kernels.lowest import Tournament, key_of, lowest_key, lowest_leaf, replay, set_key
from jitreplay.kernels.random import STRIDE, scramble
from jitreplay.kernels.ring import Cursors, is_in_bag


class Labels(Struct):
    """Labels are numbered as they come. A node is a slot plus 1, and 0 is none."""

    cursors: Cursors
    column: NumberColumn
    seed: Int64Array  # one word
    count: Int64Array  # one word
    table: Int32Array  # a hash table of their numbers plus 1, of which `_table_size` entries are in use
    sizes: Tournament  # over the labels: the keys are their negated sizes, and the ties their values
    roots: Int32Array  # per label: a skew heap of its steps, with the lowest key on top
    children: Int32Array  # two per node; the first of node 0 is scratch


@helper
def _table_size(count: int) -> int:
    size = 4
    while size < 2 * count + 2:
        size *= 2
    return size


@helper
def _entry_for(job: Labels, value: int) -> int:
    """Where in the table a label's number is, or would go."""
    mask = _table_size(job.count[0]) - 1
    at = scramble(value) & mask
    while job.table[at] != 0 and job.sizes.ties[job.table[at] - 1] != value:
        at = (at + 1) & mask
    return at


@kernel
def _new_label(job: Labels, value: int) -> int:
    label = job.count[0]
    job.count[0], job.sizes.ties[label], job.roots[label] = label + 1, value, 0
    set_key(job.sizes, label, 0)
    has_grown = _table_size(label + 1) > _table_size(label)
    for at in range(_table_size(label + 1) if has_grown else 0):
        job.table[at] = 0
    for each in range(0 if has_grown else label, label + 1):
        job.table[_entry_for(job, job.sizes.ties[each])] = each + 1
    return label


@helper
def _key(job: Labels, node: int) -> int:
    return scramble(job.seed[0] + wrapping_product(job.cursors.ring.arrivals[node - 1], STRIDE))


@kernel
def _meld(job: Labels, a: int, b: int) -> int:
    children, link = job.children, 0
    while (a != 0) & (b != 0):
        if _key(job, b) < _key(job, a):
            a, b = b, a
        right = children[2 * a + 1]
        children[link], children[2 * a + 1] = a, children[2 * a]
        link, a = 2 * a, right
    children[link] = a + b
    return children[0]


@helper
def _insert(job: Labels, label: int, slot: int) -> None:
    job.children[2 * slot + 2] = job.children[2 * slot + 3] = 0
    job.roots[label] = _meld(job, job.roots[label], slot + 1)


@helper
def _pop(job: Labels, label: int) -> int:
    node = job.roots[label]
    job.roots[label] = _meld(job, job.children[2 * node], job.children[2 * node + 1])
    return node - 1


@helper
def _resize(job: Labels, label: int, change: int) -> None:
    set_key(job.sizes, label, key_of(job.sizes, label) - change)
    replay(job.sizes, label, -1)


@kernel
def _grow(job: Labels, value: int, slot: int) -> None:
    label = job.table[_entry_for(job, value)] - 1
    if label < 0:
        label = _new_label(job, value)
    _insert(job, label, slot)
    _resize(job, label, 1)


@kernel
def choose_by_label(job: Labels, number: int, spare: int, is_full: bool) -> int:
    value = key_at(job.column, number)
    if not is_full:
        _grow(job, value, spare)
        return spare + 1
    label = job.table[_entry_for(job, value)] - 1
    size = -key_of(job.sizes, label) if label >= 0 else 0
    if size + 2 <= -lowest_key(job.sizes):
        largest = lowest_leaf(job.sizes)
        _resize(job, largest, -1)
        _grow(job, value, spare)
        return _pop(job, largest)
    if label < 0 or _key(job, spare + 1) < _key(job, job.roots[label]):
        return spare
    following = _pop(job, label)
    _insert(job, label, spare)
    return following


@kernel
def rebuild_labels(job: Labels) -> int:
    for label in range(job.count[0]):
        set_key(job.sizes, label, HIGHEST)
        replay(job.sizes, label, -1)
    job.count[0] = 0
    for at in range(_table_size(0)):
        job.table[at] = 0
    for slot in range(min(job.cursors.ends[0], job.cursors.ring.slots)):
        if is_in_bag(job.cursors, slot):
            _grow(job, key_in(job.column, slot), slot)
    return 0
