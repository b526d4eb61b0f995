import math
import sys
import zipfile

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import jitreplay as jr
from jitreplay.datasets import from_arrays, from_d4rl, from_minari, to_minari
from tests.costs import peak_bytes
from tests.datasets.samples import ENDS, SHORTER, contents, d4rl, ends, online
from tests.helpers import ROOT, held, observe, refused, run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def test_float64_columns_and_float_flags_become_the_usual_fields(load):
    data = d4rl()
    buffer = load(data | {key: data[key][:, None] for key in ("rewards", "terminals", "actions")})
    assert buffer.fields == {
        "obs": jr.Field(),
        "action": jr.Field((1,)),
        "reward": jr.Field(),
        "next_obs": jr.Field(),
        "terminated": jr.Field((), bool),
        "truncated": jr.Field((), bool),
    }
    assert (buffer.capacity, ends(buffer)) == (7, ENDS)
    assert held(buffer, "next_obs") == [11, 12, 21, 22, 23, 31, 32]
    assert held(buffer, "reward") == [1, 2, 3, 4, 5, 6, 7]


def test_without_next_observations_none_comes_from_another_episode(load):
    buffer = load(d4rl("next_observations"))
    assert (buffer.capacity, ends(buffer)) == (5, SHORTER)
    assert held(buffer, "obs") == [10, 11, 20, 21, 30]
    assert held(buffer, "next_obs") == [11, 11, 21, 22, 31]
    assert held(buffer, "reward") == [1, 2, 3, 4, 6]


def test_a_learner_bootstraps_only_from_real_observations():
    buffer = from_arrays(d4rl("next_observations"), sampler=jr.Epochs(), views=[jr.NStep(3, 0.5)], output="numpy")
    batch = buffer.sample(5)
    found = sorted(zip(batch.obs, batch.reward, batch.discount * batch.next_obs))
    assert found == [(10, 2, 0), (11, 2, 0), (20, 5, 22 / 4), (21, 4, 22 / 2), (30, 6, 31 / 2)]


def test_a_step_with_both_flags_keeps_its_reward():
    buffer = from_arrays(d4rl("next_observations", terminals=[0, 0, 0, 0, 1, 0, 1]))
    assert held(buffer, "reward") == [1, 2, 3, 4, 5, 6, 7]
    assert held(buffer, "truncated") == [0, 0, 0, 0, 1, 0, 0]


def test_without_timeouts_a_jump_in_the_observations_is_one(load):
    assert contents(load(d4rl("timeouts"))) == contents(load(d4rl()))


def test_a_jump_that_the_timeouts_miss_cuts_the_episode_and_changes_no_flag():
    buffer = from_arrays(d4rl(timeouts=[0] * 7))
    assert ends(buffer) == [(2, "terminated"), (3, "cut"), (2, "cut")]
    assert not any(held(buffer, "truncated"))


def test_nan_and_rounding_are_no_jump():
    obs = np.array([0.1, np.nan, 0.3, 0.4])
    data = {"obs": obs[:-1].astype("float32"), "next_obs": obs[1:], "act": [0] * 3, "rew": [0] * 3, "terminal": [0] * 3}
    assert ends(from_arrays(data)) == [(3, "cut")]


def test_a_nan_in_one_member_of_a_record_hides_no_jump_in_another():
    obs, next_obs = (np.array([(np.nan, x) for x in xs], "f4,i4") for xs in ([0, 1, 7], [1, 2, 8]))
    data = {"obs": obs, "next_obs": next_obs, "act": [0] * 3, "rew": [0] * 3, "terminal": [0] * 3, "timeouts": [0] * 3}
    assert ends(from_arrays(data, output="numpy")) == [(2, "cut"), (1, "cut")]


def test_shuffled_rows_are_never_joined():
    with pytest.warns(UserWarning, match="in 5 of 7 rows.*shuffled"):
        buffer = from_arrays({key: value[::-1] for key, value in d4rl("timeouts").items()})
    assert buffer.episodes()["length"].tolist() == [1] * 7


def test_a_hidden_time_limit_is_counted_from_each_episodes_start(load):
    buffer = load(d4rl("timeouts", "next_observations"), max_episode_steps=3)
    assert contents(buffer) == contents(load(d4rl("next_observations")))


def test_a_time_limit_that_cannot_be_seen_gets_a_warning(load):
    with pytest.warns(UserWarning, match="no end is 5 steps. Pass the limit as max_episode_steps=") as seen:
        load(d4rl("timeouts", "next_observations"))
    assert seen[0].filename == load.__code__.co_filename
    assert ends(load(d4rl("timeouts", "next_observations"), max_episode_steps=math.inf))[1] == (4, "cut")


@pytest.mark.parametrize("width", [40_000, 140_000], ids=["six rows a chunk", "one row a chunk"])
@pytest.mark.parametrize("has_next", [False, True])
def test_ends_fall_right_wherever_the_chunks_do(tmp_path, width, has_next):
    obs, final, terminals, expected = [], [], [], []
    for episode, length in enumerate([4, 1, 4, 4, 3, 4, 2, 1, 4, 4, 3, 4]):
        for t in range(length):
            now, is_last = 10 * episode + t, t == length - 1
            obs, final, terminals = [*obs, now], [*final, now + 1], [*terminals, is_last and length < 4]
            if has_next:
                expected.append((now, now + 1, terminals[-1], t == 3))
            elif t < 3:
                expected.append((now, now + (not is_last), is_last, t == 2 and length == 4))
    data = {"obs": obs, "action": np.zeros((len(obs), width), "uint8"), "reward": obs, "terminals": terminals}
    np.savez(tmp_path / "data.npz", **data | ({"next_obs": final} if has_next else {}))
    buffer = from_arrays(tmp_path / "data.npz", max_episode_steps=None if has_next else 4)
    found = list(zip(*(held(buffer, name) for name in ("obs", "next_obs", "terminated", "truncated"))))
    assert found[:-1] == expected[:-1]
    assert found[-1][:2] == expected[-1][:2]


@pytest.mark.parametrize(
    ("without", "options"),
    [(["terminals"], {}), (["timeouts"], {}), ([], {}), (["terminals", "timeouts"], {"max_episode_steps": 3})],
)
def test_dones_are_split_by_whatever_else_is_known(without, options):
    assert ends(from_arrays(d4rl("next_observations", *without, dones=[0, 1, 0, 0, 1, 0, 0]), **options)) == SHORTER


@pytest.mark.parametrize("flags", [{"is_last": [0, 1, 0, 0, 1, 0, 1]}, {"is_first": [1, 0, 1, 0, 0, 1, 0]}])
def test_rows_that_may_hold_only_a_final_observation_are_refused(flags):
    data = d4rl("next_observations", "timeouts", **flags)
    with pytest.raises(ValueError, match="RLDS"):
        from_arrays(data, max_episode_steps=1000)


def test_is_last_ends_episodes_of_whole_steps_once_it_is_named():
    data = d4rl("timeouts", is_last=[0, 1, 0, 0, 1, 0, 1], is_first=[1, 0, 1, 0, 0, 1, 0])
    assert ends(from_arrays(data, names={"done": "is_last"})) == [(2, "terminated"), (3, "truncated"), (2, "truncated")]


@pytest.mark.parametrize("limit", [None, 4])
def test_masks_beside_dones_are_zero_at_terminations(load, limit):
    data = d4rl("terminals", "timeouts", dones_float=[0, 1, 0, 0, 1, 0, 1], masks=[1, 0, 1, 1, 1, 1, 1])
    assert ends(load(data, max_episode_steps=limit)) == [(2, "terminated"), (3, "truncated"), (2, "truncated")]


@pytest.mark.parametrize(("masks", "limit"), [(False, 1000), (True, 999)])
def test_terminations_that_look_like_time_limits_get_a_warning(masks, limit):
    obs = np.arange(1998.0)
    data = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs, "dones_float": obs % 999 == 998}
    data |= {"masks": ~data["dones_float"]} if masks else {}
    with pytest.warns(UserWarning, match="2 of 2 terminations.*max_episode_steps=999"):
        from_arrays(data, max_episode_steps=limit)
    assert ends(from_arrays(data, max_episode_steps=999, names={"not_terminated": None})) == [(999, "truncated")] * 2


def test_lone_dones_mean_what_the_caller_says():
    data = d4rl("terminals", "timeouts", dones=[0, 1, 0, 0, 1, 0, 1])
    assert set(from_arrays(data, names={"terminated": "dones"}).episodes()["end"]) == {"terminated"}
    assert set(from_arrays(data, names={"terminated": None}).episodes()["end"]) == {"truncated"}
    assert held(from_arrays(data, ends=jr.Ends("dones", None)), "dones") == [0, 1, 0, 0, 1, 0, 1]


def test_a_buffer_with_no_truncated_field_is_cut_at_timeouts():
    buffer = from_arrays(d4rl(done=[0, 1, 0, 0, 1, 0, 0]), ends=jr.Ends("done", None))
    assert ends(buffer) == [(2, "terminated"), (3, "cut"), (2, "cut")]
    assert list(buffer.fields) == ["obs", "action", "reward", "next_obs", "done"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (d4rl("terminals", "timeouts", dones=[0] * 7), {}, "'dones' doesn't tell.*names={'terminated': 'dones'}"),
        (d4rl("terminals"), {}, "no key holds terminated.*names={'terminated': None}"),
        (d4rl("actions"), {}, "no key holds action: the keys are .*'observations', "),
        (d4rl(states=[0] * 7), {}, "'observations' and 'states' could both be obs.*names="),
        (d4rl(rewards=[0] * 6), {}, "'rewards' has 6 rows, but key 'observations' has 7"),
        (d4rl(rewards=1), {}, "'rewards' must have a row for each step"),
        (d4rl(terminals=[0] * 6 + [0.5]), {}, "'terminals' must hold only 0 and 1, but row 6 is 0.5"),
        (d4rl(timeouts=[np.nan] * 7), {}, "'timeouts' must hold only 0 and 1, but row 0 is nan"),
        (d4rl(terminals=np.zeros((7, 2))), {}, "'terminals' must hold one 0 or 1 a step"),
        (d4rl(next_observations=np.zeros((7, 2))), {}, r"shaped alike, but their steps are \(\) and \(2,\)"),
        (d4rl(rewards=[0] * 6 + [1e39]), {}, "'reward' is float32, which can't hold 1e.39"),
        ({key: value[:0] for key, value in d4rl().items()}, {}, "holds no step"),
        (d4rl(), {"extras": "infos"}, "there is no key 'infos'"),
        (d4rl(cost=[0] * 7), {"extras": "cost"}, "there is no field 'cost'"),
        (d4rl(), {"names": {"observation": "x"}}, "each field in names must be one of"),
        (d4rl(), {"max_episode_steps": 0}, "max_episode_steps must be a whole number"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_data_is_refused_before_anything_is_added_or_cut(load, data, options, message):
    buffer = online()
    with refused(buffer, ValueError, message):
        load(data, into=buffer, **options)
    assert ends(buffer) == [(1, "open")]


def test_a_fault_in_the_last_chunk_is_found_before_the_first_is_added():
    data = {key: np.zeros(200_000) for key in d4rl()}
    data["actions"][-1] = 1e39
    with refused(buffer := online(1e6), ValueError, "'action' is float32"):
        from_arrays(data, into=buffer)


def test_options_that_would_misread_a_termination_are_refused():
    with pytest.raises(ValueError, match="has no field for them"):
        from_arrays(d4rl(), ends=jr.Ends(None, None))
    with pytest.raises(ValueError, match="Hindsight reads the goal that a terminated step achieved"):
        from_arrays(d4rl("next_observations"), views=[jr.Hindsight(np.equal, terminated_fn=None)])


def test_an_object_array_is_refused_if_needed_and_never_unpickled(tmp_path):
    class Unloadable:
        def __reduce__(self):
            return int, ("unpickled",)

    np.savez(tmp_path / "data.npz", **d4rl(), infos=np.array([Unloadable()] * 7))
    with np.load(tmp_path / "data.npz", allow_pickle=True) as file:
        assert len(from_arrays(file)) == 7
        with pytest.raises(TypeError, match="'infos' holds Python objects"):
            from_arrays(file, extras="infos")


def test_a_damaged_npz_is_refused(tmp_path):
    np.savez(path := tmp_path / "data.npz", **d4rl())
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "short.npz", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[:-8])
    with pytest.raises(ValueError, match="'observations' has shape .7,., but its data ends early"):
        from_arrays(tmp_path / "short.npz")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="isn't a whole .npz"):
        from_arrays(path)


def test_fortran_order_and_byte_order_do_not_matter(load):
    actions = np.arange(42.0).reshape(7, 2, 3)
    buffer = load(d4rl() | {"actions": np.asfortranarray(actions), "rewards": np.arange(7, dtype=">f8")})
    assert (held(buffer, "action"), held(buffer, "reward")) == (actions.tolist(), list(range(7)))


def test_groups_nest_and_extras_are_stored_on_request(load):
    data = d4rl("observations", "next_observations")
    data |= {"observations/a": np.arange(7), "observations/b": np.ones((7, 2)), "metadata/seed": 3}
    data |= {"infos/qpos": np.arange(7) * 10, "infos/qvel": np.zeros(7)}
    assert "infos" not in load(data).fields
    assert list(load(data, extras="infos/*").fields["infos"]) == ["qpos", "qvel"]
    buffer = load(data, extras=["infos/qpos"], fields={"obs": {"b": None}})
    steps = buffer.get(buffer.ids())
    assert {key: value.tolist() for key, value in steps.infos.items()} == {"qpos": [0, 10, 20, 30, 50]}
    assert {key: value.tolist() for key, value in steps.next_obs.items()} == {"a": [1, 1, 3, 4, 6]}


def test_a_mapping_may_hold_tuples_tensors_and_lists():
    data = {"pixels": (torch.arange(3.0, requires_grad=True), [5, 6, 7]), "action": [0, 1, 2], "reward": [1, 2, 3]}
    buffer = from_arrays(data | {"terminated": [False, False, True]}, names={"obs": "pixels"}, max_episode_steps=9)
    assert [part.tolist() for part in buffer.episode(0).next_obs] == [[1, 2, 2], [6, 7, 7]]


def test_a_declared_obs_covers_next_obs():
    data = d4rl()
    data["observations"] += 0.1
    data["next_observations"] += 0.1
    assert held(from_arrays(data, fields={"obs": jr.Field((), "float64")}), "next_obs")[0] == 11.1


def test_frames_are_kept_once(load):
    film = np.random.default_rng(0).integers(256, size=(303, 32, 32), dtype="uint8")
    stacks = np.stack([film[t : t + 4] for t in range(300)])
    data = dict.fromkeys(["actions", "rewards", "terminals", "timeouts"], np.zeros(300)) | {"observations": stacks}
    buffer = load(data, fields={"obs": jr.Frames()}, output="numpy")
    assert np.array_equal(buffer.get(buffer.ids()).next_obs, stacks[1:])
    assert buffer.nbytes < stacks.nbytes / 2


def test_only_a_given_capacity_drops_steps_without_a_warning():
    assert held(from_arrays(d4rl(), capacity=3), "obs") == [22, 30, 31]
    with pytest.warns(UserWarning, match="needs a capacity of 7 steps, but the buffer has 3"):
        assert held(from_arrays(d4rl(), into=online(3)), "obs") == [22, 30, 31]


def test_prefilled_data_joins_neither_the_episode_before_nor_the_one_after(load):
    buffer = online()
    assert load(d4rl(), into=buffer) is buffer
    buffer.add(obs=32, action=0, reward=0, next_obs=33, terminated=False, truncated=False)
    assert ends(buffer) == [(1, "cut"), *ENDS, (1, "open")]


def test_into_takes_no_arguments_for_a_new_buffer():
    with pytest.raises(TypeError, match="seed= is for a new buffer"):
        from_arrays(d4rl(), into=online(), seed=0)


def test_several_envs_get_whole_episodes():
    for buffer in (from_arrays(d4rl(), num_envs=2), from_arrays(d4rl(), into=jr.ReplayBuffer(8, num_envs=2))):
        assert held(buffer, "obs") == [10, 11, 30, 31, 20, 21, 22]
        assert (buffer.capacity, ends(buffer)) == (8, [ENDS[0], ENDS[2], ENDS[1]])


@pytest.mark.parametrize("form", ["npz", "compressed", "fortran", "hdf5"])
def test_memory_stays_flat(tmp_path, form):
    data = dict.fromkeys(["actions", "rewards", "terminals", "timeouts"], np.zeros(50_000))
    data["observations"] = np.zeros((50_000, 100), order="F" if form == "fortran" else "C")  # 40 MB
    if form == "hdf5":
        with h5py.File(path := tmp_path / "data.hdf5", "w") as file:
            file.update(data)
    else:
        (np.savez_compressed if form == "compressed" else np.savez)(path := tmp_path / "data.npz", **data)
    buffer = from_arrays(d4rl(), capacity=10)  # compiles what is needed

    def read():
        nonlocal buffer
        buffer = (from_d4rl if form == "hdf5" else from_arrays)(path, capacity=10)

    assert peak_bytes(read) < 20e6
    assert buffer.stats()["added"] == 49_999


def walks(dataset_id="walk-v0", **changes):
    """Two episodes of nested observations. The first terminates, and the second ends with no flag."""
    episodes = [
        EpisodeBuffer(
            **{
                "observations": {"at": np.arange(start, start + 3.0), "pair": (np.arange(3), np.ones((3, 2)))},
                "actions": np.array([0, 1]),
                "rewards": [start, 1.5],
                "terminations": [False, start == 10],
                "truncations": [False, False],
                "infos": {"time": np.arange(3), "cost": np.array([7.0, 8.0])},
            }
            | changes
        )
        for start in (10, 20)
    ]
    pair = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,), np.float64)])
    space = spaces.Dict(at=spaces.Box(0, 99, (), np.float64), pair=pair, mission=spaces.Text(9))
    space = spaces.Dict({key: space[key] for key in episodes[0].observations})
    return minari.create_dataset_from_buffers(
        dataset_id, episodes, observation_space=space, action_space=spaces.Discrete(2)
    )


def test_minari_is_read_from_an_object_an_id_or_a_path(home):
    for source in (walks("a/b/walk-v0"), "a/b/walk-v0", home / "a/b/walk-v0", str(home / "a/b/walk-v0/data")):
        buffer = from_minari(source)
        steps = buffer.get(buffer.ids())
        assert (buffer.capacity, ends(buffer)) == (4, [(2, "terminated"), (2, "cut")])
        assert (steps.obs["at"].tolist(), steps.next_obs["at"].tolist()) == ([10, 11, 20, 21], [11, 12, 21, 22])
        assert (steps.next_obs["pair"][0].tolist(), steps.reward.tolist()) == ([1, 2, 1, 2], [10, 1.5, 20, 1.5])


def test_a_filtered_dataset_gives_only_its_episodes():
    assert held(from_minari(walks().filter_episodes(lambda episode: episode.id == 1)), "reward") == [20, 1.5]


def test_a_missing_dataset_is_not_downloaded():
    with pytest.raises(FileNotFoundError, match="no Minari dataset 'absent-v0'.*Nothing is downloaded"):
        from_minari("absent-v0")


def test_infos_are_split_as_observations_are_and_joined_again():
    buffer = from_minari(walks(), extras="infos/*")
    steps = buffer.episode(0)
    assert {key: value.tolist() for key, value in steps.infos.items()} == {"time": [0, 1], "cost": [7, 8]}
    assert {key: value.tolist() for key, value in steps.next_infos.items()} == {"time": [1, 2]}
    infos = to_minari(buffer, "again-v0")[0].infos
    assert {key: value.tolist() for key, value in infos.items()} == {"time": [0, 1, 2], "cost": [7, 8]}


def test_text_is_refused_until_it_is_declared_or_left_out():
    dataset = walks(observations={"at": np.arange(3.0), "mission": ["go", "go", "stop"]})
    with pytest.raises(TypeError, match=r"'obs.mission' holds text, such as 'go'. Declare jr\.Text"):
        from_minari(dataset)
    kept = from_minari(dataset, fields={"obs": {"mission": jr.Text(max_length=1000)}})
    assert kept.get(kept.ids()).next_obs["mission"] == ["go", "stop"] * 2
    assert from_minari(dataset, fields={"obs": {"mission": None}}).fields["next_obs"] == {"at": jr.Field()}


def test_an_episode_that_lacks_its_final_observation_is_refused():
    with pytest.raises(ValueError, match=r"'observations/at' of episode 0 has shape \(2,\), but 2 steps need 3 rows"):
        from_minari(walks(observations={"at": np.arange(2.0)}))


def test_minaris_collector_and_record_agree_both_ways():
    pytest.importorskip("jax", reason="Minari's DataCollector needs it")
    collector = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12))
    env = jr.record(collector, buffer := jr.ReplayBuffer.from_env(collector, 100))
    for seed in range(4):
        env.reset(seed=seed)
        t = 0
        while not any(env.step(t % 2 * (seed % 2))[2:4]):
            t += 1
    theirs = collector.create_dataset("theirs-v0")
    collector.close()
    assert set(buffer.episodes()["end"]) == {"terminated", "truncated"}
    assert contents(from_minari(theirs)) == contents(buffer)
    to_minari(buffer, "ours-v0", env="CartPole-v1", algorithm_name="by turns")
    ours = minari.load_dataset("ours-v0")
    assert (ours.action_space, ours.storage.metadata["algorithm_name"]) == (spaces.Discrete(2), "by turns")
    for a, b in zip(ours, theirs, strict=True):
        for key in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert np.array_equal(getattr(a, key), getattr(b, key))


def test_images_nests_and_every_dtype_come_back_exactly():
    film = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype="uint8")
    obs = {"image": film, "rest": (np.arange(4) / 3, np.arange(4) == 1, np.arange(4, dtype="uint64") + 2**63)}
    fields = {"image": jr.Frames(1), "rest": (jr.Field((), "float64"), jr.Field((), bool), jr.Field((), "uint64"))}
    buffer = jr.ReplayBuffer(3, {"obs": fields, "next_obs": fields})
    now, then = (jr.utils.nests.map_leaves(lambda array, t=t: array[t : t + 3], obs) for t in (0, 1))
    flags = {"terminated": [False, False, True], "truncated": [False] * 3}
    buffer.extend(flags, obs=now, next_obs=then, action={"turn": [0, 1, 2]}, reward=[1, 2, 3])
    to_minari(buffer, "images-v0")
    dataset = minari.load_dataset("images-v0")
    assert np.array_equal(dataset[0].observations["image"], film)
    assert jr.utils.nests.map_leaves(lambda array: array[0, ...], dataset[0].observations) in dataset.observation_space
    assert contents(from_minari(dataset, fields={"obs": fields})) == contents(buffer)


def test_cut_episodes_are_written_as_truncated_and_other_fields_as_infos():
    dataset = to_minari(from_arrays(d4rl(cost=range(7)), extras="cost", num_envs=2), "walk-v0")
    assert [episode.observations.tolist() for episode in dataset] == [[10, 11, 12], [30, 31, 32], [20, 21, 22, 23]]
    assert (dataset[1].truncations.tolist(), dataset[1].infos["cost"].tolist()) == ([False, True], [5, 6])
    assert [row["end"] for row in dataset.storage.get_episode_metadata(range(3))] == ["terminated", "cut", "truncated"]


def test_partial_episodes_are_kept_with_a_warning_unless_the_caller_chooses():
    buffer = from_arrays(d4rl(), capacity=7)
    buffer.add(obs=40, action=0, reward=0, next_obs=41, terminated=False, truncated=False)
    before = observe(buffer)
    with pytest.warns(UserWarning) as seen:  # noqa: PT030 (Minari warns of missing metadata too)
        assert to_minari(buffer, "default-v0").total_steps == 7
    assert str(seen[0].message).startswith("2 of 4 episodes are still open or have lost their first steps")
    assert [episode.observations[0] for episode in to_minari(buffer, "keep-v0", partial="keep")] == [11, 20, 30, 40]
    assert [episode.observations[0] for episode in to_minari(buffer, "drop-v0", partial="drop")] == [20, 30]
    assert observe(buffer) == before


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
def test_other_fields_come_back_exactly_from_each_of_minaris_formats(form):
    data = d4rl(cost=range(7), goal=np.arange(14).reshape(7, 2)) | {"won": np.arange(7) == 1}
    data["infos/lives"] = np.arange(7, dtype="uint8")
    buffer = from_arrays(data, extras=["cost", "goal", "won", "infos"])
    dataset = to_minari(buffer, "walk-v0", data_format=form)
    assert dataset[1].infos["cost"].tolist()[:3] == [2, 3, 4]
    back, ours = contents(from_minari(dataset, extras="infos")), contents(buffer)
    assert {path[-1]: value for path, value in back.items() if path != ("truncated",)} == {
        path[-1]: value for path, value in ours.items() if path != ("truncated",)
    }
    assert len(back) == len(ours)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
def test_minaris_folder_is_not_taken_for_flat_steps(home, form):
    to_minari(from_arrays(d4rl()), "walk-v0", data_format=form)
    for path in (home / "walk-v0", *home.rglob("*.hdf5")):
        with pytest.raises((IsADirectoryError, ValueError), match="use from_minari"):
            from_arrays(path)


def test_several_rewards_a_step_are_refused_as_a_table():
    with pytest.raises(ValueError, match="one reward a step.*hdf5"):
        to_minari(from_arrays(d4rl(rewards=np.ones((7, 2)))), "walk-v0", data_format="arrow")


@pytest.mark.parametrize("given", [lambda env: env, lambda env: env.spec], ids=["env", "spec"])
def test_a_recording_env_is_recovered_with_its_other_wrappers(given):
    buffer = jr.ReplayBuffer(20)
    env = gym.wrappers.ClipReward(jr.record(gym.make("CartPole-v1", max_episode_steps=3), buffer), 0, 0.5)
    env.reset(seed=0)
    for _ in range(3):
        env.step(0)
    dataset = to_minari(buffer, "pole-v0", env=given(env), eval_env=given(env))
    for again in (dataset.recover_environment(), dataset.recover_environment(eval_env=True)):
        again.reset(seed=0)
        assert (again.step(0)[1], again.spec.max_episode_steps, len(buffer)) == (0.5, 3, 3)


@pytest.mark.skipif(minari.__version__.startswith("0.5."), reason="it splits the episode, so the load is refused")
def test_an_episode_longer_than_a_batch_of_arrow_is_read_whole():
    lengths = [40_000, 7, 9]
    obs = np.arange(sum(lengths))
    data = {"obs": obs, "next_obs": obs + 1, "act": obs, "rew": obs, "terminal": np.isin(obs + 1, np.cumsum(lengths))}
    buffer = from_minari(to_minari(from_arrays(data), "long-v0", data_format="arrow"))
    assert (buffer.episodes()["length"].tolist(), held(buffer, "obs")) == (lengths, obs.tolist())


def test_fewer_steps_than_minari_counted_are_refused():
    walks().storage.update_metadata({"total_steps": 5})
    with refused(buffer := jr.ReplayBuffer(9), ValueError, "gave 4 steps, but the dataset's total_steps is 5"):
        from_minari("walk-v0", into=buffer)


def test_an_existing_dataset_is_left_alone():
    walks()
    with pytest.raises(FileExistsError, match="'walk-v0' already exists"):
        to_minari(from_arrays(d4rl()), "walk-v0")
    assert minari.load_dataset("walk-v0").total_steps == 4


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"next_obs": [5.0, 3.0]}, {}, "id 0, field 'next_obs' isn't the following step's 'obs'"),
        ({"next_obs": [2, 3]}, {}, "Declare them alike"),
        ({"next_obs": None}, {}, "'next_obs' is not among"),
        ({"action": {0: [0, 0]}}, {}, "keys must be strings"),
        ({"terminated": [0, 0]}, {"partial": "drop"}, "no whole episode"),
        ({}, {"env": "CartPole-v1"}, r"'obs' has shape \[\], but its space is Box"),
        ({}, {"jpeg_encoding": True}, "would change the images"),
        ({}, {"dataset_id": "walk"}, "must look like 'name-v0'"),
    ],
)
def test_what_minari_cannot_hold_is_refused_and_leaves_no_dataset(home, changes, options, message):
    steps = {"obs": [1.0, 2.0], "action": [0, 0], "reward": [0, 0], "next_obs": [2.0, 3.0], "terminated": [0, 1]}
    buffer = jr.ReplayBuffer(2)
    buffer.extend({name: value for name, value in (steps | changes).items() if value is not None})
    with pytest.raises(ValueError, match=message):
        to_minari(buffer, **{"dataset_id": "walk-v0"} | options)
    assert not list(home.glob("*"))


def test_memory_stays_flat_through_minari():
    data = dict.fromkeys(["actions", "rewards", "timeouts"], np.zeros(4000)) | {"obs": np.zeros((4000, 1000))}
    buffer = from_arrays(data | {"terminals": np.arange(4000) % 100 == 99})  # 32 MB
    from_minari(to_minari(from_arrays(d4rl()), "first-v0"))  # imports and compiles what is needed
    assert peak_bytes(lambda: to_minari(buffer, "large-v0")) < 6e6
    assert peak_bytes(lambda: from_minari("large-v0", capacity=10)) < 6e6


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "minari", None)
    for call in (from_d4rl, from_minari, lambda name: to_minari(online(), name)):
        with pytest.raises(ImportError, match='"datasets" extra'):
            call("walk-v0")


@pytest.mark.slow
def test_importing_jitreplay_imports_no_dataset_library():
    code = "import sys, jitreplay; jitreplay.datasets.from_arrays; print({*sys.argv} & {*sys.modules})"
    assert run_python(code, "h5py", "minari", "gymnasium", "pandas", "pyarrow") == "set()"


def test_the_docs_list_the_recognised_keys():
    page = (ROOT / "docs/datasets.md").read_text()
    for role in jr.datasets.spellings.ROLES.values():
        assert " ".join(f"`{key}`" for key in role.spellings) in page
