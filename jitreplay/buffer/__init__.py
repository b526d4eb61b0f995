"""The classes that users hold. They only wire the parts beneath them together."""

from jitreplay.buffer.replay import ReplayBuffer, load

__all__ = ["ReplayBuffer", "load"]
