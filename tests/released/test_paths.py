"""Each public name of version 0.1.0 still imports from the module that defined it then, which pickles name."""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests/fixtures/format-1-pickles"
MODULES = json.loads((FOLDER / "modules.json").read_text())
SUBMODULES = {"jitreplay.classic", "jitreplay.datasets", "jitreplay.plots"}


def public_object(public_name):
    module, _, name = public_name.rpartition(".")
    return getattr(importlib.import_module(module), name)


def released_import(public_name):
    return f"from {MODULES[public_name]} import {public_name.rpartition('.')[2]} as found"


@pytest.mark.parametrize("public_name", MODULES)
def test_a_name_imports_from_its_released_module(public_name):
    names = {}
    exec(released_import(public_name), names)
    assert names["found"] is public_object(public_name)


def test_pickled_classes_and_functions_are_the_public_ones():
    references = pickle.loads((FOLDER / "references.pickle").read_bytes())
    assert references == {name: public_object(name) for name in MODULES.keys() - SUBMODULES}


@pytest.mark.slow
def test_the_released_modules_import_in_a_fresh_process_without_torch():
    lines = [released_import(name) for name in MODULES if not name.startswith("jitreplay.adapters.")]
    code = "\n".join([*lines, "import sys", "print('torch' in sys.modules)"])
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout == "False\n", result.stderr
