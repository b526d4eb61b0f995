"""The benchmarks' reporting: what reaches the pages, whatever was measured."""

import re

import numpy as np
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import harness, pages
from benchmarks.report import Cell, Report, Result

END = "<!-- end of generated -->"
PAGE = f"Before\n<!-- generated: a -->\nold\n{END}\nBetween\n<!-- generated: b -->\nkept\n{END}\nAfter\n"


def measured(report):
    report.finish()
    report.result.machine, report.result.date = "2 cores", "2030-01-01"
    return report.result


def test_rewriting_replaces_only_what_lies_between_a_blocks_markers():
    once = pages.rewrite(PAGE, {"a": r"new \1"})
    assert once == PAGE.replace("old", "\nnew \\1\n")
    assert pages.rewrite(once, {"a": r"new \1"}) == once


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("no markers", "0 times"),
        (PAGE + PAGE, "2 times"),
        (PAGE.replace(END, "", 1), "never closed"),
        ("<!-- generated: a -->\nprose", "never closed"),
    ],
)
def test_a_page_with_broken_markers_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        pages.rewrite(text, {"a": "new"})


def test_the_pages_hold_just_what_the_kept_results_give():
    results = command.load(command.ROOT)
    for name, blocks in ((pages.PAGE, pages.page(results)), (pages.README, {"headline": pages.headline(results)})):
        text = (command.ROOT / name).read_text(encoding="utf-8")
        assert pages.rewrite(text, blocks) == text, "run python -m benchmarks --pages"
        assert set(re.findall(r"<!-- generated: (\w+)", text)) == set(blocks)


def test_every_missed_target_and_lost_cell_is_listed_and_nothing_else():
    report = Report()
    cells = [
        Cell("won", {"jitreplay": 10, "floor": 1, "a": 40, "b": 30}),
        Cell("short", {"jitreplay": 10, "floor": 1, "a": 20, "jitreplay, small": 25}),
        Cell("lost", {"jitreplay": 10, "floor": 1, "a": 8, "b": 5, "c": 10}),
        Cell("aliased", {"jitreplay": 10, "floor": 1, "a": 50, "views": 9}, ["views"]),
    ]
    report.races("µs", cells, {"won": 3, "short": 3, "aliased": 5})
    report.at_most("memory", 101, 100, " B")
    report.at_most("growth", 1, 1, "%")
    text = pages.shortfalls({"core": measured(report)})
    assert text.split("\n\n")[:4] == [
        "**Targets missed, of 5: 2.**",
        "- [The core](#the-core). short; memory",
        "**Cells where a peer is faster or smaller: 3.**",
        "- [The core](#the-core). jitreplay, small: short; lost; aliased",
    ]
    table = pages.tables(report.result)
    assert "| jitreplay | 10.0 | 10.0 | **10.0** | **10.0** |" in table
    assert "| jitreplay, small |  | **25.0** |  |  |" in table


def test_shortfalls_that_begin_alike_are_named_together():
    text = pages.shortfalls({"disk": Result("2 cores", losses=["a tenth: size", "save", "a tenth: load"])})
    assert "- [Disk](#disk). a tenth: size, load; save\n" in text


def test_a_target_that_a_column_shares_stands_in_its_heading():
    report = Report()
    rows = [
        [name, report.at_most(name, value, 3), report.at_most(name, 1, value)] for name, value in (("a", 2), ("b", 4))
    ]
    report.table(["", "shared", "own"], rows)
    assert pages.tables(measured(report)).splitlines() == [
        "|  | shared (≤ 3×) | own |",
        "| --- | --- | --- |",
        "| a | 2.00× | 1.00× (≤ 2×) |",
        "| b | **4.00× (missed)** | 1.00× (≤ 4×) |",
    ]


def test_each_target_is_shown_once():
    report = Report()
    report.table(["", "ratio"], [["row", report.at_least("in a table", 1.5, 2)]])
    report.at_least("left over", 7, 2)
    report.say(report.listed({"first": report.at_most("in a sentence", 9, 8)}))
    text = pages.tables(measured(report))
    assert (text.count("**1.50× (≥ 2×: missed)**"), text.count("| left over | 7.00× (≥ 2×) |")) == (1, 1)
    assert "first **9.00× (missed)**" in text
    assert "in a" not in text


def test_a_missing_peer_is_skipped_in_plain_sight():
    report = Report()
    assert report.build({"here": lambda: 1, "absent": lambda: __import__("no_such_peer")}) == {"here": 1}
    results = {"gpu": measured(report)}
    for block in ("shortfalls", "gpu"):
        assert "Skipped absent: no_such_peer can't be imported." in pages.page(results)[block]


def test_parts_that_ran_under_other_versions_say_so():
    old, new = (Result("2 cores", "2030-01-01", {"numpy": version, "torch": "2"}) for version in "12")
    assert pages.setting({"core": old, "disk": new}).endswith("2 cores: numpy 1 (core) and 2 (disk), torch 2.")


def test_the_headline_names_the_best_peer_of_each_row():
    cells = [Cell(label, {"jitreplay": 10, "floor": 1, "a": 30, "b": 25}) for label in ("uniform 32", "uniform 256")]
    sizes = {"jitreplay": 7000, "jitreplay, compressed": 400, "c": 7100, "d": 7600}
    results = {"loop": Result("2 cores", cells=cells), "atari": Result("2 cores", bytes_a_step=sizes)}
    assert pages.headline(results).splitlines()[2:5] == [
        "| Uniform, batch 256 | 10.0 µs | 25.0 (b) |",
        "| Atari memory, compressed | 400 bytes | 7,100 (c) |",
        "",
    ]


@pytest.mark.parametrize("losses", [[], ["save"]])
def test_the_headline_owns_to_a_loss_while_it_lasts(losses):
    assert ("saves faster" in pages.headline({"disk": Result("2 cores", losses=losses)})) is bool(losses)


@pytest.mark.parametrize(("ours", "floor", "met"), [(11, 10, True), (12, 10, False), (5.5, 5, False), (5, 4, True)])
def test_a_target_that_the_floor_misses_becomes_a_time_near_the_floor(ours, floor, met):
    assert Report().judge(Cell("copy", {"jitreplay": ours, "floor": floor, "peer": 20}), 4).met is met


def test_a_part_that_fails_or_is_skipped_costs_no_figures(tmp_path, monkeypatch):
    bodies = {"first": "report.say('one')", "second": "report.say('two')", "skipped": "report.skip('it', 'no GPU')"}
    for name, body in {**bodies, "broken": "1 / 0"}.items():
        source = f"from benchmarks.report import reporting\nwith reporting() as report:\n    {body}\n"
        (tmp_path / f"part_{name}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert command.run({"disk": "part_first"}, tmp_path, quick=True) == []
    assert command.run({"disk": "part_broken", "gpu": "part_second"}, tmp_path, quick=True) == ["disk"]
    assert command.run({"gpu": "part_broken"}, tmp_path, quick=True) == ["gpu"]
    assert command.run({"gpu": "part_skipped"}, tmp_path, quick=True) == []
    command.publish(tmp_path)
    text = (tmp_path / pages.PAGE).read_text(encoding="utf-8")
    assert "The last run of `disk` **failed**" in text
    assert "from an earlier one.\n\none\n" in text
    assert "<!-- generated: gpu -->\n\ntwo\n" in text


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["cor"], "no part is called cor"),
        (["--pages", "core"], "takes no parts"),
        (["--pages", "--quick", str(command.ROOT)], "scratch folder"),
        (["--pages", "--quick", str(command.ROOT / "docs/quick")], "scratch folder"),
    ],
)
def test_bad_arguments_are_refused(arguments, problem, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert problem in capsys.readouterr().err


def test_the_floor_copies_the_same_bytes_into_as_many_new_tensors():
    tensors = [torch.tensor([True, False, True]), torch.arange(6.0).reshape(2, 3), torch.tensor([7])]
    floor = harness.floor_of(({"flag": tensors[0], "obs": tensors[1]}, None, tensors[2]))
    first = floor()
    first[1].zero_()
    second = floor()
    torch.testing.assert_close(second, tensors)
    assert second[0] is not first[0]


def test_the_ragged_contenders_give_the_same_batches(monkeypatch):
    from benchmarks import ragged

    monkeypatch.setitem(ragged.ROWS, 30, 1)
    rows = ragged.make_rows(30)
    for make in ragged.CONTENDERS.values():
        contender = make(rows)
        contender.add()
        lengths = torch.full((256,), len(rows[0]["tokens"]))
        torch.testing.assert_close(contender.values(), [*(each.repeat(256) for each in rows[0].values()), lengths])
        torch.testing.assert_close(contender.padded(), [*(each.repeat(256, 1) for each in rows[0].values()), lengths])


def test_the_codecs_peers_are_given_our_key_frames():
    from benchmarks.peers.codec import Ours

    noise = np.random.default_rng(0).integers(256, size=(5, 32, 32), dtype=np.uint8)
    ours = Ours(noise)
    assert ours.keys == [0, 0, 2, 2, 4]  # a chunk has room for two frames that don't shrink
    ours.store()
    assert np.array_equal(ours.read(np.array([3, 0])), noise[[3, 0]])


def test_a_peer_is_given_its_best_way():
    assert harness.best_ways({"a": 3, "a / reused": 2, "a / other": 4, "b": 5}) == {"a": 2, "b": 5}


def test_one_lucky_or_stalled_round_does_not_move_a_time():
    assert harness.typical([1, 7, 9, 8, 8, 500, 7, 9]) == 8
