import re
import runpy
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.datasets.robots import write_zarr
from tests.helpers import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))
TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    """The manual's code writes files where it runs, and may take over SIGTERM."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def scripts_by_heading(page):
    """Each block of a page under its heading, with the page's first block before it."""
    start, *rest = blocks(page)
    headings = re.findall(r"^#+ (.*)\n(?:(?!#).*\n)*?```python", page.read_text(), re.M)[1:]
    return {heading: start + block for heading, block in zip(headings, rest, strict=True)}


def run(script):
    """Run it as a reader would, from a file, and return its variables."""
    path = Path("script.py").resolve()
    path.write_text(script)
    return runpy.run_path(str(path), run_name="__main__")


def replace_once(script, old, new):
    assert script.count(old) == 1
    return script.replace(old, new)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem not in ("how-to", "recipes", "tutorial")],
    ids=lambda page: page.stem,
)
def test_a_pages_code_runs(page):
    exec(compile("\n".join(blocks(page)), str(page), "exec"), {})


def test_the_readmes_script_runs_as_pasted(capsys):
    (script,) = blocks(ROOT / "README.md")
    assert re.findall(r"^(?:import|from) (\w+)", script, re.M) == ["torch", "jitreplay"]
    run(script)
    assert capsys.readouterr().out == "True\n"


def patched(script, *diffs):
    for diff in diffs:
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        script = replace_once(script, old, new)
    return script


def tutorial_stages(steps):
    """The script after each section. To be quick, it has a lower STEPS than the page's, and no other change."""
    first, saving = blocks(TUTORIAL)
    sampler, loss, n_step, call_of_save = blocks(TUTORIAL, "diff")
    uniform = replace_once(first, "STEPS = 100_000", f"STEPS = {steps}")
    prioritized = patched(uniform, sampler, loss)
    three_step = patched(prioritized, n_step)
    resumable = patched(replace_once(three_step, "while score < 475", saving + "while score < 475"), call_of_save)
    return {"uniform": uniform, "prioritized": prioritized, "three_step": three_step, "resumable": resumable}


@pytest.mark.parametrize("stage", ["uniform", "prioritized", "three_step"])
def test_the_tutorials_agent_learns(stage):
    returns = run(tutorial_stages(5000)[stage])["buffer"].episodes()["return"]
    assert returns[-5:].mean() > 2 * returns[:20].mean()


def test_the_tutorials_resumed_run_equals_an_unbroken_one(capsys):
    unbroken = run(tutorial_stages(1500)["three_step"])
    reports = capsys.readouterr().out
    run(tutorial_stages(1000)["resumable"])
    resumed = run(tutorial_stages(1500)["resumable"])
    assert capsys.readouterr().out == reports
    torch.testing.assert_close(resumed["q"].state_dict(), unbroken["q"].state_dict(), rtol=0, atol=0)


ANSWERS = scripts_by_heading(ROOT / "docs/how-to.md")


@pytest.mark.parametrize(
    "question",
    [
        pytest.param(question, marks=[pytest.mark.slow] if "Collector" in script else [])
        for question, script in ANSWERS.items()
        if question not in ("Load an offline dataset?", "Train on Push-T windows?", "Resume after pre-emption?")
    ],
)
def test_an_answer_runs_by_itself(question):
    assert isinstance(run(ANSWERS[question])["buffer"], jr.ReplayBuffer)


def test_the_answer_on_offline_data_loads_a_file():
    with h5py.File("hopper.hdf5", "w") as file:
        file.update(observations=np.arange(4.0), actions=np.zeros(4), rewards=np.ones(4))
        file.update(terminals=[0, 1, 0, 0], timeouts=[0, 0, 0, 1])
    assert set(run(ANSWERS["Load an offline dataset?"])["obs"].tolist()) == {0, 1, 2}


def test_the_answer_on_push_t_learns_from_a_store():
    arrays = {"data/img": np.zeros((20, 96, 96, 3), "float32"), "meta/episode_ends": [10, 20]}
    arrays |= {"data/state": np.full((20, 5), 100.0), "data/action": np.full((20, 2), 100.0)}
    shutil.make_archive("pusht.zarr", "zip", write_zarr("store", arrays))
    assert run(replace_once(ANSWERS["Train on Push-T windows?"], "count=500", "count=100"))["loss"] < 10


def test_the_answer_on_pre_emption_goes_on_from_the_signal():
    script = ANSWERS["Resume after pre-emption?"]
    warning = "if step == 1233: buffer.clear(); signal.raise_signal(signal.SIGTERM)"
    stopped = run(replace_once(script, "...", warning))
    assert stopped["step"] == 1234
    resumed = run(script)
    assert (resumed["agent"]["step"], resumed["step"], len(resumed["buffer"])) == (1234, 3000, 0)
    assert resumed["net"].weight.equal(stopped["net"].weight)


RECIPES = scripts_by_heading(ROOT / "docs/recipes.md")


@pytest.mark.parametrize("agent", [name for name in RECIPES if name not in ("DrQ-v2", "HER", "DreamerV3", "TD-MPC2")])
def test_a_recipe_runs_by_itself(agent):
    assert any(isinstance(value, jr.Batch) for value in run(RECIPES[agent]).values())


def test_the_drq_recipe_serves_only_whole_returns():
    batch = run(RECIPES["DrQ-v2"])["batch"]
    assert batch.obs.shape == (256, 9, 84, 84)
    assert np.allclose(batch.discount, 0.99**3)


def test_the_her_recipe_rewards_only_relabelled_rows():
    batch = run(RECIPES["HER"])["batch"]
    assert (batch.reward[batch.relabelled] == 0).any()
    assert (batch.reward[~batch.relabelled] == -1).all()


def test_the_dreamer_recipe_takes_the_fresh_windows_first():
    batch = run(RECIPES["DreamerV3"])["batch"]
    assert batch["image"].shape == (16, 65, 64, 64, 3)
    assert batch["step_ids"][:3, 0].tolist() == [0, 65, 130]


def test_the_td_mpc_recipe_draws_the_short_episode_as_often_as_the_long():
    names = run(RECIPES["TD-MPC2"])
    assert 100 < (names["batch"].ids < 20).sum() < 156
    assert (names["obs"].shape, names["action"].shape) == ((4, 256, 24), (3, 256, 6))


def test_the_docs_list_the_reserved_names():
    assert (
        " ".join(f"`{name}`" for name in sorted(jr.fields.declaring.RESERVED_NAMES))
        in (ROOT / "docs/buffer.md").read_text()
    )


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: jitreplay\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)) == sorted(jr.__all__)


def test_the_view_that_contributors_start_from_works():
    names = {}
    exec(blocks(ROOT / "CONTRIBUTING.md")[0], names)
    buffer = jr.ReplayBuffer(5, sampler=jr.Epochs(), views=[names["PreviousAction"]()], output="numpy")
    buffer.extend(action=[1, 2, 3, 4, 5, 6], terminated=np.arange(6) == 3, truncated=np.zeros(6, bool))
    batch = buffer.sample(5)
    assert dict(zip(batch.action, batch.previous_action)) == {2: 0, 3: 2, 4: 3, 5: 0, 6: 5}
