"""A sampler of the user's own either works with each feature, or is refused in words that name it."""

import gymnasium
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from tensordict import TensorDict

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from jitreplay.samplers import Sampler
from tests.helpers import all_masses, counting, plain


class Own(Sampler):
    """It has none of the options of the sampler whose draws it borrows."""

    prioritized = True

    def start(self, *arguments):
        return plain().start(*arguments)

    def __repr__(self):
        return "Own()"


def test_it_is_mixed():
    own = counting(2, sampler=Own(), priority=[0, 1])
    mixed = jr.mix({"other": (counting(1), 0.5), "own": (own, 0.5)}, seed=0)
    batch = mixed.sample(4)
    mixed.update_priorities(batch.ids, [5] * 4)
    assert (sorted(batch.x), all_masses(own)) == ([0, 0, 1, 1], [0, 5])


def test_it_is_shown():
    buffer = counting(2, sampler=Own(), priority=[1, 3])
    assert "Own()" in buffer._repr_html_()
    assert jr.plots.priorities(buffer, ax=Figure().subplots()).get_title() == "The top 50% of steps get 75% of draws"


def test_it_is_collected_for():
    buffer = jr.ReplayBuffer(10, sampler=Own(), output="numpy")
    options = {"num_workers": 0, "steps": 3, "seed": 0}
    jr.Collector(lambda: gymnasium.make("CartPole-v1"), lambda obs: (0, {"priority": 2.0}), buffer, **options).run()
    assert (all_masses(buffer), jr.audit(buffer).ok) == ([2] * 3, True)


def test_it_serves_torchrl():
    buffer = torchrl.ReplayBuffer(4, sampler=Own(), td_error="absolute", seed=0)
    buffer.extend(TensorDict({"x": torch.arange(2.0), "td_error": torch.tensor([0.0, 1])}, [2]))
    buffer.update_tensordict_priority(buffer.sample(3).set("td_error", torch.full([3], 5.0)))
    assert all_masses(buffer.buffer) == [0, 5]


def test_sb3s_annealing_refuses_it():
    with pytest.raises(TypeError, match=r"needs the sampler Prioritized\(\) or Ranked\(\), not Own\(\)"):
        sb3.PrioritizedDQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"sampler": Own()})


@pytest.mark.parametrize("sampler", [Own(), type("Prioritized", (jr.Prioritized,), {})()], ids=["own", "subclass"])
def test_shards_refuse_it(sampler):
    with pytest.raises(ValueError, match="can't be sharded: its draws aren't known"):
        jr.ShardedBuffer(8, {"x": jr.Field((), np.int64)}, num_shards=1, num_envs=1, sampler=sampler)
