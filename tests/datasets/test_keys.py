"""No key passes in silence, and a message's advice gives a right load."""

import ast
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import jitreplay as jr
from jitreplay.datasets import from_arrays
from tests.datasets.samples import ENDS, SHORTER, contents, d4rl, ends, online
from tests.helpers import held, refused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIRST, LAST = [1, 0, 1, 0, 0, 1, 0], [0, 1, 0, 0, 1, 0, 0]


def bare(**more):
    """The three episodes, with nothing to show where the second ends."""
    return d4rl("timeouts", "next_observations") | {key: np.array(value) for key, value in more.items()}


def advice(error, option):
    return ast.literal_eval(re.search(option + r"=(\{.*?\}|\[.*?\])", str(error.value))[1])


@pytest.mark.parametrize(
    "spell",
    [
        str.upper,
        str.title,
        lambda key: f" {key} ",
        *(lambda key, c=c: key.replace("_", c) for c in ["", " ", "-", "."]),
    ],
)
def test_case_and_separators_do_not_matter(load, spell):
    assert contents(load({spell(key): value for key, value in d4rl().items()})) == contents(load(d4rl()))


@pytest.mark.parametrize("key", ["Observations", "Next Obs", "new_obs", "Terminals", "TIMEOUTS", "next_terminals"])
def test_a_usual_spelling_wins_over_a_loose_one(key):
    with pytest.warns(UserWarning, match=rf"\['{key}'\] weren't read"):
        assert contents(from_arrays(d4rl(**{key: [1] * 7}))) == contents(from_arrays(d4rl()))


def test_two_loose_matches_are_refused():
    data = d4rl("actions", Action=[0] * 7, ACTS=[1] * 7)
    with pytest.raises(ValueError, match="'Action' and 'ACTS' could both be action"):
        from_arrays(data)


def test_a_loose_flag_that_cannot_be_read_is_not_passed_over():
    with pytest.raises(TypeError, match="'Timeouts'.*None, in row 6"):
        from_arrays(d4rl("timeouts") | {"Timeouts": [0] * 6 + [None]})


def test_unread_keys_are_named_in_one_warning(load):
    data = d4rl(cost=range(7), seed=3) | {"debug/a": np.zeros(7), "infos/qpos": np.zeros(7), "metadata/name": 1}
    with pytest.warns(UserWarning, match="weren't read") as seen:
        load(data)
    (warning,) = seen
    assert sorted(re.findall(r"'(\S+)'", str(warning.message))) == ["cost", "debug/a", "seed"]
    assert "cost" in load(data, extras="cost", ignore=["seed", "debug/*", "absent"]).fields
    assert len(load(data, fields={"cost": None}, ignore=["seed", "debug"])) == 7


def test_an_ignored_key_is_not_read_even_if_it_is_known():
    assert ends(from_arrays(d4rl("next_observations"), ignore="timeouts", max_episode_steps=9))[1] == (4, "cut")
    with pytest.raises(ValueError, match="ignore= can't list it"):
        from_arrays(d4rl(), names={"obs": "observations"}, ignore="observations")


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": FIRST},
        {"Episode Start": np.array(FIRST, bool)[:, None]},
        {"episode_starts": [0, 2, 5]},
        {"episode_id": [7, 7, 3, 3, 3, 7, 7]},
        {"eps_id": np.array(list("aabbbcc"), "S")},
        {"episode_ends": [2, 5, 7]},
        {"episode_lengths": [2, 3, 2]},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_a_known_key_of_boundaries_is_read(load, marks):
    assert contents(load(bare(**marks))) == contents(load(d4rl("next_observations")))


def test_a_boundary_that_the_timeouts_miss_cuts_the_episode():
    buffer = from_arrays(bare(episode=[0, 0, 1, 1, 1, 2, 2], timeouts=[0] * 7))
    assert ends(buffer) == [(2, "terminated"), (2, "cut"), (1, "cut")]
    assert held(buffer, "next_obs") == [11, 11, 21, 22, 31]


@pytest.mark.parametrize("width", [40_000, 140_000], ids=["six rows a chunk", "one row a chunk"])
def test_no_step_leads_into_the_next_episode_where_starts_are_the_only_boundary(width):
    obs = np.concatenate([100.0 * episode + np.arange(length) for episode, length in enumerate([6, 4, 1, 6, 6])])
    data = {"obs": obs, "act": np.zeros((23, width), "uint8"), "rew": obs, "episode_starts": obs % 100 == 0}
    with pytest.raises(ValueError, match="no key holds terminated"):
        from_arrays(data)
    with pytest.raises(ValueError, match="marks an episode's first step"):
        from_arrays(data, names={"terminated": "episode_starts"})
    buffer = from_arrays(data, names={"terminated": None}, max_episode_steps=6)
    assert ends(buffer) == [(5, "truncated"), (3, "truncated"), (5, "truncated"), (5, "truncated")]
    assert held(buffer, "next_obs") == [value + 1 for value in held(buffer, "obs")]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("time_limit_reached", [0, 0, 0, 0, 1, 0, 0]),
        ("EpisodeOver", LAST),
        ("episode_ends", LAST),
        ("new_episode", FIRST),
        ("resets", FIRST),
        ("start_indices", [0, 2, 5]),
        ("rollout_no", [0, 0, 1, 1, 1, 2, 2]),
        ("t", [0, 1, 0, 1, 2, 0, 1]),
        ("step_count", [1, 2, 1, 2, 3, 1, 2]),
        ("step_type", [0, 2, 0, 1, 2, 0, 1]),
        ("path_lengths", [2, 3, 2]),
        ("log/traj", [0, 0, 1, 1, 1, 2, 2]),
    ],
)
def test_an_unknown_key_that_marks_an_end_is_refused_with_advice_that_works(key, values):
    data = bare(**{key: values})
    with refused(buffer := online(), ValueError, f"'{key}' seems to end an episode after row 4"):
        from_arrays(data, into=buffer, max_episode_steps=9)
    with pytest.raises(ValueError, match="seems to end") as error:
        from_arrays(data)
    assert ends(from_arrays(data, names=advice(error, "names"))) == SHORTER
    assert len(from_arrays(data, ignore=advice(error, "ignore"), max_episode_steps=9)) == 6
    with pytest.warns(UserWarning, match="weren't read"):  # it says nothing new
        assert ends(from_arrays(d4rl(**{key: values}))) == ENDS


@pytest.mark.parametrize(
    "other",
    [{"last_action": FIRST}, {"episode_return": range(7)}, {"discount": [0.99] * 7}, {"reset": LAST}, {"Timeout": 9}],
)
def test_a_key_that_only_sounds_like_a_boundary_changes_nothing(other):
    with pytest.warns(UserWarning, match="weren't read"):
        assert contents(from_arrays(d4rl(**other))) == contents(from_arrays(d4rl()))


@pytest.mark.parametrize(
    "other",
    [{"not_done": np.logical_not(LAST)}, {"nonterminal": [1, 0, 1, 1, 1, 1, 1]}, {"next_done": np.roll(LAST, -1)}],
)
def test_an_inverted_or_shifted_copy_of_the_flags_changes_nothing(other):
    with pytest.warns(UserWarning, match="weren't read"):
        assert contents(from_arrays(d4rl(**other))) == contents(from_arrays(d4rl()))


@pytest.mark.parametrize("key", ["time", "frame_index", "step_count"])
def test_a_clock_that_the_next_observations_contradict_changes_nothing(key):
    with pytest.warns(UserWarning, match="weren't read"):
        assert contents(from_arrays(d4rl(**{key: [1, 2, 3, 0, 1, 2, 3]}))) == contents(from_arrays(d4rl()))


def test_a_count_that_shows_an_end_where_the_observations_happen_to_run_on_is_refused():
    data = d4rl("timeouts", next_observations=[11, 12, 21, 22, 30, 31, 32], t=[0, 1, 0, 1, 2, 0, 1])
    with pytest.raises(ValueError, match="'t' seems to end an episode after row 4") as error:
        from_arrays(data)
    assert ends(from_arrays(data, names=advice(error, "names"))) == ENDS


def test_a_group_for_each_episode_is_refused_with_advice_that_works():
    groups = {"demo_0": d4rl(), "demo_1": d4rl()}
    with pytest.raises(ValueError, match="2 groups, such as 'data/demo_0' and 'data/demo_1'.*one by one, with into="):
        from_arrays({"data": groups})
    buffer = jr.ReplayBuffer(14)
    for group in groups.values():
        from_arrays(group, into=buffer)
    assert ends(buffer) == ENDS * 2


def test_boundaries_that_cannot_be_read_are_refused():
    with pytest.raises(ValueError, match="'episode_ends' seems to mark episodes, but not in a way"):
        from_arrays(bare(episode_ends=[1, 4, 6]))
    with pytest.raises(ValueError, match="'rewards' as 'first'"):
        from_arrays(d4rl(), names={"first": "rewards", "reward": "rewards"})


def test_episodes_that_take_turns_need_next_observations():
    with pytest.raises(ValueError, match="sort them by episode"):
        from_arrays(bare(episode=[0, 1, 0, 1, 0, 1, 0]))


def test_an_inverted_flag_is_named_as_one():
    data = d4rl("terminals", not_done=[1, 0, 1, 1, 1, 1, 1])
    with pytest.raises(ValueError, match="no key holds terminated") as error:
        from_arrays(data)
    assert ends(from_arrays(data, names=advice(error, "names"))) == ENDS


def test_the_advice_on_is_first_names_a_key_that_is_there():
    with pytest.raises(ValueError, match="RLDS") as error:
        from_arrays(bare(is_first=FIRST))
    assert ends(from_arrays(bare(is_first=FIRST), names=advice(error, "names"))) == SHORTER


@pytest.mark.parametrize("key", ["obs_tp1", "s_prime", "next_obs_raw", "obs_2", "s_", "obs'", "nobs"])
def test_an_unknown_key_like_a_next_observation_is_refused_with_advice_that_works(load, key):
    data = d4rl("next_observations", **{key: d4rl()["next_observations"]})
    with pytest.raises(ValueError, match="looks like a next observation") as error:
        load(data)
    assert contents(load(data, names=advice(error, "names"))) == contents(load(d4rl()))
    assert ends(load(data, ignore=advice(error, "ignore"))) == SHORTER


def test_the_next_observation_follows_the_name_of_the_observation():
    data = {key.replace("observations", "pixels"): value for key, value in d4rl().items()}
    assert contents(from_arrays(data, names={"obs": "pixels"})) == contents(from_arrays(d4rl()))


def test_data_with_no_reward_loads_once_that_is_said():
    with pytest.raises(ValueError, match="no key holds reward") as error:
        from_arrays(d4rl("rewards"))
    buffer = from_arrays(d4rl("rewards", "next_observations"), fields=advice(error, "fields"))
    assert (ends(buffer), "reward" in buffer.fields) == (SHORTER, False)


def test_an_entry_that_is_left_out_is_not_read():
    data = d4rl("observations", "next_observations") | {"obs": {"x": np.arange(7), "note": [object()] * 7}}
    assert from_arrays(data, fields={"obs": {"note": None}}).fields["obs"] == {"x": jr.Field((), "int64")}


def cells():
    """A list for each column, and the same steps as arrays."""
    arrays = d4rl()
    for key in ("observations", "next_observations"):
        arrays[key] = arrays[key][:, None, None] + np.zeros((2, 3))
    return {key: value.tolist() for key, value in arrays.items()}, arrays


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda lists: dict(pd.DataFrame(lists, index=np.arange(7.0)[::-1])),
        lambda lists: pd.DataFrame({key: list(np.array(value)) for key, value in lists.items()}).convert_dtypes(),
        pa.table,
        pa.record_batch,
        lambda lists: pa.concat_tables([pa.table(lists)[:3], pa.table(lists)[3:]]),
        lambda lists: pa.table(lists).to_pandas(),
    ],
    ids=["lists", "series", "arrays", "table", "batch", "chunks", "arrays of arrays"],
)
def test_a_table_with_an_array_in_each_cell_loads_as_the_arrays_do(make):
    lists, arrays = cells()
    buffer = from_arrays(make(lists))
    for name in buffer.fields:
        assert held(buffer, name) == held(from_arrays(arrays), name)


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_table_loads_from_its_file(tmp_path, write):
    lists, arrays = cells()
    write(pa.table(lists), tmp_path / "steps")
    assert contents(from_arrays(tmp_path / "steps")) == contents(from_arrays(arrays))


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table])
def test_dicts_in_cells_nest_and_a_bad_column_that_is_unread_stops_nothing(make):
    data = d4rl("next_observations") | {"observations": [{"x": t, "y": [t, t]} for t in range(7)]}
    buffer = from_arrays(make(data | {"infos": [[1], None, [], [], [], [], []]}))
    assert buffer.get(buffer.ids()).obs["y"].tolist() == [[0, 0], [1, 1], [2, 2], [3, 3], [5, 5]]


def test_a_named_index_is_a_key():
    frame = pd.DataFrame(bare(episode=[0, 0, 1, 1, 1, 2, 2])).set_index("episode")
    assert ends(from_arrays(frame)) == SHORTER


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table])
@pytest.mark.parametrize("cell", [None, [1.0], [1.0, None]])
def test_a_missing_or_misshapen_cell_is_refused_by_its_row(make, cell):
    with pytest.raises((TypeError, ValueError), match="'actions'.*row 5|row 5 of key 'actions'"):
        from_arrays(make(d4rl() | {"actions": [[0.0, 1.0]] * 5 + [cell, [0.0, 1.0]]}))


def test_a_missing_value_of_pandas_is_not_taken_for_nan():
    frame = pd.DataFrame(d4rl() | {"rewards": pd.array([1, 2, None, 4, 5, 6, 7], "Int64")})
    with pytest.raises(TypeError, match="'rewards'.*<NA>, in row 2"):
        from_arrays(frame)


def test_the_item_that_is_no_number_is_named_with_its_row():
    with pytest.raises(TypeError, match="'reward' must hold numbers, not objects such as None, in row 2"):
        jr.ReplayBuffer(4, {"reward": jr.Field()}).extend(reward=[0.5, 1.0, None])
