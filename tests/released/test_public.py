"""Public names are kept for ever, so `public.txt` lists them. `python -m tests.released.test_public` rewrites it."""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import textwrap
import typing
from pathlib import Path

import gymnasium

import jitreplay as jr
from jitreplay.diagnostics import cli
from jitreplay.fields.declaring import RESERVED_NAMES
from jitreplay.samplers import Sampler
from jitreplay.storage import Storage
from jitreplay.table.keeping import Keep
from jitreplay.views import View

LISTING = Path(__file__).with_name("public.txt")
MODULES = ("", "classic", "datasets", "plots", "adapters.sb3", "adapters.torchrl")

#: Only the library makes these, so their constructors aren't public.
HANDED_OUT = (
    "Audit",
    "Batches",
    "BufferReader",
    "BufferWriter",
    "Candidates",
    "DrawnSteps",
    "Finding",
    "Moments",
    "ShardedWriter",
    "Worker",
)
SPECIAL = ("__bool__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__")


def is_ours(kind):
    return kind.__module__.split(".")[0] == "jitreplay"


def exports(modules=MODULES):
    """Each public object, by its name after `jitreplay.`."""
    found = {}
    for path in modules:
        module = importlib.import_module(f"jitreplay.{path}".rstrip("."))
        found |= {f"{path}.{name}".lstrip("."): getattr(module, name) for name in sorted(module.__all__)}
    return found


@functools.cache
def attributes(kind):
    """What a class's own body declares, or assigns to `self`."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    stored = (node for node in ast.walk(body) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    declared = {node.target.id for node in body.body if isinstance(node, ast.AnnAssign)}
    return declared | {node.attr for node in stored if getattr(node.value, "id", None) == "self"}


def members(kind):
    """The public members that jitreplay gives a class. An instance's attribute is None."""
    if issubclass(kind, Sampler | View | Storage | Keep) and not inspect.isabstract(kind):
        return dict.fromkeys(sorted(field.name for field in dataclasses.fields(kind)))  # the rest is for a buffer
    if kind is jr.CustomSampler:
        return {name: vars(kind)[name] for name in ("beta", "draw", "masses", "prioritized")}
    if kind is jr.CustomView:
        return {name: vars(kind).get(name) for name in ("choose", "compute", "reads")}
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= {name: None for name in attributes(base) if name not in found} | vars(base)
    return {name: found[name] for name in sorted(found) if not name.startswith("_") or name in SPECIAL}


def has_constructor(name, kind):
    is_protocol = typing.Protocol in kind.__bases__
    return (
        name not in HANDED_OUT and not is_protocol and not issubclass(kind, Exception) and not inspect.isabstract(kind)
    )


def parameters(function, skip=0):
    """Annotations print differently from one Python to the next."""
    given = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def class_lines(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if issubclass(base, Exception) and base is not Exception]
    line = f"class {name}{parameters(kind.__init__, 1) if has_constructor(name, kind) else ''}"
    yield line + (f", a {' and '.join(bases)}" if bases else "")
    for member, value in members(kind).items():
        if isinstance(value, property):
            yield f"    {member}: property{', settable' if value.fset else ''}"
        elif isinstance(value, classmethod):
            yield f"    {member}{parameters(value.__func__, 1)}: class method"
        else:
            yield f"    {member}{parameters(value, 1)}" if inspect.isfunction(value) else f"    {member}: attribute"


def key_lines():
    step = {"obs": 0.0, "reward": 0.0, "next_obs": 0.0, "terminated": False, "truncated": False}

    def keys(**options):
        with jr.ReplayBuffer(4, output="numpy", **options) as buffer:
            buffer.add(step)
            return set(buffer.stats())

    yield f"stats(): {' '.join(sorted(always := keys()))}"
    options = [("sampler", sampler) for sampler in (jr.Prioritized(), jr.Ranked(), jr.Epochs())]
    options += [("views", [jr.Sequence(2, edges="pad")]), ("track_coverage", True)]
    for name, value in [*options, ("rate_limit", jr.RateLimit(1, 1, 8))]:
        kind = type(value[0] if name == "views" else value).__name__.replace("bool", name)
        yield f"    with {kind}: {' '.join(sorted(keys(**{name: value}) - always)) or 'no more'}"
    yield f"episodes(): {' '.join(jr.ReplayBuffer(1, output='numpy').episodes().dtype.names)}"
    stats = jr.Collector(lambda: gymnasium.make("CartPole-v1"), lambda obs: 0, None, num_workers=0, steps=1).run()
    yield f"Collector.run(): {' '.join(sorted(stats))}"
    yield f"    for each worker: {' '.join(sorted(stats['workers'][0]))}"
    yield f"Scenarios.coverage(): {' '.join(sorted(jr.Scenarios(1).coverage()))}"


def command_lines(parser, command):
    commands = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    flags = ["/".join(each.option_strings) or each.metavar for each in parser._actions if each not in commands]
    yield " ".join([command, *flags])
    for name, child in (item for each in commands for item in each.choices.items()):
        yield from command_lines(child, f"{command} {name}")


def listing():
    lines = ["# Names, after `jitreplay.`"]
    for name, value in exports().items():
        if inspect.isclass(value):
            lines += class_lines(name, value)
        else:
            lines.append(f"module {name}" if inspect.ismodule(value) else f"def {name}{parameters(value)}")
    lines += ["", "# Names that no field may take", " ".join(sorted(RESERVED_NAMES))]
    lines += ["", "# Keys", *key_lines(), "", "# Commands", *command_lines(cli.parser(), "jitreplay")]
    return "\n".join(lines) + "\n"


def test_the_public_names_and_signatures_are_those_listed():
    advice = "Names may be added, never removed or changed. To list new ones: python -m tests.released.test_public"
    assert listing().splitlines() == LISTING.read_text().splitlines(), advice


def test_the_listing_holds_nothing_that_varies_between_runs():
    assert " at 0x" not in LISTING.read_text()


if __name__ == "__main__":
    LISTING.write_text(listing())
