"""A sharded buffer on disk: an ordinary checkpoint for each shard, and a document of what joins them."""

from pathlib import Path
from typing import Any, NamedTuple

from jitreplay.checkpoint import open_folder
from jitreplay.checks import whole
from jitreplay.description import blaming, listed
from jitreplay.disk import DOCUMENT_DRAFT, read_document, write_document
from jitreplay.sharding.spec import MAX_SHARDS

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
    for path in () if (folder / DOCUMENT).exists() else folder.iterdir():
        if not path.name.lstrip(".").startswith("shard-") and path.name != DOCUMENT_DRAFT:
            raise FileExistsError(f"{folder} holds {path.name!r} and no sharded buffer. Save to a folder of its own.")


def write(folder: Path, saved: Saved) -> None:
    for shard in saved.kept:
        if not shard_folder(folder, shard).is_dir():
            raise FileNotFoundError(f"shard {shard} saved to its own {folder}: use a folder that all nodes share")
    write_document(folder / DOCUMENT, saved._asdict())


def read(folder: Path) -> Saved:
    if not (folder / DOCUMENT).exists():
        raise FileNotFoundError(f"there is no sharded buffer at {folder}: it has no {DOCUMENT}")
    content = read_document(folder / DOCUMENT)[0]
    with blaming(folder / DOCUMENT):
        restores = [whole("restores", count, 0) for count in listed(content["restores"], MAX_SHARDS)]
        kept = [whole("kept", shard, 0, len(restores) - 1) for shard in listed(content["kept"], MAX_SHARDS)]
        whole("the number of saved shards", len(kept))
        counts = {
            name: whole(name, content[name], 0, 2**63) for name in Saved._fields if name not in ("restores", "kept")
        }
        return Saved(restores=restores, kept=kept, **counts)


def stored_arguments(folder: Path, saved: Saved) -> dict[str, Any]:
    """The arguments that the buffer was made with, as far as its shards know them."""
    with open_folder(shard_folder(folder, saved.kept[0])) as source:
        config = source.manifest.description.config
    shared = {name: getattr(config, name) for name in ("fields", "sampler", "views", "ends")}
    return shared | {"capacity": saved.capacity, "num_envs": saved.num_envs, "num_shards": len(saved.restores)}
