"""The scripts in `examples/porting`, and the page that shows how each pair differs."""

import ast
import difflib
import importlib
import re
import runpy
import sys
import zipfile

import numpy as np
import pytest
import torch

from tests.datasets.robots import write_zarr
from tests.helpers import ROOT
from tests.project.test_reproductions import run

FOLDER = ROOT / "examples/porting"
PAIRS = ["cleanrl", "tutorial", "diffusion"]
SCRIPTS = [f"{pair}_{stage}" for pair in PAIRS for stage in ("before", "after")] + ["tutorial_drop_in"]


@pytest.fixture(autouse=True)
def _import_as_the_scripts_do(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A zip of episodes of 20, 5 and 12 steps. Every value of a step is the step's number."""
    shapes = {"img": (96, 96, 3), "state": (5,), "action": (2,)}
    arrays = {
        f"data/{key}": np.stack([np.full(shape, t, "float32") for t in range(37)]) for key, shape in shapes.items()
    }
    folder = write_zarr(tmp_path_factory.mktemp("pusht"), arrays | {"meta/episode_ends": [20, 25, 37]})
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for path in folder.rglob("*"):
            if path.is_file():
                archive.write(path, path.relative_to(folder))
    return folder.with_suffix(".zip")


def code_of(script):
    """A script's lines, without blank ones or its docstring, and with the classes that a port deletes folded."""
    source = (FOLDER / f"{script}.py").read_text()
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.ClassDef) and node.name in ("ReplayMemory", "SequenceSampler", "PushTDataset"):
            lines[node.lineno - 1 : node.end_lineno] = [lines[node.lineno - 1] + " ..."]
    return [line for line in lines[1:] if line]


def changes(diff):
    """Less their indentation, which the page trims."""
    return [line[0] + line[1:].strip() for line in diff if line.startswith(("-", "+"))]


def test_the_pages_diffs_are_all_that_differs_between_the_scripts():
    shown = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/porting.md").read_text(), re.DOTALL)
    for pair, block in zip(PAIRS, shown, strict=True):
        before, after = code_of(f"{pair}_before"), code_of(f"{pair}_after")
        _, _, *diff = difflib.unified_diff(before, after)
        assert changes(block.splitlines()) == changes(diff)
        context = {line.strip() for line in block.splitlines() if line.startswith(" ")}
        assert context <= {line.strip() for line in before} & {line.strip() for line in after}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_trains_for_a_few_steps(script, store, monkeypatch, capsys):
    arguments = {
        "cleanrl": ["--steps", "520"],
        "tutorial": ["--steps", "140"],
        "diffusion": [str(store), "--steps", "3"],
    }
    monkeypatch.setattr(sys, "argv", [script, *arguments[script.split("_")[0]]])
    runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")
    assert re.search(r"in \d+ steps\.\nThe buffer takes [\d,.]+ µs", capsys.readouterr().out)


def test_the_ported_dataset_serves_the_same_windows_in_an_epoch(store):
    def first_epoch(script):
        batch = next(importlib.import_module(script).endless_batches(store, seed=0, workers=0))
        order = batch["action"].sum((1, 2)).argsort()
        return {key: batch[key][order] for key in ("img", "state", "action")}

    before, after = first_epoch("diffusion_before"), first_epoch("diffusion_after")
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert len(after["action"]) == (20 - 7) + (12 - 7)
    assert after["action"][0, :, 0].tolist() == [0, *range(15)]
    assert after["action"][-1, :, 0].tolist() == [*range(28, 37), *[36] * 7]


def test_the_stopwatch_times_the_second_half_of_the_steps(monkeypatch):
    stopwatch, now = importlib.import_module("stopwatch").Stopwatch(), 0
    monkeypatch.setattr("stopwatch.perf_counter", lambda: now)
    for step in stopwatch.steps(4):
        with stopwatch:
            now += [100, 100, 1, 3][step]
        now += 6
    assert (stopwatch.buffer_seconds, stopwatch.step_seconds, stopwatch.share) == (2, 8, 0.25)


@pytest.mark.slow
def test_the_measurement_replaces_the_pages_table_and_nothing_else(store, tmp_path, monkeypatch):
    measure, page = importlib.import_module("measure"), tmp_path / "porting.md"
    page.write_text(old := measure.PAGE.read_text())
    monkeypatch.setattr(measure, "PAGE", page)
    for name in ("CLEANRL_STEPS", "TUTORIAL_STEPS", "DIFFUSION_STEPS"):
        monkeypatch.setattr(measure, name, 2)
    assert run(monkeypatch, measure, store, "--rounds", 1, "--write-docs") == 0
    above, table, below = re.split("<!--.*-->", page.read_text())
    assert [above, below] == re.split("<!--.*-->", old)[::2]
    assert len(re.findall(r"% \| [\d.]+% \| \S+ ms \| \S+ ms \|\n", table)) == 5
    assert page.read_text() != old


@pytest.mark.parametrize("arguments", [["absent"], ["--rounds", 0], ["--write-docs"]])
def test_the_measurement_refuses_bad_arguments(monkeypatch, arguments):
    assert run(monkeypatch, importlib.import_module("measure"), *arguments) == 2
