"""Steps whose ragged and text fields follow from the number `x`."""

import jitreplay as jr
from jitreplay.utils.arrays import is_tensor

FIELDS = {
    "x": jr.Field((), "int64"),
    "points": jr.Ragged("float32", max_length=2**20, shape=(2,)),
    "said": {"text": jr.Text(max_length=64), "group": (jr.Ragged("int32", max_length=8, count=2),)},
    "names": jr.Text(max_length=8, count=2),
}


def points(x):
    return [[x, i] for i in range(x % 4)]


def text(x):
    return f"<b>🙂{x}\0" * (x % 3)


def group(x):
    return [[x] * (x % 5), [x + 1]]


def names(x):
    return [str(x), ""]


def of_each(function, xs):
    return function(xs) if isinstance(xs, int) else [of_each(function, x) for x in xs]


def steps(xs):
    xs = list(xs)
    said = {"text": of_each(text, xs), "group": (of_each(group, xs),)}
    return {"x": xs, "points": of_each(points, xs), "said": said, "names": of_each(names, xs)}


def filled(xs, fields=FIELDS, **options):
    buffer = jr.ReplayBuffer(64, fields, seed=0, **options)
    buffer.extend(steps(xs))
    return buffer


def assert_follows_from_x(batch):
    xs = batch.x.tolist()
    assert batch.points.tolist() == of_each(points, xs)
    assert batch.said["group"][0].tolist() == of_each(group, xs)
    assert batch.said["text"] == of_each(text, xs)
    assert batch.names == of_each(names, xs)
    for member in (batch.points.values, batch.points.lengths):
        assert is_tensor(member) == is_tensor(batch.ids)
