"""How a batch reaches the user: as numpy arrays, or as tensors on a device."""

from typing import Any

from jitreplay.batch import register_pytree
from jitreplay.checks import choice, show
from jitreplay.delivery.base import Delivery
from jitreplay.delivery.pool import Pool, Pools
from jitreplay.delivery.tensors import TensorDelivery
from jitreplay.table import Table

__all__ = ["Delivery", "Pool", "Pools", "new_delivery"]


def new_delivery(table: Table, output: str, device: Any, transfer: str) -> Delivery:
    device = "cpu" if device is None else device
    choice("transfer", transfer, "auto", "copy", "direct", "mirror")
    if choice("output", output, "torch", "numpy") == "numpy":
        if str(device) != "cpu" or transfer in ("direct", "mirror"):
            given = f"device={show(device)}" if str(device) != "cpu" else f"transfer={transfer!r}"
            raise ValueError(f"output='numpy' stays on the CPU, so {given} needs output='torch'")
        register_pytree()
        return Delivery()
    if transfer == "auto" and str(device) == "cpu":
        return TensorDelivery()
    # These import torch.
    from jitreplay.delivery.direct import DirectDelivery
    from jitreplay.delivery.mirror import MirrorDelivery
    from jitreplay.delivery.staging import CopyDelivery

    return {"direct": DirectDelivery, "mirror": MirrorDelivery}.get(transfer, CopyDelivery)(table, device)
