"""Where the passes of `Epochs` begin and end, for `for batch in buffer`."""

from typing import Any

from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.samplers import Epochs
from jitreplay.utils.checks import batch_shape


def begin(buffer: ReplayBuffer) -> None:
    """As in TorchRL, a loop takes up a pass that was left unfinished, unless the number of steps has changed."""
    if isinstance(buffer.sampler, Epochs):
        reader = reader_of(buffer)
        state: Any = reader.state.inner
        if state.pass_length != buffer.stats()["servable"]:
            reader.restart_sampler()


def is_over(buffer: ReplayBuffer, batch_size: Any) -> bool:
    if not isinstance(buffer.sampler, Epochs):
        return False
    reader = reader_of(buffer)
    state: Any = reader.state.inner
    with reader.lock:
        return bool(state.is_pass_over(batch_shape(batch_size)[-1]))


def introduce_epochs() -> None:
    """TorchRL's on-policy trainers warn unless the sampler is a `SamplerWithoutReplacement`, as `Epochs` is."""
    from torchrl.data import SamplerWithoutReplacement

    SamplerWithoutReplacement.register(Epochs)
