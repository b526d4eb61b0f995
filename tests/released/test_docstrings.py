"""`help()` says what each public name is, and what each of its arguments and attributes means."""

import inspect
import re
import textwrap

import pytest

from tests.released.test_public import SPECIAL, exports, has_constructor, members


def described(doc, heading):
    """The names that have an entry under this heading of a Google-style docstring."""
    section = re.search(rf"^{heading}:\n((?: +.*\n|\n)*)", f"{doc}\n", re.MULTILINE)
    entries = textwrap.dedent(section[1]) if section else ""
    return set(re.findall(r"^\*{0,2}(\w+):\s+\S", entries, re.MULTILINE))


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self" and not name.startswith("_")]


def gaps(name, value, names=()):
    doc = inspect.getdoc(value)
    if not doc or doc.startswith(f"{name.rpartition('.')[2]}("):  # a dataclass without one is given its signature
        return [f"{name} has no docstring"]
    return [f"{name} lacks {each!r} under Args:" for each in names if each not in described(doc, "Args")]


def class_gaps(name, kind):
    found = gaps(name, kind, arguments(kind.__init__) if has_constructor(name, kind) else ())
    doc = inspect.getdoc(kind)
    attributes = described(doc, "Args") | described(doc, "Attributes")
    for member, value in members(kind).items():
        if isinstance(value, property) or member in SPECIAL:  # no caller names a special method's arguments
            found += gaps(f"{name}.{member}", getattr(kind, member))
        elif isinstance(value, classmethod) or inspect.isfunction(value):
            method = getattr(kind, member)
            found += gaps(f"{name}.{member}", method, arguments(method))
        elif member not in attributes:
            found.append(f"{name} lacks {member!r} under Attributes:")
    return found


@pytest.mark.parametrize("name", exports())
def test_help_describes_a_public_name_and_all_that_it_takes(name):
    value = exports()[name]
    if inspect.isclass(value):
        found = class_gaps(name, value)
    else:
        found = gaps(name, value, () if inspect.ismodule(value) else arguments(value))
    assert not found, "\n".join(found)


def test_an_argument_counts_as_described_only_with_an_entry_of_its_own():
    def sample(n, beta, *rest, seed, **options):
        """Draw `n` rows.

        Args:
            n: The rows, weighted by
                beta: which this only mentions.
            *rest: Ignored.
            **options: Passed on.

        Attributes:
            seed: In the wrong section.
        """

    expected = ["sample lacks 'beta' under Args:", "sample lacks 'seed' under Args:"]
    assert gaps("sample", sample, arguments(sample)) == expected
    assert gaps("sample", lambda: None) == ["sample has no docstring"]
