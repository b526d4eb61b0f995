"""Contenders on the standard workload, each filled with the same steps.

Under uniform replay, `add()` adds one step, and `sample(n)` returns five torch tensors: obs, action, reward, next_obs
and the flag. Under priorities, `push()` adds one step, `draw(n)` returns those tensors, the weights and the rows, and
`update(rows, errors)` sets priorities from a tensor. A contender has only the methods that its library offers.
"""

import itertools
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import from_numpy

import jitreplay as jr
from benchmarks.workload import ACTION, ALPHA, BETA, EPS, OBS, Columns, one_step

obs, action, reward, next_obs, terminated = one_step()


def step(contender: Any, n: int, errors: torch.Tensor) -> Any:
    """A prioritized step."""
    drawn = contender.draw(n)
    contender.update(drawn[2], errors)
    return drawn


class Jitreplay:
    def __init__(self, data: Columns) -> None:
        self.uniform = jr.ReplayBuffer(len(data["obs"]), seed=0)
        self.prioritized = jr.ReplayBuffer(len(data["obs"]), sampler=jr.Prioritized(ALPHA, BETA, EPS), seed=0)
        self.uniform.extend(data)
        self.prioritized.extend(data)
        self.update = self.prioritized.update_priorities

    def add(self) -> None:
        self.uniform.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def sample(self, n: int) -> Any:
        batch = self.uniform.sample(n)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated

    def push(self) -> None:
        self.prioritized.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def draw(self, n: int) -> Any:
        batch = self.prioritized.sample(n)
        return (batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated), batch.weights, batch.ids


class Classic:
    """`DQNBuffer` holds and returns a next action too, so it moves more bytes than the deque that it is set against."""

    def __init__(self, data: Columns) -> None:
        self.buffer = jr.classic.DQNBuffer(len(data["obs"]), seed=0)
        for s, a, r, s_, d in zip(*data.values(), strict=True):
            self.buffer.store(s, a, r, s_, a, d)

    def add(self) -> None:
        self.buffer.store(obs, action, reward, next_obs, action, terminated)

    def sample(self, n: int) -> Any:
        return self.buffer.sample(n)


class Deque:
    def __init__(self, data: Columns) -> None:
        rows = (column.tolist() if column.ndim == 1 else column for column in data.values())
        self.steps = deque(zip(*rows, strict=True), maxlen=len(data["obs"]))
        self.dtypes = [column.dtype for column in data.values()]

    def add(self) -> None:
        self.steps.append((obs, action, reward, next_obs, terminated))

    def sample(self, n: int) -> Any:
        return [*map(from_numpy, map(np.array, zip(*random.sample(self.steps, n), strict=True), self.dtypes))]


def row_drawer(size: int) -> Callable[[int], Any]:
    """Scaled floats cost a fraction of `Generator.integers`, which spends microseconds on its arguments."""
    floats, scale = np.random.default_rng(0).random, np.array(float(size))
    return lambda n: (floats(n) * scale).astype(np.intp)


class Outputs(dict[int, Iterator[list[Any]]]):
    """For each batch size, two sets of arrays that take turns, so that a batch lasts until the next has been drawn."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows = list(rows)

    def __missing__(self, n: int) -> Iterator[list[Any]]:
        self[n] = itertools.cycle([[np.empty((n, *row.shape), row.dtype) for row in self.rows] for _ in range(2)])
        return self[n]


class Numpy:
    """An array for each field."""

    def __init__(self, data: Columns) -> None:
        self.columns = [column.copy() for column in data.values()]
        self.obs, self.action, self.reward, self.next_obs, self.terminated = self.columns
        self.size, self.cursor = len(self.obs), 0
        self.rows = row_drawer(self.size)

    def add(
        self,
        obs: Any = obs,
        action: Any = action,
        reward: float = reward,
        next_obs: Any = next_obs,
        terminated: bool = terminated,
    ) -> None:
        i = self.cursor
        self.obs[i] = obs
        self.action[i] = action
        self.reward[i] = reward
        self.next_obs[i] = next_obs
        self.terminated[i] = terminated
        self.cursor = (i + 1) % self.size

    def gather(self, rows: Any) -> Any:
        return [from_numpy(column.take(rows, 0, None, "clip")) for column in self.columns]

    def sample(self, n: int) -> Any:
        return self.gather(self.rows(n))


class NumpyReusing(Numpy):
    """With "clip", `take` writes straight into its output."""

    def __init__(self, data: Columns) -> None:
        super().__init__(data)
        self.outputs = Outputs(column[0] for column in self.columns)

    def gather(self, rows: Any) -> Any:
        pairs = zip(self.columns, next(self.outputs[len(rows)]))  # noqa: B905 (a keyword slows zip down)
        return [from_numpy(column.take(rows, 0, out, "clip")) for column, out in pairs]


class NumpyOverwriting(Numpy):
    """It makes its tensors once, so each sample changes the last batch in its holder's hands."""

    def __init__(self, data: Columns) -> None:
        super().__init__(data)
        self.batches: dict[int, Any] = {}

    def sample(self, n: int) -> Any:
        rows = self.rows(n)
        if n not in self.batches:
            tensors = self.gather(rows)
            self.batches[n] = tensors, list(zip(self.columns, map(torch.Tensor.numpy, tensors), strict=True))
        tensors, pairs = self.batches[n]
        for column, out in pairs:
            column.take(rows, 0, out, "clip")
        return tensors


class NumpyPacked(Numpy):
    """One float32 array with a row for each step. A batch is one `take`, and its tensors are strided views of that."""

    REWARD = OBS + ACTION
    PLACES = tuple(np.s_[:, place] for place in np.s_[:OBS, OBS:REWARD, REWARD, REWARD + 1 : -1, -1])

    def __init__(self, data: Columns) -> None:
        self.table = np.column_stack(list(data.values()))
        self.obs, self.action, self.reward, self.next_obs, self.terminated = (self.table[at] for at in self.PLACES)
        self.size, self.cursor = len(self.table), 0
        self.rows = row_drawer(self.size)

    def gather(self, rows: Any) -> Any:
        block = self.table.take(rows, 0, None, "clip")
        return [from_numpy(block[at]) for at in self.PLACES]


class Torch(Numpy):
    """Tensors over numpy's arrays, which lie on huge pages and take an add faster. `index_select` can use threads."""

    def __init__(self, data: Columns) -> None:
        super().__init__(data)
        self.tensors = [from_numpy(column) for column in self.columns]

    def sample(self, n: int) -> Any:
        rows = from_numpy(self.rows(n))
        return [tensor.index_select(0, rows) for tensor in self.tensors]


class RustSumTree:
    def __init__(self, data: Columns, store: type[Numpy]) -> None:
        from sumtree import SumTree

        self.store, self.tree = store(data), SumTree(len(data["obs"]))
        for _ in range(len(data["obs"])):
            self.tree.add(1.0)

    def push(
        self,
        obs: Any = obs,
        action: Any = action,
        reward: float = reward,
        next_obs: Any = next_obs,
        terminated: bool = terminated,
    ) -> None:
        self.store.add(obs, action, reward, next_obs, terminated)
        self.tree.add(1.0)

    def draw(self, n: int) -> Any:
        slots, masses = self.tree.sample_batched(n)
        weights = np.fromiter(masses, np.float32, n) ** -BETA
        weights /= weights[weights.argmax()]
        return self.store.gather(np.fromiter(slots, np.intp, n)), from_numpy(weights), slots

    def update(self, slots: Any, errors: torch.Tensor) -> None:
        self.tree.update_batched(slots, ((np.abs(errors.numpy()) + EPS) ** ALPHA).tolist())


class Rlox:
    NAMES = ("obs", "actions", "rewards", "next_obs", "terminated")

    def __init__(self, data: Columns) -> None:
        import rlox

        self.uniform = rlox.ReplayBuffer(len(data["obs"]), OBS, ACTION)
        self.prioritized = rlox.PrioritizedReplayBuffer(len(data["obs"]), OBS, ACTION, ALPHA, BETA)
        for s, a, r, s_, d in zip(*data.values(), strict=True):
            self.uniform.push(s, a, float(r), bool(d), False, s_)
            self.prioritized.push(s, a, float(r), bool(d), False, s_)
        self.seeds = itertools.count()

    def add(self) -> None:
        self.uniform.push(obs, action, reward, terminated, False, next_obs)

    def sample(self, n: int) -> Any:
        batch = self.uniform.sample(n, next(self.seeds))
        return [from_numpy(batch[name]) for name in self.NAMES]

    def push(self) -> None:
        self.prioritized.push(obs, action, reward, terminated, False, next_obs)

    def draw(self, n: int) -> Any:
        batch = self.prioritized.sample(n, next(self.seeds))
        return [from_numpy(batch[name]) for name in self.NAMES], from_numpy(batch["weights"]), batch["indices"]

    def update(self, rows: Any, errors: torch.Tensor) -> None:
        self.prioritized.update_priorities(rows, np.abs(errors.numpy(), dtype=np.float64) + EPS)


class Cpprb:
    def __init__(self, data: Columns) -> None:
        import cpprb

        self.names = list(data)
        fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.items()}
        self.uniform = cpprb.ReplayBuffer(len(data["obs"]), fields)
        self.prioritized = cpprb.PrioritizedReplayBuffer(len(data["obs"]), fields, alpha=ALPHA, eps=EPS)
        self.uniform.add(**data)
        self.prioritized.add(**data)

    def add(self) -> None:
        self.uniform.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def sample(self, n: int) -> Any:
        batch = self.uniform.sample(n)
        return [from_numpy(batch[name]) for name in self.names]

    def draw(self, n: int) -> Any:
        batch = self.prioritized.sample(n, beta=BETA)
        return [from_numpy(batch[name]) for name in self.names], from_numpy(batch["weights"]), batch["indexes"]

    def update(self, rows: Any, errors: torch.Tensor) -> None:
        self.prioritized.update_priorities(rows, np.abs(errors.numpy()))


class Tianshou:
    """It reads the drawn rows field by field, which skips the `Batch` that its `sample` builds."""

    NAMES = ("obs", "act", "rew", "obs_next", "terminated")

    def __init__(self, data: Columns) -> None:
        from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

        size, flags = len(data["obs"]), data["terminated"]
        self.Batch = Batch
        self.uniform, self.prioritized = ReplayBuffer(size), PrioritizedReplayBuffer(size, ALPHA, BETA)
        for buffer in (self.uniform, self.prioritized):
            named = dict(zip(self.NAMES, data.values(), strict=True))
            buffer.set_batch(Batch(**named, truncated=np.zeros_like(flags), done=flags, copy=True))
            buffer._size = size  # as its own `from_data` does
        self.prioritized.init_weight(np.arange(size))
        self.update = self.prioritized.update_weight

    def add(self) -> None:
        self.uniform.add(
            self.Batch(obs=obs, act=action, rew=reward, obs_next=next_obs, terminated=terminated, truncated=False)
        )

    def sample(self, n: int) -> Any:
        rows = self.uniform.sample_indices(n)
        return [from_numpy(self.uniform.get(rows, name)) for name in self.NAMES]

    def draw(self, n: int) -> Any:
        rows = self.prioritized.sample_indices(n)
        batch = [from_numpy(self.prioritized.get(rows, name)) for name in self.NAMES]
        return batch, from_numpy(self.prioritized.get_weight(rows)), rows


def filled_sb3(kind: Any, data: Columns, **options: Any) -> Any:
    from gymnasium.spaces import Box

    buffer = kind(len(data["obs"]), Box(0, 1, (OBS,)), Box(0, 1, (ACTION,)), device="cpu", **options)
    targets = (buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones)
    for target, column in zip(targets, data.values(), strict=False):
        target[:, 0] = column
    buffer.full = True
    return buffer


def without_copies(buffer: Any) -> Any:
    """Stable-Baselines3 copies each gathered array again by default, which nothing needs."""
    buffer.to_torch = partial(buffer.to_torch, copy=False)
    return buffer


class StableBaselines:
    def __init__(self, data: Columns) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = without_copies(filled_sb3(ReplayBuffer, data, handle_timeout_termination=False))
        self.values = (obs[None], next_obs[None], action[None], np.array([reward]), np.array([terminated]), [{}])

    def add(self) -> None:
        self.buffer.add(*self.values)

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(n)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones


class TorchRL:
    """Its plain buffers over a dict of tensors, which are faster than its TensorDict ones, on numpy's huge pages."""

    def __init__(self, data: Columns) -> None:
        import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
        from torchrl.data import PrioritizedReplayBuffer, ReplayBuffer, TensorStorage

        def storage() -> Any:
            return TensorStorage({name: from_numpy(np.empty_like(column)) for name, column in data.items()})

        tensors = {name: from_numpy(column) for name, column in data.items()}
        self.uniform = ReplayBuffer(storage=storage())
        self.prioritized = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=storage())
        self.uniform.extend(tensors)
        self.prioritized.extend(tensors)
        self.values = {name: tensor[0] for name, tensor in tensors.items()}

    def add(self) -> None:
        self.uniform.add(self.values)

    def sample(self, n: int) -> Any:
        return [*self.uniform.sample(n).values()]

    def draw(self, n: int) -> Any:
        batch, info = self.prioritized.sample(n, return_info=True)
        return [*batch.values()], info["priority_weight"], info["index"]

    def update(self, rows: Any, errors: torch.Tensor) -> None:
        self.prioritized.update_priority(rows, errors.abs())


class Flashbax:
    """Every call is jitted, donates the state that it replaces, and has ended when it returns.

    States cross the calls as flat lists, which JAX takes apart faster than dataclasses. Keys are made from a count.
    """

    def __init__(self, data: Columns, generator: str) -> None:
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # a hand-over between threads costs more than a call
        import flashbax

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        size, columns = len(data["obs"]), list(data.values())
        self.values = [column[:1] for column in columns]
        example = [jax.numpy.asarray(column[0]) for column in columns]

        def uniform(n: int) -> Any:
            return flashbax.make_item_buffer(size, 1, n, add_sequences=True)

        def prioritized(n: int) -> Any:
            return flashbax.make_prioritised_item_buffer(size, 1, n, add_sequences=True, priority_exponent=ALPHA)

        self.uniform, plain = jax.tree.flatten(uniform(1).add(uniform(1).init(example), columns))
        self.prioritized, weighted = jax.tree.flatten(prioritized(1).add(prioritized(1).init(example), columns))

        def add(state: Any, values: Any) -> Any:
            return jax.tree.leaves(uniform(1).add(plain.unflatten(state), values))

        def push(state: Any, values: Any) -> Any:
            return jax.tree.leaves(prioritized(1).add(weighted.unflatten(state), values))

        def update(state: Any, rows: Any, errors: Any) -> Any:
            return jax.tree.leaves(prioritized(1).set_priorities(weighted.unflatten(state), rows, abs(errors) + EPS))

        def sample(state: Any, seed: int, n: int) -> Any:
            return uniform(n).sample(plain.unflatten(state), jax.random.key(seed, impl=generator)).experience

        def draw(state: Any, seed: int, n: int) -> Any:
            batch = prioritized(n).sample(weighted.unflatten(state), jax.random.key(seed, impl=generator))
            # Its float32 tree now and then gives a step a probability of 0, and so a weight of NaN.
            weights = jax.numpy.where(batch.probabilities > 0, batch.probabilities**-BETA, 0)
            return batch.experience, weights / weights.max(), batch.indices

        self.seeds = itertools.count()
        self._add, self._push, self._update = (jax.jit(call, donate_argnums=0) for call in (add, push, update))
        self._sample, self._draw = (jax.jit(call, static_argnums=2) for call in (sample, draw))

    def add(self) -> None:
        self.uniform = self._add(self.uniform, self.values)
        self.uniform[0].block_until_ready()  # all of a call's results are ready at once

    def sample(self, n: int) -> Any:
        return [from_numpy(np.asarray(column)) for column in self._sample(self.uniform, next(self.seeds), n)]

    def push(self) -> None:
        self.prioritized = self._push(self.prioritized, self.values)
        self.prioritized[0].block_until_ready()

    def draw(self, n: int) -> Any:
        batch, weights, rows = self._draw(self.prioritized, next(self.seeds), n)
        return [from_numpy(np.asarray(column)) for column in batch], from_numpy(np.asarray(weights)), rows

    def update(self, rows: Any, errors: torch.Tensor) -> None:
        self.prioritized = self._update(self.prioritized, rows, errors.numpy())
        self.prioritized[0].block_until_ready()


OVERWRITING = "numpy arrays, overwriting one batch"
OURS: dict[str, Callable[[Columns], Any]] = {"jitreplay": Jitreplay, "jitreplay.classic.DQNBuffer": Classic}
PEERS: dict[str, Callable[[Columns], Any]] = {
    "deque": Deque,
    "numpy arrays": Numpy,
    "numpy arrays / reused memory": NumpyReusing,
    OVERWRITING: NumpyOverwriting,
    "numpy, packed rows": NumpyPacked,
    "torch tensors": Torch,
    "numpy and the Rust sumtree": partial(RustSumTree, store=Numpy),
    "numpy and the Rust sumtree / packed rows": partial(RustSumTree, store=NumpyPacked),
    "rlox": Rlox,
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "Stable-Baselines3": StableBaselines,
    "TorchRL": TorchRL,
    "Flashbax": partial(Flashbax, generator="threefry2x32"),
    "Flashbax / a cheaper generator": partial(Flashbax, generator="unsafe_rbg"),
}
PACKAGES = ("sumtree", "rlox", "cpprb", "tianshou", "stable-baselines3", "torchrl", "flashbax", "jax")
