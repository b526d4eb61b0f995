"""The calls that choose what is drawn and what is kept, and further readers."""

import pickle

import pytest
from hypothesis.stateful import invariant, precondition, rule

import jitreplay as jr
from tests.buffer.model.bad_calls import bad_buffer_calls, bad_reading_calls
from tests.buffer.model.learner import Learner
from tests.buffer.model.machine import Machine
from tests.buffer.model.options import ALL_SAMPLERS, POOL_SAMPLERS, VIEW_SETS, some_expire
from tests.buffer.model.world import World

MOST_READERS = 4


class ChoosingMachine(Machine):
    """Further readers are read by turns with the buffer, until a load or a resize closes them.

    The ids in a pool are learnt from the twin, so that the buffer itself may go unread for many writes.
    """

    def __init__(self, samplers, kinds=(), scratch=None, pools=(None,)):
        super().__init__(samplers, kinds, scratch)
        self.pools, self.readers = pools, []
        self.is_shared = self.has_lent = self.has_sent = False  # a handle was made, and one was pickled

    def teardown(self):
        self.close_readers()
        if hasattr(self, "buffer"):
            self.buffer.close()
        super().teardown()

    def set_up(self, seed):
        random = self.random
        self.kinds = random.choice([(), ("Sequence",), *VIEW_SETS])
        self.world = World(random, needs_goals="Hindsight" in self.kinds)
        self.world.maybe_add_varying_fields()
        self.choose_options()
        if self.keep != jr.Best("reward"):
            self.world.maybe_add_agents()
        self.tracks, self.is_shared = random.random() < 0.5, random.random() < 0.25
        storage = jr.Shared(self.folder.name) if self.is_shared else jr.Heap()
        self.start(seed, random.choice([1, 2, 3, 5, 8, 8, 12, 17]), storage=storage)

    def choose_options(self):
        self.keep, self.expire = self.random.choice(self.pools), self.some_expire()
        self.world.add_fields_to_choose_by()
        if self.keep:
            self.world.frames = None

    def some_expire(self):
        return some_expire(self.random, self.random.random() < 0.45, self.random.random() < 0.45)

    def some_views(self, kinds, env_capacity):
        if self.keep:
            return [jr.NStep(1, self.random.choice([0.5, 1]))] * ("NStep" in kinds)
        return super().some_views(kinds, env_capacity)

    def some_learner(self):
        if self.readers and self.random.random() < 0.6:
            number = self.random.randrange(len(self.readers))
            self.note(f"on reader {number}:")
            return self.readers[number]
        return self.own

    # The plain machine's calls

    def write(self, method, times, envs, /, **options):
        self.note(f"{method} of {times} to {list(envs)}, {options}")
        super().write(method, times, envs, **options)

    def follow_write(self, offers):
        if not self.keep:
            super().follow_write(offers)
        elif offers:
            ids = self.twin.ids()
            actions = dict(zip(ids.tolist(), self.twin.get(ids).action.tolist()))
            assert len(actions) == len(ids)
            self.store.accept_write([(values, priority) for _, values, priority in offers], actions)

    def names_to_assign(self, names):
        names = [name for name in names if name != getattr(self.keep, "per", None)]
        decisive = [name for name in ("born", getattr(self.keep, "field", None)) if name in names]
        return sorted({*self.random.sample(names, 2), *(name for name in decisive if self.random.random() < 0.6)})

    def assign_to(self, ids, values):
        """A further reader judges a step by the version that it finds there, so it must look before that rises."""
        for learner in self.readers:
            if learner.model.version_field in values and any(s.is_stale for s in learner.model.standings.values()):
                learner.real.stats()
        super().assign_to(ids, values)

    def replace_buffer(self, buffer):
        self.close_readers()
        self.buffer.close()
        self.buffer = buffer
        self.is_shared = self.has_lent = self.has_sent = False

    def load_state_dict(self):
        if self.readers:
            with pytest.raises(ValueError, match="reader"):
                super().load_state_dict()
        elif not self.has_lent:
            super().load_state_dict()

    def some_bad_calls(self):
        calls = bad_reading_calls(self.some_learner()) | bad_buffer_calls(self)
        self.has_lent = True  # a refused reader() may count
        return super().some_bad_calls()[:1] + self.random.sample(sorted(calls.items()), 5)

    def check_reads(self, learner):
        learner.inspect(
            learner.check_get_of_fields, learner.check_get_with_views, learner.check_newest, learner.check_moments
        )

    # Gates

    @rule()
    def exclude(self):
        learner = self.some_learner()
        ids = learner.any_ids()
        self.note(f"exclude({ids.tolist()})")
        self.call(learner, "exclude", ids)
        learner.model.set_excluded(ids.ravel().tolist(), True)

    @rule()
    def include(self):
        learner = self.some_learner()
        excluded = [id_ for id_, standing in learner.model.standings.items() if standing.is_excluded]
        ids = learner.some_ids(excluded) if excluded and self.random.random() < 0.7 else learner.any_ids()
        self.note(f"include({ids.tolist()})")
        self.call(learner, "include", ids)
        learner.model.set_excluded(ids.ravel().tolist(), False)

    @precondition(lambda self: any(reader.version_field for reader in self.store.readers))
    @rule()
    def advance(self):
        self.world.version += self.random.choice([0, 1, 1, 2])
        for learner in (self.own, *self.readers):
            if learner.model.version_field and self.random.random() < 0.8:
                version = self.world.version - self.random.choice([0, 0, 0, 0.5, 1])
                version = version if learner.model.version is None else max(version, learner.model.version)
                self.note(f"advance({version}) on {learner.real.sampler}")
                self.call(learner, "advance", version)
                learner.model.advance(version)

    def set_beta(self):
        learner, beta = self.some_learner(), self.random.choice([0, 0.25, 1])
        if hasattr(learner.model.sampler, "beta"):
            self.note(f"{beta=}")
            learner.real.beta = learner.model.beta = beta
            if learner.twin is not None:
                learner.twin.beta = beta

    @invariant()
    def choose_now_and_then(self):
        """Hypothesis leaves many rules out of a run, and these matter only together."""
        chances = {self.exclude: 0.06, self.include: 0.06, self.advance: 0.1, self.set_beta: 0.02}
        chances |= {self.split: 0.08, self.new_reader: 0.04} if self.has_fields() and not self.readers else {}
        chances |= {self.sample: 0.7} if self.readers or self.model.blocks else {}
        chances |= {lambda: self.add(count=2): 0.4} if not self.model.drawable() else {}
        for move, chance in chances.items():
            if self.random.random() < chance:
                move()

    # Further readers

    def adopt(self, reader, model, tracks):
        self.has_lent = True
        if self.is_shared and self.random.random() < 0.5:
            self.note("pickled")
            self.has_sent = True
            with reader as first:
                reader = pickle.loads(pickle.dumps(first))
        self.readers.append(Learner(reader, model, self.random, tracks))

    def close_readers(self, keep=0):
        while len(self.readers) > keep:
            learner = self.readers.pop(0)
            learner.real.close()
            learner.model.close()

    @precondition(Machine.has_fields)
    @rule()
    def new_reader(self):
        random, options = self.random, {}
        if self.model.blocks or random.random() < 0.6:
            families = POOL_SAMPLERS if self.keep else ALL_SAMPLERS
            options["sampler"] = random.choice(families[random.choice(sorted(families.keys() - {"fifo_blocking"}))])
        if random.random() < 0.4:
            options["views"] = self.some_views(random.choice(VIEW_SETS), self.store.env_capacity)
        if random.random() < 0.4:
            options["expire"] = self.some_expire()
        self.note(f"reader({options})")
        reader = self.buffer.reader(seed=random.getrandbits(32), **options)
        self.adopt(reader, self.model.new_reader(**options), self.tracks)
        self.close_readers(keep=MOST_READERS)

    @precondition(lambda self: self.has_fields() and not self.keep)
    @rule()
    def split(self):
        learner = self.some_learner()
        fraction, seed = self.random.choice([0.01, 0.25, 0.5, 0.5, 0.7, 0.99]), self.random.getrandbits(32)
        self.note(f"split({fraction}, {seed=})")
        if self.keep or learner.model.blocks or len(learner.model.episodes()) < 2:
            with pytest.raises(ValueError, match=r"\w"):
                learner.real.split(fraction, seed=seed)
            return
        halves, again = (learner.real.split(fraction, seed=seed) for _ in range(2))
        with again[0], again[1]:  # so that the halves that stay are still unread
            models = learner.model.accept_split(fraction, again[1].ids().tolist())
        for half, model in zip(halves, models):
            self.adopt(half, model, learner.tracks)
        self.close_readers(keep=MOST_READERS)

    # Other options for the same steps

    @precondition(lambda self: not self.keep)
    @rule()
    def resize(self):
        """The twin is resized in place, and the buffer either so or by a load."""
        now = self.store.env_capacity
        env_capacity = self.random.choice([now // 2, now - 1, now + 1, min(2 * now, 24)])
        if env_capacity == now or env_capacity <= sum(self.model.reach()):
            return
        capacity = env_capacity * len(self.envs) - self.random.choice(self.envs)
        self.note(f"resize({capacity})")
        self.close_readers()
        if self.has_sent or self.random.random() < 0.3:
            self.replace_buffer(self.reloaded(self.buffer, capacity=capacity))
        else:
            self.buffer.resize(capacity)
            self.has_lent = False
        self.twin.resize(capacity)
        self.model.resize(capacity)

    @precondition(lambda self: self.model.expire)
    @rule()
    def change_expire(self):
        model = self.model
        expire = some_expire(self.random, model.most_uses, model.version_field) if self.random.random() < 0.85 else None
        self.note(f"loading with {expire=}")
        self.replace_buffer(self.reloaded(self.buffer, expire=expire))
        with self.twin as twin:
            self.twin = self.reloaded(twin, expire=expire)
        model.expire = expire
        model.expire_steps()

    def reloaded(self, buffer, **overrides):
        buffer.save(self.checkpoint, progress=False)
        return jr.load(self.checkpoint, open_episodes="continue", progress=False, **self.code(), **overrides)
