"""Random calls, played against the real buffer and against the naive one. The soak plays them too."""

import itertools
import math
import pickle
import tempfile
from collections import defaultdict
from random import Random

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jitreplay as jr
from tests import naive
from tests.naive import map_nests, stack

RUNS, CALLS = 5, 40  # for each sampler and set of views

SAMPLERS = {
    "uniform": [jr.Uniform()],
    "uniform_distinct": [jr.Uniform(replace=False)],
    "prioritized": [
        jr.Prioritized(),
        jr.Prioritized(alpha=1, beta=1, normalize="buffer", stratified=False),
        jr.Prioritized(alpha=0.5, beta=0, floor=1),
    ],
    "prioritized_zeros": [
        jr.Prioritized(alpha=1, eps=0),
        jr.Prioritized(alpha=0.5, eps=0, normalize="buffer"),
        jr.Prioritized(alpha=0, eps=0),
    ],
    "prioritized_distinct": [
        jr.Prioritized(replace=False, eps=0),
        jr.Prioritized(replace=False, floor=1, normalize="buffer"),
    ],
    "ranked": [jr.Ranked(), jr.Ranked(alpha=2, beta=1)],
    "epochs": [jr.Epochs()],
    "epochs_drop_last": [jr.Epochs(drop_last=True)],
}
VIEWS = ("NStep", "Sequence", "Hindsight")
VIEW_SETS = [kinds for count in range(4) for kinds in itertools.combinations(VIEWS, count)]

# A frame's shape, the frames in a stack, and the axis that they are joined along.
STACKS = [((1, 2, 2), 3, 0), ((2, 3, 1), 4, 2), ((3, 2), 2, 0), ((2, 2, 2), 3, 1), ((2, 3), 1, 0), ((1, 12, 12), 4, 0)]
PRIORITIES = [0, 0, 0.25, 0.5, 1, 1, 3, 100]
REFUSAL = (ValueError, TypeError)


# Rewards and discounts are small multiples of powers of two, so every return is exact in float32. A goal is a serial
# number, which tells whose goal it was, and a place, which other steps reach too.
def reward_fn(achieved, desired, cost=0):
    return (achieved[:, 0] + 3 * desired[:, 0]) % 16 - cost


def terminated_fn(achieved, desired, cost=0):
    return (achieved[:, 1] == desired[:, 1]) & (cost != 3)


class World:
    """Picks a layout of fields, and makes up steps for it."""

    def __init__(self, random, needs_goals):
        pick, self.random = random.choice, random
        self.goals = pick(["nested", "nested", "flat", "flat with next"] + [None] * (0 if needs_goals else 3))
        self.ends = pick([jr.Ends(), jr.Ends(), jr.Ends("done", None), jr.Ends("over", "timeout")])
        self.reward_type = pick([np.float32, np.float64] + [np.int16] * (self.goals is None))
        self.has_discount = random.random() < 0.3
        self.end_chance = pick([0.02, 0.1, 0.1, 0.25])
        self.frame_shape, self.depth, self.axis = pick(STACKS)
        self.pixel_type = pick([np.uint8, np.uint8, np.float32])
        self.noise = pick([0, 0, 0.2, 1])
        self.frames = pick([None, "plain", "compressed"])
        self.serials = itertools.count()
        self.screens = {}

    def fields(self):
        fields = {"reward": jr.Field((), self.reward_type)}
        if self.frames:
            frames = jr.Frames(stack=self.depth, axis=self.axis, compress=self.frames == "compressed")
            fields["obs"] = {"pixels": frames} if self.goals == "nested" else frames
        return fields

    def unassignable(self):
        return {self.ends.terminated, self.ends.truncated} | ({"obs", "next_obs"} if self.frames else set())

    def frame(self, like=None):
        """Noise, or the frame `like` with a pixel changed, or with none."""
        if like is None:
            pixels = np.frombuffer(self.random.randbytes(math.prod(self.frame_shape)), np.uint8)
            return pixels.reshape(self.frame_shape).astype(self.pixel_type)
        frame = like.copy()
        if self.random.random() < 0.8:
            frame.flat[self.random.randrange(frame.size)] = self.random.randrange(256)
        return frame

    def screen(self, frames):
        if self.random.random() < self.noise:
            return [self.frame() for _ in range(self.depth)]
        if frames:
            return frames
        blank = np.zeros(self.frame_shape, self.pixel_type)
        first = self.frame(self.random.choice([blank, None]))
        return [self.random.choice([blank, first])] * (self.depth - 1) + [first]

    def goal(self):
        return np.array([next(self.serials), self.random.randrange(3)], np.float32)

    def step(self, env):
        random = self.random
        before = self.screen(self.screens.get(env))
        after = self.screens[env] = self.screen([*before[1:], self.frame(before[-1])])
        obs, next_obs = np.concatenate(before, self.axis), np.concatenate(after, self.axis)
        step = {
            "obs": obs,
            "next_obs": next_obs,
            "action": np.int64(next(self.serials)),
            "next_action": np.int64(next(self.serials)),
            "reward": self.reward_type(random.randint(-8, 16)),
            "cost": np.float32(random.randrange(4)),
            "state": (self.goal(), {"age": np.uint8(random.randint(1, 255))}),
        }
        for name in filter(None, (self.ends.terminated, self.ends.truncated)):
            step[name] = np.bool_(random.random() < self.end_chance)
            if step[name]:
                self.screens.pop(env, None)
        if self.has_discount:
            step["discount"] = np.float32(random.choice([0, 0.5, 0.5, 1, 1, 1]))
        if self.goals == "nested":
            for name in ("obs", "next_obs"):
                step[name] = {"pixels": step[name], "achieved_goal": self.goal(), "desired_goal": self.goal()}
        elif self.goals:
            step |= {name: self.goal() for name in ("achieved_goal", "next_achieved_goal", "desired_goal")}
            if self.goals == "flat with next":
                step["next_desired_goal"] = self.goal()
        return step

    def views(self, kinds, env_capacity):
        random, views = self.random, []
        if "NStep" in kinds:
            views.append(jr.NStep(random.randint(1, 4), gamma=random.choice([0.5, 0.75, 1])))
        if "Hindsight" in kinds and self.goals:
            options = {
                "terminated_fn": random.choice([None, terminated_fn]),
                "strategy": random.choice(["future", "future", "final", "episode"]),
                "ratio": random.choice([0, 0.5, 0.8, 0.8, 1, 1]),
                "reward_fields": random.choice([(), ("cost",)]),
            }
            views.append(jr.Hindsight(reward_fn, **options))
        if "Sequence" in kinds:
            length = random.randint(1, min(4, env_capacity))
            untouched = ["state", "action", "cost"]
            if "Hindsight" not in kinds or self.goals != "nested":
                untouched += ["obs"] if "NStep" in kinds else ["obs", "next_obs"]
            options = {
                "edges": random.choice(["skip", "pad", "cross"]),
                "stride": random.choice([1, 1, 2, 3, 5]),
                "burn_in": random.randint(0, min(3, env_capacity - length)),
                "first_only": tuple(name for name in untouched if random.random() < 0.25),
            }
            views.append(jr.Sequence(length, **options))
        random.shuffle(views)
        return views


class WrongValues(AssertionError):
    def __init__(self, message, count):
        super().__init__(message)
        self.count = count


def assert_same(got, expected, name="batch"):
    if isinstance(expected, dict):
        assert sorted(got) == sorted(expected), name
        for key in expected:
            assert_same(got[key], expected[key], f"{name}.{key}")
    elif isinstance(expected, tuple):
        assert (type(got), len(got)) == (tuple, len(expected)), name
        for i, part in enumerate(expected):
            assert_same(got[i], part, f"{name}[{i}]")
    else:
        got = np.asarray(got)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
        if count := np.count_nonzero(wrong := got != expected):
            at = np.unravel_index(np.argmax(wrong), got.shape)
            first = f"{name}{list(map(int, at))} is {got[at]}, not {expected[at]}"
            raise WrongValues(f"{first}; {count:,} of its {got.size:,} values differ", count)


def arrange(rows, shape, order=slice(None)):
    """The columns of these rows, with `shape` as their leading axes."""
    return map_nests(lambda column: column[order].reshape(shape + column.shape[1:]), stack(rows))


class Machine(RuleBasedStateMachine):
    """Hypothesis picks the calls. One seed picks their details, which is faster and spreads them more evenly.

    `buffer` gets every call. `twin` has its views in the opposite order, is never inspected or saved, and gets no bad
    calls. None of that may change what it samples.
    """

    note = staticmethod(hypothesis.note)

    def __init__(self, samplers, kinds, scratch=None):
        super().__init__()
        self.samplers, self.kinds = samplers, kinds
        self.folder = tempfile.TemporaryDirectory(dir=scratch)

    def teardown(self):
        self.folder.cleanup()

    @initialize(seed=st.integers(0, 2**32))
    def build(self, seed):
        random = self.random = Random(f"{seed} {self.samplers} {self.kinds}")
        self.world = World(random, needs_goals="Hindsight" in self.kinds)
        self.num_envs = random.choice([None, None, 1, 2, 3])
        self.read_chance = random.choice([0.15, 0.5, 0.9])
        self.start(seed, random.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17]))

    def start(self, seed, env_capacity, model=naive.Buffer, outputs=("numpy", "numpy", "torch"), **not_for_twin):
        random, self.envs, self.batches = self.random, range(self.num_envs or 1), []
        capacity = env_capacity * len(self.envs) - random.choice(self.envs)
        views = self.world.views(self.kinds, env_capacity)
        options = {"num_envs": self.num_envs, "sampler": random.choice(self.samplers), "ends": self.world.ends}
        self.model = model(capacity, views=views, **options)
        options |= {"fields": self.world.fields(), "seed": seed, "output": random.choice(outputs)}
        self.buffer = jr.ReplayBuffer(capacity, views=views, **options, **not_for_twin)
        self.twin = jr.ReplayBuffer(capacity, views=views[::-1], **options)
        self.note(f"{capacity=}, {views=}, {options}")
        if random.random() < 0.7:
            self.extend()

    def call(self, method, *args, **named):
        getattr(self.buffer, method)(*args, **named)
        getattr(self.twin, method)(*args, **named)

    def has_fields(self):
        return any(self.model.written)

    def some_envs(self):
        return self.random.sample(self.envs, self.random.randint(1, len(self.envs)))

    def some_ids(self, pool):
        shape = self.random.choice([(), (1,), (3,), (8,), (2, 3)])
        return np.array(self.random.choices(pool, k=math.prod(shape)), np.int64).reshape(shape)

    def any_ids(self):
        """Ids that are held, stale or -1, with repeats."""
        return self.some_ids([*self.model.held()] * 3 + self.model.issued()[::3] + [-1])

    def some_priorities(self, shape):
        return np.array(self.random.choices(PRIORITIES, k=math.prod(shape)), float).reshape(shape)

    def lead(self, envs):
        return () if self.num_envs is None else (len(envs),)

    def write(self, method, times, envs, /, **options):
        """Call `add` or `extend` with fresh steps for these envs. `times` is the shape of the time axis."""
        shape = times + self.lead(envs)
        owners = list(envs) * math.prod(times)
        kept = [options.get("where", [True] * len(self.envs))[env] for env in owners]
        steps = [self.world.step(env if keep else None) for env, keep in zip(owners, kept)]
        priorities = [None] * len(steps)
        if self.random.random() < 0.4:
            options["priority"] = self.some_priorities(self.random.choice([(), shape]))
            priorities = np.broadcast_to(options["priority"], shape).ravel().tolist()
        values = arrange(steps, shape)
        self.call(method, **values, **options)
        map_nests(lambda source: source.fill(0), values)  # the buffer must have its own copy
        for env, step, priority, keep in zip(owners, steps, priorities, kept):
            if keep:
                self.model.add(env, step, priority)

    @rule(count=st.integers(1, 4))
    def add(self, count):
        for _ in range(count):
            self.write("add", (), self.envs)

    @precondition(lambda self: self.num_envs)
    @rule()
    def add_where(self):
        self.write("add", (), self.envs, where=[self.random.random() < 0.6 for _ in self.envs])

    @precondition(lambda self: self.num_envs)
    @rule(method=st.sampled_from(["add", "extend"]))
    def write_to_some_envs(self, method):
        envs = self.some_envs()
        self.write(method, () if method == "add" else (self.random.randint(1, 5),), envs, envs=envs)

    @rule()
    def extend(self):
        most = self.random.choice([3, self.model.env_capacity + 1, 2 * self.model.env_capacity + 3])
        self.write("extend", (self.random.randint(1, most),), self.envs)

    @rule()
    def end_episode(self):
        envs = self.some_envs() if self.num_envs and self.random.random() < 0.7 else None
        if self.random.random() < 0.5:
            self.sample()  # so that the cut lands on a step that the sampler has already seen
        self.call("end_episode", envs)
        for env in envs or self.envs:
            self.model.end_episode(env)

    @rule()
    def update_priorities(self):
        ids = self.any_ids()
        errors = self.some_priorities(ids.shape).astype(self.random.choice([np.float32, np.float64]))
        errors *= self.random.choice([1, -1])
        self.call("update_priorities", ids, errors[..., None] if self.random.random() < 0.3 else errors)
        self.model.update_priorities(ids.ravel().tolist(), errors.ravel().tolist())

    @precondition(has_fields)
    @rule()
    def assign(self):
        ids = self.any_ids()
        steps = [self.world.step(None) for _ in range(ids.size)]
        names = self.random.sample(sorted(steps[0].keys() - self.world.unassignable()), 3)
        changes = [{name: step[name] for name in names} for step in steps]
        self.call("assign", ids, **arrange(changes, ids.shape))
        for id_, change in zip(ids.ravel().tolist(), changes):
            self.model.assign(id_, change)

    @rule()
    def change_views(self):
        kinds = self.kinds if self.random.random() < 0.75 else self.random.choice(VIEW_SETS)
        views = self.world.views(kinds, self.model.env_capacity)
        self.note(f"{views=}")
        self.buffer.views, self.twin.views, self.model.views = views, views[::-1], views

    # An empty buffer tests little, so it is cleared only once it has wrapped.
    @precondition(lambda self: any(steps and steps[0].in_env > 3 for steps in self.model.envs))
    @rule()
    def clear(self):
        self.call("clear")
        self.model.clear()
        if self.random.random() < 0.6:
            self.extend()

    @rule()
    def save_and_load(self):
        """The buffer that saved goes on as often as the loaded one, so both save again what has changed since."""
        self.buffer.save(self.folder.name)
        if self.random.random() < 0.5:
            options = {"mmap": self.random.random() < 0.3, "open_episodes": "continue"}
            options |= {"views": self.buffer.views} if self.model.view("Hindsight") else {}
            self.buffer = jr.load(self.folder.name, **options)

    @rule()
    def copy(self):
        if self.random.random() < 0.5:
            self.buffer = pickle.loads(pickle.dumps(self.buffer))
        else:
            self.buffer.load_state_dict(self.buffer.state_dict())

    @precondition(has_fields)
    @rule()
    def make_bad_calls(self):
        for name, call in self.random.sample(sorted(self.bad_calls().items()), 3):
            self.note(name)
            with pytest.raises(REFUSAL):
                call()

    def bad_calls(self):
        buffer, model, world = self.buffer, self.model, self.world
        lead, held = self.lead(self.envs), list(model.held())
        step = arrange([world.step(None) for _ in self.envs], lead)
        steps, other = stack([step] * 3), world.step(None)
        last_is_bad = np.ones((3, *lead))
        last_is_bad.flat[-1] = -0.5
        unissued = naive.step_id(0, model.written[0], len(self.envs))
        gone = self.random.choice([-1, *(id_ for id_ in model.issued() if id_ not in held)])
        sevens, flag = [7.0] * len(held), world.ends.terminated

        def set_views(*views):
            buffer.views = views

        calls = {
            "an unknown field": lambda: buffer.add(step, rewrad=step["reward"]),
            "a missing field": lambda: buffer.add({name: step[name] for name in step if name != "cost"}),
            "a wrong shape": lambda: buffer.add(step | {"cost": np.ones((*lead, 5))}),
            "a fraction in an integer field": lambda: buffer.add(step | {"action": np.full(lead, 0.5)}),
            "a bad last row": lambda: buffer.extend(steps | {"action": last_is_bad}),
            "a negative priority": lambda: buffer.add(step, priority=-1),
            "a negative last priority": lambda: buffer.extend(steps, priority=last_is_bad),
            "a mask as envs": lambda: buffer.add(step, envs=[True] * len(self.envs)),
            "an env that isn't there": lambda: buffer.end_episode([0, len(self.envs)]),
            "a NaN error": lambda: buffer.update_priorities([gone, *held], [*sevens, math.nan]),
            "too few errors": lambda: buffer.update_priorities([*held, gone, gone, gone], [*sevens, 7, 7]),
            "an id never issued": lambda: buffer.update_priorities([gone, *held, unissued], [*sevens, 7, 7]),
            "getting a step that is gone": lambda: buffer.get([*held, gone]),
            "assigning a flag": lambda: buffer.assign((held or [gone])[0], {"cost": 9, flag: True}),
            "a negative beta": lambda: buffer.sample(1, beta=-1),
            "a window longer than a ring": lambda: set_views(jr.Sequence(model.env_capacity, edges="pad", burn_in=1)),
            "first_only of a rewritten field": lambda: set_views(
                jr.Sequence(1, edges="pad", first_only=("next_obs",)), jr.NStep(2, gamma=0.5)
            ),
        }
        if held:
            calls["assigning a bad value"] = lambda: buffer.assign(held[0], cost=9, action=0.5)
        if world.frames:
            calls["assigning frames"] = lambda: buffer.assign((held or [gone])[0], cost=9, obs=other["obs"])
        if not world.goals:
            calls["hindsight with no goals"] = lambda: set_views(jr.Hindsight(reward_fn, terminated_fn=None))
        return calls

    @invariant()
    def read_now_and_then(self):
        """Reading makes the sampler catch up, so it must not follow every write. As a rule it would be too rare."""
        if self.random.random() < self.read_chance / 2:
            self.inspect()
        if self.random.random() < self.read_chance:
            self.sample()
        if self.random.random() < self.read_chance / 5:
            self.update_priorities()

    @rule()
    def sample(self):
        random, model = self.random, self.model
        able = len(model.drawable())
        n = random.choice([1, 2, 2, 3, 5, max(able, 1), able + 1]) if random.random() < 0.95 else 500
        size = (random.randint(1, 3), n) if random.random() < 0.25 else n
        self.check_sample(size, random.choice([None, None, 0, 0.3, 1]))

    def check_sample(self, size, beta):
        self.note(f"sample({size}, {beta=})")
        if not self.model.can_sample(size):
            with pytest.raises(ValueError, match=r"\w"):
                self.buffer.sample(size, beta)
            return

        batch, again = self.buffer.sample(size, beta), self.twin.sample(size, beta)
        expected = self.accept(batch, size, beta)
        assert_same((again.ids, again.weights, again), expected, "twin")
        self.hold(batch, expected[2])

    def hold(self, batch, columns):
        self.batches = [*self.batches[-2:], (batch, columns)]

    def accept(self, batch, size, beta):
        """Check a batch that was just drawn. Returns its ids, its weights, and the model's columns for it."""
        model, n = self.model, size[-1] if isinstance(size, tuple) else size
        ids, weights = np.asarray(batch.ids), np.asarray(batch.weights)
        assert (ids.dtype, ids.shape[:-1]) == (np.int64, () if size == n else size[:1])
        assert (weights.dtype, weights.shape) == (np.float32, ids.shape)
        for some_ids, some_weights in zip(np.atleast_2d(ids).tolist(), np.atleast_2d(weights)):
            model.accept_draw(some_ids, n)
            assert np.allclose(some_weights, model.weights(some_ids, beta), rtol=1e-5, atol=0)
        expected = self.expected_columns(batch.numpy())
        assert_same(batch, expected)
        return ids.copy(), weights.copy(), expected

    def expected_columns(self, batch):
        ids, held = batch.ids.ravel().tolist(), self.model.held()
        goals = self.accept_goals(batch) if self.model.view("Hindsight") else [()] * len(ids)
        distinct = {draw: i for i, draw in enumerate(dict.fromkeys(zip(ids, goals)))}
        rows = [
            self.model.row(held[id_], {episode: np.float32(goal) for episode, goal in pairs}) for id_, pairs in distinct
        ]
        return arrange(rows, batch.ids.shape, [distinct[draw] for draw in zip(ids, goals)])

    def accept_goals(self, batch):
        """Check the new goals that the batch shows, and return each row's pairs of an episode and its goal."""
        model, ids = self.model, batch.ids.ravel().tolist()
        relabelled, ratio = batch.relabelled.ravel(), model.view("Hindsight").ratio
        assert abs(relabelled.sum() - ratio * len(ids)) <= 8 * math.sqrt(len(ids) * ratio * (1 - ratio))
        shown = model.desired(batch).reshape(len(ids), -1, 2).tolist()
        choices = {id_: model.goal_choices(model.held()[id_]) for id_ in set(ids)}
        rows, drawn = [], defaultdict(list)
        for id_, is_relabelled, goals in zip(ids, relabelled, shown):
            pairs = [(episode, tuple(goals[at])) for episode, (at, _) in choices[id_].items() if is_relabelled]
            for episode, goal in pairs:
                drawn[id_, episode].append(goal)
            rows.append(tuple(pairs))
        for (id_, episode), goals in drawn.items():
            allowed = [tuple(goal.tolist()) for goal in choices[id_][episode][1]]
            assert set(goals) <= set(allowed)
            assert set(goals) == set(allowed) or len(goals) < 25 * len(allowed)
        return rows

    @rule()
    def inspect(self):
        buffer, model = self.buffer, self.model
        held, masses = model.held(), model.masses()
        checks = [self.check_ids, self.check_episodes, self.check_stats]
        for check in self.random.sample(checks, 3):  # each must be right as the first read after a write
            check()
        ids = [*model.issued(), -1]
        assert np.allclose(buffer.masses(ids), [masses.get(id_, 0) for id_ in ids], rtol=1e-9, atol=0)
        if held:
            ids = self.random.choice([np.array(list(held)), self.some_ids(list(held))])
            assert_same(buffer.get(ids), arrange([held[id_].values for id_ in ids.ravel().tolist()], ids.shape))
        if self.batches:
            assert_same(*self.batches[0], "an earlier batch")

    def check_ids(self):
        ids = [[step.id for step in steps] for steps in self.model.envs]
        assert self.buffer.ids().tolist() == list(self.model.held())
        assert len(self.buffer) == len(self.model.held())
        if len(set(map(len, ids))) == 1:
            assert self.buffer.ids(grid=True).T.tolist() == ids
        else:
            with pytest.raises(ValueError, match="grid"):
                self.buffer.ids(grid=True)

    def check_episodes(self):
        table, episodes = self.buffer.episodes(), self.model.episodes()
        assert [dict(zip(table.dtype.names, row)) for row in table.tolist()] == self.model.episode_table()
        if episodes:
            i = self.random.randrange(len(episodes))
            batch = self.buffer.episode(i)
            assert batch.ids.tolist() == [step.id for step in episodes[i]]
            assert_same(batch, stack([step.values for step in episodes[i]]))

    def check_stats(self):
        stats, expected = self.buffer.stats(), self.model.stats()
        assert {name: stats[name] for name in expected} == expected
        assert list(self.buffer.views) == self.model.views
        if isinstance(self.model.sampler, jr.Prioritized):
            assert stats["total_mass"] == pytest.approx(sum(self.model.masses().values()))
        if isinstance(self.model.sampler, jr.Epochs):
            assert stats["passes"] in {possible.number for possible in self.model.passes}


@pytest.mark.filterwarnings("ignore:.*overlap:UserWarning")
@pytest.mark.parametrize("kinds", VIEW_SETS, ids=lambda kinds: "+".join(kinds) or "no_views")
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_buffer_agrees_with_a_naive_one(sampler, kinds):
    settings = hypothesis.settings(max_examples=RUNS, stateful_step_count=CALLS)
    hypothesis.stateful.run_state_machine_as_test(
        hypothesis.seed(f"{sampler} {kinds}")(lambda: Machine(SAMPLERS[sampler], kinds)), settings=settings
    )
