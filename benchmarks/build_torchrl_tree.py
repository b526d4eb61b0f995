"""Rebuild TorchRL's C++ sum tree against the installed torch, if the one in its wheel doesn't load.

It replaces the extension inside the installed package, so run it in the benchmarks' own environment only.
"""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def main() -> None:
    spec = importlib.util.find_spec("torchrl")
    check = [sys.executable, "-c", "import torch, torchrl._torchrl"]
    if spec is None or spec.origin is None or subprocess.run(check, capture_output=True, check=False).returncode == 0:
        return
    from torch.utils.cpp_extension import load

    package = Path(spec.origin).parent
    with tempfile.TemporaryDirectory() as folder:
        sources = [str(path) for path in (package / "csrc").glob("*.cpp")]
        built = load("_torchrl", sources, extra_cflags=["-O3", "-std=c++20"], build_directory=folder)
        target = package / f"_torchrl{sysconfig.get_config_var('EXT_SUFFIX')}"
        target.unlink(missing_ok=True)
        shutil.copy(built.__file__, target)


if __name__ == "__main__":
    main()
