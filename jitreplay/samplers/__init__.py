"""Which steps are drawn."""

from jitreplay.samplers.base import Sampler, SamplerState
from jitreplay.samplers.custom import Candidates, CustomSampler
from jitreplay.samplers.epochs import Epochs
from jitreplay.samplers.prioritized import Prioritized
from jitreplay.samplers.ranked import Ranked
from jitreplay.samplers.uniform import Uniform

__all__ = ["Candidates", "CustomSampler", "Epochs", "Prioritized", "Ranked", "Sampler", "SamplerState", "Uniform"]
