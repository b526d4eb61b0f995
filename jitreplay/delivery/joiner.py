"""Join batches in one kernel, once `joining` has shown what the result looks like."""

import math
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch
from jitreplay.delivery.forms import array_maker, batch_form, tensor_maker
from jitreplay.delivery.tags import SOURCE, STEP_IDS
from jitreplay.delivery.varying import is_varying
from jitreplay.fields.intake import int64s, nodes_of, notice_torch
from jitreplay.kernels import joining
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.interpreter import AVAILABLE, INTERPRETER
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.table.plan import BlockLayout
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids

MOST_ROWS = 2**16


def can_join_like(batch: Batch) -> bool:
    """Whether a kernel can read arrays such as this batch has."""
    if any(is_varying(leaf) for _, leaf in nests.leaves(vars(batch))):
        return False
    is_on_host = isinstance(batch.ids, np.ndarray) or batch.ids.is_cpu
    return AVAILABLE and is_on_host and all(code_of(x.dtype) and x.size for _, x in nests.leaves(dict(batch.numpy())))


class Joiner:
    """Makes flat batches of up to `rows` rows that are like `example`. Any `step_ids` must come from a view."""

    def __init__(self, example: Batch, rows: int) -> None:
        notice_torch()
        self._rows = rows
        arrays, layout = example.numpy(), BlockLayout()
        given = {**arrays, "ids": arrays.ids, "weights": arrays.weights}
        parts = {path: layout.part((rows, *leaf.shape[1:]), leaf.dtype) for path, leaf in nests.leaves(given)}
        columns = [
            joining.Column(
                code=code_of(part.dtype),
                shape=int64s(part.shape),
                row_bytes=math.prod(part.shape[1:]) * part.dtype.itemsize,
                offset=part.offset,
                holds_ids=path in (("ids",), STEP_IDS),
            )
            for path, part in parts.items()
            if path != ("source",)
        ]
        del given["source"]
        job = joining.JoinJob(
            python=INTERPRETER,
            nodes=nodes_of(nests.map_leaves(lambda leaf: None, given)),
            columns=tuple(columns),
            leaf_class=id(type(example.ids)),
            sources_at=parts["source",].offset,
            tag_shift=SOURCE.shift,
            form=batch_form(dict(arrays), list(parts.values()), *_maker_and_converter(example)),
            leaves=np.empty(len(columns), np.int64),
            order=np.empty(rows, np.int64),
            places=np.empty(rows, np.int64),
        )
        self._join, self._nbytes = bind(joining.join, job), layout.nbytes

    def join(self, batches: list[Batch], counts: list[int], rng: Ids) -> Batch | None:
        """None unless the batches are like the example, and have the counts that aren't 0. `rng` moves on anyway."""
        if sum(counts) > self._rows:
            return None
        given = [{**vars(batch), "ids": batch.ids, "weights": batch.weights} for batch in batches]
        owner = np.empty(self._nbytes, np.uint8)
        joined: Batch | None = self._join(given, np.array(counts, np.int64), rng, owner)
        return joined


def _maker_and_converter(example: Batch) -> tuple[Any, Any]:
    if isinstance(example.ids, np.ndarray):
        return array_maker(), np.ndarray.view
    import torch

    return tensor_maker(torch), torch.from_numpy
