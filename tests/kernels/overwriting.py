"""A view that adds steps between a sample's draw and its gather, as a writer in another process may."""

import numpy as np

from jitreplay.buffer.replay import parts_of
from jitreplay.kernels.compiler.arguments import Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.writing import AppendJob, append
from jitreplay.views import View, ViewState


class PendingSteps(Struct):
    target: AppendJob
    sources: Int64Array
    steps: Int64Array  # one word
    envs: Int64Array
    priorities: Float64Array


@kernel
def append_pending(job: PendingSteps, block: int, start: int, stop: int) -> int:
    append(job.target, job.sources, job.steps[0], job.envs, job.priorities)
    job.steps[0] = 0
    return 0


class Overwriting(View, ViewState):
    """For a buffer of one env. Unless it works `in_python`, the sample stays one kernel."""

    def __init__(self, buffer, in_python):
        self._in_python = in_python
        self._job = PendingSteps(
            target=parts_of(buffer).writer._sink._new_job(),
            sources=np.zeros(len(buffer.fields), np.int64),
            steps=np.zeros(1, np.int64),
            envs=np.zeros(1, np.int64),
            priorities=np.zeros(0),
        )

    def arm(self, **columns):
        """Have the next sample add these, which have the fields' order and dtypes."""
        self._columns = list(columns.values())
        self._job.sources[:] = [column.ctypes.data for column in self._columns]
        self._job.steps[0] = len(self._columns[0])

    def rewrites(self, layout, ends):
        return set()

    def start(self, snapshot, rng):
        return self

    def edit(self, plan):
        if self._in_python:
            plan.steps.append(lambda block: append_pending(self._job, 0, 0, 0))
        else:
            plan.add_task(new_task(append_pending, self._job), plan.ids)
