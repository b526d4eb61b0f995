"""Which steps are drawn."""

from jitreplay.samplers.base import Sampler, SamplerState
from jitreplay.samplers.custom import Candidates, CustomSampler
from jitreplay.samplers.epochs import Epochs
from jitreplay.samplers.fifo import Fifo
from jitreplay.samplers.prioritized import Prioritized
from jitreplay.samplers.ranked import Ranked
from jitreplay.samplers.uniform import Uniform

__all__ = [
    "Candidates",
    "CustomSampler",
    "Epochs",
    "Fifo",
    "Prioritized",
    "Ranked",
    "Sampler",
    "SamplerState",
    "Uniform",
]
