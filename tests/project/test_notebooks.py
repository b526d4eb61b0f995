"""The notebooks run on a real kernel. `python -m tests.project.test_notebooks` stores new outputs in them."""

import json
import os
import re
import sys
import tempfile

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def execute(path):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        address = {"ip": "127.0.0.1"} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{folder}/kernel"}
        manager = AsyncKernelManager(connection_file=f"{folder}/kernel.json", **address)
        manager.kernel_spec.argv[0] = sys.executable
        environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client = NotebookClient(
            notebook, manager, timeout=600, startup_timeout=300, record_timing=False, coalesce_streams=True
        )
        client.execute(cleanup_kc=True, cwd=folder, env=environment | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": folder})
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def kinds(notebook):
    """What each output holds. Warnings are left out, since other libraries' vary with the machine."""
    return [sorted(output.get("data", ["text"])) for output in outputs(notebook) if output.get("name") != "stderr"]


def text(notebook):
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs(notebook))


def lists_after(word, said):
    return [json.loads(each) for each in re.findall(rf"{word} (\[.*?\])", said)]


def check_the_tour(said):
    loaded, saved = re.findall(r"tensor\(\[(.*?)\]\)", said)
    assert loaded == saved


def check_the_deque(said):
    assert "deque:     [3.0, 3.0, 3.0]\njitreplay: [1.0, 2.0, 3.0]" in said
    assert "field 'obs' has shape (17,)" in said


def check_the_diagnosis(said):
    assert re.findall(r"steps: (\d) fault", said) == ["2", "1", "0"]
    broken, _, slow, fixed = map(int, re.findall(r"Arrived in (\d+)", said))
    assert broken < slow < fixed / 1.5


def check_the_demonstrations_and_tokens(said):
    images, buffer = map(
        float, re.search(r"([\d.]+) MB of images in a buffer of ([\d.]+) MB. Exact: True", said).groups()
    )
    assert buffer < images / 10
    assert "image: uint8[256, 2, 64, 64, 3], position: float32[256, 2, 2], action: float32[256, 12, 2]" in said
    lengths = [length for group in lists_after("lengths", said) for length in group]
    (micro_batches,) = lists_after("micro-batch:", said)
    assert len(lengths) == 16
    assert sum(micro_batches) == sum(lengths)
    assert max(micro_batches) <= 256
    assert [set(drawn) <= {before, before + 1} for before, drawn in enumerate(lists_after("drew", said))] == [True] * 4


CHECKS = {
    "tour": check_the_tour,
    "from_the_deque": check_the_deque,
    "diagnosing": check_the_diagnosis,
    "demonstrations_and_tokens": check_the_demonstrations_and_tokens,
}


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_shows_what_its_text_says(path):
    notebook = execute(path)
    assert kinds(notebook) == kinds(nbformat.read(path, 4))
    CHECKS[path.stem](text(notebook))


@each_notebook
def test_a_notebook_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not [
        output for output in outputs(notebook) if output.output_type == "error" or output.get("name") == "stderr"
    ]
    assert not re.search(r"(^|[\s'\"(])/\w+/|0x[0-9a-f]{8}", text(notebook))
    assert ["image/png", "text/plain"] in kinds(notebook)
    assert path.stat().st_size < 300_000
    CHECKS[path.stem](text(notebook))


@each_notebook
def test_a_notebooks_links_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([\w./-]+)", prose)
    assert links
    assert all((path.parent / link).exists() for link in links)


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(execute(path), path)
