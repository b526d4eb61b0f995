import pytest

from benchmarks import __main__ as command
from benchmarks import pages


@pytest.mark.slow
def test_the_keeping_part_runs_and_shows_each_of_its_targets(tmp_path):
    assert command.run({"keeping": "benchmarks.keeping"}, tmp_path, quick=True) == []
    results = command.load(tmp_path)
    text, targets = pages.page(results)["keeping"], results["keeping"].targets
    assert not results["keeping"].skipped
    assert all(target.measured in text and target.target in text for target in targets)
    assert len({target.what for target in targets}) == len(targets)
    for row in ("10% excluded | 18,000", "99% excluded | 200", "99% expired by version | 200"):
        assert f"| {row} |" in text
