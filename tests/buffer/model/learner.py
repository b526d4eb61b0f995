"""The checks of the calls that a buffer and a further reader have in common."""

import math
from collections import defaultdict

import numpy as np
import pytest

import jitreplay as jr
from tests import naive
from tests.buffer.model import varying
from tests.buffer.model.comparing import arrange, assert_same
from tests.naive import map_nests, stack

PRIORITIES = [0, 0, 0.25, 0.5, 1, 1, 3, 100]


class Learner:
    """A buffer or a further reader, with its model. Only a buffer has a twin."""

    def __init__(self, real, model, random, tracks, twin=None):
        self.real, self.model, self.random, self.tracks, self.twin = real, model, random, tracks, twin
        self.has_rings = isinstance(model.store, naive.Rings)

    def call(self, method, /, *args, **named):
        getattr(self.real, method)(*args, **named)
        if self.twin is not None:
            getattr(self.twin, method)(*args, **named)

    def some_ids(self, pool):
        shape = self.random.choice([(), (1,), (3,), (8,), (2, 3)])
        return np.array(self.random.choices(pool, k=math.prod(shape)), np.int64).reshape(shape)

    def any_ids(self):
        """Ids that are held, stale, the other half's or -1, with repeats."""
        return self.some_ids([*self.model.held()] * 3 + self.model.store.issued()[::3] + [-1])

    def some_priorities(self, shape):
        return np.array(self.random.choices(PRIORITIES, k=math.prod(shape)), float).reshape(shape)

    def some_size(self):
        random, able = self.random, len(self.model.drawable())
        sizes = [1, 2, 2, 3, 5, max(able, 1), able + 1]
        if self.model.most_uses:
            left = sum(map(self.model.uses_left, self.model.drawable()))
            sizes += [1, 2, 3] * 3 + [min(max(left, 1), 500), min(left + 1, 500)]
        if self.model.is_queue:
            sizes += [1, 1, 2, 3]
        n = random.choice(sizes) if random.random() < 0.95 else 500
        return (random.randint(1, 3), n) if random.random() < 0.25 else n

    # Samples

    def draw(self, size, beta):
        """A batch, or None after the refusal that was due."""
        if error := self.model.sample_error(size):
            with pytest.raises(error, match=r"\w"):
                self.real.sample(size, beta)
            return None
        may_run_dry = self.model.may_run_dry(size)
        try:
            return self.real.sample(size, beta)
        except ValueError:
            if may_run_dry:
                return None
            raise

    def accept(self, batch, size, beta):
        """Check a batch that was just drawn. Returns its ids, its weights, and the model's columns for it."""
        n = size[-1] if isinstance(size, tuple) else size
        ids, weights = np.asarray(batch.ids), np.asarray(batch.weights)
        assert (ids.dtype, ids.shape[:-1]) == (np.int64, () if size == n else size[:1])
        assert (weights.dtype, weights.shape) == (np.float32, ids.shape)
        expected_weights = self.model.accept_sample(np.atleast_2d(ids).tolist(), n, beta)
        assert ((weights > 0) & (weights <= 1)).all()
        assert expected_weights is None or np.allclose(np.atleast_2d(weights), expected_weights, rtol=1e-5, atol=0)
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
        held = model.held()
        choices = {id_: model.goal_choices(held[id_]) for id_ in set(ids)}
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

    # Calls that change nothing

    def inspect(self, *more_checks):
        checks = [self.check_ids, self.check_episodes, self.check_stats, self.check_masses, self.check_get]
        checks += more_checks
        for check in self.random.sample(checks, len(checks)):  # each must be right as the first read after a write
            check()

    def check_ids(self):
        held = list(self.model.held())
        assert len(self.real) == len(held)
        if not self.has_rings:
            assert sorted(self.real.ids().tolist()) == sorted(held)
            return
        ids = [[step.id for step in steps] for steps in self.model.envs()]
        assert self.real.ids().tolist() == held
        if len(set(map(len, ids))) == 1:
            assert self.real.ids(grid=True).T.tolist() == ids
        else:
            with pytest.raises(ValueError, match="grid"):
                self.real.ids(grid=True)

    def check_episodes(self):
        if not self.has_rings:
            return
        table, episodes = self.real.episodes(), self.model.episodes()
        assert [{name: row[name].tolist() for name in table.dtype.names} for row in table] == self.model.episode_table()
        if episodes:
            i = self.random.randrange(len(episodes))
            batch = self.real.episode(i)
            assert batch.ids.tolist() == [step.id for step in episodes[i]]
            assert_same(batch, stack([step.values for step in episodes[i]]))

    def check_stats(self):
        model, stats, expected = self.model, self.real.stats(), self.model.stats()
        assert {name: stats[name] for name in expected} == expected
        assert list(self.real.views) == model.views
        if isinstance(model.sampler, jr.Prioritized):
            assert stats["total_mass"] == pytest.approx(sum(model.masses().values()))
        if isinstance(model.sampler, jr.Epochs):
            model.passes = {guess for guess in model.passes if guess.number == stats["passes"]}
            assert model.passes
        if self.tracks:
            ids = model.store.issued()
            assert_same(self.real.sample_counts(ids), np.int64(model.sample_counts(ids)), "sample_counts")
        if self.tracks and self.twin is not None:
            expected = model.coverage()
            assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-9)

    def check_masses(self):
        ids, masses = [*self.model.store.issued(), -1], self.model.masses()
        got, expected = self.real.masses(ids).tolist(), [masses.get(id_, 0) for id_ in ids]
        assert np.allclose(got, expected, rtol=1e-9, atol=0), [row for row in zip(ids, got, expected) if any(row[1:])]

    def check_get(self):
        if held := self.model.held():
            ids = self.random.choice([np.array(list(held)), self.some_ids(list(held))])
            assert_same(self.real.get(ids), arrange([held[id_].values for id_ in ids.ravel().tolist()], ids.shape))

    def check_get_of_fields(self):
        random, model, held = self.random, self.model, self.model.held()
        if others := [id_ for id_ in model.store.held() if id_ not in held]:
            with pytest.raises(ValueError, match=r"\w"):
                self.real.get([*held, random.choice(others)])
        if held:
            ids = self.some_ids(list(held))
            rows = [held[id_].values for id_ in ids.ravel().tolist()]
            names = random.sample(sorted(rows[0]), random.randint(1, 3))
            expected = arrange([{name: row[name] for name in names} for row in rows], ids.shape)
            assert_same(self.real.get(ids, fields=names), expected)

    def check_get_with_views(self):
        held = self.model.held()
        served = [id_ for id_, step in held.items() if self.model.window(step)]
        if unserved := [id_ for id_ in held if id_ not in served]:
            with pytest.raises(ValueError, match=r"\w"):
                self.real.get([*served, self.random.choice(unserved)], views=True)
        if served:
            ids = self.some_ids(served)
            batch = self.real.get(ids, views=True)
            assert_same(batch.ids, ids, "ids")
            assert_same(batch, expected := self.expected_columns(batch.numpy()))
            if not self.model.view("Hindsight"):  # whose goals could be others this time
                names = self.random.sample(sorted(expected), 2)
                assert_same(self.real.get(ids, names, views=True), {name: expected[name] for name in names})

    def check_newest(self):
        if not self.has_rings:
            return
        env, steps = self.random.choice(list(enumerate(self.model.envs())))
        k = self.random.choice([1, 2, max(len(steps), 1), len(steps) + 1])
        named = {"env": env} if self.real.num_envs else {}
        if k <= len(steps):
            assert_same(self.real.newest(k, **named), np.int64([step.id for step in steps[-k:]]), "newest")
        else:
            with pytest.raises(ValueError, match=r"\w"):
                self.real.newest(k, **named)

    def check_moments(self):
        if not (steps := self.model.included()):
            with pytest.raises(ValueError, match=r"\w"):
                self.real.moments("cost")
            return
        name = self.random.choice(sorted(steps[0].values))
        if name in varying.NAMES:
            with pytest.raises((ValueError, TypeError), match=name):
                self.real.moments(name)
            return
        map_nests(assert_moments, stack([step.values[name] for step in steps]), self.real.moments(name))


def assert_moments(column, moments):
    values = column.astype(np.float64)
    assert moments.count == len(values)
    assert_same((moments.min, moments.max), (values.min(0), values.max(0)), "the extremes")
    assert np.allclose((moments.mean, moments.std), (values.mean(0), values.std(0)), rtol=1e-9, atol=1e-9)
