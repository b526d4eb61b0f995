import pytest

from tests.elsewhere import use_the_core
from tests.helpers import run_python

CHILD = """
    import sys
    from tests.elsewhere import pretend, use_files, use_the_core
    pretend(sys.argv[1])
    print(use_the_core(sys.argv[2]), *use_files(sys.argv[2]), sep="\\n")
"""
REFUSALS = [f"{what} isn't offered on Windows" for what in ("Shared storage", "Mapped storage", "mmap=True")]


@pytest.fixture(scope="module")
def digest_here(tmp_path_factory):
    return use_the_core(tmp_path_factory.mktemp("here"))


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "files"), [("win32", REFUSALS), ("darwin", ["reward 249.5"] * 3)])
def test_the_core_needs_nothing_that_another_system_lacks(platform, files, digest_here, tmp_path):
    assert run_python(CHILD, platform, tmp_path).splitlines() == [digest_here, *files]
