"""Checkpoints: a manifest, and pieces of a buffer's kept arrays, in a folder or in memory."""

from jitreplay.checkpoint.folders import open_folder
from jitreplay.checkpoint.restoring import peek, replace_content, restore
from jitreplay.checkpoint.saving import save
from jitreplay.checkpoint.states import StateDictSource, capture

__all__ = ["StateDictSource", "capture", "open_folder", "peek", "replace_content", "restore", "save"]
