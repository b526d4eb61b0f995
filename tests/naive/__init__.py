"""A slow replay buffer that is plainly right: lists of steps, and loops over those lists.

It follows the documented contract and shares no code with the package, whose samplers, views and other options it reads
only as records. It draws nothing. It says what may be kept and drawn, and what a row must hold once it is.
"""

from tests.naive.nests import map_nests, stack
from tests.naive.reader import Reader
from tests.naive.stores import Pool, Rings, step_id

__all__ = ["Pool", "Reader", "Rings", "map_nests", "stack", "step_id"]
