"""Delivery as torch tensors on the CPU. torch isn't imported before the first batch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery.base import Delivery
from jitreplay.delivery.batch import register_pytree
from jitreplay.delivery.forms import tensor_maker
from jitreplay.fields.casting import ADVISED_TEXT, advise_declaring
from jitreplay.fields.layout import Layout
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.utils.nests import label

_TORCH_DTYPES = [np.dtype(name) for name in "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()]


class TensorDelivery(Delivery):
    def accept(self, layout: Layout) -> None:
        for leaf in layout.leaves.values():
            if leaf.entry.dtype not in _TORCH_DTYPES:
                text = advise_declaring(leaf.path, ADVISED_TEXT) if leaf.entry.dtype.kind == "U" else ""
                raise TypeError(
                    f"{label(leaf.path)} is {leaf.entry.dtype}, which torch can't hold. "
                    f"Store numbers, or pass output='numpy'.{text}"
                )

    @functools.cached_property
    def convert(self) -> Callable[[Any], Any]:  # type: ignore[override]
        import torch

        register_pytree()
        return torch.from_numpy

    def _maker(self) -> Task:
        import torch

        return tensor_maker(torch)

    def wrap_bytes(self, data: Any) -> Any:
        import torch

        return torch.from_numpy(data)
