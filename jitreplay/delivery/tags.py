"""The high bits of an id, which say where its step lies when a batch has rows of several buffers.

From the top: a mix's source in bits 59 to 62, a shard's restores in 54 to 58, and its number in 48 to 53. So a
sharded buffer can be a source of a mix. -1 has every bit set, so a tag leaves it as it is.
"""

from collections.abc import Container
from typing import Any

from jitreplay.utils.nests import Path

STEP_IDS: Path = ("step_ids",)


class Tag:
    """A number below `limit`, in an id's bits from `shift` up. Its methods take one id or an array of them."""

    def __init__(self, shift: int, bits: int) -> None:
        self.shift, self.limit = shift, 2**bits

    def bits_for(self, number: int) -> int:
        """What to or into an id. A number past the limit wraps around."""
        return (number % self.limit) << self.shift

    def read(self, ids: Any) -> Any:
        """The number, with whatever lies above it. -1 reads as -1."""
        return ids >> self.shift

    def strip(self, ids: Any) -> Any:
        """What lies below the number."""
        return ids & ((1 << self.shift) - 1)


SHARD, RESTORES, SOURCE = Tag(48, 6), Tag(54, 5), Tag(59, 4)


def tag_step_ids(leaves: dict[Path, Any], bits: int, fields: Container[str]) -> None:
    """Tag the ids that a view put among a batch's leaves. A stored field of that name is the user's own data."""
    if bits and STEP_IDS in leaves and STEP_IDS[0] not in fields:
        leaves[STEP_IDS] = leaves[STEP_IDS] | bits
