"""A source, be it an object, a file or a folder, as a tree of columns. Nothing is ever unpickled."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar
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
_Name = TypeVar("_Name", str, Path)

_ZARR_FILES = {".zgroup", ".zarray", "zarr.json"}
_ZARR_ADVICE = "Use from_zarr() for Diffusion Policy's layout. Otherwise open it, and pass its arrays as a mapping."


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
            f"{str(path)!r} isn't a whole .npz file, nor HDF5, Parquet or Arrow. Another table, such as a CSV file, "
            "can be passed as a DataFrame."
        ) from None
    names = {name.rpartition("/")[2] for name in archive.namelist()}
    if "data.pkl" in names:  # torch.save's
        _refuse_pickle(path, files)
    if names & _ZARR_FILES:
        raise _unread_format(path, "a Zarr store", _ZARR_ADVICE)
    if not (arrays := npz.members(archive, files)) and names:
        raise _unread_format(path, "a zip file with no .npy member", "Unpack it, and pass what it holds.")
    return arrays


def open_hdf5(path: Path, files: ExitStack) -> Any:
    with needed_by("reading HDF5", extra="datasets"):
        import h5py
    try:
        return files.enter_context(h5py.File(path, "r"))
    except OSError as error:
        raise type(error)(f"{describe(str(path))} can't be opened as an HDF5 file: {error}") from None


def _open_table(path: Path, files: ExitStack) -> Any:
    with needed_by("reading Parquet or Arrow", extra="datasets"):
        import pyarrow as pa
        import pyarrow.parquet
    with pa.memory_map(str(path)) as file:
        start = file.read_at(4, 0)
        if start == b"PAR1":
            return pyarrow.parquet.ParquetFile(file).read()
        return (pa.ipc.open_file if start == b"ARRO" else pa.ipc.open_stream)(file).read_all()


def _refuse_pickle(path: Path, files: ExitStack) -> None:
    raise ValueError(
        f"{str(path)!r} is a pickle, which could run any code, so it is never loaded. If you trust it, load it "
        "yourself, and pass its arrays as a mapping."
    )


def _open_folder(folder: Path, files: ExitStack) -> Any:
    """Only a known library's. In any other folder, it isn't known whether one file's rows go on in the next."""
    if (folder / "meta.json").is_file() or (folder / "storage/meta.json").is_file():
        return torchrl.read_folder(folder)
    if (folder / "state.json").is_file() and (parts := in_order(folder.glob("data-*.arrow"))):
        return tables.join([_open_table(part, files) for part in parts])
    if parts := in_order(folder.glob("output-*.json")):
        return rllib.read_json(parts)
    if (folder / "meta/info.json").is_file():
        raise _unread_format(folder, "a LeRobot dataset", "Use from_lerobot().")
    if any((folder / name).is_file() for name in _ZARR_FILES):
        raise _unread_format(folder, "a Zarr store", _ZARR_ADVICE)
    parts = in_order(folder.rglob("[!._]*.parquet"))
    if parts and rllib.has_its_keys(_open_table(parts[0], files).column_names):
        return tables.join([_open_table(part, files) for part in parts])
    raise IsADirectoryError(
        f"{str(folder)!r} is a folder, but not one that TorchRL, imitation or RLlib wrote. For a Minari dataset, use "
        "from_minari(). Otherwise pass its files one by one, with into=, or join the parts of a table and pass that."
    )


def _unread_format(path: Path, kind: str, advice: str) -> ValueError:
    return ValueError(f"{str(path)!r} is {kind}, which this call doesn't read. {advice}")


def in_order(paths: Iterable[_Name]) -> list[_Name]:
    """With `part-2` before `part-10`."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(40), str(path)))


_BY_START: dict[bytes, Opener] = {
    b"PK\x03\x04": open_npz,
    b"\x89HDF": open_hdf5,
    **dict.fromkeys([b"PAR1", b"ARRO", b"\xff\xff\xff\xff"], _open_table),  # the last is Arrow's stream
}
_BY_SUFFIX: dict[str, Opener] = {
    **dict.fromkeys([".h5", ".hdf5"], open_hdf5),  # which may begin with a block of the user's
    ".json": lambda path, files: rllib.read_json([path]),
    **dict.fromkeys([".pkl", ".pickle", ".pt", ".pth"], _refuse_pickle),
}
