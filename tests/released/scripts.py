"""Seeded scripts of calls, each of which yields what it draws. Their draws are on record, so they never change."""

import itertools
from functools import partial

import numpy as np

import jitreplay as jr
from tests.released.steps import digest, priorities_of, steps_at
from tests.released.user_code import Newest, Recent, goal_reached, goal_reward

SAMPLERS = {
    "uniform": jr.Uniform(),
    "uniform_distinct": jr.Uniform(replace=False),
    "prioritized": jr.Prioritized(),
    "prioritized_unstratified": jr.Prioritized(stratified=False),
    "prioritized_distinct": jr.Prioritized(replace=False),
    "prioritized_by_buffer": jr.Prioritized(normalize="buffer"),
    "ranked": jr.Ranked(),
    "epochs": jr.Epochs(),
    "epochs_drop_last": jr.Epochs(drop_last=True),
    "custom_masses": Recent(),
    "custom_draw": Newest(),
}
VIEWS = {
    "plain": [],
    "nstep": [jr.NStep(3, 0.5)],
    "skip": [jr.Sequence(3, edges="skip", stride=2, burn_in=1)],
    "pad": [jr.Sequence(4, edges="pad", stride=2, burn_in=2, first_only=("action",))],
    "cross": [jr.Sequence(4, edges="cross", stride=3, burn_in=2)],
    "hindsight": [jr.Hindsight(goal_reward, terminated_fn=goal_reached)],
    "pad_nstep": [jr.Sequence(3, edges="pad", burn_in=1), jr.NStep(2, 0.5)],
}
ENVS = {"one_env": None, "three_envs": 3}
EXACT_RANKS = 1024  # the most steps for which `Ranked` sorts at every change


class Actor:
    """Adds each env's next steps."""

    def __init__(self, buffer):
        self.buffer = buffer
        self.envs = np.arange(buffer.num_envs) if buffer.num_envs else np.array(0)
        self.times = np.zeros_like(self.envs)

    def add(self, prioritized=False):
        priority = priorities_of(self.times + self.envs) if prioritized else None
        self.buffer.add(steps_at(self.times, self.envs), priority=priority)
        self.times += 1

    def add_to_some(self, turn):
        if not self.buffer.num_envs:
            return self.add()
        where = self.envs != turn % 3
        self.buffer.add(steps_at(self.times, self.envs), where=where)
        self.times += where
        envs = np.array([2, 0])
        self.buffer.add(steps_at(self.times[envs], envs), envs=envs, priority=priorities_of(envs + turn))
        self.times[envs] += 1

    def extend(self, count, prioritized=False):
        times = np.add.outer(np.arange(count), self.times)
        priority = priorities_of(times + self.envs) if prioritized else None
        self.buffer.extend(steps_at(times, self.envs), priority=priority)
        self.times += count

    def end_episode(self, turn):
        self.buffer.end_episode([turn % 3] if self.buffer.num_envs else None)


def draw_and_update(source, size, turn, beta=None):
    batch = source.sample(size, beta)
    ids = np.asarray(batch.ids)
    source.update_priorities(batch.ids, (-1) ** turn * priorities_of(ids % 1009 + turn))
    return batch


def several(buffer, k, n):
    """`Epochs()` refuses (k, n), since a pass's last batch may be short."""
    return k * n if buffer.sampler == jr.Epochs() else (k, n)


def play_round(actor, turn):
    """It writes more than a third of the ring."""
    buffer = actor.buffer
    early = buffer.sample(8)
    yield early
    actor.add()
    actor.add(prioritized=True)
    yield draw_and_update(buffer, 5, turn, beta=0.75)
    actor.add_to_some(turn)
    yield draw_and_update(buffer, several(buffer, 3, 4), turn)
    actor.end_episode(turn)
    yield buffer.sample(1)
    actor.extend(buffer.capacity // actor.envs.size // 3, prioritized=turn % 2 == 1)
    buffer.update_priorities(early.ids, priorities_of(np.arange(early.batch_size)))  # some have left by now
    yield buffer.sample(several(buffer, 2, 7), beta=1.0)
    yield draw_and_update(buffer, 13, turn)


def toggle_nstep(views):
    others = [view for view in views if not isinstance(view, jr.NStep)]
    return others if len(others) < len(views) else [*views, jr.NStep(4, 0.75)]


def replay(sampler, views, num_envs, capacity=150, **options):
    options = {"output": "numpy", "seed": 7} | options
    buffer = jr.ReplayBuffer(capacity, num_envs=num_envs, sampler=sampler, views=views, **options)
    actor = Actor(buffer)
    most_of_a_ring = capacity // actor.envs.size * 3 // 4
    actor.extend(most_of_a_ring)
    for turn in range(2):
        yield from play_round(actor, turn)
    distinct = isinstance(sampler, jr.Epochs) or not getattr(sampler, "replace", True)
    yield draw_and_update(buffer, several(buffer, 512, 8) if distinct and capacity < 4096 else 4096, 4)
    # Estimated ranks may or may not be sorted afresh when only `NStep` changes.
    if not isinstance(sampler, jr.Ranked) or capacity <= EXACT_RANKS:
        buffer.views = toggle_nstep(views)
        yield from play_round(actor, 5)
    buffer.views = [jr.Sequence(2, edges="skip")]
    yield from play_round(actor, 6)
    buffer.views = views
    yield from play_round(actor, 7)
    if options.get("track_coverage"):
        yield buffer.sample_counts(buffer.ids())
    buffer.clear()
    actor.extend(most_of_a_ring, prioritized=True)
    yield from play_round(actor, 8)


def mixed(shares, output):
    actors = [
        Actor(jr.ReplayBuffer(90, num_envs=envs, sampler=SAMPLERS[name], output=output, seed=seed))
        for seed, (name, envs) in enumerate([("prioritized", None), ("uniform", 3), ("ranked", 3)][: len(shares)])
    ]
    mix = jr.mix({name: (actor.buffer, share) for name, actor, share in zip("abc", actors, shares)}, seed=7)
    for turn in range(4):
        for actor in actors:
            actor.extend(25, prioritized=turn % 2 == 1)
        yield draw_and_update(mix, 8, turn)
        yield draw_and_update(mix, 7, turn, beta=0.75)
        yield draw_and_update(mix, (3, 5), turn)
        yield mix.sample((2, 8))
        yield mix.sample(1)
    yield mix.sample(4096)


def rollout(num_envs, output, **windows):
    buffer = jr.RolloutBuffer(24, num_envs, output=output, seed=7)
    envs = np.arange(num_envs) if num_envs else np.array(0)
    for turn in range(3):
        for time in range(24 * turn, 24 * turn + 24):
            where = envs != time % 3 if num_envs and turn == 1 else None
            value = np.asarray((time + envs) % 5 / 4, np.float32)
            buffer.add(steps_at(time, envs), value=value, next_value=value / 2, where=where)
            if time % 17 == 16:
                buffer.end_episode()
        buffer.finish(gamma=0.5, lam=0.5)
        yield from buffer.minibatches(5, epochs=2, **windows)
        yield from buffer.minibatches(16, **windows)


def sum_tree(capacity, stratified):
    tree = jr.SumTree(capacity, seed=7)
    tree.update(np.arange(capacity), priorities_of(np.arange(capacity)))
    for turn, size in enumerate([8, 1, 33, 4096, 5]):
        slots = tree.sample(size, stratified=stratified)
        yield slots
        tree.update(slots, priorities_of(slots + turn + 1))
        tree.update(turn, 0)


def scenarios(count, shard):
    order = jr.Scenarios(count, shard=shard, seed=7)
    for size in (8, count, 3 * count):
        yield np.array(list(itertools.islice(order, size)), np.int64)


def all_scripts():
    scripts = {}
    for envs, num_envs in ENVS.items():
        for view, views in VIEWS.items():
            for name, sampler in SAMPLERS.items():
                if name in ("epochs_drop_last", "custom_draw") and view not in ("plain", "pad"):
                    continue
                scripts[f"{name}-{view}-{envs}"] = partial(replay, sampler, views, num_envs)
            scripts[f"ranked_large-{view}-{envs}"] = partial(replay, jr.Ranked(), views, num_envs, 1800)
        for name in ("uniform_distinct", "prioritized", "prioritized_distinct", "epochs"):
            scripts[f"{name}_large-plain-{envs}"] = partial(replay, SAMPLERS[name], [], num_envs, 6000)
        for strategy in ("final", "episode"):
            views = [jr.Hindsight(goal_reward, terminated_fn=None, strategy=strategy, ratio=0.5)]
            scripts[f"uniform-hindsight_{strategy}-{envs}"] = partial(replay, jr.Uniform(), views, num_envs)
        for output in ("numpy", "torch"):
            scripts[f"rollout-steps-{envs}-{output}"] = partial(rollout, num_envs, output)
            scripts[f"rollout-windows-{envs}-{output}"] = partial(rollout, num_envs, output, length=4, burn_in=2)
    extras = {
        "frames": {"fields": {"obs": jr.Frames(3)}},
        "compressed": {"fields": {"obs": jr.Frames(3, compress=True)}},
        "coverage": {"track_coverage": True},
        "torch": {"output": "torch"},
    }
    for name, view, extra in itertools.product(("uniform", "prioritized"), ("plain", "nstep", "pad"), extras):
        scripts[f"{name}-{view}-three_envs-{extra}"] = partial(replay, SAMPLERS[name], VIEWS[view], 3, **extras[extra])
    for output in ("numpy", "torch"):
        scripts[f"mix-even-{output}"] = partial(mixed, (0.5, 0.5), output)
        scripts[f"mix-uneven-{output}"] = partial(mixed, (0.2, 0.45, 0.35), output)
    for capacity in (13, 5000):
        scripts[f"sum_tree-{capacity}-stratified"] = partial(sum_tree, capacity, True)
        scripts[f"sum_tree-{capacity}-independent"] = partial(sum_tree, capacity, False)
    scripts["scenarios-whole"] = partial(scenarios, 20, (0, 1))
    scripts["scenarios-shard"] = partial(scenarios, 100, (1, 3))
    return scripts


SCRIPTS = all_scripts()


def record(name):
    draws = list(SCRIPTS[name]())
    return {"first": getattr(draws[0], "ids", draws[0]).tolist(), "draws": len(draws), "digest": digest(draws)}
