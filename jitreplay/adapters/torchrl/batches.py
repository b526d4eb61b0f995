"""A sampled batch as the TensorDict that TorchRL's losses read."""

from typing import Any

from jitreplay.adapters.torchrl.keys import STEPS, Key, key_of
from jitreplay.delivery.batch import Batch
from jitreplay.utils import nests


def to_tensordict(
    make: Any, batch: Batch, axes: dict[Key, int], *, weighted: bool, returns: bool, windows: bool
) -> Any:
    """`make` builds a TensorDict unchecked. `axes` has the further batch axes of nested ones, such as one of agents."""
    root: dict[str, Any] = {}
    after: dict[str, Any] = {}
    for name, value in vars(batch).items():
        is_next, key = key_of(name)
        if key is not None:
            (after if is_next else root)[key] = value
    if after:
        root["next"] = after
    index = root["index"] = batch.ids
    if weighted:
        root["priority_weight"] = batch.weights
    if returns:
        steps = (batch.next_ring_time - batch.ring_time).long()
        root[STEPS] = _like(steps, batch.reward).contiguous()
    if not windows:
        return _build(make, root, (), index.shape, index.device, axes)
    _mark_windows(root, batch)
    data = _build(make, root, (), batch.mask.shape, index.device, axes)
    data.names = [*[None] * index.ndim, "time"]
    return data


def _like(tensor: Any, other: Any) -> Any:
    return tensor.reshape(*tensor.shape, *[1] * (other.ndim - tensor.ndim)).expand_as(other)


def _mark_windows(root: dict[str, Any], batch: Batch) -> None:
    """TorchRL knows an edge only by its flags, so they are also set where a trajectory just broke off."""
    mask, after = batch.mask, root["next"]
    root.setdefault("collector", {})["mask"] = mask
    for name in root.keys() & {"index", "priority_weight"}:
        root[name] = _like(root[name], mask).contiguous()
    root["index"] = root["index"].masked_fill(~mask, -1)  # so that the ids alone say which errors count
    starts = batch.get("is_first", ~mask)
    stops = starts.new_zeros(mask.shape)
    stops[..., :-1] = mask[..., :-1] & starts[..., 1:]
    for name in after.keys() & {"done", "truncated"}:
        marks = stops if name == "done" else stops & ~batch.terminated
        after[name] = after[name].masked_fill(_like(marks, after[name]), 1)
    if "is_first" in batch and "is_init" in root:
        root["is_init"] = root["is_init"].masked_fill(_like(starts, root["is_init"]), 1)


def _build(make: Any, nest: dict[str, Any], key: Key, shape: Any, device: Any, axes: dict[Key, int]) -> Any:
    own = shape
    if key in axes:
        own = next(nests.leaves(nest))[1].shape[: len(shape) + axes[key]]
    for name, value in nest.items():
        if type(value) is dict:
            nest[name] = _build(make, value, (*key, name), shape, device, axes)
    return make(nest, own, device, nested=False)
