import io
import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr

OPTIONS = {"gamma": 0.9, "lam": 0.8}


def by_definition(rewards, values, next_values, terminated, truncated):
    errors = rewards + 0.9 * np.where(terminated, 0, next_values) - values
    advantages = np.zeros_like(errors)
    for start, env in np.ndindex(errors.shape):
        for t in range(start, len(errors)):
            advantages[start, env] += (0.9 * 0.8) ** (t - start) * errors[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
    return advantages


def random_steps(steps=30, envs=3):
    rng = np.random.default_rng(0)
    rewards, values, next_values = rng.normal(size=(3, steps, envs))
    terminated, truncated = rng.random((2, steps, envs)) < 0.15
    next_values[:-1] = np.where(truncated[:-1], next_values[:-1], values[1:])
    return rewards, values, np.where(terminated, np.nan, next_values), terminated, truncated


@pytest.mark.parametrize(
    "wrap", [np.asarray, np.asfortranarray, np.float32, lambda a: torch.tensor(a).float().requires_grad_()]
)
def test_gae_matches_its_definition(wrap):
    steps = random_steps()
    advantages, returns = jr.gae(*map(wrap, steps), **OPTIONS)
    assert (type(advantages), advantages.dtype) == (type(wrap(steps[1])), wrap(steps[1]).dtype)
    np.testing.assert_allclose(advantages.tolist(), by_definition(*steps), atol=1e-5)
    np.testing.assert_allclose(returns.tolist(), by_definition(*steps) + steps[1], atol=1e-5)


def test_gae_shares_flags_between_agents():
    steps = random_steps()
    advantages, _ = jr.gae(*(np.stack([a, 2 * a], -1) for a in steps[:3]), *steps[3:], **OPTIONS)
    np.testing.assert_allclose(advantages, by_definition(*steps)[..., None] * [1, 2])


@pytest.mark.parametrize(
    ("position", "value", "match"),
    [
        (1, np.zeros((30, 3, 1)), "values has shape"),
        (2, np.zeros(3), "next_values"),
        (3, np.zeros(30), "terminated has shape"),
        (4, np.full((30, 3), 0.99), "0 and 1"),
    ],
)
def test_gae_refuses_what_would_broadcast_wrongly(position, value, match):
    steps = list(random_steps())
    steps[position] = value
    with pytest.raises(ValueError, match=match):
        jr.gae(*steps, **OPTIONS)


def filled(rollout=None, **options):
    rollout = jr.RolloutBuffer(30, 3, seed=0, **options) if rollout is None else rollout
    for t, (reward, value, after, terminated, truncated) in enumerate(zip(*random_steps())):
        assert not rollout.full
        step = {"reward": reward, "value": value, "terminated": terminated, "truncated": truncated}
        rollout.add(step, next_value=after, next_obs=after[:, None], x=np.arange(3) * 30 + t)
    assert rollout.full
    return rollout


@pytest.mark.parametrize(
    "source", [None, random_steps()[2], lambda next_obs: next_obs], ids=["field", "array", "function"]
)
def test_finish_fills_in_advantages_rollout_after_rollout(source):
    rollout, expected = None, by_definition(*random_steps()).T.ravel()
    for _ in range(3):
        rollout = filled(rollout)
        rollout.finish(source, **OPTIONS)
        batch = rollout.batch().numpy()
        np.testing.assert_allclose(batch.advantages, expected, atol=1e-5)
        np.testing.assert_allclose(batch.returns, expected + batch.value, atol=1e-5)


def test_last_values_are_enough_only_without_a_truncation():
    with pytest.raises(ValueError, match="truncated or reset"):
        filled().finish(np.zeros(3), **OPTIONS)
    rollout = jr.RolloutBuffer(2, 3)
    for where in ([True, False, True], [True, False, False]):
        rollout.add(reward=[1] * 3, value=torch.zeros(3, 1), terminated=[0] * 3, truncated=[0] * 3, where=where)
    rollout.finish(torch.tensor([[8.0], [0], [16]]), gamma=0.5, lam=1)
    rollout.finish([8, 0, 16], gamma=0.5, lam=1)  # its own cuts are no obstacle
    assert (rollout.batch().returns.tolist(), rollout.batch().value.shape) == ([3.5, 5, 9], (3,))
    with pytest.raises(ValueError, match="skipped an env"):
        rollout.finish(np.zeros((2, 3)), **OPTIONS)
    rollout.clear()
    rollout.add(reward=[1] * 3, value=[0] * 3, terminated=[0] * 3, truncated=[0, 1, 0])
    assert (len(rollout), "returns" in rollout.batch()) == (3, False)
    with pytest.raises(ValueError, match="env 1 was truncated"):
        rollout.finish([8, 0, 16], **OPTIONS)


def test_a_narrow_value_does_not_narrow_the_bootstrap_and_a_discount_is_refused():
    rollout = jr.RolloutBuffer(1, None, {"value": jr.Field((), "float16")}, ends=jr.Ends(None, None))
    with pytest.raises(ValueError, match="'discount'"):
        rollout.add(reward=0, value=0, discount=0)
    rollout.add(reward=0, value=0)
    rollout.finish(1e5, gamma=1, lam=1)
    assert rollout.batch().returns.tolist() == [1e5]


@pytest.mark.parametrize("reward", [(), (2,)])
def test_a_value_declared_with_a_critics_last_axis_keeps_it(reward):
    rollout = jr.RolloutBuffer(2, 3, {"value": jr.Field((*reward, 1))}, ends=jr.Ends(None, None), output="numpy")
    for value in (4, 2):
        rollout.add(reward=np.ones((3, *reward)), value=np.full((3, *reward, 1), value))
    rollout.finish(np.full((3, *reward, 1), 8), gamma=0.5, lam=1)
    batch = rollout.batch()
    assert (batch.value.shape, batch.returns.shape) == ((6, *reward, 1), (6, *reward))
    assert batch.advantages.reshape(6, -1)[:, -1].tolist() == [3.5 - 4, 5 - 2] * 3


def test_a_cut_is_bootstrapped():
    rollout = jr.RolloutBuffer(2, None, ends=jr.Ends(None, None))
    for after in (8, 16):
        rollout.add(reward=1, value=0.0, next_value=after)
        rollout.end_episode()
    rollout.finish(gamma=0.5, lam=1)
    assert rollout.batch().returns.tolist() == [5, 9]


@pytest.mark.parametrize("options", [{}, {"length": 4}, {"length": 7, "burn_in": 2, "first_only": ["value"]}], ids=str)
def test_each_epoch_covers_every_step_once(options):
    rollout = filled(output="numpy")
    rollout.finish(**OPTIONS)
    next(rollout.minibatches(8, **options))  # a loop that stopped early, as on a large KL
    batches, skip = list(rollout.minibatches(8, 2, **options)), options.get("burn_in", 0)
    steps = np.concatenate([b.x[:, skip:][b.mask[:, skip:]] if options else b.x for b in batches])
    assert sorted(steps[:90]) == sorted(steps[90:]) == list(range(90))
    assert steps[:90].tolist() != steps[90:].tolist()


def test_calls_out_of_order_are_refused_and_lose_nothing():
    rollout = filled()
    step = dict(rollout.batch()[:3])
    with pytest.raises(ValueError, match="finish"):
        rollout.minibatches(4)
    with pytest.raises(ValueError, match="already holds"):
        rollout.add(step)
    rollout.finish(**OPTIONS)
    with pytest.raises(ValueError, match="fills in"):
        rollout.add(rollout.batch()[:3])
    with pytest.raises(ValueError, match="no field 'oops'"):
        rollout.add(step, oops=[1, 2, 3])
    batches = rollout.minibatches(4)
    assert (len(rollout), next(batches).batch_size) == (90, 4)
    rollout.add(step)
    assert len(rollout) == 3
    with pytest.raises(RuntimeError, match="added to"):
        next(batches)
    with pytest.raises(ValueError, match="field 'value'"):
        jr.RolloutBuffer(4, None).add(reward=1, terminated=False, truncated=False)


def add_step(rollout, t, **options):
    flags = {"terminated": [t == 1, False], "truncated": [False, False]}
    rollout.add(reward=[t, -t], value=[[0.5], [t]], **flags, **options)


def history():
    """Each call of two rollouts, so that a copy can be made between any two."""
    for length in (2, None):
        for t in range(4):
            yield lambda rollout, t=t: add_step(rollout, t)
        yield lambda rollout: rollout.finish([1, 2], **OPTIONS)
        yield lambda rollout, length=length: [
            (batch.ids.tolist(), batch.advantages.tolist()) for batch in rollout.minibatches(3, 2, length=length)
        ]


def through_torch(rollout):
    torch.save(rollout.state_dict(), file := io.BytesIO())
    twin = jr.RolloutBuffer(4, 2, seed=99)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return twin


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("copied", [through_torch, lambda rollout: pickle.loads(pickle.dumps(rollout))])
def test_a_rollout_resumes_exactly_from_any_point(copied, output):
    calls = list(history())
    for point in range(len(calls)):
        rollout = jr.RolloutBuffer(4, 2, output=output, seed=0)
        for call in calls[:point]:
            call(rollout)
        twin = copied(rollout)
        for call in calls[point:]:
            assert (twin.full, repr(twin)) == (rollout.full, repr(rollout))
            assert call(twin) == call(rollout)


def test_a_load_rewinds_a_rollout_and_ends_its_loop():
    rollout = jr.RolloutBuffer(4, 2, seed=0)
    empty = rollout.state_dict()
    add_step(rollout, 0, where=[True, False])
    uneven = rollout.state_dict()
    rollout.finish([1, 2], **OPTIONS)
    loop = rollout.minibatches(1)
    rollout.load_state_dict(empty)
    with pytest.raises(RuntimeError, match="loaded"):
        next(loop)
    add_step(rollout, 3)
    assert rollout.batch().reward.tolist() == [3, -3]
    rollout.load_state_dict(uneven)
    with pytest.raises(ValueError, match="skipped an env"):
        rollout.finish([[1, 2]], **OPTIONS)


def test_a_lowered_limit_of_steps_is_part_of_the_state():
    rollout = jr.RolloutBuffer(4, 2, seed=0)
    at_first = rollout.state_dict()
    rollout.steps = np.int64(1)
    add_step(rollout, 0)
    rollout.load_state_dict(rollout.state_dict())
    twin = through_torch(rollout)
    assert (rollout.steps, rollout.full) == (twin.steps, twin.full) == (1, True)
    rollout.load_state_dict(at_first)
    assert rollout.steps == 4


def state_of_another(steps=4, num_envs=2, **options):
    rollout = jr.RolloutBuffer(steps, num_envs, **options)
    rollout.add(dict.fromkeys(("reward", "value", "terminated", "truncated"), np.zeros(num_envs)))
    return rollout.state_dict()


def state_of_a_replay_buffer():
    buffer = jr.ReplayBuffer(8, num_envs=2)
    buffer.add(x=[0, 1])
    return buffer.state_dict()


@pytest.mark.parametrize(
    ("changed", "match"),
    [
        (lambda _: None, "must come from a RolloutBuffer"),
        (lambda _: state_of_a_replay_buffer(), "must come from a RolloutBuffer"),
        (lambda _: state_of_another(steps=5), r"of a RolloutBuffer\(5, 2\)"),
        (lambda _: state_of_another(steps=2, num_envs=4), r"of a RolloutBuffer\(2, 4\)"),
        (lambda _: state_of_another(ends=jr.Ends(truncated=None)), "ends="),
        (lambda _: state_of_another(), "terminated"),
        (lambda state: state | {"finished": "yes"}, "finished"),
        (lambda state: state | {"steps": 5}, "steps"),
        (lambda state: state | {"buffer": state_of_a_replay_buffer()}, "holds no rollout"),
        (lambda state: state | {"finished": True, "buffer": state["buffer"] | {"pieces": []}}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(changed, match):
    rollout = jr.RolloutBuffer(4, 2, output="numpy", seed=0)
    add_step(rollout, 0)
    before = rollout.state_dict()
    with pytest.raises((ValueError, TypeError), match=match):
        rollout.load_state_dict(changed(before))
    assert rollout.state_dict() == before


def test_a_pickled_rollout_keeps_its_owners_attributes():
    rollout = jr.RolloutBuffer(4, 2)
    rollout.updates = 7
    assert pickle.loads(pickle.dumps(rollout)).updates == 7


def test_a_closed_rollout_keeps_its_batches_valid_and_refuses_any_use():
    with jr.RolloutBuffer(4, 2) as rollout:
        add_step(rollout, 3)
        batch = rollout.batch()
    assert batch.reward.tolist() == [3, -3]
    assert "closed" in repr(rollout)
    assert "closed" in rollout._repr_html_()
    calls = [rollout.batch, rollout.clear, rollout.state_dict, lambda: rollout.minibatches(1), lambda: rollout.full]
    for call in (*calls, lambda: rollout.finish(**OPTIONS), lambda: pickle.dumps(rollout)):
        with pytest.raises(ValueError, match="closed"):
            call()
