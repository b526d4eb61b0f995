"""Contenders for rows of three fields that vary in length.

Each holds the given rows. `values` and `padded` draw a batch, and give its three fields and its lengths as tensors.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import jitreplay as jr

BATCH, MAX_LENGTH = 256, 16384
DTYPES = {"tokens": "int32", "log_probs": "float32", "reference_log_probs": "float32"}
FIELDS = {name: jr.Ragged(dtype, max_length=MAX_LENGTH) for name, dtype in DTYPES.items()}
PACKAGES = ("torchrl",)

Row = dict[str, torch.Tensor]
Tensors = list[torch.Tensor]

pad = partial(pad_sequence, batch_first=True)


def collate(join: Callable[[Tensors], torch.Tensor], rows: Sequence[Row]) -> Tensors:
    columns = [[row[name] for row in rows] for name in DTYPES]
    lengths = np.fromiter(map(torch.Tensor.numel, columns[0]), np.int64, len(rows))
    return [*map(join, columns), torch.from_numpy(lengths)]


class Ours:
    def __init__(self, rows: list[Row]) -> None:
        self.buffer = jr.ReplayBuffer(len(rows), FIELDS, seed=0)
        self.buffer.extend({name: [row[name] for row in rows] for name in DTYPES})
        self.arriving = itertools.cycle(rows)

    def add(self) -> None:
        self.buffer.add(next(self.arriving))

    def values(self) -> Tensors:
        batch = self.buffer.sample(BATCH)
        return [batch.tokens.values, batch.log_probs.values, batch.reference_log_probs.values, batch.tokens.lengths]

    def padded(self) -> Tensors:
        batch = self.buffer.sample(BATCH)
        return [*(batch[name].padded() for name in DTYPES), batch.tokens.lengths]


class TensorLists:
    """A list for each field, and an array of lengths. Its add keeps references, and copies and checks nothing."""

    def __init__(self, rows: list[Row]) -> None:
        self.columns = {name: [row[name] for row in rows] for name in DTYPES}
        self.lengths = np.array([len(row["tokens"]) for row in rows])
        self.rng, self.arriving = np.random.default_rng(0), itertools.cycle(enumerate(rows))

    def add(self) -> None:
        slot, row = next(self.arriving)
        for name, column in self.columns.items():
            column[slot] = row[name]
        self.lengths[slot] = row["tokens"].numel()

    def _sample(self, join: Callable[[Tensors], torch.Tensor]) -> Tensors:
        drawn = self.rng.integers(len(self.lengths), size=BATCH)
        slots = drawn.tolist()
        fields = [join([column[slot] for slot in slots]) for column in self.columns.values()]
        return [*fields, torch.from_numpy(self.lengths[drawn])]

    def values(self) -> Tensors:
        return self._sample(torch.cat)

    def padded(self) -> Tensors:
        return self._sample(pad)


class TorchRL:
    """Its plain buffer over a `ListStorage` of dicts. Its add keeps a reference too."""

    def __init__(self, rows: list[Row]) -> None:
        from torchrl.data import ListStorage, ReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.buffer = ReplayBuffer(storage=ListStorage(len(rows)), collate_fn=lambda drawn: drawn)
        self.buffer.extend(rows)
        self.arriving = itertools.cycle(rows)

    def add(self) -> None:
        self.buffer.add(next(self.arriving))

    def values(self) -> Tensors:
        return collate(torch.cat, self.buffer.sample(BATCH))

    def padded(self) -> Tensors:
        return collate(pad, self.buffer.sample(BATCH))
