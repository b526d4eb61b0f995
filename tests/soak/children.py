"""Forked processes that run until they are killed."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any


def start(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The child never sees a Ctrl-C, so that only its parent ends it."""
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def kill(process: BaseProcess) -> None:
    process.kill()
    process.join()
    code = process.exitcode
    process.close()
    if code != -signal.SIGKILL:
        raise RuntimeError(f"a writer ended by itself, with the code {code}")


def kill_all() -> None:
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
