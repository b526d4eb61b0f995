"""`Collector`, which checks its arguments and wires its workers to a monitor."""

import atexit
import contextlib
import math
import os
import pickle
import threading
import time
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from jitreplay.buffer.calls import ReadCalls, config_of, reader_of
from jitreplay.collecting.delivery import is_remote
from jitreplay.collecting.loops import Job
from jitreplay.collecting.monitor import Monitor, table
from jitreplay.collecting.policy import acting_as, copy_policy, is_module, new_worker, pack_weights, weights_owner
from jitreplay.collecting.pool import InlineWorker, RunSettings, WorkerPool
from jitreplay.collecting.stats import VERSION
from jitreplay.fields.spaces import env_count
from jitreplay.fields.specs import Ends
from jitreplay.sharding.buffer import counting_as_writer
from jitreplay.storage.claims import WRITERS
from jitreplay.storage.files import require_posix
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_choice, check_float, check_function, check_int, first_rng_state
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe


class Collector(WatchedOptions):
    """Workers that each loop over the policy, an env's step and an add. The next call raises a worker's exception.

    Args:
        make_env: Makes a Gymnasium env, or a vector env in any autoreset mode. It is called once here, to count the
            envs, and again in each process.
        policy: A function or torch module from observations to an action, or to an action and a dict of extra fields,
            which are copied before the env steps. It may return tensors, and runs under `torch.no_grad()`, with one
            torch thread in a process. A module gets tensors on its own device, with floats in its own dtype, and stays
            in its `train` or `eval` mode.
        buffer: With k envs each, worker i writes to rings ik to ik + k - 1. Processes need `Shared` or `Mapped` storage
            with all fields declared, or a `ShardedBuffer`. With None, nothing is stored, and returns are reported.
        num_workers: The processes. With 0, the caller itself collects, within `collect`, `wait` and `run`, into the
            first rings of a buffer with any storage.
        steps: Stop after this many in all. They are dealt evenly among the workers.
        episodes: Stop after this many in all. They are dealt evenly among the envs. With `steps` too, a worker stops at
            the first limit that it meets.
        seed: Each worker's own seed follows from it. That seeds its env and action space, and in a process `random`,
            numpy and torch too.
        transform: As in `record`. It may set `step["priority"]`, or reset a recurrent state. A method of the policy
            stays bound to the worker's copy, so it has the same weights.
        max_restarts: How often each worker is replaced after a kill or a crash.
        start_method: `"spawn"` and `"forkserver"` send lambdas and closures with cloudpickle. `"fork"` pickles no code
            and starts at once, but can hang if another thread holds a lock, or CUDA has been used.
        window: The seconds over which `stats` takes its means.
        log_every: The seconds between tables in the log `jitreplay.collector`, at level INFO, or None for none. One
            more comes at the end.
        tensorboard: A folder that gets the same figures at the same moments, by steps. It needs the `tensorboard`
            extra.
    """

    _advice = MappingProxyType({"policy": "Send new weights with update_policy()."})

    def __init__(
        self,
        make_env: Callable[[], Any],
        policy: Any,
        buffer: Any,
        *,
        num_workers: int,
        steps: int | float | None = None,
        episodes: int | float | None = None,
        seed: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        max_restarts: int = 3,
        start_method: str = "spawn",
        window: float = 10.0,
        log_every: float | None = 10.0,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        check_function("make_env", make_env)
        check_function("policy", policy)
        if transform is not None:
            check_function("transform", transform)
        if buffer is not None and not hasattr(buffer, "writer"):
            raise TypeError(f"buffer must be a ReplayBuffer, or None to store nothing, not {describe(buffer)}")
        processes = check_int("num_workers", num_workers, 0, 2**16)
        if processes:
            require_posix("A collector with workers")
        if processes > 1 and isinstance(buffer, ReadCalls) and not (keep := config_of(buffer).keep).keeps_order:
            raise ValueError(
                f"under keep={keep} a buffer can have only one writer, not num_workers={processes}. "
                "Pass num_workers=1 or 0, with a vector env for more envs."
            )
        steps = None if steps is None else check_int("steps", steps, 1, 2**62)
        episodes = None if episodes is None else check_int("episodes", episodes, 1, 2**53)
        self._method = check_choice("start_method", start_method, "spawn", "forkserver", "fork")
        self._max_restarts = check_int("max_restarts", max_restarts, 0)
        window = check_float("window", window, 1e-3)
        log_every = None if log_every is None else check_float("log_every", log_every, 1e-3)
        workers, entropy = max(processes, 1), first_rng_state(seed) % 2**64
        with needed_by("Collector", extra="gymnasium"):
            from jitreplay.adapters.gymnasium import is_env

        self._job = Job(make_env, policy, transform, Ends() if buffer is None else buffer.ends)
        self._buffer, self._is_inline = buffer, not processes
        self._given: dict[str, Any] = {
            "num_workers": processes,
            "steps": steps,
            "episodes": episodes,
            "seed": seed,
            "window": window,
            "log_every": log_every,
            "tensorboard": tensorboard,
        }
        self._worker = new_worker(entropy, 0, workers, 0)
        with contextlib.ExitStack() as stack:
            with acting_as(self._worker):
                env = self._worker.env = make_env()
            if not is_env(env):
                raise TypeError(f"make_env must return a Gymnasium env or vector env, not {describe(env)}")
            envs_each = env_count(env)
            if processes:
                env.close()
            else:
                stack.callback(env.close)
            self._writers: list[Any] = [None] * workers
            for number, envs in enumerate([] if buffer is None else _rings(buffer.num_envs, processes, envs_each)):
                self._writers[number] = buffer.writer(envs)
                stack.callback(self._writers[number].close)
            self._handles = [None if each is None or not processes else pickle.dumps(each) for each in self._writers]
            self._settings = RunSettings(workers, envs_each or 1, steps, episodes, entropy)
            keep_returns = buffer is None or episodes is not None
            self._monitor = Monitor(workers, envs_each or 1, window, log_every, tensorboard, keep_returns)
            self._held = stack.pop_all()
        self._pool: WorkerPool | InlineWorker | None = None
        self._version, self._process = 0, os.getpid()
        self._first_weights: bytes | None = None
        self._summary: dict[str, Any] | None = None
        self._has_raised = False
        self._inline_error: BaseException | None = None
        self._lock = threading.RLock()

    def _options_in_force(self) -> dict[str, Any]:
        job, own = self._job, {"buffer": self._buffer, "max_restarts": self._max_restarts, "start_method": self._method}
        return self._given | own | {"make_env": job.make_env, "policy": job.policy, "transform": job.transform}

    def start(self) -> "Collector":
        """Start the workers, unless they have been, and wait until each has its env."""
        with self._lock:
            self._require_open()
            if self._pool is None:
                try:
                    self._start()
                except BaseException:
                    self._shut_down()
                    raise
        if self._pool is not None and self._pool.error is not None and not self._has_raised:
            self.close()
        return self

    def _start(self) -> None:
        job, settings, monitor = self._job, self._settings, self._monitor
        if self._is_inline:
            self._pool = InlineWorker(job, settings, monitor, self._worker, self._writers[0])
        else:
            self._pool = WorkerPool(job, settings, monitor, self._handles, self._method, self._max_restarts)
            module = weights_owner(job.policy)
            if self._method == "fork" and self._first_weights is None and is_module(module):
                self._first_weights = pack_weights(0, module, module)  # a later fork may catch the learner mid-step
        atexit.register(self.close)
        # The collector counts as a writer, so that a restart isn't taken for the end.
        if is_remote(self._writers[0]):
            self._held.enter_context(counting_as_writer(self._buffer))
        elif isinstance(self._buffer, ReadCalls):
            claims = reader_of(self._buffer).table.arrays.claims
            self._held.callback(claims.leave, WRITERS, self._held)
            claims.join(WRITERS, self._held)
        if self._first_weights is not None:
            self._post_weights(self._first_weights, self._version)
        monitor.begin(self._pool.stats)
        self._pool.start(self._held.close)

    def update_policy(self, weights: Any) -> None:
        """Send a copy of some weights. Each worker takes the newest between two steps, and neither side waits.

        They go into `current_worker().weights`, and to the `load_state_dict` of the worker's copy of the policy, or of
        the object that the policy is a method of.

        The caller's own object is never changed. An inline collector acts with it until the first update, and from then
        on with a deep copy. A transform that is a method of it follows, but a closure over it doesn't.

        Args:
            weights: A module, a state dict or a dict of arrays. Names and shapes that don't fit a module are refused.
        """
        with self._lock:
            self._require_open()
            self._raise_worker_error()
            if self._is_inline and not self._version:
                copy_policy(self._job.policy, None)  # to refuse now what the loop couldn't copy
            self._post_weights(pack_weights(self._version + 1, weights, self._job.policy), self._version + 1)

    def _post_weights(self, weights: bytes, version: int) -> None:
        self._first_weights = weights if self._pool is None else None
        if self._pool is not None:
            self._pool.stats.post("weights", weights)
            self._pool.stats.words[VERSION] = version
        self._version = version

    def collect(self, steps: int | float, timeout: float | None = None) -> None:
        """Start if need be, and return once enough new steps can be sampled, or the collection has ended.

        Args:
            steps: How many more to wait for, at least.
            timeout: The most seconds to wait, or None for no limit.
        """
        self._wait(check_int("steps", steps, 1, 2**62), timeout)

    def wait(self, timeout: float | None = None) -> bool:
        """Start if need be, and wait for the limit in steps or episodes. Returns whether the collection has ended.

        Args:
            timeout: The most seconds to wait, or None for no limit.
        """
        self._wait(math.inf, timeout)
        return not self.running

    def _wait(self, steps: float, timeout: float | None) -> None:
        seconds = math.inf if timeout is None else check_float("timeout", timeout)
        self.start()
        assert self._pool is not None
        self._raise_worker_error()
        if (error := self._pool.error or self._inline_error) is not None:
            raise RuntimeError(
                f"an earlier {type(error).__name__} ended the collection. Make a new collector."
            ) from error
        deadline = time.monotonic() + seconds
        try:
            self._pool.wait(steps, seconds)
        except BaseException as error:
            self._inline_error = error if self._is_inline else None
            raise
        if isinstance(self._pool, WorkerPool) and is_remote(self._writers[0]):
            self._pool.flush(deadline - time.monotonic())
        self._raise_worker_error()

    def run(self) -> dict[str, Any]:
        """Start, wait for the limit, and close. Returns the summary."""
        with self:
            self.wait()
        return self.close()

    @property
    def running(self) -> bool:
        """Whether it has started, and hasn't reached its limit, failed or been closed."""
        running = self._pool is not None and self._pool.running and self._summary is None
        self._raise_worker_error()
        return running

    @property
    def pids(self) -> list[int | None]:
        """Each worker's process id, or None once it has ended."""
        return [] if self._pool is None else self._pool.pids

    def stats(self) -> dict[str, Any]:
        """These figures in total, and under `"workers"` for each.

        Means are over the last `window` seconds, and for episodes over each worker's last 100. A mean of nothing is
        NaN.

        | Figure | Meaning |
        | --- | --- |
        | `steps`, `episodes`, `restarts` | Counts since the start. |
        | `steps_per_second`, `episode_return`, `episode_length` | Means. Returns are the env's own. |
        | `policy_time` | Seconds a step in the policy and the transform. A vector env's are divided among its envs. |
        | `env_time` | Likewise in the env, with its resets. |
        | `buffer_time` | Likewise in `add`, with a rate limit's waits. |
        | `timestep_size` | A step's bytes, as they are handed to the buffer. A Python number counts 8, and a bool 1. |
        | `norm_env_time` | Seconds in the env for each MB (a million bytes) of steps. |
        | `policy_lag` | How many updates newer than its weights had been sent when a step was stored. |
        | `policy_version` | The updates that a worker has caught up with. The total is the lowest. |
        | `lost_steps` | Those of `steps` known not to have reached their shard, but not those that it held as it died.
        |
        """
        self._raise_worker_error()
        return self._monitor.stats()

    def table(self) -> str:
        """`stats()` as text, or after `close()` the summary."""
        return table(self._summary or self.stats())

    def close(self) -> dict[str, Any]:
        """Stop the workers, and cut their open episodes. Returns the summary, as do later calls.

        The summary is `stats()` with means over the whole run. With `buffer=None` or a limit in episodes, it also lists
        the `returns`. A step that is held back or stuck is interrupted after 0.25 s, and a worker that still runs after
        10 s is killed.
        """
        if os.getpid() == self._process:
            self._shut_down()
            self._raise_worker_error()
        return self._summary or {}

    def _shut_down(self) -> None:
        with self._lock:
            if self._summary is None:
                atexit.unregister(self.close)
                try:
                    with contextlib.closing(self._held):
                        if self._pool is not None:
                            self._pool.close()
                finally:
                    self._summary = self._monitor.close()

    def _raise_worker_error(self) -> None:
        if self._pool is not None and self._pool.error is not None and not self._has_raised:
            self._has_raised = True
            raise self._pool.error

    def _require_open(self) -> None:
        if self._summary is not None:
            raise ValueError("the collector is closed. Make a new one.")

    def __enter__(self) -> "Collector":
        """Start the workers. Leaving the block closes the collector."""
        return self.start()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):  # it may have reached an env's own processes too
            self._shut_down()
        else:
            self.close()

    def __repr__(self) -> str:
        state = "not started" if self._pool is None else "started"
        if self._summary:
            state = "closed"
        return f"<Collector {'inline' if self._is_inline else f'of {self._settings.workers:,} workers'}, {state}>"


def _rings(rings: int | None, processes: int, envs_each: int | None) -> list[Any]:
    """What each worker passes to `buffer.writer`. Inline, it takes the first rings of a buffer that has more."""
    workers = max(processes, 1)
    if rings is None and workers == 1 and envs_each is None:
        return [None]
    needed = workers * (envs_each or 1)
    if rings is None or rings < needed or (processes and rings > needed):
        raise ValueError(
            f"each env needs a ring of its own, and num_workers={processes} with {envs_each or 1} env(s) each makes "
            f"{needed}, but the buffer has num_envs={rings}. Make it with num_envs={needed}"
            + (", storage=Shared()." if processes else ".")
        )
    return [i if envs_each is None else list(range(i * envs_each, (i + 1) * envs_each)) for i in range(workers)]
