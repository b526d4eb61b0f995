import hypothesis
import pytest
from hypothesis.stateful import run_state_machine_as_test

from tests.buffer.model.choosing import ChoosingMachine
from tests.buffer.model.machine import Machine
from tests.buffer.model.options import ALL_SAMPLERS, POOL_SAMPLERS, POOLS, SAMPLERS, VIEW_SETS

CALLS = 40  # in a run

pytestmark = pytest.mark.filterwarnings("ignore:.*overlap:UserWarning")


def play(new_machine, seed, runs):
    """A failing run isn't shrunk. That takes minutes and gains little, since each call changes the later ones."""
    settings = hypothesis.settings(max_examples=runs, stateful_step_count=CALLS, phases=[hypothesis.Phase.generate])
    run_state_machine_as_test(hypothesis.seed(seed)(new_machine), settings=settings)


@pytest.mark.parametrize("kinds", VIEW_SETS, ids=lambda kinds: "+".join(kinds) or "no_views")
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_buffer_agrees_with_a_naive_one(sampler, kinds):
    play(lambda: Machine(SAMPLERS[sampler], kinds), f"{sampler} {kinds}", runs=5)


@pytest.mark.parametrize("sampler", ALL_SAMPLERS)
def test_gates_halves_and_readers_agree_with_naive_ones(sampler):
    play(lambda: ChoosingMachine(ALL_SAMPLERS[sampler]), sampler, runs=3)


@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_keeps_and_draws_what_a_naive_one_allows(pool):
    samplers = [sampler for family in POOL_SAMPLERS.values() for sampler in family]
    play(lambda: ChoosingMachine(samplers, pools=POOLS[pool]), pool, runs=4)
