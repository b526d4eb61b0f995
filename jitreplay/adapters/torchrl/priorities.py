"""A loss's errors as priorities."""

from typing import Any

from jitreplay.utils.arrays import check_tensor
from jitreplay.utils.messages import describe
from jitreplay.views import sequence_priority


def sizes(index: Any, errors: Any, squared: bool) -> Any:
    """The largest error of each step."""
    if not (hasattr(index, "numel") and hasattr(errors, "numel")):
        raise TypeError(f"ids and errors must be tensors, not {describe(index)} and {describe(errors)}")
    check_tensor("ids", index)
    check_tensor("errors", errors)
    if squared:
        errors = errors.sqrt()
    if errors.ndim > index.ndim and errors.shape[index.ndim :] != (1,):
        errors = errors.abs().flatten(index.ndim).amax(-1)
    return errors


def of_windows(index: Any, errors: Any) -> tuple[Any, Any]:
    """Ids and priorities. `index` repeats a window's id along its last axis, but is -1 at padding."""
    real, ids = index >= 0, index.amax(-1)
    if index.ndim < 2 or errors.shape[: index.ndim] != index.shape or (real & (index != ids[..., None])).any():
        raise ValueError(
            "a window has one priority, so keep the sample's time axis last in its ids and errors, "
            f"which are shaped {list(index.shape)} and {list(errors.shape)}"
        )
    kept = ids >= 0
    return ids[kept], sequence_priority(errors.reshape(index.shape), real.to(errors.device))[kept.to(errors.device)]
