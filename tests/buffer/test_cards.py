import gc
import sys
import tracemalloc
import weakref
from html.parser import HTMLParser

import numpy as np
import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import jitreplay as jr
from tests.helpers import SAMPLERS, counting, observe


class Card(HTMLParser):
    """A card as a browser reads it: its heading, and the other cells of each row by the first."""

    def __init__(self, shown):
        super().__init__()
        self.tags, self.styles, self.lines = set(), [], [[""]]
        self.feed(shown._repr_html_())
        self.heading, self.rows = self.lines[0][0], {line[0]: line[1:] for line in self.lines[1:]}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.styles += dict(attributes).get("style", "").split(";")
        if tag == "tr":
            self.lines.append([])
        if tag == "td":
            self.lines[-1].append("")

    def handle_data(self, data):
        self.lines[-1][-1] += data


def played(capacity=10, **options):
    """Episodes that earn 1 + 2 and 3 + 4 + 5, and an open one."""
    buffer = jr.ReplayBuffer(capacity, **{"output": "numpy", "seed": 0} | options)
    flags = {"terminated": np.arange(6) == 1, "truncated": np.arange(6) == 4}
    buffer.extend(obs={"arm": np.zeros((6, 3))}, reward=[1, 2, 3, 4, 5, 6], **flags)
    return buffer


def test_a_card_shows_fill_fields_memory_sampler_and_episodes():
    buffer = played(sampler=jr.Ranked(), views=[jr.NStep(2, 0.5)])
    buffer.sample(4)
    card = Card(buffer)
    assert card.heading == "ReplayBuffer 6 of 10 steps (60%)"
    assert "width:60.0%" in card.styles
    assert card.rows == {
        "memory": [f"{jr.utils.memory.format_bytes(buffer.nbytes)}, in Heap storage"],
        "traffic": ["6 steps added, 4 rows sampled"],
        "sampler": [str(jr.Ranked())],
        "view": [str(jr.NStep(2, 0.5))],
        "episodes": ["1 terminated, 1 truncated, 1 open"],
        "length": ["mean 2.5, from 2 to 3"],
        "return": ["mean 7.5, from 3 to 12"],
        "field": ["shape", "dtype", "a step"],
        "obs.arm": ["(3,)", "float32", "12 bytes"],
        "reward": ["()", "float32", "4 bytes"],
        "terminated": ["()", "bool", "1 byte"],
        "truncated": ["()", "bool", "1 byte"],
    }


def test_an_episode_that_has_lost_its_start_is_left_out_of_the_means():
    assert Card(played(capacity=5)).rows["return"] == ["12"]


def test_empty_cleared_and_closed_buffers_have_cards():
    assert Card(jr.ReplayBuffer(1000)).rows["fields"] == ["set by the first add"]
    assert Card(jr.ReplayBuffer(8, {"obs": jr.Frames()}, num_envs=2)).rows["obs"] == ["?", "?", "4 frames, shared"]
    buffer = played()
    buffer.clear()
    assert Card(buffer).heading == "ReplayBuffer 0 of 10 steps (0%)"
    assert "episodes" not in Card(buffer).rows
    buffer.close()
    assert Card(buffer).heading == "ReplayBuffer of 10 steps, closed"


def test_a_reader_and_a_rollout_have_cards_of_their_own():
    buffer = played()
    buffer.sample(4)
    with buffer.reader(sampler=jr.Epochs()) as reader:
        rows = Card(reader).rows
        assert rows["sampler"] == [str(jr.Epochs())]
        assert rows["traffic"] == ["6 steps added, 0 rows sampled"]
    assert Card(reader).heading == "BufferReader of 10 steps, closed"
    assert Card(jr.RolloutBuffer(4, 2)).heading == "RolloutBuffer 0 of 8 steps in 2 envs (0%)"


def test_users_text_stays_text():
    class Loud(jr.Uniform):
        def __repr__(self):
            return "<i>loud</i>"

    names = ["<script>alert(1)</script>", '"><img src=x>', "a&amp;b", "$x$"]
    buffer = jr.ReplayBuffer(4, sampler=Loud(), output="numpy")
    buffer.add(dict.fromkeys(names, 1) | {"nest": {"</table>": 1, "\ud800\n": 1}, "x" * 9999: 1})
    for card in (Card(buffer), Card(buffer.sample(1))):
        assert card.tags == {"div", "b", "span", "table", "tr", "td"}
        assert {*names, "nest.</table>", r"nest.\ud800\n", "x" * 157 + "..."} <= card.rows.keys()
    assert Card(buffer).rows["sampler"] == ["<i>loud</i>"]


def test_a_card_takes_its_colours_from_the_theme():
    for style in Card(played()).styles:
        name, _, value = style.partition(":")
        assert name != "color" or value == "currentColor"
        assert name != "background" or value == "transparent" or value.startswith("rgba(")


def test_thousands_of_fields_make_a_short_card():
    buffer = jr.ReplayBuffer(2, output="numpy")
    buffer.add({f"f{i}": i for i in range(3000)})
    assert "and 2,976 more" in Card(buffer).rows
    assert len(buffer._repr_html_()) < 30_000
    assert {"and 2,976 more", "ids", "weights"} <= Card(buffer.sample(1)).rows.keys()


def test_a_card_reads_only_the_newest_steps_of_a_huge_buffer():
    buffer = jr.ReplayBuffer(6_000_000, {"reward": jr.Field((), "uint8")}, output="numpy")
    buffer.extend(reward=np.ones(6_000_000, np.uint8), terminated=np.tile(np.arange(300) == 299, 20_000))
    tracemalloc.start()
    rows = Card(buffer).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # the ids alone would take 48 MB
    assert rows["episodes"] == ["834 terminated, in the newest 250,000 steps"]
    assert rows["return"] == ["300"]


def test_no_mean_is_shown_where_only_short_episodes_fit_into_what_was_read():
    buffer = jr.ReplayBuffer(400_000, output="numpy")
    buffer.extend(terminated=np.arange(400_000) >= 399_990)
    assert "length" not in Card(buffer).rows


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_showing_a_card_changes_nothing(sampler):
    shown, twin = (counting(2000, 3000, sampler=sampler, track_coverage=True) for _ in range(2))
    for _ in range(3):
        for buffer in (shown, twin):
            buffer.add(x=0)
        Card(shown)
        assert shown.sample(8).ids.tolist() == twin.sample(8).ids.tolist()
    assert observe(shown) == observe(twin)


def test_a_batch_shows_its_shapes():
    card = Card(played(output="torch").sample((2, 4)))
    assert card.heading == "Batch 2 × 4 rows, as tensors on cpu"
    assert card.rows["obs.arm"] == ["(2, 4, 3)", "float32"]
    assert card.rows["ids"] == ["(2, 4)", "int64"]
    assert Card(played().sample(4)[0]).heading == "Batch 1 row, as arrays"


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("shared", [False, True], ids=["heap", "shared"])
def test_a_buffer_is_freed_with_its_last_reference(shared, sampler, tmp_path, no_gc):
    storage = jr.Shared(tmp_path) if shared else jr.Heap()
    views = [jr.NStep(2, 0.5), jr.Sequence(2, edges="pad")]
    buffer = played(storage=storage, sampler=sampler, views=views, track_coverage=True, output="torch")
    batch = buffer.sample(2)
    buffer.update_priorities(batch.ids, [1, 2])
    Card(buffer), buffer.episode(0), buffer.stats()
    rows = weakref.ref(buffer._table.rows.data)
    del buffer
    assert rows() is None
    assert not list(tmp_path.iterdir())
    assert batch.reward.shape == (2, 2)


@pytest.fixture
def shell(tmp_path, monkeypatch, no_gc):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    run(shell, "import jitreplay as jr, types")
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()


def run(shell, *cells):
    for cell in cells:
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
    return result.result


MAKE = "buffer = jr.ReplayBuffer(10, output='numpy')\nbuffer.add(obs=1, odd_one=2)\n"


def test_ipython_gets_the_card_and_the_text(shell):
    for shown in (played(), played().sample(2)):
        data, _ = shell.display_formatter.format(shown)
        assert data == {"text/html": shown._repr_html_(), "text/plain": repr(shown)}


@pytest.mark.parametrize("jedi", [True, False])
@pytest.mark.parametrize("typed", ["batch.", "batch.o", 'batch["', "batch['o"])
def test_tab_completes_field_names(shell, typed, jedi):
    run(shell, MAKE + "batch = buffer.sample(2)")
    shell.Completer.use_jedi = jedi
    with provisionalcompleter():
        found = {each.text.split(".")[-1] for each in shell.Completer.completions(typed, len(typed))}
    assert {"obs", "odd_one"} <= found
