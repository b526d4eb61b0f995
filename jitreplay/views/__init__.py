"""What is read around the drawn steps. Views turn ids into ids, plus a few small computed columns."""

from jitreplay.views.base import View, ViewState, check_views
from jitreplay.views.custom import CustomView, DrawnSteps
from jitreplay.views.hindsight import Hindsight
from jitreplay.views.nstep import NStep
from jitreplay.views.offsets import Offsets
from jitreplay.views.sequence import Sequence, sequence_priority

__all__ = [
    "CustomView",
    "DrawnSteps",
    "Hindsight",
    "NStep",
    "Offsets",
    "Sequence",
    "View",
    "ViewState",
    "check_views",
    "sequence_priority",
]
