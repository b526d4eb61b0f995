"""How a batch reaches the user: as numpy arrays, or as tensors on a device."""

from typing import Any

from jitreplay.delivery.base import Delivery
from jitreplay.delivery.batch import register_pytree
from jitreplay.delivery.forking import WITHHELD, is_withheld
from jitreplay.delivery.pool import BlockPool, BlockPools
from jitreplay.delivery.tensors import TensorDelivery
from jitreplay.table.table import Table
from jitreplay.utils.checks import check_choice
from jitreplay.utils.messages import describe

__all__ = ["BlockPool", "BlockPools", "Delivery", "new_delivery"]


def new_delivery(table: Table, output: str, device: Any, transfer: str) -> Delivery:
    if is_withheld(table):
        raise ValueError(WITHHELD)
    device = "cpu" if device is None else device
    check_choice("transfer", transfer, "auto", "copy", "direct", "mirror")
    if check_choice("output", output, "torch", "numpy") == "numpy":
        if str(device) != "cpu" or transfer in ("direct", "mirror"):
            given = f"device={describe(device)}" if str(device) != "cpu" else f"transfer={transfer!r}"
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
