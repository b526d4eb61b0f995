"""How a policy is called, what it can know of its worker, and how weights reach it. Torch is never imported here."""

import contextlib
import copy
import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np

from jitreplay.utils import nests
from jitreplay.utils.arrays import is_tensor, to_array
from jitreplay.utils.messages import describe


@dataclass
class Worker:
    """What `current_worker()` tells.

    Attributes:
        id: From 0 to `count - 1`.
        count: How many workers there are. An inline collector has one.
        seed: Its own, and a new one after each restart.
        restarts: How often it has been replaced.
        rng: A random stream from that seed, apart from the env's.
        env: The env, once it is made.
        version: The calls of `update_policy` that led up to its `weights`.
    """

    id: int
    count: int
    seed: int
    restarts: int
    rng: np.random.Generator = field(repr=False)
    env: Any = None
    version: int = 0
    _weights: Any = field(default=None, repr=False)
    _uses_weights: bool = field(default=False, repr=False)

    @property
    def weights(self) -> Any:
        """What `update_policy` last sent, as numpy arrays, or None. They change only between steps."""
        self._uses_weights = True
        return self._weights


def version_in_use(worker: Worker) -> int:
    """Weights that nothing has loaded or read don't count."""
    return worker.version if worker._uses_weights or not worker._weights else 0


_CURRENT: ContextVar[Worker] = ContextVar("worker")


def current_worker() -> Worker:
    """The worker that is calling this `make_env`, policy or transform."""
    if (worker := _CURRENT.get(None)) is None:
        raise RuntimeError("current_worker() works only in a make_env, policy or transform that a Collector is calling")
    return worker


def new_worker(entropy: int, number: int, count: int, restarts: int) -> Worker:
    seeds = np.random.SeedSequence(entropy, spawn_key=(number, restarts))
    seed = int(seeds.generate_state(1)[0]) >> 2  # some envs add to it, and need an int32
    return Worker(number, count, seed, restarts, np.random.default_rng(seeds))


@contextlib.contextmanager
def acting_as(worker: Worker) -> Iterator[None]:
    token = _CURRENT.set(worker)
    try:
        with sys.modules["torch"].no_grad() if "torch" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        _CURRENT.reset(token)


def is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _tensor_to_array(value: Any) -> Any:
    return to_array("a tensor", value) if is_tensor(value) else value


def wrap_policy(policy: Any) -> Callable[[Any], Any]:
    """A module gets tensors on its own device, with floats in its own dtype. Anything else gets what the env gave."""
    if not is_module(policy):
        return policy
    torch = sys.modules["torch"]
    like = next((each for each in (*policy.parameters(), *policy.buffers()) if each.is_floating_point()), torch.ones(0))
    device, dtype = like.device, like.dtype

    def to_tensor(value: Any) -> Any:
        if isinstance(value, str):
            return value
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, order="C"))
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    ready, from_numpy = np.dtype("float32") if like.is_cpu and dtype == torch.float32 else None, torch.from_numpy

    def call(obs: Any) -> Any:
        if type(obs) is np.ndarray and obs.dtype is ready and obs.flags.carray:
            return policy(from_numpy(obs))
        return policy(nests.map_leaves(to_tensor, obs))

    return call


def _for_env(value: Any) -> Any:
    value = _tensor_to_array(value)
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _copy_extra(value: Any) -> Any:
    """The env's step may write over what the policy returned."""
    value = _tensor_to_array(value)
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def split_result(result: Any, space: Any) -> tuple[Any, dict[str, Any]]:
    """The action and the extra fields in what a policy returned: an action, or a pair of one and a dict."""
    if result is None:
        raise TypeError("the policy must return an action, or an action and a dict of extra fields, not None")
    if not isinstance(result, tuple | dict):
        return _for_env(result), {}
    extra = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        parts = getattr(space, "spaces", None)
        second = getattr(parts[1], "spaces", None) if isinstance(parts, tuple) and len(parts) == 2 else None
        second = getattr(getattr(space, "feature_space", None), "spaces", second)  # a `Sequence` of dicts
        if not (isinstance(second, Mapping) and second.keys() == result[1].keys()):  # then the pair is the action
            result, extra = result[0], nests.map_leaves(_copy_extra, result[1])
    return nests.map_leaves(_for_env, result), extra


def weights_owner(policy: Any) -> Any:
    """What takes a policy's weights, if anything does: itself, or the object that it is a method of."""
    if hasattr(policy, "load_state_dict"):
        return policy
    if isinstance(policy, functools.partial):
        return weights_owner(policy.func)
    return policy.__self__ if isinstance(policy, MethodType) and hasattr(policy.__self__, "load_state_dict") else None


def copy_policy(policy: Any, transform: Any) -> tuple[Any, Any]:
    """A policy that can take weights with no change to the user's object, and the transform that goes with it."""
    if (original := weights_owner(policy)) is None:
        return policy, transform
    made: dict[int, Any] = {}
    try:
        copy.deepcopy(original, made)
    except Exception as error:
        raise TypeError(
            f"an inline collector loads new weights into a copy of the policy, but copying failed: {error}. "
            "To act with the object's own weights, leave out update_policy()."
        ) from error

    def rebound(call: Any) -> Any:
        if isinstance(call, functools.partial):
            return functools.partial(rebound(call.func), *call.args, **call.keywords)
        if isinstance(call, MethodType):
            return MethodType(call.__func__, made.get(id(call.__self__), call.__self__))
        return made.get(id(call), call)

    return rebound(policy), rebound(transform)


def _shapes(state: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"shape {tuple(getattr(value, 'shape', ()))}" for name, value in state.items()}


def pack_weights(version: int, source: Any, policy: Any) -> bytes:
    """A copy of some weights that loads without torch. They must fit the policy's module, if it has one."""
    state = source.state_dict() if hasattr(source, "state_dict") else source
    if not isinstance(state, Mapping):
        raise TypeError(f"update_policy() takes a module, a state dict or a dict of arrays, not {describe(source)}")
    if is_module(module := weights_owner(policy)):
        given, needed = _shapes(state), _shapes(module.state_dict())
        for name in needed | given:
            has, gets = needed.get(name, "no such entry"), given.get(name, "no such entry")
            if has != gets:
                raise ValueError(f"for {name!r} the policy has {has}, but the new weights have {gets}")
    tensors = [is_tensor(value) for _, value in nests.leaves(state)]
    metadata = getattr(state, "_metadata", None)  # torch's layers read their versions from it
    try:
        arrays = nests.map_leaves(_tensor_to_array, state)
        return pickle.dumps((version, arrays, tensors, metadata), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, MemoryError) as error:
        raise TypeError(
            f"the weights must be arrays or tensors, but {describe(source)} can't be sent: {error!r}"
        ) from None


class _State(dict[str, Any]):
    _metadata: Any


def load_weights(message: bytes, worker: Worker, policy: Any) -> None:
    worker.version, worker._weights, tensors, metadata = pickle.loads(message)
    if (target := weights_owner(policy)) is None:
        return
    torch, values = sys.modules.get("torch"), []
    for (_, value), was_tensor in zip(nests.leaves(worker.weights), tensors, strict=True):
        wanted = was_tensor or (is_module(target) and isinstance(value, np.ndarray | np.generic))
        values.append(torch.from_numpy(np.array(value, order="C")) if torch and wanted else value)
    state = _State(nests.fill(worker.weights, iter(values)))
    state._metadata = metadata
    target.load_state_dict(state)
