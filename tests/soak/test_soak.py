import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.soak import report
from tests.soak.gauges import ALLOWANCES, Gauges


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")
def test_one_round_of_the_soak_finds_no_wrong_value_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-m", "tests.soak", "--minutes", "0", "--updates", "1e4"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^[1-9][\d,]+ sampled values .* Wrong values: \*\*0\*\*", done.stdout, re.M)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "rising"),
    [([3] * 6 + [9] * 18, False), ([9] * 22 + [50] * 2, False), ([9] * 18 + [10] * 6, True)],
    ids=["warm-up", "spike", "leak"],
)
def test_only_a_lasting_rise_after_the_warm_up_is_a_leak(tmp_path, files, rising):
    gauges = Gauges(tmp_path, tmp_path)
    for name in ALLOWANCES:
        gauges.readings[name].extend(files if name == "Open files" else [1] * 24)
    assert gauges.rising() == ["Open files rose from 9.0 to 10.0, by more than 0"] * rising


def test_new_figures_replace_the_old_ones_and_nothing_else():
    page = "above\n<!-- soak -->\nold\n<!-- /soak -->\nbelow\n"
    assert "new\n".join(report.around_figures(page)) == page.replace("old\n", "\nnew\n\n")
    assert report.around_figures(report.PAGE.read_text())[0].startswith("# Testing")
    with pytest.raises(ValueError, match="needs the line"):
        report.around_figures("<!-- /soak -->\n<!-- soak -->\n")
