"""A loss's errors as priorities."""

from typing import Any

import numpy as np

from jitreplay.adapters.torchrl.keys import Key, label
from jitreplay.utils.arrays import Floats, check_tensor, is_tensor, to_float_array, to_int_array
from jitreplay.views import sequence_priority


def as_tensors(index: Any, errors: Any) -> tuple[Any, Any]:
    """Numbers, lists and arrays are taken too. A single error stands for every id."""
    import torch

    index = index if is_tensor(index) else torch.tensor(to_int_array("ids", index))
    errors = errors if is_tensor(errors) else torch.from_numpy(to_float_array("errors", errors))
    check_tensor("ids", index)
    check_tensor("errors", errors)
    return index, errors if errors.ndim else errors.expand(index.shape)


def sizes(index: Any, errors: Any, squared: bool) -> Any:
    """The largest error of each step."""
    if squared:
        errors = errors.sqrt()
    if errors.ndim > index.ndim and errors.shape[index.ndim :] != (1,):
        errors = errors.abs().flatten(index.ndim).amax(-1)
    return errors


def of_new_steps(errors: Any, key: Key, squared: bool, largest: float) -> Floats:
    """The first priorities of steps that come with errors. They are checked here, before any episode is cut."""
    with np.errstate(invalid="ignore"):
        first: Floats = (np.sqrt if squared else np.abs)(errors.astype(np.float64)).reshape(len(errors), -1).max(1)
    invalid = errors[~(first <= largest)]
    if len(invalid):
        raise ValueError(f"{label(key)} holds {invalid[0]}, which gives no priority")
    return first


def of_windows(index: Any, errors: Any) -> tuple[Any, Any]:
    """Ids and priorities. A sample's `index` repeats a window's id along its last axis, but is -1 at padding.

    Where no id repeats, as among those from `extend`, each stands for the window that starts there.
    """
    real, ids = index >= 0, index.amax(-1) if index.numel() else index
    are_windows = index.ndim > 1 and index.numel() and not (real & (index != ids[..., None])).any()
    if not are_windows and len(index[real].unique()) == real.sum():
        return index, errors
    if not are_windows or errors.shape[: index.ndim] != index.shape:
        raise ValueError(
            "a window has one priority, so keep the sample's time axis last in its ids and errors, "
            f"which are shaped {list(index.shape)} and {list(errors.shape)}"
        )
    kept = ids >= 0
    return ids[kept], sequence_priority(errors.reshape(index.shape), real.to(errors.device))[kept.to(errors.device)]
