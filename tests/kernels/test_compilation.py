import os
import shutil
import sys

import numpy as np
import pytest

from jitreplay.kernels import interpreter, tree
from tests.helpers import ROOT, run_python

STEP = """
    import jitreplay as jr, numpy as np
    from numba.core import event
    with event.install_recorder("numba:compile") as compiled:
        buffer = jr.ReplayBuffer(4, sampler=jr.Prioritized(), output="numpy", seed=0)
        for x in range(6):
            buffer.add(x=x / 2, n=x, v=np.ones(2))
        buffer.update_priorities(buffer.ids(), [0.3, 1, 2, 7])
        batch = buffer.sample(6)
    print(batch.x.tolist(), batch.weights.tolist(), len(compiled.buffer) > 0)
"""
FIND = """
    import jitreplay as jr
    tree = jr.SumTree(4, seed=0)
    tree.update([1, 2], 1)
    print(tree.sample(8, stratified=False).tolist(), jr.__file__)
"""


def test_the_fast_path_of_add_is_on():
    assert interpreter.AVAILABLE or sys.byteorder == "big"


@pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") != "1", reason="bounds checks are off")
def test_bounds_checks_catch_bad_indices_and_types():
    with pytest.raises(IndexError):
        tree.set_heap_leaf(np.zeros(3), 3, 1.0)
    with pytest.raises(IndexError):
        tree.set_heap_leaf(np.zeros(3), -1, 1.0)
    with pytest.raises(TypeError):
        tree.set_heap_leaf(np.zeros(6)[::2], 0, 1.0)


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_plain_python_draws_the_same():
    first, second, uncompiled = run_python(STEP), run_python(STEP), run_python(STEP, NUMBA_DISABLE_JIT="1")
    assert second.endswith("False")
    assert first.rsplit(" ", 1)[0] == second.rsplit(" ", 1)[0] == uncompiled.rsplit(" ", 1)[0]


@pytest.mark.slow
def test_no_kernel_loads_because_a_shape_or_layout_changed():
    code = """
        import jitreplay as jr, numpy as np, torch
        from jitreplay.kernels.compiler.decorators import Kernel

        def loaded():
            import gc
            return sum(k._loaded for k in gc.get_objects() if type(k) is Kernel)

        for sampler in (jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs(True)):
            buffer = jr.ReplayBuffer(64, sampler=sampler, output="numpy")
            buffer.add(x=np.zeros(3, "f4"))
            buffer.update_priorities(buffer.sample(1).ids, torch.ones(1))
            buffer.get([0] * 4000)
            before = loaded()
            other = jr.ReplayBuffer(5000, num_envs=2, sampler=sampler, output="numpy")
            other.extend(y={"a": np.ones((2000, 2, 4), "f2")[..., ::2]}, priority=2.0)
            other.add(y={"a": torch.ones(2, 2)}, where=[True, False])
            batch = other.sample((3, 50), beta=1)
            other.update_priorities(batch.ids.astype("i4"), batch.weights.astype("f8"))
            other.get(other.ids())
            print(loaded() - before)
    """
    assert run_python(code).split() == ["0"] * 4


@pytest.fixture
def package_copy(tmp_path):
    shutil.copytree(ROOT / "jitreplay", tmp_path / "jitreplay", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


@pytest.mark.slow
def test_it_works_with_no_writable_cache_folder(package_copy):
    blocked = package_copy / "jitreplay/kernels/__pycache__"
    blocked.touch()  # not even root can make a folder below a file
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked / "cache"))
    assert str(package_copy) in run_python(FIND, cwd=package_copy, **places)
    assert not list(package_copy.rglob("*.nbi"))


@pytest.mark.slow
def test_editing_a_helper_in_another_file_leaves_no_stale_code(package_copy):
    cache = {"NUMBA_CACHE_DIR": str(package_copy / "cache")}
    before = run_python(FIND, cwd=package_copy, **cache)
    source = package_copy / "jitreplay/kernels/random.py"
    source.write_text(source.read_text().replace("_UNIT = 2.0**-53", "_UNIT = 0.0"))
    assert not before.startswith(str([1] * 8))
    assert run_python(FIND, cwd=package_copy, **cache).startswith(str([1] * 8))


@pytest.mark.slow
def test_processors_that_share_a_cache_folder_share_no_file_in_it(tmp_path):
    """Numba's own index tells them apart too, but two that write it at once can get each other's code."""
    run_python(FIND, NUMBA_CACHE_DIR=str(tmp_path))
    indexes = {path: path.read_bytes() for path in tmp_path.rglob("*.nbi")}
    run_python(FIND, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert {path: path.read_bytes() for path in indexes} == indexes
    assert len(list(tmp_path.rglob("*.nbi"))) == 2 * len(indexes) > 0
