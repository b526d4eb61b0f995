"""The model test's machine, played without Hypothesis, and with storages, kills, prefetching and large batches."""

import copy
import math
import shutil
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import jitreplay as jr
from tests.buffer.model.comparing import assert_same
from tests.buffer.model.learner import Learner
from tests.buffer.model.machine import Machine
from tests.buffer.model.options import SAMPLERS, VIEW_SETS, VIEWS
from tests.buffer.model.varying import as_given
from tests.naive import stack
from tests.soak.model import World, count_values
from tests.soak.victims import SCRIPT, Victim

_MOST_BYTES = 42 * 2**20  # of a batch
_LARGE_ROWS, _LARGE_FRAMES = 2**19, 2**23  # bytes from which the library's second thread helps

# Each move's weight. Between moves, the machine also samples, updates and inspects at random.
_WRITES = {"add": 8, "extend": 5, "add_where": 2, "write_to_some_envs": 3, "update_priorities": 6, "assign": 3}
_LOCAL = _WRITES | {"sample": 8, "inspect": 2, "end_episode": 2, "change_views": 3, "make_bad_calls": 1, "clear": 0.2}
_MOVES = _LOCAL | {"sample_large": 0.7, "prefetch": 1.5, "save": 3, "load": 1.5, "kill_writers": 1.5}

OPERATIONS = [
    *("adds", "extends", "samples", "priority updates", "assigns", "view changes", "episode cuts", "clears"),
    *("inspections", "full saves", "incremental saves", "plain loads", "mapped loads", "prefetched batches"),
    *("batches of 4,096 rows or more, over 512 KiB", "batches with a stack over 8 MiB", "held batches checked again"),
    *("writers killed", "writers killed inside a call", "steps evicted by a write that was killed"),
]
FEATURES = [
    *("Uniform", "Prioritized", "Ranked", "Epochs", *VIEWS),
    *("Offsets", "CustomView", "Ragged and Text", "per-agent ends"),
    *("Frames", "coverage", "Heap", "Shared", "Mapped", "numpy", "torch"),
]
_CALLS = {
    "add": "adds",
    "extend": "extends",
    "update_priorities": "priority updates",
    "assign": "assigns",
    "end_episode": "episode cuts",
    "clear": "clears",
    "exclude": "exclusions",
    "include": "inclusions",
    "advance": "advances",
}


@dataclass
class Venue:
    """What all games of a run share: a folder on disk, one in memory, the counts, and the latest moves."""

    disk: Path
    memory: Path
    counts: Counter[str] = field(default_factory=Counter)
    log: deque[str] = field(default_factory=lambda: deque(maxlen=25))


class Game(Machine):
    """One buffer, its twin on the heap and its model. This one has random options, and a load replaces it."""

    writes, local_moves, moves = _WRITES, _LOCAL, _MOVES

    def __init__(self, venue: Venue, seed: str) -> None:
        self.random = Random(seed)
        super().__init__(self.random.choice(list(SAMPLERS.values())), self.random.choice(VIEW_SETS), venue.disk)
        self.venue, self.counts, self.name = venue, venue.counts, f"game {seed!r}"
        self.mapped = Path(self.folder.name, "mapped")
        self.read_chance = self.random.choice([0.15, 0.5])

    def open(self) -> None:
        pick = self.random.choice
        self.world = World(self.random, everything=False)
        self.world.maybe_add_varying_fields()
        if self.may_have_agents():
            self.world.maybe_add_agents()
        self.num_envs = pick([None, 1, 2, 3, 5] * 3 + [31] * (self.world.step_bytes < 2**12))
        self.begin(pick([1, 2, 3, 5, 8, 17, 32]), pick([jr.Heap, jr.Shared, jr.Mapped]), pick(["numpy", "torch"]))

    def may_have_agents(self) -> bool:
        return True

    def begin(self, env_capacity: int, storage: type, output: str, track_coverage: bool | None = None) -> None:
        self.storage, self.output, self.is_mmap = storage, output, False
        self.tracks = self.random.random() < 0.7 if track_coverage is None else track_coverage
        seed = self.random.getrandbits(32)
        self.start(seed, env_capacity, [output], storage=self.new_storage())
        self.extend()
        if not self.has_fields():  # a queue that blocks refuses a long extend
            self.add(count=1)

    def new_storage(self) -> Any:
        if self.storage is jr.Mapped:
            shutil.rmtree(self.mapped, ignore_errors=True)
            return jr.Mapped(self.mapped)
        return jr.Shared(self.venue.memory) if self.storage is jr.Shared else jr.Heap()

    def close(self) -> None:
        for name in ("buffer", "twin"):
            if hasattr(self, name):
                getattr(self, name).close()
        self.teardown()

    def describe(self) -> str:
        if not hasattr(self, "buffer"):
            return self.name
        return f"{self.name}, with {self.storage.__name__} storage and {self.output} output: {self.buffer!r}"

    def note(self, text: str) -> None:
        self.venue.log.append(text)

    def play(self, moves: int, weights: dict[str, float] | None = None) -> None:
        for _ in range(moves):
            self.move(weights or self.moves)
            self.read_now_and_then()

    def impossible_moves(self) -> set[str]:
        impossible = set() if self.num_envs else {"add_where", "write_to_some_envs"}
        return impossible | ({"kill_writers"} if self.storage is jr.Heap or self.is_mmap else set())

    def move(self, weights: dict[str, float]) -> None:
        impossible = self.impossible_moves()
        names = [name for name in weights if name not in impossible]
        name = self.random.choices(names, [weights[name] for name in names])[0]
        self.note(name)
        options = {
            "add": {"count": self.random.randint(1, 4)},
            "write_to_some_envs": {"method": self.random.choice(["add", "extend"])},
        }
        getattr(self, name)(**options.get(name, {}))

    # The machine's own moves, counted

    def call(self, learner: Learner, method: str, /, *args: Any, **named: Any) -> None:
        super().call(learner, method, *args, **named)
        self.counts[_CALLS[method]] += 1

    def change_views(self) -> None:
        super().change_views()
        self.counts["view changes"] += 1

    def inspect(self) -> None:
        super().inspect()
        self.counts["inspections"] += 1

    # Samples

    def most_rows(self, learner: Learner) -> int:
        return _MOST_BYTES // (self.world.step_bytes * (1 + sum(learner.model.reach())))

    def check_sample(self, learner: Learner, size: Any, beta: float | None) -> None:
        is_too_large = np.prod(size) > self.most_rows(learner)
        super().check_sample(learner, self.most_rows(learner) if is_too_large else size, beta)

    def features(self, learner: Learner) -> list[str]:
        features = [type(part).__name__ for part in (learner.model.sampler, *learner.model.views)]
        features += ["CustomView"] * bool(learner.model.view("CustomView"))
        features += ["Ragged and Text"] * bool(self.world.speaker) + ["per-agent ends"] * bool(self.world.agents)
        return features + [self.storage.__name__] * (not self.is_mmap) + ["coverage"] * self.tracks + [self.output]

    def accept(self, learner: Learner, batch: jr.Batch, size: Any, beta: float | None) -> Any:
        ids, _, columns = expected = super().accept(learner, batch, size, beta)
        self.counts.update(["samples", *self.features(learner)] + ["Frames"] * bool(self.world.frames))
        self.counts["values"] += count_values(expected)
        if ids.size >= 4096 and columns["features"].nbytes > _LARGE_ROWS:
            self.counts["batches of 4,096 rows or more, over 512 KiB"] += 1
        if self.world.frames and columns["camera"].nbytes > _LARGE_FRAMES:
            self.counts["batches with a stack over 8 MiB"] += 1
        return expected

    def hold(self, batch: Any, columns: Any) -> None:
        """Keep the batch or just one field of it, which must be enough to keep that memory from being reused."""
        self.let_go(keep=2)
        name = self.random.choice(sorted(columns))
        whole = self.random.random() < 0.5
        self.batches.append((batch, columns) if whole else ({name: batch[name]}, {name: columns[name]}))

    def let_go(self, keep: int = 0) -> None:
        while len(self.batches) > keep:
            assert_same(*self.batches.pop(0), "a batch held across later calls")
            self.counts["held batches checked again"] += 1

    def sample_large(self) -> None:
        """Twice in one shape, so that the second batch could take the memory of the first."""
        rows, able = min(self.random.choice([4096, 6151]), self.most_rows(self.own)), len(self.model.drawable())
        size: Any = rows
        if isinstance(self.model.sampler, jr.Epochs) or self.model.sample_error(rows):
            size = (min(math.ceil(rows / max(able, 1)), 64), max(able, 1))
        self.check_sample(self.own, size, None)
        self.move(self.writes)
        self.check_sample(self.own, size, None)

    def prefetch(self) -> None:
        """The twin draws each batch at the moment that the thread is due to, and so while the model can judge it."""
        size, ahead, count = self.random.choice([1, 3, 16]), self.random.randint(1, 3), self.random.randint(1, 8)
        due: deque[Any] = deque()
        with self.buffer.batches(size, count=count, prefetch=ahead) as batches:
            for left in range(count, 0, -1):
                if not self.can_draw(size, min(ahead + 1, left) - len(due)):
                    break
                while len(due) < min(ahead + 1, left):
                    due.append(self.accept(self.own, self.twin.sample(size), size, None))
                batch, expected = next(batches), due.popleft()
                assert_same((batch.ids, batch.weights, batch), expected, "a prefetched batch")
                self.hold(batch, expected[2])
                self.counts["prefetched batches"] += 1
                self.move(self.writes)

    def can_draw(self, size: int, times: int) -> bool:
        if self.model.is_queue or self.model.most_uses:
            return len(self.model.drawable()) >= times * size
        return not self.model.sample_error(size)

    # Checkpoints

    def save(self) -> None:
        if self.random.random() < 0.1:
            shutil.rmtree(self.checkpoint, ignore_errors=True)
        before = set(self.checkpoint.glob("*.pieces"))
        self.buffer.save(self.checkpoint, progress=False)
        self.counts["incremental saves" if before & set(self.checkpoint.glob("*.pieces")) else "full saves"] += 1

    def load(self) -> None:
        self.save()
        self.buffer.close()
        self.resume()

    def resume(self) -> None:
        self.is_mmap = self.random.random() < 0.5
        options = {"mmap": True} if self.is_mmap else {"storage": self.new_storage()}
        options |= self.code()
        self.note(f"loading with {options}")
        self.buffer = jr.load(self.checkpoint, open_episodes="continue", progress=False, **options)
        self.counts["mapped loads" if self.is_mmap else "plain loads"] += 1
        self.inspect()

    # Other processes

    def kill_writers(self) -> None:
        """Kill a writer in each of some rings, perhaps its successor too, and have the buffer take them back."""
        envs = self.some_envs()[:2]
        for _ in range(self.random.randint(1, 2)):
            victims = {env: self.new_victim(env) for env in envs}
            for victim in victims.values():
                victim.wait_for_a_step()
            time.sleep(self.random.uniform(0, 0.002))
            progress = {env: victim.kill() for env, victim in victims.items()}
            for env, (done, begun) in progress.items():
                added = int(self.buffer._table.ring.ends[env]) // len(self.envs) - self.store.written[env]
                self.note(f"env {env}'s writer was killed after {added} steps, with {done} done and {begun} begun")
                assert done <= added <= begun
                self.follow(victims[env], env, added)
                self.follow_early_eviction(env)
                self.counts.update({"writers killed": 1, "writers killed inside a call": int(begun > done)})
            self.inspect()
            self.sample()
        for env in envs:
            self.expect_takeover(env)
        self.add(count=1)

    def new_victim(self, env: int) -> Victim:
        priorities = self.own.some_priorities((SCRIPT,)) if self.random.random() < 0.5 else None
        steps = [self.world.step(env) for _ in range(SCRIPT)]
        return Victim(self.buffer.writer(env if self.num_envs else None), steps, priorities)

    def expect_takeover(self, env: int) -> None:
        """The buffer itself isn't told, since a new writer must cut the open episode unasked."""
        self.store.end_episode(env)
        self.twin.end_episode([env] if self.num_envs else None)

    def follow(self, victim: Victim, env: int, added: int) -> None:
        """Give the model and the twin the steps that a killed writer had published."""
        self.expect_takeover(env)
        priorities = [None] * SCRIPT if victim.priorities is None else victim.priorities.tolist()
        for i in range(added):
            self.store.add(env, victim.steps[i % SCRIPT], priorities[i % SCRIPT])
        for start in range(0, added, SCRIPT):
            self.twin.extend(**victim.arguments(slice(added - start)), envs=env if self.num_envs else None)

    def follow_early_eviction(self, env: int) -> None:
        """A kill between the two stores of `publish` evicts a step for none. Few land there, so it is staged too."""
        leaving, ring = self.store.overwritten(env, 1), self.buffer._table.ring
        if leaving and leaving[0].end != "open" and (ring.origins[env] > leaving[0].id or self.random.random() < 0.5):
            self.note(f"its next write had evicted step {leaving[0].id}")
            assert ring.origins[env] <= leaving[0].id + len(self.envs)
            ring.origins[env] = self.twin._table.ring.origins[env] = leaving[0].id + len(self.envs)
            self.store.drop(env, leaving)
            self.counts["steps evicted by a write that was killed"] += 1


class LongGame(Game):
    """A buffer with every feature at once, which is one object from the run's start to its end."""

    is_varying = False  # ragged fields make every sample run in Python, so only one game has them

    def __init__(self, venue: Venue, seed: str, sampler: Any, storage: type, output: str) -> None:
        super().__init__(venue, seed)
        self.samplers, self.kinds, self.storage, self.output = [sampler], VIEWS, storage, output

    def open(self) -> None:
        self.world, self.num_envs = World(self.random, everything=True), 3
        self.world.maybe_add_varying_fields(self.is_varying, longest=300)
        self.begin(24, self.storage, self.output, track_coverage=True)

    def laps(self) -> int:
        return min(self.store.written) // self.store.env_capacity

    def run_laps(self) -> None:
        """A dozen laps, which are cheap since the same steps are added again and again."""
        rows = [[self.world.step(env) for env in self.envs] for _ in range(SCRIPT)]
        columns = as_given(stack([stack(row) for row in rows]), "packed")
        for _ in range(6):
            self.call(self.own, "extend", columns)
            for row in rows:
                for env, step in enumerate(row):
                    self.store.add(env, step)
            self.update_priorities()

    def rest(self) -> None:
        """Free the memory that is kept for batches, so that readings are alike."""
        self.let_go()
        self.change_views()

    def change_views(self) -> None:
        self.kinds = self.random.choice([VIEWS, self.random.choice(VIEW_SETS)])
        super().change_views()

    def load(self) -> None:
        """The loaded buffer plays a few moves by itself, against copies of the model and the twin."""
        self.save()
        branch = copy.copy(self)
        branch.model, branch.twin = copy.deepcopy(self.model), copy.deepcopy(self.twin)
        branch.store = branch.model.store
        branch.storage, branch.batches = self.random.choice([jr.Heap, jr.Shared]), []
        branch.resume()
        with branch.buffer, branch.twin:
            branch.play(5, self.local_moves)
        branch.let_go()
        self.note("back from the loaded buffer")


class LongVaryingGame(LongGame):
    is_varying = True
