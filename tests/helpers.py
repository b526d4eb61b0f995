import contextlib
import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import jitreplay as jr

ROOT = Path(__file__).parent.parent

SAMPLERS = [
    jr.Uniform(),
    jr.Uniform(replace=False),
    jr.Prioritized(),
    jr.Prioritized(replace=False, normalize="buffer"),
    jr.Ranked(),
    jr.Epochs(drop_last=True),
]


def plain(**options):
    """A sampler whose masses are the priorities."""
    return jr.Prioritized(**{"alpha": 1, "eps": 0} | options)


def counting(count, capacity=None, priority=None, **options):
    """A numpy buffer that was given x = 0, 1, 2, ..."""
    buffer = jr.ReplayBuffer(capacity or count, **{"output": "numpy", "seed": 0} | options)
    buffer.extend(x=np.arange(count), priority=priority)
    return buffer


def held(buffer, name="x"):
    return buffer.get(buffer.ids())[name].tolist()


def all_masses(buffer):
    return buffer.masses(buffer.ids()).tolist()


def observe(buffer):
    ids = buffer.ids()
    steps = jr.utils.nests.leaves(dict(buffer.get(ids).numpy())) if len(ids) else ()
    values = [(path, array.tobytes()) for path, array in steps]
    return ids.tolist(), values, buffer.masses(ids).tolist(), buffer.stats(), buffer.fields


@contextlib.contextmanager
def refused(buffer, error, match):
    """The block raises, and leaves the buffer as it was."""
    before = observe(buffer)
    with pytest.raises(error, match=match):
        yield
    assert observe(buffer) == before


def exhaustive_unless(is_needed, cases):
    """The cases as parameters, of which `make test-python` runs only those that are needed."""
    return [pytest.param(case, marks=() if is_needed(case) else pytest.mark.exhaustive) for case in cases]


def run_python(code, *args, cwd=ROOT, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def assert_frequencies(drawn, masses):
    from scipy.stats import chisquare  # which takes long to import, and child processes import this module

    counts = Counter(np.ravel(drawn).tolist())
    assert counts.keys() <= masses.keys()
    expected = np.array(list(masses.values())) * counts.total() / sum(masses.values())
    assert chisquare([counts[key] for key in masses], expected).pvalue > 1e-4
