"""Exclusion, expiry, queues, reservoirs, the best k and moments, beside a plain buffer and their peers.

Calls that use their buffer up race in short bursts, on one torch thread, with untimed work between them that restores
it. Samples are from the standard steps. Exclusions are scattered, and versions rise with time. Under `Expire(uses=1)`,
new steps between the bursts hold the share that is used up, and the plain buffer gets the same steps.

Adds are of the standard steps with a label. Just after filling, over nine in ten steps are kept. TorchRL's
`TensorDictMaxValueWriter` fills slowly, so it holds a tenth as many. The list is a reservoir in OpenSpiel's style,
which keeps references and copies nothing.

`moments` also finds the least and the greatest, in float64. numpy's `mean` and `std` get a contiguous float32 column.
`benchmarks.growth` has the method of the tables of growth.

Three causes lie behind the misses. Counting uses touches four more arrays at random for each row. TorchRL turns a step
away in the time of four of our plain adds. And a field of one number lies in packed rows, so `moments` reads a cache
line for each, and checks in numpy that each step is still held.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import jitreplay as jr
from benchmarks import growth, workload
from benchmarks.growth import BATCH, KEEPS, LABELS, Row, filled
from benchmarks.harness import ROUNDS, Burst, race, race_bursts, read_every_page
from benchmarks.peers.keeping import PACKAGES, Jitreplay, ListReservoir, MaxValueWriter, Offers
from benchmarks.report import US, Cell, Report, precise, reporting
from benchmarks.workload import STEPS, Columns, sized

SAMPLE_TARGETS = {0.1: 1.5, 0.99: 3}  # by the share of the steps that can't be drawn
ADDS_PER_USE = {0.1: 5.2, 0.99: 1}  # the rates at which those shares stay used up
SAMPLES = 8  # in a burst
ADDS = STEPS // 20 // (ROUNDS + 1)  # in a burst. A race offers a twentieth of the capacity, within a new label's share.
TORCHRL, LIST = "TorchRL's TensorDictMaxValueWriter", "a list reservoir"
OFFERS = {  # raced in this order on one buffer
    "Reservoir": ["just after filling"],
    "Reservoir(per=)": ["just after filling", "always kept"],
    "Best": ["just after filling", "always kept", "never kept"],
}


def sample_row(report: Report, what: str, share: float, buffer: jr.ReplayBuffer, ours: float, plain: float) -> Row:
    title, left = f"{share:.0%} {what}", buffer.stats()["servable"]
    return [title, left, ours, plain, report.at_most(f"uniform {BATCH}, {title}", ours / plain, SAMPLE_TARGETS[share])]


def gated_samples(report: Report, data: Columns) -> Iterator[Row]:
    data = data | {"version": np.arange(STEPS, dtype=np.int32) // 100}
    plain = filled(data, STEPS)
    for share in SAMPLE_TARGETS:
        excluded, expired = filled(data, STEPS), filled(data, STEPS, expire=jr.Expire(field="version"))
        excluded.exclude(np.random.default_rng(0).choice(STEPS, round(share * STEPS), replace=False))
        expired.advance(round(share * STEPS) // 100)
        times = race({i: partial(buffer.sample, BATCH) for i, buffer in enumerate((plain, excluded, expired))})
        yield sample_row(report, "excluded", share, excluded, times[1], times[0])
        yield sample_row(report, "expired by version", share, expired, times[2], times[0])


def used_up_samples(report: Report, data: Columns) -> Iterator[Row]:
    def refill(buffer: jr.ReplayBuffer, steps: Columns) -> None:
        buffer.extend(steps)
        buffer.sample(BATCH)  # which takes them in

    for share, rate in ADDS_PER_USE.items():
        plain, used = filled(data, STEPS), filled(data, STEPS, expire=jr.Expire(uses=1))
        for _ in range(10):
            used.sample(round(share * STEPS / 10))
        steps = workload.columns(round(rate * (SAMPLES + 1) * BATCH))
        bursts = [Burst(partial(each.sample, BATCH), SAMPLES, partial(refill, each, steps)) for each in (used, plain)]
        times = race_bursts(dict(enumerate(bursts)), per_turn=sized(20, 1))
        yield sample_row(report, "used up", share, used, *times.values())


def offers(kind: str) -> Offers:
    """Rewards and labels like those held; or rising rewards with a new label; or rewards below all that are held."""
    rng, count = np.random.default_rng(1), ADDS * (ROUNDS + 1)
    rewards, labels = rng.random(count), rng.integers(LABELS, size=count)
    if kind == "always kept":
        rewards, labels = np.arange(1.0, count + 1), np.full(count, LABELS)
    if kind == "never kept":
        rewards -= 1
    return itertools.cycle(zip(rewards.tolist(), labels.tolist(), strict=True))


def adds(report: Report, data: Columns) -> Iterator[Row]:
    data = data | {"label": np.random.default_rng(0).integers(LABELS, size=STEPS)}
    tenth = {name: column[: STEPS // 10] for name, column in data.items()}
    peers = {"Reservoir": {LIST: partial(ListReservoir, data)}, "Best": {TORCHRL: partial(MaxValueWriter, tenth)}}
    plain = Jitreplay(data, jr.Newest())
    for name, kinds in OFFERS.items():
        makers = {US: partial(Jitreplay, data, KEEPS[name]), **peers.get(name, {})}
        contenders = {"plain": plain} | report.build(makers)
        for kind in kinds:
            bursts = {}
            for who, each in contenders.items():
                each.offers = offers(kind)
                bursts[who] = Burst(each.add, ADDS // 10 if who == TORCHRL else ADDS)
            times = race_bursts(bursts)
            plain_time, cell = times.pop("plain"), Cell(f"add under {name}, {kind}", times)
            ratio = report.at_most(f"{cell.label}, over a plain one", times[US] / plain_time, 3)
            peer, target = cell.fastest(), 10 if name == "Best" else None
            yield [cell.label, times[US], plain_time, ratio, peer, times.get(peer), report.judge(cell, target)]

        if LIST in contenders:
            read_every_page(contenders[LIST].sample)
            times = race({who: partial(each.sample, BATCH) for who, each in contenders.items()})
            plain_time, cell = times.pop("plain"), Cell(f"uniform {BATCH} under {name}", times)
            ratio = f"{precise(times[US] / plain_time)}×"
            yield [cell.label, times[US], plain_time, ratio, LIST, times[LIST], report.judge(cell)]


def moments(report: Report, data: Columns) -> Iterator[Row]:
    def with_numpy(column: np.ndarray) -> object:
        return column.mean(0), column.std(0)

    buffer = filled(data, STEPS)
    for name in ("obs", "reward"):
        np.testing.assert_allclose(buffer.moments(name).std, data[name].std(0, np.float64), rtol=1e-9)
        calls = {US: partial(buffer.moments, name), "numpy": partial(with_numpy, data[name])}
        cell = Cell(f"moments of `{name}`", race(calls, sized(10, 2)))
        yield [cell.label, cell.times[US], cell.times["numpy"], report.judge(cell, 1)]


def moments_far_from_zero(report: Report) -> None:
    values = 1e9 + np.random.default_rng(0).standard_normal(STEPS)
    buffer = jr.ReplayBuffer(STEPS, {"x": jr.Field((), "float64")})
    buffer.extend(x=values)
    found, offsets = buffer.moments("x"), values - 1e9  # that subtraction is exact
    error = max(abs(float(found.mean) - 1e9 - offsets.mean()), abs(float(found.std) - offsets.std()))
    report.at_most("error of `moments` for a mean of 1e9 and a spread of 1", 1e6 * error, 10, " millionths")


def main() -> None:
    data = workload.columns(STEPS)
    with reporting(*PACKAGES) as report:
        rows = [*gated_samples(report, data), *used_up_samples(report, data)]
        report.table([f"µs per uniform sample of {BATCH}", "steps left to draw", US, "plain", "ratio"], rows)
        growth.measure(report)
        report.table(["µs per call", US, "plain", "ratio", "peer", "its time", "speed-up"], adds(report, data))
        report.table([f"µs over {STEPS:,} steps", US, "numpy", "speed-up"], moments(report, data))
        moments_far_from_zero(report)


if __name__ == "__main__":
    main()
