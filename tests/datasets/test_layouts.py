"""Files as other libraries write them, loaded with no options."""

import base64
import json
import math
import pickle
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jitreplay.datasets import from_arrays, from_d4rl
from tests.datasets.samples import SHORTER, contents, ends
from tests.helpers import held

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


class Unloadable:
    def __reduce__(self):
        return int, ("unpickled",)


def d3rlpy_file(path, episodes, parts=("",)):
    with h5py.File(path, "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], version="2.1")
        file["num_episodes"] = episodes
        for index in range(episodes):
            obs = 10.0 * index + np.arange(3)
            file.update({f"observations_{index}{part}": obs for part in parts})
            file.update({f"actions_{index}": obs[:, None], f"rewards_{index}": obs[:, None]})
            file[f"terminated_{index}"] = index % 2 == 0
    return path


@pytest.mark.parametrize("load", [from_arrays, from_d4rl])
def test_d3rlpys_episodes_load_in_order_with_its_count_of_transitions(tmp_path, load):
    buffer = load(d3rlpy_file(tmp_path / "d.h5", 12))
    assert ends(buffer) == [(3, "terminated"), (2, "truncated")] * 6
    assert held(buffer, "reward")[-5:] == [100, 101, 102, 110, 111]
    assert held(buffer, "next_obs")[:5] == [1, 2, 2, 11, 12]


def test_d3rlpys_tuple_observations_are_tuples(tmp_path):
    buffer = from_d4rl(d3rlpy_file(tmp_path / "d.h5", 2, parts=("_0", "_1")))
    assert [part.tolist() for part in buffer.episode(1).next_obs] == [[11, 12]] * 2


@pytest.mark.parametrize(("rewards", "message"), [(None, "lacks key 'rewards_1'"), (np.ones((2, 1)), "has 2 rows")])
def test_a_damaged_d3rlpy_file_is_refused(tmp_path, rewards, message):
    with h5py.File(d3rlpy_file(tmp_path / "d.h5", 2), "a") as file:
        del file["rewards_1"]
        file.update({} if rewards is None else {"rewards_1": rewards})
        with pytest.raises(ValueError, match=message):
            from_d4rl(file)


def test_d3rlpys_first_format_has_its_time_limits_among_episode_terminals():
    data = {key: np.arange(7) for key in ("observations", "actions", "rewards")}
    data |= {"terminals": [0, 1, 0, 0, 0, 0, 0], "episode_terminals": [0, 1, 0, 0, 1, 0, 0]}
    assert ends(from_arrays(data)) == SHORTER


def imitation_npz(path, lengths, terminal, width=1, **changes):
    obs = np.concatenate([10.0 * index + np.arange(length + 1) for index, length in enumerate(lengths)])
    data = {"obs": obs, "acts": np.zeros((sum(lengths), width), "uint8"), "rews": np.arange(sum(lengths))}
    data |= {"terminal": terminal, "indices": np.cumsum(lengths[:-1]), "infos": [Unloadable()] * sum(lengths)}
    np.savez_compressed(path / "i.npz", **data | changes)
    return path / "i.npz"


@pytest.mark.parametrize("width", [1, 60_000, 140_000], ids=["one chunk", "four rows a chunk", "one row a chunk"])
def test_imitations_npz_keeps_every_step_and_final_observation(tmp_path, width):
    buffer = from_arrays(imitation_npz(tmp_path, [2, 1, 3], [True, False, True], width))
    assert ends(buffer) == [(2, "terminated"), (1, "cut"), (3, "terminated")]
    assert (held(buffer, "obs"), held(buffer, "next_obs")) == ([0, 1, 10, 20, 21, 22], [1, 2, 11, 21, 22, 23])
    assert held(buffer, "reward") == list(range(6))


def test_imitations_npz_may_hold_one_trajectory(tmp_path):
    assert ends(from_arrays(imitation_npz(tmp_path, [3], [True]))) == [(3, "terminated")]


def test_imitations_terminals_that_look_like_time_limits_get_a_warning(tmp_path):
    path = imitation_npz(tmp_path, [3, 2, 3], [True] * 3)
    with pytest.warns(UserWarning, match="2 of 3 trajectories.*max_episode_steps=3"):
        from_arrays(path)
    assert ends(from_arrays(path, max_episode_steps=3)) == [(3, "truncated"), (2, "terminated"), (3, "truncated")]
    assert set(from_arrays(path, max_episode_steps=math.inf).episodes()["end"]) == {"terminated"}


def test_imitations_indices_must_split_the_steps(tmp_path):
    with pytest.raises(ValueError, match="imitation's, but 'indices', .9., doesn't split 5 steps"):
        from_arrays(imitation_npz(tmp_path, [3, 2], [True] * 2, indices=[9]))


def test_imitations_folder_tells_time_limits_by_its_infos(tmp_path):
    table = {"obs": [[[0.0], [1], [2]], [[10.0], [11]]], "acts": [[0, 1], [2]], "rews": [[1.0, 2], [3.0]]}
    table |= {"terminal": [True, True], "infos": [["{}", '{"TimeLimit.truncated": true}'], ["{}"]]}
    (tmp_path / "state.json").write_text("{}")
    with pa.ipc.new_stream(str(tmp_path / "data-00000-of-00001.arrow"), pa.table(table).schema) as stream:
        stream.write(pa.table(table))
    for buffer in map(from_arrays, (tmp_path, tmp_path / "data-00000-of-00001.arrow")):
        assert (ends(buffer), held(buffer, "next_obs")) == ([(2, "truncated"), (1, "terminated")], [[1], [2], [11]])


def tianshou_file(path, obs, rings=None, **attributes):
    """Rows of -1 were never written. An episode terminates at 3."""
    obs = np.array(obs, float)
    steps = {"obs": obs, "obs_next": obs + 1, "act": obs, "rew": obs, "info/env_id": obs}
    steps |= {"terminated": obs == 3, "truncated": obs == 99, "done": obs == 3}
    with h5py.File(path / "t.hdf5", "w") as file:
        file.update({f"_meta/{key}": value for key, value in steps.items()} | (rings or {}))
        file.create_group("_meta/policy")
        file["_meta/info/note"] = np.frombuffer(pickle.dumps(Unloadable()), np.byte)
        file["_meta/info/note"].attrs["__data_type__"] = "pickled_ndarray"
        file["_indices"] = np.arange(len(obs))
        file.attrs.update({"maxsize": len(obs), "stack_num": 1} | attributes)
    return path / "t.hdf5"


@pytest.mark.parametrize("cursor", ["_insertion_idx", "_index"])
@pytest.mark.parametrize(("obs", "at"), [([2, 3, 4, 5, -1, -1], 4), ([5, 2, 3, 4], 1), ([2, 3, 4, 5], 0)])
def test_tianshous_ring_gives_its_steps_oldest_first(tmp_path, cursor, obs, at):
    path = tianshou_file(tmp_path, obs, _size=4, **{cursor: at})
    with h5py.File(path) as file:
        by_hand = {"obs": "_meta/obs", "action": "_meta/act", "reward": "_meta/rew", "terminated": "_meta/terminated"}
        by_hand |= {"truncated": "_meta/truncated", "done": "_meta/done"}
        for buffer in (from_d4rl(path), from_d4rl(file["_meta"]), from_d4rl(path, names=by_hand)):
            assert (held(buffer, "obs"), ends(buffer)) == ([2, 3, 4, 5], [(2, "terminated"), (2, "cut")])


def test_tianshous_rings_of_several_envs_are_never_joined(tmp_path):
    rings = {"_offset": [0, 3, 6], "_lengths": [3, 0, 2], "last_index": [0, 3, 7]}
    path = tianshou_file(tmp_path, [12, 10, 11, -1, -1, -1, 20, 21, -1], rings, _size=0)
    assert held(from_d4rl(path), "obs") == [10, 11, 12, 20, 21]
    assert held(from_d4rl(path, ignore="obs_next"), "next_obs") == [11, 12, 21]


def test_what_tianshou_pickled_or_would_stack_is_named(tmp_path):
    path = tianshou_file(tmp_path, [2, 3], _size=2, stack_num=4)
    with pytest.raises(TypeError, match="'info/note' was pickled by Tianshou"):
        from_d4rl(path, extras="info")
    with pytest.warns(UserWarning, match="Tianshou stacked 4 observations"):
        assert held(from_d4rl(path, extras="info", ignore="info/note"), "obs") == [2, 3]


def rllib_columns():
    obs = np.array([0.0, 1, 2, 50, 51, 52, 3, 4, 5, 53, 54, 55])  # two envs' fragments of three steps
    data = {"obs": obs, "new_obs": obs + 1, "actions": obs, "rewards": obs, "terminateds": obs == 5, "t": obs % 50}
    data |= {"truncateds": obs == 55, "eps_id": np.where(obs < 50, "a", "b")}
    return {key: value.tolist() for key, value in data.items()} | {"agent_id": [None] * 12, "module_id": [None] * 12}


def write_rllib(folder, columns, form):
    if form == "parquet":
        pq.write_table(pa.table(columns), folder / "0_000000_000000.parquet")
        return folder
    batches = [{key: value[at : at + 6] for key, value in columns.items()} for at in (0, 6)]
    (folder / "output-0.json").write_text("\n".join(json.dumps(each | {"type": "SampleBatch"}) for each in batches))
    return folder / "output-0.json"


@pytest.mark.parametrize("form", ["parquet", "json"])
def test_rllibs_fragments_keep_their_own_next_observations(tmp_path, form):
    buffer = from_arrays(write_rllib(tmp_path, rllib_columns(), form))
    assert ends(buffer) == [(3, "cut"), (3, "cut"), (3, "terminated"), (3, "truncated")]
    assert held(buffer, "next_obs") == rllib_columns()["new_obs"]


@pytest.mark.parametrize("form", ["parquet", "json"])
def test_rllibs_packed_observations_are_refused(tmp_path, form):
    packed = base64.b64encode(b"\x04\x22\x4d\x18" + pickle.dumps(Unloadable())).decode()
    with pytest.raises(ValueError, match="RLlib's compressed pickles.*output_compress_columns"):
        from_arrays(write_rllib(tmp_path, rllib_columns() | {"obs": [packed] * 12}, form))


def test_rllibs_files_are_read_in_the_order_of_their_numbers_with_the_keys_of_all(tmp_path):
    table = pa.table(rllib_columns())
    pq.write_table(table[:6], tmp_path / "run-2.parquet")
    pq.write_table(table[6:].append_column("action_logp", pa.array([0.0] * 6)), tmp_path / "run-10.parquet")
    with pytest.warns(UserWarning, match="'action_logp'. weren't read"):
        assert held(from_arrays(tmp_path), "obs") == rllib_columns()["obs"]
    with pytest.raises(ValueError, match="'action_logp' lacks a value in row 0"):
        from_arrays(tmp_path, extras="action_logp")


def test_rllibs_whole_episodes_are_refused():
    with pytest.raises(ValueError, match="output_write_episodes=False"):
        from_arrays(pa.table({"item": [b"\x80"]}))


def test_rays_tensors_get_their_shape_back(tmp_path):
    table = pa.table(rllib_columns()).drop_columns("actions")
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}
    field = pa.field("actions", pa.large_list(pa.int64()), metadata=metadata)
    pq.write_table(table.append_column(field, pa.array([range(6)] * 12, field.type)), tmp_path / "r.parquet")
    assert held(from_arrays(tmp_path / "r.parquet"), "action")[0] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", ["steps.pkl", "steps.pt"])
def test_a_pickle_is_refused_as_one(tmp_path, name):
    (tmp_path / "steps.pkl").write_bytes(pickle.dumps(Unloadable()))
    torch.save({"obs": Unloadable()}, tmp_path / "steps.pt")
    with pytest.raises(ValueError, match="is a pickle"):
        from_arrays(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "zipped", "cause"),
    [
        ("meta/info.json", False, "a LeRobot dataset"),
        (".zgroup", False, "a Zarr store"),
        ("data/.zgroup", True, "a Zarr store"),
        ("steps.csv", True, "no .npy member"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, zipped, cause):
    (tmp_path / "set" / name).parent.mkdir(parents=True)
    (tmp_path / "set" / name).write_text("{}")
    with pytest.raises(ValueError, match=cause):
        from_arrays(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set") if zipped else tmp_path / "set")


@pytest.fixture(scope="module")
def rollout():
    envs = pytest.importorskip("torchrl.envs")
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.Compose(envs.StepCounter(15), envs.InitTracker()))
    env.set_seed(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        data = env.rollout(120, break_when_any_done=False)
    assert data["next", "terminated"].any()
    assert data["next", "truncated"].any()
    return data


def assert_holds(buffer, data):
    assert held(buffer, "obs") == data["observation"].tolist()
    assert held(buffer, "next_obs") == data["next", "observation"].tolist()
    for name in ("reward", "terminated", "truncated"):
        assert held(buffer, name) == data["next", name].ravel().tolist()


@pytest.mark.parametrize("names", [None, {"reward": "next/reward"}, {"terminated": "next/terminated"}])
def test_torchrls_flags_are_those_under_next(rollout, names):
    assert_holds(from_arrays(rollout, names=names), rollout)


@pytest.mark.parametrize("separator", [".", "_", "/"])
def test_torchrls_keys_may_be_flattened(rollout, separator):
    data = rollout.exclude("step_count", "is_init", ("next", "step_count"), ("next", "is_init"))
    assert_holds(from_arrays(data.flatten_keys(separator)), rollout)


def test_torchrls_envs_are_read_one_after_another_from_each_form(rollout, tmp_path):
    data = rollout.reshape(4, 30)
    data.memmap(tmp_path / "mapped")
    data.to_h5(tmp_path / "data.h5").close()
    np.savez(tmp_path / "data.npz", **data.flatten_keys("/"))
    for source in (data, tmp_path / "mapped", tmp_path / "data.h5", tmp_path / "data.npz"):
        assert_holds(buffer := from_arrays(source), rollout)
        assert {30, 60, 90} <= {*np.cumsum(buffer.episodes()["length"])}


@pytest.mark.parametrize("capacity", [50, 200])
def test_torchrls_saved_buffer_gives_its_steps_oldest_first(rollout, tmp_path, capacity):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity))
    for part in rollout.clone().split(20):
        theirs.extend(part)
    theirs.dumps(tmp_path)
    assert_holds(from_arrays(tmp_path), rollout[-capacity:])


def test_torchrls_observation_may_have_any_name_or_several(rollout):
    data = rollout.clone()
    for side in (data, data["next"]):
        side.rename_key_("observation", "position")
    assert_holds(from_arrays(data), rollout)
    for side in (data, data["next"]):
        side["velocity"] = -side["position"]
    assert list(from_arrays(data).fields["next_obs"]) == ["position", "velocity"]
    assert_holds(from_arrays(data, names={"obs": "position"}, ignore=["velocity", "next/velocity"]), rollout)


def test_torchrls_padding_is_refused_with_advice_that_works(rollout):
    from torchrl.collectors.utils import split_trajectories

    data = rollout.clone().set(("collector", "traj_ids"), rollout["is_init"].ravel().cumsum(0))
    padded = split_trajectories(data, prefix="collector")
    with pytest.raises(ValueError, match=r"padded.*data\[data\[\('collector', 'mask'\)\]\]"):
        from_arrays(padded)
    assert contents(from_arrays(padded[padded["collector", "mask"]])) == contents(from_arrays(rollout))
