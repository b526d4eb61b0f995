import re

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.stem != "recipes"], ids=lambda p: p.stem
)
def test_a_pages_code_runs(page):
    exec(compile("\n".join(blocks(page)), str(page), "exec"), {})


START, *RECIPES = blocks(ROOT / "docs/recipes.md")


@pytest.mark.parametrize("recipe", RECIPES, ids=re.findall(r"^## (.*)", (ROOT / "docs/recipes.md").read_text(), re.M))
def test_a_recipe_runs_by_itself(recipe):
    names = {}
    exec(START + recipe, names)
    assert any(isinstance(value, jr.Batch) for value in names.values())


def test_the_readmes_script_runs():
    scale = torch.ones((), requires_grad=True)
    names = {
        "obs": np.ones(3),
        "action": 1,
        "reward": 2,
        "next_obs": np.ones(3),
        "terminated": False,
        "truncated": False,
    }
    names |= {"q": lambda obs, action: scale * action, "v": lambda obs: obs.sum(1)}
    exec(blocks(ROOT / "README.md")[0], names)
    assert names["buffer"].stats()["max_mass"] == pytest.approx((2 + 0.99 * 3 - 1) ** 0.6)


def test_the_docs_list_the_reserved_names():
    assert (
        " ".join(f"`{name}`" for name in sorted(jr.fields.declaring.RESERVED_NAMES))
        in (ROOT / "docs/buffer.md").read_text()
    )


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]


def test_the_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: jitreplay\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)) == sorted(jr.__all__)


def test_the_view_that_contributors_start_from_works():
    names = {}
    exec(blocks(ROOT / "CONTRIBUTING.md")[0], names)
    buffer = jr.ReplayBuffer(5, sampler=jr.Epochs(), views=[names["PreviousAction"]()], output="numpy")
    buffer.extend(action=[1, 2, 3, 4, 5, 6], terminated=np.arange(6) == 3, truncated=np.zeros(6, bool))
    batch = buffer.sample(5)
    assert dict(zip(batch.action, batch.previous_action)) == {2: 0, 3: 2, 4: 3, 5: 0, 6: 5}
