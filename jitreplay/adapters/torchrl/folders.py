"""A state dict in a folder, for `dumps` and `loads`."""

import os
import pickle
from typing import Any

from jitreplay.storage.disk import as_path, sync, sync_folder
from jitreplay.utils.stored import CheckpointError

_FILE = "jitreplay-state.pt"


def write(path: Any, state: dict[str, Any]) -> None:
    """The last state stays in place until this one is whole."""
    import torch

    folder = as_path(path)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{_FILE}.{os.urandom(4).hex()}"
    try:
        with draft.open("xb") as file:
            torch.save(state, file)
            file.flush()
            sync(file.fileno())
        draft.replace(folder / _FILE)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(folder)


def read(path: Any) -> Any:
    import torch

    file = as_path(path) / _FILE
    if not file.is_file():
        raise FileNotFoundError(
            f"{file.parent} holds nothing from this adapter's dumps(). If a buffer of TorchRL's wrote it, "
            "load it into one, and pass that buffer[:] to extend()."
        )
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"{file} is damaged, or holds more than tensors and plain values: {error}") from None
