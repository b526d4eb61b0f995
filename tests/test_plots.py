import io
import itertools
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jitreplay as jr
from jitreplay import plots
from tests.helpers import counting, observe, plain, refused, run_python

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
PLOTS = [plots.priorities, plots.coverage, plots.ages, plots.returns, plots.frames]
each_plot = pytest.mark.parametrize("plot", PLOTS, ids=lambda plot: plot.__name__)


@pytest.fixture
def ax():
    return Figure().subplots()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)


def steps(count):
    time = np.arange(count)
    return {"obs": np.zeros((count, 8, 8), np.uint8), "reward": time % 7, "terminated": time % 5 == 4}


def complete(count=20, capacity=20, **options):
    defaults = {"sampler": jr.Prioritized(), "track_coverage": True, "output": "numpy", "seed": 0}
    buffer = jr.ReplayBuffer(capacity, **defaults | options)
    buffer.extend(steps(count), priority=np.arange(count) % 11 + 1)
    return buffer


def holding(fields=None, **columns):
    buffer = jr.ReplayBuffer(10_000, fields, output="numpy")
    buffer.extend(columns)
    return buffer


def stairs(ax):
    return [patch.get_data().values.tolist() for patch in ax.patches]


def ticks(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


@each_plot
def test_a_plot_returns_its_axes_or_makes_new_ones(plot, ax):
    buffer = complete(output="torch")
    assert plot(buffer.reader(), ax=ax) is ax
    assert not pyplot.get_fignums()
    made = plot(buffer)
    render(made)
    assert made.figure is pyplot.gcf()
    assert made.get_title() == ax.get_title() != ""
    pyplot.close(made.figure)


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs()], ids=repr)
@pytest.mark.parametrize("views", [[], [jr.Sequence(3, edges="skip")]], ids=["steps", "windows"])
def test_plots_leave_a_seeded_run_as_it_was(views, sampler):
    shown, twin = (complete(2000, 2150, sampler=sampler, views=views, ends=jr.Ends(truncated=None)) for _ in range(2))
    for _ in range(2):
        assert shown.sample(256).ids.tolist() == twin.sample(256).ids.tolist()
        shown.extend(steps(50)), twin.extend(steps(50))
        for plot in PLOTS[0 if sampler.prioritized else 1 :]:
            plot(shown, ax=Figure().subplots())
        shown.extend(steps(50)), twin.extend(steps(50))
    assert observe(shown) == observe(twin)


def test_priorities_sets_the_share_of_draws_beside_that_of_steps(ax):
    plots.priorities(counting(100, priority=[0] * 19 + [1] * 80 + [240], sampler=plain()), ax=ax)
    held, draws = ([share for share in shares if share] for shares in stairs(ax))
    assert held == [0.8, 0.01]
    assert draws == pytest.approx([0.25, 0.75])
    assert ax.get_title() == "The top 1% of steps get 75% of draws"
    assert "19% have none" in ax.get_xlabel()


@pytest.mark.parametrize("masses", [[1], [2, 2], [5e-324, 1e300], [5e-324]], ids=str)
def test_priorities_draws_equal_and_extreme_masses(masses, ax):
    render(plots.priorities(counting(len(masses), priority=masses, sampler=plain()), ax=ax))
    assert [sum(shares) for shares in stairs(ax)] == pytest.approx([1, 1])


def test_coverage_counts_how_often_steps_were_sampled(ax):
    buffer = counting(4, priority=[0, 0, 1, 3], sampler=plain(), track_coverage=True)
    buffer.sample(4)
    plots.coverage(buffer, ax=ax)
    assert [bar.get_height() for bar in ax.patches] == [0.5, 0.25, 0, 0.25]
    assert ticks(ax) == ["0", "1", "2", "3"]
    assert ax.get_title() == "Never sampled: 50% of steps"
    buffer.sample(36)
    ax.clear()
    plots.coverage(buffer, ax=ax)
    assert ticks(ax) == ["0", "1", "2+", "4+", "8+", "16+"]
    assert [bar.get_height() for bar in ax.patches] == [0.5, 0, 0, 0, 0.25, 0.25]


def test_ages_follow_the_masses_by_default(ax):
    plots.ages(counting(4, priority=[1, 0, 0, 3], sampler=plain()), ax=ax)
    assert stairs(ax) == [[0.25] * 4, [0.75, 0, 0, 0.25]]


def test_even_ages_look_even_in_a_narrower_last_bin(ax):
    held, draws = stairs(plots.ages(counting(101), ax=ax))
    assert held == pytest.approx([3 / 101] * 34) == draws


def test_an_age_counts_the_steps_of_its_own_env(ax):
    buffer = jr.ReplayBuffer(8, num_envs=2, track_coverage=True, seed=0)
    buffer.extend(x=np.arange(4), envs=0)
    buffer.extend(x=np.arange(2), envs=1)
    ids = buffer.ids()
    for given in (ids[[0, 4]], [*ids[[0, 4]], -1], buffer.get(ids[[0, 4]]), [buffer.get(ids[:1]), ids[4:5]]):
        ax.clear()
        assert stairs(plots.ages(buffer, given, ax=ax))[1] == [0, 0.5, 0, 0.5]
    ax.clear()
    shares = stairs(plots.ages(buffer, buffer.sample(64), ax=ax))[1]
    assert np.dot(shares, range(4)) == pytest.approx(buffer.stats()["mean_sample_age"])


def test_a_sample_that_has_left_still_has_an_age(ax):
    assert stairs(plots.ages(counting(4, capacity=2), [0], ax=ax)) == [[0.5, 0.5, 0, 0], [0, 0, 0, 1]]


def test_returns_are_those_of_whole_ended_episodes(ax):
    buffer = jr.ReplayBuffer(7)
    buffer.extend(reward=[9, 9, 1, 2, np.nan, 3, 4, 9], terminated=[0, 1, 0, 1, 1, 0, 1, 0])
    plots.returns(buffer, ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[4, 3], [7, 7]]
    assert ax.get_title() == "Returns of 2 episodes, and 1 not finite"


def test_each_part_of_a_reward_gets_a_line(ax):
    plots.returns(holding(reward=[[1, 10], [2, 20]], terminated=[0, 1]), ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[3], [30]]


def test_many_episodes_become_a_band_that_keeps_the_outlier(ax):
    plots.returns(holding(reward=np.arange(10_000) == 1234, terminated=np.ones(10_000, bool)), ax=ax)
    assert not ax.collections
    assert max(stairs(ax)[0]) == 1
    assert len(ax.lines[0].get_xdata()) == 500


GREY = np.arange(80).reshape(8, 10) / 79
RGB = np.arange(240, dtype=np.uint8).reshape(8, 10, 3)


@pytest.mark.parametrize(
    ("value", "spec", "picture"),
    [
        (GREY * 5 - 1, None, GREY),
        (GREY[..., None], None, GREY),
        (np.stack([0 * GREY] * 3 + [GREY]), None, GREY),
        (np.stack([0 * GREY] * 3 + [GREY], -1), None, GREY),
        (np.stack([0 * GREY] * 2 + [GREY]), jr.Frames(3), GREY),
        (np.stack([0 * GREY] * 2 + [GREY], -1), jr.Frames(3, axis=-1), GREY),
        (RGB, None, RGB),
        (RGB / 239, None, RGB / 239),
        (RGB.transpose(2, 0, 1), jr.Frames(1), RGB),
        (np.concatenate([0 * RGB, RGB], -1).transpose(2, 0, 1), jr.Frames(2), RGB),
        (np.stack([0 * RGB, RGB]), None, RGB),
    ],
)
def test_frames_shows_the_last_frame_in_any_layout(value, spec, picture, ax):
    plots.frames(holding(spec and {"obs": spec}, speed=np.zeros((1, 2, 3)), obs=value[None]), ax=ax)
    np.testing.assert_allclose(ax.images[0].get_array(), picture, atol=1e-6)


def test_frames_shows_one_envs_newest_steps_or_the_given_ones(ax):
    buffer = jr.ReplayBuffer(20, num_envs=2, output="numpy")
    buffer.extend(obs={r"$\bad$": np.arange(10).reshape(5, 2, 1, 1) * np.ones((2, 2))})
    render(plots.frames(buffer, field=r"obs.$\bad$", count=3, ax=ax))
    assert ticks(ax) == ["4", "6", "8"]
    assert [image.get_array()[0, 0] for image in ax.images] == [0, 0.5, 1]
    assert ticks(plots.frames(buffer, [[3, -1], [1, 0]], field=r"obs.$\bad$", count=2, ax=ax)) == ["3", "1"]


def test_long_ids_are_thinned_out_until_they_fit(ax):
    plots.frames(complete(200, 200), count=64, ax=ax).figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) > 4
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 8, 8, 3)], ids=["grey", "rgb"])
def test_blank_and_broken_values_can_be_drawn(value, shape, ax):
    buffer = holding(obs=np.full(shape, value), reward=[value], terminated=[True])
    render(plots.returns(buffer, ax=plots.frames(buffer, ax=ax)))
    assert len(ax.images) == 1
    assert len(ax.lines) == (value == 0)


@each_plot
def test_a_plot_refuses_what_is_no_filled_buffer(plot):
    with pytest.raises(ValueError, match="the buffer is empty"):
        plot(jr.ReplayBuffer(10))
    with pytest.raises(TypeError, match="takes a ReplayBuffer"):
        plot(complete().sample(2))
    with pytest.raises(TypeError, match="ax must be one matplotlib Axes"):
        plot(complete(), ax=Figure().subplots(2))
    with complete() as closed:
        pass
    with pytest.raises(ValueError, match="closed"):
        plot(closed)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (plots.priorities, ValueError, "needs a sampler such as Prioritized"),
        (plots.coverage, ValueError, "track_coverage=True"),
        (plots.returns, ValueError, r"needs a field 'reward' of numbers, but the fields are \['x'\]"),
        (plots.frames, ValueError, "no field of images among {'x': ()"),
        (lambda _: plots.returns(holding(reward=[1])), ValueError, "an episode that has ended"),
        (lambda _: plots.ages(counting(1, priority=0, sampler=plain())), ValueError, "none of the 1 steps"),
        (lambda _: plots.frames(complete(), [-1]), ValueError, "no ids"),
        (lambda _: plots.frames(complete(30), [0]), ValueError, "has left the buffer"),
        (lambda buffer: plots.frames(buffer, field="x"), ValueError, "field 'x' holds no images"),
        (lambda buffer: plots.frames(buffer, field="y"), ValueError, "no field 'y'"),
        (lambda buffer: plots.frames(buffer, count=65), ValueError, "from 1 to 64"),
        (lambda buffer: plots.ages(buffer, []), ValueError, "no samples"),
        (lambda buffer: plots.ages(buffer, [99]), ValueError, "never issued"),
        (lambda buffer: plots.ages(buffer, [0.5]), TypeError, "must be integers"),
        (lambda buffer: plots.ages(buffer, {"a": 1}), TypeError, "must be integers"),
        (lambda buffer: plots.ages(buffer, buffer.batches(2)), TypeError, "not the iterator"),
    ],
)
def test_a_plot_says_what_is_missing_and_leaves_no_figure(call, error, match):
    with refused(buffer := counting(4), error, match.replace("()", r"\(\)")):
        call(buffer)
    assert not pyplot.get_fignums()


@each_plot
def test_without_matplotlib_the_error_names_the_extra(plot, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match='"plots" extra'):
        plot(complete())


@pytest.mark.slow
def test_importing_jitreplay_and_making_a_card_import_neither_matplotlib_nor_ipython():
    code = """
        import sys, jitreplay as jr
        jr.plots.ages, jr.ReplayBuffer(4, output="numpy")._repr_mimebundle_()
        print({"matplotlib", "IPython", "torch"} & sys.modules.keys())
    """
    assert run_python(code) == "set()"
