"""Actors that fill a buffer, or evaluate a policy, in processes of their own or inline."""

from jitreplay.collecting.collector import Collector
from jitreplay.collecting.crew import WorkerError
from jitreplay.collecting.policy import Worker, current_worker

__all__ = ["Collector", "Worker", "WorkerError", "current_worker"]
