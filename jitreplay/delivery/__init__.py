"""How a batch reaches the user: as numpy arrays, or as tensors on a device."""

from typing import Any

from jitreplay.checks import choice, show
from jitreplay.delivery.base import Delivery
from jitreplay.delivery.pool import Pool, Pools
from jitreplay.delivery.tensors import TensorDelivery

__all__ = ["Delivery", "Pool", "Pools", "new_delivery"]


def new_delivery(output: str, device: Any, transfer: str) -> Delivery:
    device = "cpu" if device is None else device
    choice("transfer", transfer, "auto", "copy")
    if choice("output", output, "torch", "numpy") == "torch":
        return TensorDelivery(device)
    if str(device) != "cpu":
        raise ValueError(f"output='numpy' stays on the CPU, so device={show(device)} needs output='torch'")
    return Delivery()
