"""The calls of a buffer of rings in which every held step may be drawn."""

import math
import pickle
import tempfile
from pathlib import Path
from random import Random

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jitreplay as jr
from tests import naive
from tests.buffer.model.bad_calls import plain_bad_calls
from tests.buffer.model.comparing import arrange, assert_same
from tests.buffer.model.learner import Learner
from tests.buffer.model.options import VIEW_SETS
from tests.buffer.model.varying import as_given
from tests.buffer.model.world import World
from tests.naive import map_nests


def wipe(source):
    if isinstance(source, list):
        for item in source:
            wipe(item)
    elif isinstance(source, jr.RaggedArray):
        source.values.fill(0)
    elif isinstance(source, np.ndarray):
        source.fill(0)


class Machine(RuleBasedStateMachine):
    """Hypothesis picks the calls. One seed picks their details, which is faster and spreads them more evenly.

    `buffer` gets every call. `twin` has its views in the opposite order, is never inspected or saved, and gets no bad
    calls. None of that may change what it samples.
    """

    note = staticmethod(hypothesis.note)
    keep = expire = None
    tracks = False

    def __init__(self, samplers, kinds, scratch=None):
        super().__init__()
        self.samplers, self.kinds = samplers, kinds
        self.folder = tempfile.TemporaryDirectory(dir=scratch)
        self.checkpoint = Path(self.folder.name, "checkpoint")

    def teardown(self):
        self.folder.cleanup()

    @initialize(seed=st.integers(0, 2**32))
    def build(self, seed):
        self.random = Random(f"{seed} {self.samplers} {self.kinds}")
        self.num_envs = self.random.choice([None, None, 1, 2, 3])
        self.read_chance = self.random.choice([0.15, 0.5, 0.9])
        self.set_up(seed)

    def set_up(self, seed):
        self.world = World(self.random, needs_goals="Hindsight" in self.kinds)
        self.world.maybe_add_agents()
        self.world.maybe_add_varying_fields()
        self.start(seed, self.random.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17]))

    def start(self, seed, env_capacity, outputs=("numpy", "numpy", "torch"), **not_for_twin):
        random, self.envs, self.batches = self.random, range(self.num_envs or 1), []
        capacity = env_capacity * len(self.envs) - random.choice(self.envs)
        views, sampler = self.some_views(self.kinds, env_capacity), random.choice(self.samplers)
        shape = capacity, self.num_envs, self.world.ends
        self.store = naive.Pool(*shape, self.keep) if self.keep else naive.Rings(*shape)
        self.model = naive.Reader(self.store, sampler, views, self.expire)
        options = {"num_envs": self.num_envs, "sampler": sampler, "ends": self.world.ends, "seed": seed}
        options |= {"fields": self.world.fields(), "output": random.choice(outputs)}
        options |= {name: value for name, value in (("keep", self.keep), ("expire", self.expire)) if value}
        self.buffer = jr.ReplayBuffer(capacity, views=views, track_coverage=self.tracks, **options, **not_for_twin)
        self.twin = jr.ReplayBuffer(capacity, views=views[::-1], **options)
        self.note(f"{capacity=}, {views=}, {options}, {not_for_twin}")
        if random.random() < 0.7:
            self.extend()

    @property
    def own(self):
        return Learner(self.buffer, self.model, self.random, self.tracks, self.twin)

    def some_learner(self):
        return self.own

    def call(self, learner, method, /, *args, **named):
        learner.call(method, *args, **named)

    def has_fields(self):
        return self.store.added > 0

    def some_envs(self):
        return self.random.sample(self.envs, self.random.randint(1, len(self.envs)))

    def some_views(self, kinds, env_capacity):
        return self.world.views(kinds, env_capacity)

    def lead(self, envs):
        return () if self.num_envs is None else (len(envs),)

    # Writes

    def write(self, method, times, envs, /, **options):
        """Call `add` or `extend` with fresh steps for these envs. `times` is the shape of the time axis."""
        shape = times + self.lead(envs)
        owners = list(envs) * math.prod(times)
        kept = [options.get("where", [True] * len(self.envs))[env] for env in owners]
        steps = [self.world.step(env if keep else None) for env, keep in zip(owners, kept)]
        priorities = [None] * len(steps)
        if self.random.random() < 0.4:
            options["priority"] = self.own.some_priorities(self.random.choice([(), shape]))
            priorities = np.broadcast_to(options["priority"], shape).ravel().tolist()
        values = self.given(arrange(steps, shape))
        offers = [(env, step, priority) for env, step, priority, keep in zip(owners, steps, priorities, kept) if keep]
        if self.try_to_write({env for env, _, _ in offers}, math.prod(times), method, values | options):
            map_nests(wipe, values)  # the buffer must have its own copy
            self.follow_write(offers)

    def given(self, columns):
        return as_given(columns, self.random.choice(["arrays", "lists", "packed"]))

    def try_to_write(self, envs, count, method, arguments):
        """Only a queue that blocks may refuse."""
        due, may_hold_back = self.model.write_error(envs, count), self.model.may_hold_back(envs, count)
        refusals = (jr.RateLimitError, ValueError) if may_hold_back else due or ()
        try:
            self.call(self.own, method, **arguments)
        except refusals:
            return False
        assert due is None
        return True

    def follow_write(self, offers):
        for offer in offers:
            self.store.add(*offer)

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
        most = self.random.choice([3, self.store.env_capacity + 1, 2 * self.store.env_capacity + 3])
        self.write("extend", (self.random.randint(1, most),), self.envs)

    @rule()
    def end_episode(self):
        envs = self.some_envs() if self.num_envs and self.random.random() < 0.7 else None
        if self.random.random() < 0.5:
            self.sample()  # so that the cut lands on a step that the sampler has already seen
        self.call(self.own, "end_episode", envs)
        for env in envs or self.envs:
            self.store.end_episode(env)

    @precondition(has_fields)
    @rule()
    def assign(self):
        ids, varying = self.own.any_ids(), self.world.varying_names
        steps = [self.world.step(None) for _ in range(ids.size)]
        names = self.names_to_assign(sorted(steps[0].keys() - self.world.unassignable() - {*varying}))
        for_all = {name: steps[0][name] for name in names if self.random.random() < 0.3}
        changes = [{name: step[name] for name in names} | for_all for step in steps]
        for name in self.random.sample(varying, min(len(varying), 2)):
            held = self.store.held()
            for id_, step, change in zip(ids.ravel().tolist(), steps, changes):
                change[name] = self.world.speaker.others_like((held[id_].values if id_ in held else step)[name])
        self.note(f"assign({ids.tolist()}, {list(changes[0])}, for all: {list(for_all)})")
        self.assign_to(ids, self.given(arrange(changes, ids.shape)) | for_all)
        self.store.assign(ids.ravel().tolist(), changes)

    def assign_to(self, ids, values):
        self.call(self.own, "assign", ids, **values)

    def names_to_assign(self, names):
        return self.random.sample(names, 3)

    # An empty buffer tests little, so it is cleared only once it has wrapped.
    @precondition(lambda self: self.store.has_wrapped())
    @rule()
    def clear(self):
        self.call(self.own, "clear")
        self.model.clear()
        if self.random.random() < 0.6:
            self.extend()

    # A reader's state

    @rule()
    def update_priorities(self):
        learner = self.some_learner()
        ids = learner.any_ids()
        errors = learner.some_priorities(ids.shape).astype(self.random.choice([np.float32, np.float64]))
        errors *= self.random.choice([1, -1])
        self.note(f"update_priorities({ids.tolist()}, {errors.tolist()})")
        self.call(learner, "update_priorities", ids, errors[..., None] if self.random.random() < 0.3 else errors)
        learner.model.update_priorities(ids.ravel().tolist(), errors.ravel().tolist())

    @rule()
    def change_views(self):
        learner, kinds = self.some_learner(), self.kinds if self.random.random() < 0.75 else None
        views = self.some_views(self.random.choice(VIEW_SETS) if kinds is None else kinds, self.store.env_capacity)
        self.note(f"{views=}")
        learner.real.views = learner.model.views = views
        if learner.twin is not None:
            learner.twin.views = views[::-1]

    # Copies

    def code(self):
        """What a load must be given, since no checkpoint holds it."""
        code = {"views": self.model.views} if self.model.view("Hindsight") or self.model.view("CustomView") else {}
        return code | ({"sampler": self.model.sampler} if isinstance(self.model.sampler, jr.CustomSampler) else {})

    def replace_buffer(self, buffer):
        self.buffer = buffer

    @rule()
    def save_and_load(self):
        """The buffer that saved goes on as often as the loaded one, so both save again what has changed since."""
        self.buffer.save(self.checkpoint)
        if self.random.random() < 0.5:
            mmap = self.random.random() < 0.3
            self.note(f"loading with {mmap=}")
            self.replace_buffer(jr.load(self.checkpoint, mmap=mmap, open_episodes="continue", **self.code()))

    @rule()
    def copy(self):
        if self.random.random() < 0.5:
            self.replace_buffer(pickle.loads(pickle.dumps(self.buffer)))
        else:
            self.load_state_dict()

    def load_state_dict(self):
        self.buffer.load_state_dict(self.buffer.state_dict())

    # Bad calls

    def some_bad_calls(self):
        return self.random.sample(sorted(plain_bad_calls(self).items()), 3)

    @precondition(has_fields)
    @rule()
    def make_bad_calls(self):
        refusals = (ValueError, TypeError) + (jr.RateLimitError,) * self.model.blocks  # an add may wait first
        for name, call in self.some_bad_calls():
            self.note(name)
            with pytest.raises(refusals):
                call()

    # Reads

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
        learner = self.some_learner()
        self.check_sample(learner, learner.some_size(), self.random.choice([None, None, 0, 0.3, 1]))

    def check_sample(self, learner, size, beta):
        self.note(f"sample({size}, {beta=})")
        if (batch := learner.draw(size, beta)) is None:
            return
        expected = self.accept(learner, batch, size, beta)
        if learner.twin is not None:
            again = learner.twin.sample(size, beta)
            assert_same((again.ids, again.weights, again), expected, "twin")
        self.hold(batch, expected[2])

    def accept(self, learner, batch, size, beta):
        return learner.accept(batch, size, beta)

    def hold(self, batch, columns):
        self.batches = [*self.batches[-2:], (batch, columns)]

    @rule()
    def inspect(self):
        self.check_reads(self.some_learner())
        if self.batches:
            assert_same(*self.batches[0], "an earlier batch")

    def check_reads(self, learner):
        learner.inspect()
