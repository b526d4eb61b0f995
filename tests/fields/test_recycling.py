"""The soak drops these arrays before it reads its memory, so their bounds are checked here."""

import weakref

import pytest

from jitreplay.utils.recycling import recycled_bytes


@pytest.mark.parametrize(("nbytes", "kept"), [(2**18, 16), (2**25, 5), (2**27 + 1, 0)])
def test_a_process_keeps_at_most_16_arrays_and_256_mib_for_reuse(nbytes, kept):
    arrays = [recycled_bytes("a batch", nbytes) for _ in range(20)]
    owners = [weakref.ref(array if array.base is None else array.base) for array in arrays]
    del arrays
    assert sum(owner() is not None for owner in owners) == kept
