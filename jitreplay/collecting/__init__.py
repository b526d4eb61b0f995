"""Actors that fill a buffer, or evaluate a policy, in processes of their own or inline."""

from jitreplay.collecting.collector import Collector
from jitreplay.collecting.policy import Worker, current_worker
from jitreplay.collecting.pool import WorkerError

__all__ = ["Collector", "Worker", "WorkerError", "current_worker"]
