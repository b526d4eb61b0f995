"""TorchRL's transforms, which run forwards on what is read and backwards on what is written."""

import copy
from typing import Any

from jitreplay.utils.checks import check_bool, check_int
from jitreplay.utils.messages import describe


def new_chain() -> Any:
    from torchrl.envs import Compose

    return Compose().eval()


def insert(chain: Any, index: Any, transform: Any, invert: Any) -> None:
    from torchrl.envs import Compose
    from torchrl.envs.transforms.transforms import _InvertTransform

    index = check_int("index", index, -len(chain), len(chain))
    if not callable(transform) or isinstance(transform, type):
        raise TypeError(f"a transform must be a TorchRL Transform or a function, not {describe(transform)}")
    if check_bool("invert", invert):
        transform = _InvertTransform(Compose(transform))
    if index == len(chain):
        chain.append(transform)  # which takes a `Compose` apart, as TorchRL's buffer does
    else:
        chain.insert(index, transform)


def forward(chain: Any, data: Any) -> Any:
    """The ids and weights are kept from the transforms, which may scale, cast or drop every key."""
    labels = {name: data.pop(name) for name in ("index", "priority_weight") if name in data}
    before, are_windows = data.shape, "time" in data.names
    result = chain(data)
    shape = getattr(result, "batch_size", None)
    if shape is not None and shape[: len(before)] == before:
        for name, label in labels.items():
            result[name] = _spread(label, shape)
    elif are_windows and shape is not None and shape[:-1] == before[:-1]:
        for name, label in labels.items():  # windows were cut, as by a burn-in, and each has one id and one weight
            result[name] = _spread(label.amax(-1), shape)
        if (mask := result.get(("collector", "mask"), None)) is not None:
            result["index"] = result["index"].masked_fill(~mask, -1)
    elif "priority_weight" in labels:
        raise ValueError(
            f"the transforms turned a sample of batch size {list(before)} into {describe(result)}, whose rows can't "
            "be given their ids and weights. Keep the batch size, and reshape the sample afterwards."
        )
    return result


def _spread(label: Any, shape: Any) -> Any:
    return label.reshape([*label.shape, *[1] * (len(shape) - label.ndim)]).expand(shape).contiguous()


def state_of(chain: Any) -> dict[str, Any]:
    """What the transforms have learned, such as running means."""
    return copy.deepcopy(dict(chain.state_dict())) if chain else {}


def load(chain: Any, state: Any) -> None:
    if not state:
        return
    if not chain:
        raise ValueError("the state was saved with transforms, but this buffer has none. Append the same ones first.")
    try:
        chain.load_state_dict(state)
    except (RuntimeError, TypeError, KeyError) as error:
        raise ValueError(f"the state doesn't fit this buffer's transforms: {error}") from None
