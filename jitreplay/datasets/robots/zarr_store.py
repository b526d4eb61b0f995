"""A Zarr group as a tree of columns, under version 2 or 3 of the zarr package. No pickle is ever decoded."""

import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.columns import Deferred, unreadable
from jitreplay.datasets.robots.demonstrations import chunked_column
from jitreplay.datasets.robots.folder import DatasetFolder
from jitreplay.datasets.tree import Tree
from jitreplay.storage.disk import as_path
from jitreplay.utils import nests
from jitreplay.utils.background import beyond_interrupts
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe

_GROUP_FILES = (".zgroup", "zarr.json")


def open_store(source: Any, files: ExitStack) -> Tree:
    """`files` closes what was opened here."""
    with needed_by("from_zarr()", extra="zarr"):
        import zarr

    is_old = zarr.__version__.startswith("2.")
    kind = _OldStore if is_old else _NewStore
    if isinstance(source, zarr.Group):
        return kind(source, None).tree()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"the source must be the path of a Zarr folder or zip, or an open zarr.Group, not {describe(source)}. "
            "For a mapping of arrays, use from_arrays(source, episode_ends=)."
        )
    path, folder, root = as_path(source), None, ""
    if path.is_dir():
        folder = DatasetFolder(path)
        if not any(folder.find(name).is_file() for name in _GROUP_FILES):
            inner = sorted(found.parent for name in _GROUP_FILES for found in path.glob(f"*/{name}"))
            advice = f" Did you mean {str(inner[0])!r}?" if inner else ""
            raise FileNotFoundError(f"{str(path)!r} is no Zarr group: it has no .zgroup or zarr.json.{advice}")
        for name in (".zattrs", ".zarray", ".zmetadata"):
            folder.find(name)
        store = zarr.storage.DirectoryStore(path) if is_old else zarr.storage.LocalStore(path, read_only=True)
    else:
        root = _root_in_zip(path)
        store = zarr.storage.ZipStore(path, mode="r")
    try:
        options = {} if is_old else {"use_consolidated": False}
        group = beyond_interrupts(lambda: zarr.open_group(store, mode="r", path=root, **options))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        advice = " A store in format 3 needs version 3 of the zarr package." if is_old else ""
        raise ValueError(f"{str(path)!r} can't be opened as a Zarr group: {error}.{advice}") from None
    files.callback(store.close)
    return kind(group, folder).tree()


def _root_in_zip(path: Path) -> str:
    """The outermost group, since a zipped folder keeps its own name."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {str(path)!r}")
    try:
        with ZipFile(path) as archive:
            members = map(PurePosixPath, archive.namelist())
    except BadZipFile:
        raise ValueError(f"{str(path)!r} is neither a folder nor a whole zip file") from None
    groups = {member.parent for member in members if member.name in _GROUP_FILES}
    roots = sorted("/".join(group.parts) for group in groups if groups.isdisjoint(group.parents))
    if len(roots) != 1:
        advice = f": {describe(roots)}. Unpack it, and pass one of them" if roots else ""
        raise ValueError(f"{str(path)!r} must hold one Zarr store, but holds {len(roots)}{advice}")
    return roots[0]


class _Store:
    """Lists the arrays without opening them, since opening one can already run its codecs on its fill value."""

    def __init__(self, group: Any, folder: DatasetFolder | None) -> None:
        self._group, self._folder = group, folder

    def _names(self, key: str) -> list[str]:
        raise NotImplementedError

    def _bytes(self, key: str) -> bytes | None:
        raise NotImplementedError

    def _open(self, key: str, metadata: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _in_store(self, key: str) -> str:
        return f"{self._group.path}/{key}".strip("/")

    def tree(self, path: tuple[str, ...] = ()) -> Tree:
        if len(path) > nests.MAX_DEPTH:
            raise nests.too_deep(path)
        tree: Tree = {}
        for name in sorted(self._names("/".join(path))):
            if name.startswith(".") or name in ("", "zarr.json", "__MACOSX"):
                continue
            key = "/".join((*path, name))
            metadata = self._document(f"{key}/zarr.json") or self._document(f"{key}/.zarray")
            if metadata is not None and metadata.get("node_type") != "group":
                tree[name] = Deferred(partial(self._column, key, metadata))
            elif metadata is not None or self._document(f"{key}/.zgroup") is not None:
                tree[name] = self.tree((*path, name))
            elif self._names(key):
                tree[name] = unreadable("has no .zarray, .zgroup or zarr.json, as after a copy without hidden files")
        return tree

    def _document(self, key: str) -> dict[str, Any] | None:
        if self._folder is not None and not self._folder.find(key).is_file():
            return None
        if (text := self._bytes(key)) is None:
            return None
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{key!r} in the Zarr store is damaged: {error}") from None

    def _column(self, where: str, metadata: dict[str, Any], key: str) -> Any:
        codecs = json.dumps([metadata.get(name) for name in ("compressor", "filters", "codecs")]).lower()
        dtype = str(metadata.get("dtype"))
        if "pickle" in codecs or ("|O" in dtype and (dtype != "|O" or "vlen-utf8" not in codecs)):
            raise TypeError(f"key {key!r} holds pickles or other Python objects, which are never decoded")
        if self._folder is not None:
            self._folder.check_below(where)
        array = beyond_interrupts(partial(self._array, where, metadata, key))
        return chunked_column(key, array, lambda part: beyond_interrupts(partial(_read, key, array, part)))

    def _array(self, where: str, metadata: dict[str, Any], key: str) -> Any:
        try:
            return self._open(where, metadata)
        except Exception as error:
            raise ValueError(
                f"zarr can't open key {key!r}: {error!r}. A codec of another package must be registered first"
            ) from None


def _read(key: str, array: Any, part: slice) -> NDArray[Any]:
    try:
        values = array[part]
    except MemoryError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(f"key {key!r} is damaged in rows {part.start:,} to {part.stop - 1:,}: {error!r}") from None
    return np.array(values.tolist(), str) if values.dtype.kind in "OT" else values


class _OldStore(_Store):
    def _names(self, key: str) -> list[str]:
        from zarr import storage

        return list(storage.listdir(self._group.store, self._in_store(key)))

    def _bytes(self, key: str) -> bytes | None:
        found = self._group.store.get(self._in_store(key))
        return json.dumps(found).encode() if isinstance(found, dict) else found  # consolidated metadata is parsed

    def _open(self, key: str, metadata: dict[str, Any]) -> Any:
        if metadata != self._document(f"{key}/.zarray"):  # which is what would be opened
            raise ValueError("format 3 needs version 3 of the zarr package")
        return self._group[key]


class _NewStore(_Store):
    """Each read is shielded by itself: a whole walk on another thread would outlast an interrupt, and the store."""

    def _names(self, key: str) -> list[str]:
        from zarr.core.sync import sync

        async def collect() -> list[str]:
            return [name async for name in self._group.store.list_dir(self._in_store(key))]

        return beyond_interrupts(lambda: sync(collect()))

    def _bytes(self, key: str) -> bytes | None:
        from zarr.core.sync import sync

        found = beyond_interrupts(lambda: sync((self._group.store_path / key).get()))
        return None if found is None else found.to_bytes()

    def _open(self, key: str, metadata: dict[str, Any]) -> Any:
        import zarr

        return zarr.Array.from_dict(self._group.store_path / key, metadata)
