"""A private Ray cluster on this machine, which contacts nothing outside it.

By default Ray asks cloud metadata addresses where it runs and posts to a usage server, even with usage statistics and
the dashboard off. Call `isolate()` first, and import ray only inside `local_cluster()`:

    isolate()
    with local_cluster(nodes=2):
        buffer = jr.ShardedBuffer(...)

`python examples/local_ray.py COMMAND...` runs any command as `isolate()` would.
"""

import contextlib
import http.server
import os
import shutil
import site
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_OUTSIDE = "LOCAL_RAY_OUTSIDE"  # holds the name of the network namespace that was left
_NAMESPACE = "/proc/self/ns/net"
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def is_isolated() -> bool:
    return _OUTSIDE in os.environ and os.environ[_OUTSIDE] != os.readlink(_NAMESPACE)


def _unshare() -> list[str] | None:
    """The start of a command that gets a network namespace of its own, if the system allows one."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            return ["unshare", flags]
    return None


def isolate() -> None:
    """Run this program again from its start, in a network namespace with only loopback, where the system allows it."""
    if is_isolated():
        import fcntl

        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    elif unshare := _unshare():
        sys.stdout.flush()
        command = [*unshare, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_OUTSIDE: os.readlink(_NAMESPACE)})


class _Sink(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def _restore_environment(before: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(before)


@contextlib.contextmanager
def local_cluster(nodes: int = 1, *, cpus: int = 2, store_bytes: int = 100 * 2**20) -> Iterator[Any]:
    """Start and connect to a cluster, and stop it at the end. With several nodes, it gives Ray's `Cluster`.

    Args:
        cpus: Those that each node offers to tasks and actors.
        store_bytes: The size of each node's object store.
    """
    if "ray" in sys.modules:
        raise RuntimeError("ray reads its settings at its import, so import it only inside local_cluster()")
    if not is_isolated() and _unshare():
        raise RuntimeError("call isolate() at the start of the program, so that Ray can reach only loopback")
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray skips its metadata probe
        sink = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), _Sink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        stack.callback(_restore_environment, dict(os.environ))
        for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "RAY_ADDRESS"]:
            del os.environ[name]
        os.environ.update(
            {
                "PYTHONUSERBASE": site.getuserbase(),
                "HOME": home,
                "RAY_TMPDIR": home,
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}/",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
                "RAY_ENABLE_AUTO_CONNECT": "0",
                "RAY_enable_worker_prestart": "0",  # or each process that connects starts idle workers
            }
        )
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": store_bytes, "include_dashboard": False}
        client = {"_node_ip_address": "127.0.0.1", "logging_level": "ERROR"}
        if nodes == 1:
            stack.callback(ray.shutdown)
            ray.init(address="local", resources={"TPU": 0}, **node, **client)
            yield None
            return
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        for _ in range(nodes):
            cluster.add_node(node_ip_address="127.0.0.1", resources={"TPU": 0}, **node)
        stack.callback(ray.shutdown)
        ray.init(address=cluster.address, **client)
        yield cluster


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    isolate()
    os.execvp(sys.argv[1], sys.argv[1:])
