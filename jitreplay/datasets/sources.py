"""A source, be it an object, a file or a folder, as a tree of columns. Nothing is ever unpickled."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from numpy.lib.npyio import NpzFile

from jitreplay.datasets import npz, tables
from jitreplay.datasets.layouts import imitation, rllib, torchrl
from jitreplay.datasets.tree import Tree, tree_of
from jitreplay.storage.disk import as_path
from jitreplay.utils import nests
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe

Opener = Callable[[Path, ExitStack], Any]


def open_source(source: Any, files: ExitStack, default: Opener) -> Any:
    """What a path holds, kept open by `files`. `default` opens a file of no format that is known."""
    if isinstance(source, NpzFile):
        if source.zip is None:
            raise ValueError("the .npz has been closed: pass its path")
        return npz.members(source.zip, files)
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(as_path(source))
    if path.is_dir():
        return _open_folder(path, files)
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
    return _BY_START.get(start, _BY_SUFFIX.get(path.suffix.lower(), default))(path, files)


def columns_of(source: Any) -> Tree:
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")  # neither is imported here
    if pandas is not None and isinstance(source, pandas.DataFrame):
        tree = tables.frame_columns(source)
    elif arrow is not None and isinstance(source, arrow.Table | arrow.RecordBatch):
        tree = imitation.from_table(source) if imitation.is_table(source) else tables.arrow_columns(source)
    elif isinstance(source, Mapping):
        tree = tree_of(source)
    else:
        raise TypeError(
            "the source must be a mapping of arrays, a pandas DataFrame, an Arrow table or the path of a file, "
            f"not {describe(source)}"
        )
    list(nests.leaves(tree))  # refuses a nest with no end
    return nests.map_leaves(tables.expand_cells, tree)


def open_npz(path: Path, files: ExitStack) -> Any:
    try:
        archive = files.enter_context(ZipFile(path))
    except BadZipFile:
        raise ValueError(
            f"{str(path)!r} isn't a whole .npz file. For HDF5, use from_d4rl(). A table, such as a CSV file, "
            "can be passed as a DataFrame."
        ) from None
    if any(name.endswith("/data.pkl") for name in archive.namelist()):  # torch.save's
        _refuse_pickle(path, files)
    return npz.members(archive, files)


def open_hdf5(path: Path, files: ExitStack) -> Any:
    with needed_by("reading HDF5", extra="datasets"):
        import h5py
    try:
        return files.enter_context(h5py.File(path, "r"))
    except OSError as error:
        raise type(error)(f"{describe(str(path))} can't be opened as an HDF5 file: {error}") from None


def _open_parquet(path: Path | list[str], files: ExitStack) -> Any:
    with needed_by("reading Parquet", extra="datasets"):
        import pyarrow.parquet
    return pyarrow.parquet.read_table(path)


def _refuse_pickle(path: Path, files: ExitStack) -> None:
    raise ValueError(
        f"{str(path)!r} is a pickle, which could run any code, so it is never loaded. If you trust it, load it "
        "yourself, and pass its arrays as a mapping."
    )


def _open_folder(folder: Path, files: ExitStack) -> Any:
    if (folder / "meta.json").is_file() or (folder / "storage/meta.json").is_file():
        return torchrl.read_folder(folder)
    if (folder / "state.json").is_file() and (parts := sorted(folder.glob("*.arrow"))):
        with needed_by("reading Arrow", extra="datasets"):
            import pyarrow as pa
        shards = [part for part in parts if not part.name.startswith("cache-")]
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(shard))).read_all() for shard in shards)
    if parts := _in_order(folder.rglob("[!._]*.parquet")):
        return _open_parquet([str(part) for part in parts], files)
    if parts := _in_order(folder.glob("output-*.json")):
        return rllib.read_json(parts)
    raise IsADirectoryError(
        f"{str(folder)!r} is a folder, but not of Parquet files, nor one that TorchRL, imitation or RLlib wrote. "
        "Pass a file in it. For a Minari dataset, use from_minari()."
    )


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """With `part-2` before `part-10`."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(40), str(path)))


_BY_START: dict[bytes, Opener] = {b"PK\x03\x04": open_npz, b"\x89HDF": open_hdf5, b"PAR1": _open_parquet}
_BY_SUFFIX: dict[str, Opener] = {
    ".json": lambda path, files: rllib.read_json([path]),
    **dict.fromkeys([".pkl", ".pickle", ".pt", ".pth"], _refuse_pickle),
}
