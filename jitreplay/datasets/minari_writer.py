"""`to_minari`, which writes an episode at a time."""

import dataclasses
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.minari_reader import PADDED_INFOS
from jitreplay.datasets.steps import jumps
from jitreplay.datasets.tree import key_of
from jitreplay.fields.spaces import map_spaces
from jitreplay.fields.specs import Ends, Field, Ragged, Text, plain_field
from jitreplay.utils import nests
from jitreplay.utils.checks import check_choice
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe, warn_caller

_NEEDED = ("obs", "action", "reward", "next_obs")


def to_minari(buffer: ReplayBuffer, dataset_id: str, *, partial: str | None = None, **metadata: Any) -> Any:
    """Write a buffer's episodes as a new local Minari dataset, losslessly, and return it.

    It goes into Minari's folder, `MINARI_DATASETS_PATH`, which Minari needs to be absolute. Images are never written as
    JPEG, priorities aren't written, and fields beyond the standard six go into `infos`. A cut or open episode is
    written as truncated, and each episode's metadata keeps its `end` and `whole` from `episodes()`. A write that fails
    leaves no dataset.

    Args:
        buffer: It needs `obs`, `action`, `reward` and a `next_obs` that is the following step's `obs` within an
            episode. It can have no `Ragged` or `Text` field, and no flags for each agent.
        dataset_id: Such as `"cartpole/random-v0"`. An existing one is refused.
        partial: `"keep"` or `"drop"` the episodes that are still open or have lost their first steps. By default they
            are kept, with a warning.
        metadata: For `minari.create_dataset_from_buffers`, such as `env`, `author` and `description`. An `env` that
            `record` wraps is saved without the recorder. Without `env` or the spaces, each array gets the widest `Box`
            of its dtype, a discrete action too. With `data_format="arrow"` or `"parquet"`, infos get a last row of
            zeros, which the dataset's metadata lists under `padded_infos`, so that `from_minari` drops it again.
    """
    with needed_by("to_minari()", extra="datasets"):
        import minari
        import minari.dataset._storages.hdf5_storage  # Minari would miss h5py only after making the folder
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"to_minari takes a ReplayBuffer, not {describe(buffer)}")
    if buffer.ends.per_agent:
        raise ValueError("Minari holds one flag a step, but the buffer has one for each agent. Use save().")
    if metadata.pop("jpeg_encoding", False):
        raise ValueError("jpeg_encoding=True would change the images, so it isn't offered")
    folder = _new_folder(dataset_id)
    table, ids = _choose_episodes(buffer, partial)
    fields = nests.map_leaves(plain_field, buffer.fields)
    _check_fields(fields)
    is_table = metadata.get("data_format") in ("arrow", "parquet")
    if is_table and fields["reward"].shape not in ((), (1,)):
        raise ValueError(
            f"Minari's {metadata['data_format']} format holds one reward a step, but field 'reward' has shape "
            f"{fields['reward'].shape}. Pass data_format='hdf5'."
        )
    padded: set[str] = set()
    metadata |= {name: _without_recorder(metadata[name]) for name in ("env", "eval_env") if name in metadata}

    def episodes() -> Iterator[Any]:
        for steps in ids:
            episode = _episode(dict(buffer.get(steps).numpy()), steps, buffer.ends)
            if is_table:
                padded.update(_pad_infos(episode))
            yield minari.data_collector.EpisodeBuffer(**episode)

    for _ in episodes():  # whatever is wrong with the steps is found before anything is written
        pass
    if metadata.get("env") is None:
        metadata.setdefault("observation_space", _space_of(fields["obs"]))
        metadata.setdefault("action_space", _space_of(fields["action"]))
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, [], jpeg_encoding=False, **metadata)
        _check_space("obs", fields["obs"], dataset.observation_space)
        _check_space("action", fields["action"], dataset.action_space)
        dataset.storage.update_episodes(episodes())
        if padded:
            dataset.storage.update_metadata({PADDED_INFOS: sorted(padded)})
        dataset.storage.update_episode_metadata({"end": str(row["end"]), "whole": bool(row["whole"])} for row in table)
        return minari.load_dataset(dataset_id)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _without_recorder(env: Any) -> Any:
    """An env or its spec, as it was before `record`, whose wrapper Gymnasium can't make again without the buffer."""
    import gymnasium

    if isinstance(env, gymnasium.envs.registration.EnvSpec):
        wrappers = [each for each in env.additional_wrappers if not each.entry_point.startswith("jitreplay.")]
        return dataclasses.replace(env, additional_wrappers=tuple(wrappers))
    if not isinstance(env, gymnasium.Env):
        return env
    stand_in: Any = gymnasium.Env()  # Minari reads only these three
    stand_in.observation_space, stand_in.action_space = env.observation_space, env.action_space
    stand_in.spec = _without_recorder(env.spec)
    return stand_in


def _pad_infos(episode: dict[str, Any]) -> list[str]:
    """Give each info a row for every observation, as a table needs. Returns the keys of those that lacked the last."""
    arrays, padded = [], []
    for path, array in nests.leaves(episode["infos"], ("infos",)):
        if len(array) == len(episode["rewards"]):
            array = np.concatenate([array, np.zeros_like(array[:1])])
            padded.append(key_of(path))
        arrays.append(array if array.ndim > 1 else list(array))  # Minari can't read back an array of scalars
    episode["infos"] = nests.fill(episode["infos"], iter(arrays))
    return padded


def _new_folder(dataset_id: Any) -> Any:
    import minari

    if isinstance(dataset_id, str) and len(dataset_id) > 1000:  # Minari's parser takes quadratic time
        raise ValueError(f"dataset_id can have up to 1,000 characters, not {len(dataset_id):,}")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise ValueError(
            f"dataset_id must look like 'name-v0' or 'group/name-v0', not {describe(dataset_id)}"
        ) from None
    if (folder := minari.storage.get_dataset_path(dataset_id)).exists():
        raise FileExistsError(
            f"the Minari dataset {dataset_id!r} already exists, in {str(folder)!r}. "
            "Give another version, or remove it with minari.delete_dataset()."
        )
    return folder


def _choose_episodes(buffer: ReplayBuffer, partial: str | None) -> tuple[NDArray[Any], list[NDArray[np.int64]]]:
    """The rows of `episodes()` to write, and each one's ids. `episode(i)` would scan the buffer for each."""
    table, ids = buffer.episodes(), buffer.ids()
    starts = np.cumsum(table["length"]) - table["length"]
    if table["length"].sum() != len(ids) or (ids[starts] != table["first_id"]).any():
        raise ValueError("steps were added while the buffer was being read: pause its writers first")
    is_partial = ~table["whole"] | (table["end"] == "open")
    if partial is None and is_partial.any():
        warn_caller(
            f"{is_partial.sum():,} of {len(table):,} episodes are still open or have lost their first steps, so their "
            "lengths and returns fall short. Pass partial='keep' or partial='drop'."
        )
    if partial is not None and check_choice("partial", partial, "keep", "drop") == "drop":
        table, starts = table[~is_partial], starts[~is_partial]
    if not len(table):
        raise ValueError(f"the buffer holds no {'whole episode' if len(ids) else 'episode'} to write")
    return table, [ids[start : start + length] for start, length in zip(starts, table["length"], strict=True)]


def _check_fields(fields: dict[str, Any]) -> None:
    for name in _NEEDED:
        if name not in fields:
            raise ValueError(f"Minari needs the fields {list(_NEEDED)}, but {name!r} is not among {list(fields)}")
    for path, field in nests.leaves(fields):
        if isinstance(field, Ragged | Text):
            raise TypeError(
                f"to_minari() writes arrays of one shape, but {nests.label(path)} is {field}. "
                "Copy the other fields into a buffer of their own, or use save()."
            )
    if nests.is_container(fields["reward"]):
        raise ValueError("Minari needs field 'reward' to be one array, but it holds several")
    for name in ("obs", "infos"):
        twin = fields.get(f"next_{name}")
        for path, field in () if twin is None else nests.leaves(twin, (name,)):
            if field != (own := dict(nests.leaves(fields)).get(path)):
                raise ValueError(
                    f"Minari keeps {name} and next_{name} in one array, but {nests.label(path)} is {own} and its "
                    f"twin is {field}. Declare them alike."
                )
    if dict(nests.leaves(fields["obs"])).keys() != dict(nests.leaves(fields["next_obs"])).keys():
        raise ValueError("Minari keeps obs and next_obs in one array, but they hold different entries")
    _check_storable(fields, ())


def _check_storable(nest: Any, path: nests.Path) -> None:
    if isinstance(nest, Field):
        if nest.dtype.kind not in "biuf":
            raise TypeError(f"Minari stores real numbers, but {nests.label(path)} is {nest.dtype}")
        return
    if isinstance(nest, tuple) and path[0] not in _NEEDED:
        raise TypeError(f"Minari's infos hold dicts and arrays, but {nests.label(path)} is a tuple")
    for key, child in nests.children(nest):
        if isinstance(nest, dict) and (not isinstance(key, str) or "/" in key or key in ("", ".")):
            raise ValueError(f"Minari's keys must be strings with no '/', but {nests.label((*path, key))} has {key!r}")
        _check_storable(child, (*path, key))


def _episode(steps: dict[str, Any], ids: NDArray[np.int64], ends: Ends) -> dict[str, Any]:
    """The arguments of Minari's `EpisodeBuffer`."""
    terminations, truncations = (
        steps.pop(name).reshape(len(ids)) != 0 if name in steps else np.zeros(len(ids), bool)
        for name in (ends.terminated, ends.truncated)
    )
    truncations[-1] |= not terminations[-1]
    episode = {
        "observations": _join("obs", steps.pop("obs"), steps.pop("next_obs"), ids),
        "actions": steps.pop("action"),
        "rewards": steps.pop("reward"),
        "terminations": terminations,
        "truncations": truncations,
    }
    infos = {}
    if isinstance(steps.get("infos"), dict):
        infos = _join("infos", steps.pop("infos"), steps.pop("next_infos", {}), ids)
    if clashing := infos.keys() & steps.keys():
        name = min(clashing)
        raise ValueError(f"fields {name!r} and 'infos.{name}' would both be written as infos[{name!r}]")
    return episode | {"infos": infos | steps}


def _join(name: str, nest: Any, twin: Any, ids: NDArray[np.int64]) -> Any:
    """Each array of a nest, with the last row of its `next_` twin after it if it has one."""
    following, joined = dict(nests.leaves(twin, (name,))), []
    for path, array in nests.leaves(nest, (name,)):
        if path in following:
            broken = np.flatnonzero(jumps(array, following[path]))
            if len(broken):
                raise ValueError(
                    f"at the step with id {ids[broken[0]]}, field 'next_{nests.dotted(path)}' isn't the following "
                    f"step's {nests.dotted(path)!r}, and Minari can keep only one of them. If the env was reset there, "
                    "call end_episode() when collecting."
                )
            array = np.concatenate([array, following[path][-1:]])
        joined.append(array)
    return nests.fill(nest, iter(joined))


def _space_of(nest: Any) -> Any:
    from gymnasium import spaces

    if isinstance(nest, tuple):
        return spaces.Tuple(map(_space_of, nest))
    if isinstance(nest, dict):
        return spaces.Dict({key: _space_of(child) for key, child in nest.items()})
    if nest.dtype.kind in "iu":
        return spaces.Box(np.iinfo(nest.dtype).min, np.iinfo(nest.dtype).max, nest.shape, nest.dtype)
    low, high = (0, 1) if nest.dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, nest.shape, nest.dtype)


def _check_space(name: str, fields: Any, space: Any) -> None:
    """Minari decodes by the space, so one that doesn't fit would leave a dataset that can't be read."""
    held = nests.map_leaves(lambda field: list(field.shape), fields)
    if held != map_spaces(lambda leaf: None if leaf.shape is None else list(leaf.shape), space):
        raise ValueError(
            f"field {name!r} has shape {held}, but its space is {space}. "
            "Pass the observation_space= and action_space= of what was stored."
        )
