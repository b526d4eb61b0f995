"""What some devices and platforms lack."""

import os
import platform
import sys
from typing import Any

from jitreplay.delivery.batch import usable_device
from jitreplay.utils.checks import device_name
from jitreplay.utils.messages import warn_caller

_WSL_GPU = "/dev/dxg"


def is_lacking(device: Any) -> bool:
    """Whether this machine lacks a device. The CPU is there without importing torch."""
    try:
        if device_name(device) != "cpu":
            usable_device(device)
    except ValueError:
        return True
    return False


def unpickled_overrides(device: Any) -> dict[str, str]:
    """What to change in a pickle's options, which nobody can pass to `pickle.load`. It warns of any change."""
    if not is_lacking(device):
        return {}
    warn_caller(f"the buffer was pickled with device={device_name(device)!r}, which isn't here, so it opens on the CPU")
    return {"device": "cpu", "transfer": "auto"}


def require_host_pointers() -> None:
    """Refuse the platforms on which a GPU reaches locked host memory at another address than the host's."""
    import torch

    if torch.version.hip is not None:
        where = "ROCm"
    elif sys.platform == "win32":
        where = "Windows"
    elif "microsoft" in platform.release().lower() or os.path.exists(_WSL_GPU):
        where = "WSL2"
    else:
        return
    raise ValueError(f"transfer='direct' can't give a GPU the host's addresses on {where}. Use 'copy' or 'mirror'.")
