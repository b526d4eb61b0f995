"""Where a buffer's bytes live. All of its state is named, flat arrays, so no feature needs to know."""

from jitreplay.storage.arrays import Arrays, Heap, Storage
from jitreplay.storage.mapped import Mapped
from jitreplay.storage.pages import CACHE_LINE, aligned_zeros
from jitreplay.storage.shared import Shared

__all__ = ["CACHE_LINE", "Arrays", "Heap", "Mapped", "Shared", "Storage", "aligned_zeros"]
