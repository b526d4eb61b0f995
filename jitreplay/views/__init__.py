"""What is read around the drawn steps. Views turn ids into ids, plus a few small computed columns."""

from jitreplay.views.base import View, ViewState, check_views
from jitreplay.views.hindsight import Hindsight
from jitreplay.views.nstep import NStep
from jitreplay.views.sequence import Sequence, sequence_priority

__all__ = ["Hindsight", "NStep", "Sequence", "View", "ViewState", "check_views", "sequence_priority"]
