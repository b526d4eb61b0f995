"""One soak: the trees, and then rounds of games and races until the time is up.

In each round, these games take a turn against the naive buffer, and against a twin on the heap that must draw the same:

- Four that last the whole run, one for each sampler, over `Heap`, `Shared` and `Mapped`, numpy and torch. Each has 3
  envs of 24 steps, nested fields, plain and compressed `Frames`, coverage, and often three views. A set of views
  without `Sequence` often has `Offsets`, and any set may have a `CustomView` that draws nothing.
- A fifth that lasts, with exclusions, `Expire` by uses and by a field, and readers and halves that come and go.
- A sixth that lasts, with `Ragged` and `Text` fields. Their lengths rise and fall by spells, from 0 to `max_length`.
- A new one with random options and up to 992 steps, at times with ragged fields or flags for each agent.
- Two more new ones: every sampler in turn, and `Reservoir` or `Best`. They also exclude, advance, split and resize.

A game's writer gets SIGKILL after a random delay. The steps that stay must include those of every call that had
returned, and none beyond the call under way. Where a kill lands depends on timing, so a seed fixes a game's calls only
up to its first. Under `Reservoir` and `Best` ids are opaque, so the naive buffer learns them from the twin, and checks
that none comes twice, that `Best` holds the best steps, and that a reservoir's shares and rate are right.

Then come the races of `stress.py`, `stress_varying.py` and `stress_choosing.py`, each of which also runs by itself. No
model knows what a running writer has published, so there a value follows from its step's id.

Memory is read after each round, once garbage is collected and `malloc` has given its free pages back. By then every
reader but one steady one has let go of its rare shapes of batch, and the process of the ragged arrays that it keeps
for reuse. Both are bounded, but swing by more than a leak would show. The first quarter of the rounds is the warm-up.
Memory is flat if no median of the last quarter exceeds that of the second by more than its allowance.
"""

import contextlib
import gc
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import pytest

import jitreplay as jr
from jitreplay.utils import recycling
from tests.buffer.model.comparing import WrongValues
from tests.soak import children, choosing_games, drift, games, race
from tests.soak.gauges import LEAST_READINGS, Gauges

LONG_GAMES = [
    (games.LongGame, jr.Prioritized(normalize="buffer"), jr.Shared, "torch"),
    (games.LongGame, jr.Ranked(), jr.Mapped, "numpy"),
    (games.LongGame, jr.Uniform(), jr.Heap, "torch"),
    (games.LongGame, jr.Epochs(drop_last=True), jr.Shared, "numpy"),
    (choosing_games.LongChoosingGame, jr.Prioritized(), jr.Heap, "numpy"),
    (games.LongVaryingGame, jr.Uniform(), jr.Shared, "torch"),
]
OPERATIONS = games.OPERATIONS + choosing_games.OPERATIONS + race.OPERATIONS
FEATURES = games.FEATURES + choosing_games.FEATURES
_LONG_MOVES, _SHORT_MOVES, _RACE_TURNS = 12, 40, 12  # in a round
_PATIENCE = 900  # seconds for a round, of which the first may have to compile every kernel
_SCRATCH = "jitreplay-soak-"


class Soak:
    """A run and its results. It stops at the first check that fails, and `failures` then says why."""

    def __init__(self, seed: int) -> None:
        self.seed, self.rounds, self.wrong_values, self.seconds = seed, 0, 0, 0.0
        self.failures: list[str] = []
        self.totals: list[list[str]] = []
        self.laps: dict[str, int] = {}
        self._playing: Any = None

    @property
    def is_judged(self) -> bool:
        """Whether it ran for long enough to judge its memory, and to expect every operation."""
        return self.rounds >= LEAST_READINGS

    def run(self, minutes: float, updates: int) -> None:
        start = time.monotonic()
        with contextlib.ExitStack() as stack:
            disk, memory = (
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=parent)))
                for parent in (None, "/dev/shm")
            )
            stack.callback(children.kill_all)
            stack.callback(signal.alarm, 0)
            signal.signal(signal.SIGALRM, _give_up)
            self.venue, self.gauges = games.Venue(disk, memory), Gauges(disk, memory)
            try:
                self.totals = drift.run(updates, self.seed)
                self._play(stack, start, 60 * minutes)
            except (Exception, pytest.fail.Exception) as error:
                self.wrong_values = getattr(error, "count", int(isinstance(error, AssertionError)))
                self.failures.append(self._explain(error))
        self.seconds = time.monotonic() - start
        if self.is_judged and not self.failures:
            self.failures += self.gauges.rising()
            self.failures += [f"no {name}" for name in OPERATIONS + FEATURES if not self.venue.counts[name]]

    def _play(self, stack: contextlib.ExitStack, start: float, seconds: float) -> None:
        lasting = {
            f"`{type(sampler).__name__}` on `{storage.__name__}`": self._open(
                stack, kind(self.venue, f"{self.seed} long {number}", sampler, storage, output)
            )
            for number, (kind, sampler, storage, output) in enumerate(LONG_GAMES)
        }
        racing = self._open(stack, race.Race(self.venue, f"{self.seed} race"))
        gc.collect()
        gc.freeze()  # so that the collection before each reading doesn't walk the imported modules
        shown = 0
        while not self.rounds or time.monotonic() - start < seconds:
            signal.alarm(_PATIENCE)
            for game in lasting.values():
                self._turn_to(game).run_laps()
                game.play(_LONG_MOVES)
                game.rest()
            self._turn_to(racing).play(_RACE_TURNS)
            self._play_short_game(stack, games.Game(self.venue, f"{self.seed} short {self.rounds}"))
            for number in range(2 * self.rounds, 2 * self.rounds + 2):
                seed = f"{self.seed} choosing {number}"
                self._play_short_game(stack, choosing_games.ChoosingGame(self.venue, seed, number))
            self.laps = {name: game.laps() for name, game in (lasting | {"the race's": racing}).items()}
            recycling._owners.clear()  # an array that is still in use stays, and counts
            self.gauges.read()
            self.rounds += 1
            if (minute := int(time.monotonic() - start) // 60) > shown:
                shown, memory = minute, self.gauges.readings["Resident memory, MiB"][-1]
                print(f"Minute {minute}: round {self.rounds:,}, {memory:,.0f} MiB resident", file=sys.stderr)

    def _play_short_game(self, stack: contextlib.ExitStack, game: games.Game) -> None:
        self._turn_to(game)
        try:
            game.open()
            game.play(_SHORT_MOVES)
        except BaseException:
            stack.callback(game.close)  # once it has been described
            raise
        game.close()
        game.let_go()
        self._playing = None

    def _open(self, stack: contextlib.ExitStack, game: Any) -> Any:
        stack.callback(game.close)
        self._turn_to(game).open()
        return game

    def _turn_to(self, game: Any) -> Any:
        self._playing = game
        self.venue.log.clear()
        return game

    def _explain(self, error: BaseException) -> str:
        """Where it happened, the latest moves, the traceback, and the variables that a bare assert doesn't show."""
        lines = [f"Round {self.rounds}, in {self._playing.describe() if self._playing else 'no game'}"]
        lines += [f"  {move}" for move in self.venue.log]
        lines += traceback.format_exception(error)
        if isinstance(error, AssertionError) and not isinstance(error, WrongValues):
            frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
            lines += [f"  {name} = {value!r:.600}" for name, value in frame.f_locals.items() if name != "self"]
        return "\n".join(line.rstrip("\n") for line in lines)


def _give_up(*_: object) -> NoReturn:
    raise RuntimeError(f"a round has taken {_PATIENCE} s, so a call must be hanging")
