"""The only door to Ray. Its calls start a cluster where there is none, so each goes through `connected`."""

import os
import threading
from dataclasses import dataclass
from typing import Any

from jitreplay.utils.extras import needed_by

_connecting = threading.Lock()
_process = 0  # the one that last used Ray, which tells a forked child from its parent


@dataclass(frozen=True)
class Address:
    """Where a buffer's shards are found, by a process that has nothing else."""

    cluster: str
    namespace: str
    name: str

    def of(self, shard: int) -> dict[str, str]:
        return {"name": f"{self.name}-{shard}", "namespace": self.namespace}


@dataclass(frozen=True)
class CallFailure:
    """A call got no answer. Unless `is_dead`, the actor may only be out of reach for now.

    One that the memory monitor killed, or whose node was lost, may never be reported as dead.
    """

    is_dead: bool
    reason: str


def _ray() -> Any:
    with needed_by("ShardedBuffer", extra="ray"):
        import ray
    return ray


def is_connected() -> bool:
    return _process == os.getpid() and _ray().is_initialized()


def connected() -> Any:
    """The `ray` module, if this process is part of a cluster."""
    global _process
    ray = _ray()
    if not ray.is_initialized():
        raise RuntimeError("a ShardedBuffer needs a Ray cluster, and never starts one: call ray.init(...) first")
    if _process not in (0, os.getpid()):
        raise RuntimeError("Ray doesn't work in a forked child. Start this process with 'spawn' or 'forkserver'.")
    _process = os.getpid()
    return ray


def new_address() -> Address:
    context = connected().get_runtime_context()
    return Address(context.gcs_address, context.namespace, f"jitreplay-{os.urandom(8).hex()}")


def join(address: Address) -> None:
    """Connect a process that has never used a shard. Given an address, Ray starts nothing."""
    with _connecting:
        if not _process and not _ray().is_initialized():
            _ray().init(address=address.cluster, logging_level="ERROR", log_to_driver=False)
        connected()


def find(address: Address, shard: int) -> Any:
    """A shard's actor, or None if there is none."""
    try:
        return connected().get_actor(**address.of(shard))
    except ValueError:
        return None


def start(kind: type, address: Address, shard: int, options: dict[str, Any], *arguments: Any) -> Any:
    """Start a shard's actor. Unless `options` say where, shards go round the nodes."""
    ray = connected()
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    # Ray puts an actor that reserves nothing on a random node, unless its affinity is hard.
    place = "SPREAD" if options else NodeAffinitySchedulingStrategy(nodes[shard % len(nodes)], soft=False)
    chosen = {"num_cpus": 0, "enable_task_events": False, "scheduling_strategy": place} | options
    # Ray's own restart would bring a shard back empty, to issue its ids again.
    fixed = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1} | address.of(shard)
    try:
        actor = ray.remote(kind).options(**chosen | fixed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Ray doesn't take these actor_options: {error}") from None
    return actor.remote(*arguments)


def stop(actor: Any) -> None:
    if is_connected():
        _ray().kill(actor)


def call(actor: Any, method: str, *arguments: Any) -> Any:
    """Send a call. An actor runs one process's calls in their order."""
    connected()
    return getattr(actor, method).remote(*arguments)


def answer(pending: Any) -> Any:
    """Wait for a call's result or a `CallFailure`. What the actor raised is raised here."""
    ray = connected()
    try:
        return ray.get(pending)
    except ray.exceptions.RayTaskError as error:
        if not isinstance(error.cause, ray.exceptions.RayError):
            raise error.cause from None
        return CallFailure(False, str(error.cause))
    except ray.exceptions.RayError as error:
        return CallFailure(isinstance(error, ray.exceptions.ActorDiedError), str(error))


def this_node() -> str:
    return connected().get_runtime_context().get_node_id()
