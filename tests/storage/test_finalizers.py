import contextvars
import gc

from jitreplay.utils.finalizers import when_collected
from tests.helpers import run_python


def test_a_cleanup_reads_none_of_the_interrupted_codes_context():
    class Owner:
        pass

    variable, seen, owner = contextvars.ContextVar("variable", default="default"), [], Owner()
    variable.set("the program's")
    when_collected(owner, lambda: seen.append(variable.get()))
    del owner
    gc.collect()
    assert seen == ["default"]


def test_numpy_survives_a_buffer_that_is_collected_as_an_errstate_block_ends():
    code = """
        import decimal, gc
        import numpy as np
        import jitreplay as jr

        decimal.getcontext()  # a second context variable, so that a reset allocates
        ones, total = np.ones(1), 0
        for allocations in range(1, 40):
            gc.disable()
            buffer = jr.ReplayBuffer(4, output="numpy")
            buffer.add(x=1)
            cycle = [buffer]
            cycle.append(cycle)
            with np.errstate(all="ignore"):
                del buffer, cycle
                gc.set_threshold(gc.get_count()[0] + allocations % 8)
                gc.enable()
            total += (ones + ones)[0]
            assert np.geterr()["divide"] == "warn"
        print(total)
    """
    assert run_python(code) == "78.0"
