"""What a step is, and what a value for it may be."""

from jitreplay.fields.specs import Ends, Field, Frames

__all__ = ["Ends", "Field", "Frames"]
