"""A sharded buffer on disk: an ordinary checkpoint for each shard, and a document of what joins them."""

import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from jitreplay.checkpoint import open_folder
from jitreplay.checkpoint.manifest import MANIFEST
from jitreplay.checkpoint.sharing import is_temporary, manifest_text, tidy
from jitreplay.sharding.spec import MAX_SHARDS
from jitreplay.storage.disk import (
    commit_draft,
    new_draft_name,
    open_plain,
    read_document,
    sole_draft,
    sync,
    write_document,
)
from jitreplay.utils.checks import check_int
from jitreplay.utils.stored import as_checkpoint_error, check_list

_log = logging.getLogger("jitreplay")

DOCUMENT = "sharded.json"


class Saved(NamedTuple):
    capacity: int
    num_envs: int
    restores: list[int]
    kept: list[int]  # the shards that have a checkpoint: all, but for those lost before their first save
    seed: int
    sampled: int
    stale: int


def shard_folder(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard}"


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / DOCUMENT).exists():
        return
    for path in folder.iterdir():
        if not path.name.lstrip(".").startswith("shard-") and not is_temporary(path):
            raise FileExistsError(f"{folder} holds {path.name!r} and no sharded buffer. Save to a folder of its own.")


def carry(shard: int, source: Path, target: Path) -> bool:
    """Copy a lost shard's checkpoint from one save to another, whole or not at all. Returns whether there was one."""
    old, new = shard_folder(source, shard), shard_folder(target, shard)
    if not (old / MANIFEST).exists():
        _log.warning("shard %d is lost, and its checkpoint at %s is gone, so this save lacks it", shard, old)
        return False
    if new.exists() and new.samefile(old):
        return True
    with open_folder(old) as checkpoint:
        names = [file.name for file in checkpoint.manifest.files]
    new.mkdir(exist_ok=True)
    with sole_draft(new) as draft:
        for name in names:
            _copy(old / name, new / name)
        commit_draft(draft, new / MANIFEST, manifest_text(old))
    tidy(new)
    return True


def _copy(source: Path, target: Path) -> None:
    """A checkpoint may already use the target, so it is replaced in one step. The next save removes a stray copy."""
    copy = new_draft_name(target.parent)
    with open_plain(source) as given, open(copy, "xb") as file:
        shutil.copyfileobj(given, file)
        file.flush()
        sync(file.fileno())
    copy.replace(target)


def source_of(shard: int, save: tuple[Path, Saved] | None) -> Path | None:
    """The checkpoint that a shard is loaded or restored from, or None with a warning."""
    if save is not None and shard in save[1].kept:
        return shard_folder(save[0], shard)
    why = "the buffer was never saved" if save is None else f"{save[0]} holds no checkpoint of it"
    _log.warning("shard %d starts empty, since %s", shard, why)
    return None


def write(folder: Path, saved: Saved) -> None:
    for shard in saved.kept:
        if not shard_folder(folder, shard).is_dir():
            raise FileNotFoundError(f"shard {shard} saved to its own {folder}: use a folder that all nodes share")
    write_document(folder / DOCUMENT, saved._asdict())


def read(folder: Path) -> Saved:
    if not (folder / DOCUMENT).exists():
        raise FileNotFoundError(f"there is no sharded buffer at {folder}: it has no {DOCUMENT}")
    content = read_document(folder / DOCUMENT)[0]
    with as_checkpoint_error(folder / DOCUMENT):
        restores = [check_int("restores", count, 0) for count in check_list(content["restores"], MAX_SHARDS)]
        kept = [check_int("kept", shard, 0, len(restores) - 1) for shard in check_list(content["kept"], MAX_SHARDS)]
        check_int("the number of saved shards", len(kept))
        counts = {
            name: check_int(name, content[name], 0, 2**63) for name in Saved._fields if name not in ("restores", "kept")
        }
        return Saved(restores=restores, kept=kept, **counts)


def stored_arguments(folder: Path, saved: Saved) -> dict[str, Any]:
    """The arguments that the buffer was made with, as far as its shards know them."""
    with open_folder(shard_folder(folder, saved.kept[0])) as source:
        config = source.manifest.description.config
    shared = {name: getattr(config, name) for name in ("fields", "sampler", "views", "ends")}
    return shared | {"capacity": saved.capacity, "num_envs": saved.num_envs, "num_shards": len(saved.restores)}
