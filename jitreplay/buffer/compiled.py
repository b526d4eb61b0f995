"""A buffer's handle for users' own compiled loops."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitreplay.buffer.calls import ReadCalls, WriteCalls
from jitreplay.buffer.tuples import as_dicts, as_tuples, form_of
from jitreplay.delivery import BlockPool
from jitreplay.engine.parts import Parts
from jitreplay.engine.planning import Shape
from jitreplay.engine.updating import update_job
from jitreplay.fields import casting
from jitreplay.fields.declaring import complete
from jitreplay.fields.intake import int64s
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Field
from jitreplay.kernels.compiled import buffer as routes
from jitreplay.kernels.compiled.handle import Handle
from jitreplay.kernels.extension.buffer import BufferType
from jitreplay.kernels.reading import SampleJob
from jitreplay.samplers import Fifo, Prioritized, Uniform
from jitreplay.table.plan import Part, Plan
from jitreplay.utils import nests
from jitreplay.utils.checks import batch_shape, check_int
from jitreplay.utils.messages import describe
from jitreplay.views import NStep, Offsets
from jitreplay.views import Sequence as SequenceView

_MOST_SHAPES = 16  # of batches, that keep their plans


class CompiledBuffer(Handle[Any]):
    """What `ReplayBuffer.compiled()` gives, for `@njit` functions and for Python.

    Its calls are those of `ReplayBuffer` itself, whatever a subclass overrides. Each raises `ValueError` after the
    `with` block, or once the buffer is closed.
    """

    def __init__(self, buffer: Any, parts_of: Callable[[Any], Parts]) -> None:
        """`parts_of` gives the buffer's present parts, which `load_state_dict` replaces."""
        parts = parts_of(buffer)
        with parts.reader.lock, parts.table.lock:
            _require_kernels(parts)
            if parts.table.layout is None and not parts.table.declared:
                raise ValueError("compiled() needs to know the fields: declare all of them, or add a first step")
            layout = parts.table.layout or Layout(complete(parts.table.declared))
            self._fields = nests.fill(layout.nest, (leaf.field for leaf in layout.leaves.values()))
            step = form_of(self._fields)
            parts.fix_declared_fields()
            self._row = _arrays_of(parts.reader.planner.host_pool((1,)).plan)
        self._numba_type_ = BufferType(step, form_of(self._row, 1))
        self._parts_of = parts_of
        self._batches: dict[Shape, tuple[dict[str, Any], routes.Filling | None]] = {}
        super().__init__(buffer, routes.METHODS)

    def add(self, step: Any, env: int | None = None) -> None:
        """Add one step.

        Args:
            step: A named tuple of the fields, in any order. Values are numbers or arrays, and a nested dict is a named
                tuple too.
            env: Whose step it is, in a buffer with `num_envs`.
        """
        buffer, values = self._open_owner(), as_dicts(self._fields, step)
        if not isinstance(values, Mapping):
            raise TypeError(f"step must be a named tuple of {list(self._fields)}, not {describe(step)}")
        if env is None and buffer.num_envs is not None:
            raise TypeError("this buffer was made with num_envs=, so say whose step it is: add(step, env)")
        WriteCalls.add(buffer, values, envs=self._check_env(env))

    def end_episode(self, env: int | None = None) -> None:
        """Say that an env was reset with no flag set.

        Args:
            env: Its number. By default, every env was.
        """
        WriteCalls.end_episode(self._open_owner(), self._check_env(env))

    def _check_env(self, env: Any) -> int | None:
        count = self._open_owner().num_envs
        if env is not None and count is None:
            raise ValueError("an env's number needs a buffer made with num_envs=")
        return None if env is None else check_int("env", env, 0, count - 1)

    def new_batch(self, n: int | tuple[int, int]) -> Any:
        """A named tuple of numpy arrays for `sample` to fill. Only Python can call it.

        It has the fields of the buffer's batches, with those of the views, and `ids` and `weights`.

        Args:
            n: The number of rows, or `(k, n)`.
        """
        parts = self._present_parts()
        with parts.reader.lock:
            return as_tuples(self._plan_batch(parts, batch_shape(n)), lambda field: np.zeros(field.shape, field.dtype))

    def sample(self, batch: Any, beta: float | None = None) -> None:
        """Overwrite a batch with a new sample of its size.

        Args:
            batch: What `new_batch` made. Once the views have changed a batch's fields, call `compiled()` again.
            beta: The exponent of the weights, by default `buffer.beta`.
        """
        parts, given = self._present_parts(), as_dicts(self._row, batch)
        if not isinstance(given, dict) or not isinstance(given.get("ids"), np.ndarray):
            raise TypeError(f"sample() fills a batch, which handle.new_batch(n) makes, but was given {describe(batch)}")
        shape = batch_shape(given["ids"].shape)
        with parts.reader.lock:
            arrays = _check_batch(self._plan_batch(parts, shape), given)
            drawn = ReadCalls.sample(self._open_owner(), (shape[0], shape[1]) if shape[1:] else shape[0], beta).numpy()
        values = nests.leaves({**drawn, "ids": drawn.ids, "weights": drawn.weights})
        for array, (_, value) in zip(arrays, values, strict=True):
            array[...] = value

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`, as the buffer does.

        Args:
            ids: An array, or one id.
            errors: An array, or one error.
        """
        ReadCalls.update_priorities(self._open_owner(), ids, errors)

    def __len__(self) -> int:
        """The number of steps held."""
        return ReadCalls.__len__(self._open_owner())

    def _present_parts(self) -> Parts:
        return self._parts_of(self._open_owner())

    def _serve(self, method: int, arguments: list[Any]) -> Sequence[Any]:
        results: list[Any] = []
        if method == routes.SAMPLE:
            self.sample(nests.fill(self._row, iter(arguments[1:])), arguments[0])
            return arguments[1:]
        if method == routes.ADD:
            self.add(nests.fill(self._fields, iter(arguments[1:])), arguments[0])
        elif method == routes.END_EPISODE:
            self.end_episode(*arguments)
        elif method == routes.UPDATE:
            self.update_priorities(*arguments)
        else:
            results = [len(self)]
        if self._routes[method] is None or method == routes.UPDATE:  # whose room may have grown
            self._bind(method)
        return results

    def _bind(self, method: int) -> None:
        """The call is done, so a buffer that another thread has closed since is no error."""
        buffer = self._owner
        parts = None if buffer is None else self._parts_of(buffer)
        if not isinstance(parts, Parts):
            return
        reader, writer = parts.reader, parts.writer
        if method == routes.LENGTH:
            self._bind_to(parts, method, routes.count_steps, parts.table.ring, writer.lock)
        elif method == routes.UPDATE:
            with reader.lock:
                self._bind_to(parts, method, routes.update_steps, update_job(reader), reader.lock)
        else:
            kernel = routes.add_step if method == routes.ADD else routes.end_episode
            self._bind_to(parts, method, kernel, writer.job, writer.lock)

    def _bind_to(self, parts: Parts, method: int, kernel: Any, job: Any, lock: Any) -> None:
        """A job of the reader's is bound with its lock held, so only `close` can come in between."""
        parts.reader.dependents.add(self._drop_routes)
        if job is not None:
            self._set_route(method, kernel, job, lock)
        if parts.closed:
            self._drop_routes()

    def _plan_batch(self, parts: Parts, shape: Shape) -> dict[str, Any]:
        """The arrays of a batch of this shape, which compiled code can fill from now on. The reader's lock is held."""
        if (known := self._batches.get(shape)) is not None:
            return known[0]
        _require_kernels(parts)
        pool = parts.reader.planner.numpy_pool(shape)
        arrays, job = _arrays_of(pool.plan), parts.reader.sample_job(pool)
        if form_of(arrays, len(shape)) != self._numba_type_.batch:
            raise ValueError("the views have changed the fields of a batch. Call compiled() again for a new handle.")
        batches = dict(list(self._batches.items())[1 - _MOST_SHAPES :])
        batches[shape] = arrays, None if job is None else _filling(pool, job)
        self._batches = batches
        fillings = routes.Fillings(each=tuple(filling for _, filling in batches.values() if filling is not None))
        self._bind_to(parts, routes.SAMPLE, routes.fill_batch, fillings, parts.reader.lock)
        return arrays

    def _drop_routes(self) -> None:
        super()._drop_routes()
        self._batches = {}

    def __exit__(self, *_: object) -> None:
        buffer = self._owner
        super().__exit__()
        if buffer is not None and isinstance(parts := self._parts_of(buffer), Parts):
            parts.reader.dependents.discard(self._drop_routes)


def _require_kernels(parts: Parts) -> None:
    """Refuse what would need Python at every call."""
    sampler = parts.config.sampler
    if not isinstance(sampler, Uniform | Prioritized | Fifo):
        raise ValueError(
            f"compiled() serves Uniform, Prioritized and Fifo, but not {type(sampler).__name__}: it needs Python"
        )
    for view in parts.reader.views:
        if not isinstance(view, NStep | SequenceView | Offsets):
            raise ValueError(
                f"compiled() serves NStep, Sequence and Offsets, but not {type(view).__name__}: it needs Python"
            )
    if ragged := Layout(parts.table.nest).ragged:
        raise ValueError(f"compiled() fills arrays of one shape, but {nests.label(ragged[0].path)} varies in length")
    if parts.config.rate_limit is not None:
        raise ValueError("compiled() can't serve a buffer with a rate_limit, since its calls wait in Python")


def _shown(plan: Plan) -> list[Part]:
    return [*plan.shown, plan.ids, plan.weights]


def _arrays_of(plan: Plan) -> dict[str, Any]:
    """The shape and the dtype of each array of a plan's batch."""
    fields = (Field(part.shape, part.dtype) for part in _shown(plan))
    return nests.fill(plan.nest | {"ids": None, "weights": None}, fields)


def _filling(pool: BlockPool, job: SampleJob) -> routes.Filling:
    plan, parts = pool.plan, _shown(pool.plan)
    return routes.Filling(
        job=job,
        block=pool.take().owner,
        rows=math.prod(plan.shape),
        size=plan.shape[-1],
        axes=int64s(size for part in parts for size in part.shape),
        axis_starts=int64s(itertools.accumulate((len(part.shape) for part in parts), initial=0)),
        offsets=int64s(part.offset for part in parts),
        sizes=int64s(math.prod(part.shape) * part.dtype.itemsize for part in parts),
    )


def _check_batch(wanted: dict[str, Any], given: dict[str, Any]) -> list[Any]:
    """The batch's arrays, in order."""
    found = casting.match(wanted, given)
    for (path, array), (_, field) in zip(found, nests.leaves(wanted), strict=True):
        name, advice = f"batch.{nests.dotted(path)}", "Make the batch with handle.new_batch(n)."
        if not isinstance(array, np.ndarray) or array.dtype != field.dtype or not array.flags.writeable:
            raise TypeError(f"{name} must be a writable array of {field.dtype}, not {describe(array)}. {advice}")
        if array.shape != field.shape:
            raise ValueError(f"{name} has shape {array.shape}, but this sample needs {field.shape}. {advice}")
    return [array for _, array in found]
