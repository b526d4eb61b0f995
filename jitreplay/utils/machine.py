"""Which machine this is, for what only its own processes can share."""

import socket
from pathlib import Path


def machine_id() -> str:
    """The running system's own id, which its containers share. Where there is none, it is the host's name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
