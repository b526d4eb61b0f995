"""What may be drawn, by a buffer's own reader or by a further one."""

import math
from collections import Counter

import jitreplay as jr
from tests.naive.gates import Gates, Standing
from tests.naive.passes import Pass, after_batch


class Reader(Gates):
    def __init__(self, store, sampler, views, expire=None, sides=()):
        super().__init__(store, views, sides, expire)
        self.sampler, self.beta = sampler, None
        self.new_mass = 1.0
        self.passes = {Pass()}
        self.next_env = 0  # whose turn it is under Fifo
        self.sampled = self.stale_updates = 0
        self.ever_shown = self.shown = self.ages = 0
        store.readers.append(self)
        for step in store.held().values():
            self.admit(step)

    def admit(self, step):
        if self.owns(step):
            is_kept = isinstance(self.store.readers[0].sampler, jr.Prioritized | jr.Ranked | jr.CustomSampler)
            self.standings[step.id] = Standing(step.priority if is_kept else None, self.new_mass)
            self.expire_step(step)

    def new_reader(self, sides=(), **overrides):
        options = {"sampler": self.sampler, "views": self.views, "expire": self.expire} | overrides
        new = Reader(self.store, sides=self.sides + sides, **options)
        new.beta = None if "sampler" in overrides else self.beta
        is_same_limit = self.version_field and new.version_field and self.expire.lag == new.expire.lag
        for id_, standing in new.standings.items():
            standing.is_excluded = self.standings[id_].is_excluded
            standing.is_stale = self.standings[id_].is_stale and bool(is_same_limit)
        new.advance(self.version)
        return new

    def accept_split(self, fraction, held_out_ids):
        """Check the ids that the second half got, and return both halves."""
        episodes = self.episodes()
        chosen = [steps for steps in episodes if steps[0].id in held_out_ids]
        assert [step.id for steps in chosen for step in steps] == held_out_ids
        assert len(chosen) == min(max(round(fraction * len(episodes)), 1), len(episodes) - 1)
        held_out = frozenset(steps[0].episode for steps in chosen)
        return [self.new_reader(sides=((held_out, is_held_out),)) for is_held_out in (False, True)]

    def close(self):
        self.store.readers.remove(self)

    def update_priorities(self, ids, errors):
        held = self.store.held()
        for id_, error in zip(ids, errors):
            if id_ in self.standings:
                self.standings[id_].priority = abs(error)
            elif id_ != -1 and id_ not in held:
                self.stale_updates += 1
        self.note_largest_mass()

    def clear(self):
        self.store.clear()
        self.new_mass = 1.0

    def resize(self, capacity):
        self.store.resize(capacity)
        self.passes = {Pass(old.number) for old in self.passes}
        self.note_largest_mass()

    # Figures

    def stats(self):
        standings = self.standings.values()
        stats = {
            "size": len(standings),
            "capacity": self.store.capacity,
            "sampled": self.sampled,
            "stale_updates": self.stale_updates,
            "servable": len(self.servable()),
            "unservable_steps": self.unservable_steps(),
            "excluded": sum(standing.is_excluded for standing in standings),
            "expired": sum(standing.is_expired for standing in standings),
        }
        if not self.sides:
            stats["added"] = self.store.added
        return stats | {"version": self.version} if self.version_field else stats

    def sample_counts(self, ids):
        return [self.standings[id_].shown if id_ in self.standings else 0 for id_ in ids]

    def coverage(self):
        counts, added = self.sample_counts(self.standings), self.store.added
        gone, gone_shown = added - len(counts), self.ever_shown - sum(map(bool, counts))
        ratios = {
            "never_sampled": (counts.count(0), len(counts)),
            "evicted_unseen": (gone - gone_shown, gone),
            "replay_ratio": (self.shown, added),
            "effective_sample_size": (sum(counts) ** 2, sum(count**2 for count in counts)),
        }
        if hasattr(self.store, "age"):
            ratios["mean_sample_age"] = self.ages, self.shown
        return {name: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()}

    # Masses

    def masses(self):
        """The mass of each servable step, by id."""
        steps = self.servable()
        if isinstance(self.sampler, jr.Prioritized):
            return {step.id: self.prioritized_mass(self.standings[step.id]) for step in steps}
        if isinstance(self.sampler, jr.Ranked):
            steps.sort(key=lambda step: (self.priority(step, math.inf), step.id), reverse=True)
            return {step.id: rank**-self.sampler.alpha for rank, step in enumerate(steps, 1)}
        if isinstance(self.sampler, jr.CustomSampler):
            ages = sorted(map(self.store.age, steps))
            return {
                step.id: self.sampler.mass(self.priority(step, 1.0), self.store.age(step), ages[len(ages) // 2])
                for step in steps
            }
        if getattr(self.sampler, "over", None) == "episodes":
            lengths = Counter(step.episode for step in steps)
            return {step.id: 1 / lengths[step.episode] for step in steps}
        return {step.id: 1.0 for step in steps}

    def priority(self, step, default):
        priority = self.standings[step.id].priority
        return default if priority is None else priority

    def prioritized_mass(self, standing):
        if standing.priority is None:
            return standing.first_mass
        base = max(standing.priority + self.sampler.eps, self.sampler.floor)
        return base**self.sampler.alpha if base else 0.0

    def note_largest_mass(self):
        if isinstance(self.sampler, jr.Prioritized):
            self.new_mass = max(self.masses().values(), default=0) or 1.0

    def drawable(self):
        return {id_ for id_, mass in self.masses().items() if mass > 0}

    def weights(self, ids, masses, beta):
        if not isinstance(self.sampler, jr.Prioritized | jr.Ranked | jr.CustomSampler):
            return [1.0] * len(ids)
        beta = next(each for each in (beta, self.beta, self.sampler.beta) if each is not None)
        total = sum(masses.values())
        raw = {id_: (len(masses) * mass / total) ** -beta for id_, mass in masses.items() if mass > 0}
        among = raw if getattr(self.sampler, "normalize", "batch") == "buffer" else ids
        largest = max(raw[id_] for id_ in among)
        return [raw[id_] / largest for id_ in ids]

    # What is refused

    @property
    def is_queue(self):
        return isinstance(self.sampler, jr.Fifo)

    @property
    def blocks(self):
        return self.is_queue and self.sampler.block

    @property
    def is_distinct(self):
        return isinstance(self.sampler, jr.Epochs) or not getattr(self.sampler, "replace", True)

    def write_error(self, envs, count):
        """What adding `count` steps to each of these envs must raise, if anything. No call here waits."""
        if not self.blocks:
            return None
        if count > self.store.env_capacity:
            return ValueError
        is_lossy = any(self.is_servable(step) for env in envs for step in self.store.overwritten(env, count))
        return jr.RateLimitError if is_lossy else None

    def may_hold_back(self, envs, count):
        """Whether the write would overwrite the burn-in of a window that is due, or a part of one yet to be whole."""
        if not (self.blocks and (self.view("Sequence") or self.view("Offsets"))):
            return False
        back, ahead = self.reach()
        for env in envs:
            steps = self.store.envs[env]
            due = [i for i, step in enumerate(steps) if self.is_servable(step)]
            first_needed = max(min([*due, len(steps) - ahead]) - back, 0)
            if len(steps) + count - self.store.env_capacity > first_needed:
                return True
        return False

    def sample_error(self, size):
        """What the sample must raise, if anything."""
        k, n = size if isinstance(size, tuple) else (1, size)
        drawable = self.drawable()
        if self.is_queue and k * n > len(drawable):
            return jr.RateLimitError if self.blocks and k * n <= self.store.capacity else ValueError
        if isinstance(self.sampler, jr.Epochs) and not self.sampler.drop_last:
            return ValueError if isinstance(size, tuple) or not drawable else None
        most = k if self.is_distinct else k * n  # rows that one step can fill
        return ValueError if sum(min(self.uses_left(id_), most) for id_ in drawable) < k * n else None

    def may_run_dry(self, size):
        """Whether the first batches of a sample could use up so many steps that a later one lacks distinct ones."""
        if not (isinstance(size, tuple) and self.is_distinct and self.most_uses):
            return False
        (k, n), left = size, sorted(map(self.uses_left, self.drawable()))
        rows = (k - 1) * n
        while left and left[0] <= min(k - 1, rows):
            rows -= left.pop(0)
        return len(left) < n

    def uses_left(self, id_):
        return self.most_uses - self.standings[id_].uses if self.most_uses else math.inf

    # Draws

    def accept_sample(self, batches, n, beta):
        """Check that these lists of ids may be one sample's batches of `n`, and take note. Returns their weights."""
        masses, held = self.masses(), self.held()
        for ids in batches:
            drawable = {id_ for id_, mass in masses.items() if mass > 0 and self.uses_left(id_) > 0}
            assert set(ids) <= drawable
            if isinstance(self.sampler, jr.Epochs):
                self.passes = after_batch(self.passes, ids, n, drawable, self.sampler.drop_last)
            elif self.is_queue:
                assert ids == [self.dequeue() for _ in range(n)]
            else:
                self.accept_shares(ids, n, masses)
            for id_, times in Counter(ids).items():
                self.count(held[id_], times)
        self.note_largest_mass()
        if isinstance(self.sampler, jr.CustomSampler) and self.masses().keys() != masses.keys():
            return None  # it may have been asked again once a step was used up, and its masses depend on the others
        return [self.weights(ids, masses, beta) for ids in batches]

    def dequeue(self):
        envs = self.envs()
        in_turn = envs[self.next_env :] + envs[: self.next_env]
        step = next(step for steps in in_turn for step in steps if self.is_servable(step))
        self.standings[step.id].is_dequeued, self.next_env = True, (step.env + 1) % len(envs)
        return step.id

    def accept_shares(self, ids, n, masses):
        counts, total = Counter(ids), sum(masses.values())
        assert len(ids) == n
        if self.is_distinct:
            assert len(counts) == n
        elif self.most_uses:
            return  # the masses change from row to row
        elif isinstance(self.sampler, jr.Uniform | jr.CustomSampler) or not self.is_stratified():
            # A step that is expected 30 times is missed once in 10**13 batches.
            assert {id_ for id_, mass in masses.items() if n * mass / total > 30} <= set(ids)
        else:
            # A step's share of the total covers whole slices, and a part of at most two more.
            for id_, mass in masses.items():
                assert abs(counts[id_] - n * mass / total) <= 2

    def is_stratified(self):
        return getattr(self.sampler, "stratified", None) is not False

    def count(self, step, times):
        self.sampled += times
        if self.most_uses:
            assert times <= self.uses_left(step.id)
            self.standings[step.id].uses += times
            self.expire_step(step)
        for shown in filter(None, self.window(step)):
            self.ever_shown += not self.standings[shown.id].shown
            self.standings[shown.id].shown += times
            self.shown += times
            self.ages += times * self.store.age(shown) if hasattr(self.store, "age") else 0
