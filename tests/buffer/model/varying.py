"""Made-up `Ragged` and `Text` values, and the forms in which a buffer takes them."""

import math

import numpy as np

import jitreplay as jr
from tests.naive import map_nests
from tests.naive.varying import Varying, is_varying, map_varying

LETTERS = "ab \0\0\né€🙂"
NAMES = ("tokens", "next_tokens", "prompt", "graph")


class Speaker:
    """Its values grow and shrink by spells, so that their memory does too."""

    def __init__(self, random, longest):
        pick, self.random, self.longest, self.usual = random.choice, random, longest, 3
        tokens = jr.Ragged(pick(["int32", "uint8", "int64"]), max_length=longest, count=pick([None, None, 1, 3]))
        nodes = jr.Ragged(pick(["float32", "int16"]), max_length=9, shape=pick([(1,), (3,), (2, 2)]))
        self.fields = {
            "tokens": tokens,
            "next_tokens": tokens,
            "prompt": jr.Text(max_length=longest, count=pick([None, None, 2])),
            "graph": {"nodes": nodes, "names": jr.Text(max_length=7)},
        }

    def step(self):
        if self.random.random() < 0.06:
            self.usual = self.random.choice([0, 1, 3, 10, self.longest])
        step = map_nests(self.leaf, self.fields)
        step["graph"]["kind"] = np.int8(self.random.randint(1, 99))
        return step

    def leaf(self, spec):
        items = [Varying(self.value(spec)) for _ in range(spec.count or 1)]
        return np.array(items) if spec.count else items[0]

    def value(self, spec):
        length = min(self.random.choice([0, self.usual, *[self.random.randint(0, self.usual)] * 3]), spec.max_length)
        if isinstance(spec, jr.Ragged):
            return self.numbers((length, *spec.shape), spec.dtype)
        text = "".join(self.random.choices(LETTERS, k=min(length, 13))) * (1 + length // 13)
        return text.encode()[:length].decode(errors="ignore")

    def numbers(self, shape, dtype):
        return np.frombuffer(self.random.randbytes(math.prod(shape)), np.uint8).reshape(shape).astype(dtype)

    def others_like(self, nest):
        """Other values of the same lengths."""

        def other(value):
            if isinstance(value, str):
                return "".join(self.random.sample(value, len(value)))
            return self.numbers(value.shape, value.dtype)

        return map_nests(lambda leaf: map_varying(other, leaf) if is_varying(leaf) else leaf, nest)


def as_lists(leaf, convert=lambda value: value):
    if isinstance(leaf, Varying):
        return leaf.value if isinstance(leaf.value, str) else convert(leaf.value)
    return [as_lists(item, convert) for item in leaf] if leaf.ndim else as_lists(leaf[()], convert)


def as_given(nest, form="arrays"):
    """Steps as a user passes them. Numbers that vary go as "arrays" in lists, as "lists" alone, or "packed"."""

    def given(leaf):
        if not (isinstance(leaf, Varying | np.ndarray) and is_varying(leaf)):
            return leaf
        values = [item.value for item in np.ravel(leaf)]
        if form == "packed" and np.ndim(leaf) and not isinstance(values[0], str):
            return jr.RaggedArray(np.concatenate(values), np.reshape([len(value) for value in values], leaf.shape))
        return as_lists(leaf, np.ndarray.tolist if form == "lists" else np.copy)

    return map_nests(given, nest)
