"""Files that are replaced whole or not at all, and read with no trust in them."""

import contextlib
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any

from jitreplay.utils.messages import describe
from jitreplay.utils.stored import CheckpointError

FORMAT = 2  # the latest
MAX_DOCUMENT = 2**26  # bytes
DRAFT_NAME = re.compile(r"draft(-[0-9a-f]{16})?\.tmp")
_LONGEST_PATH = 2**15 - 1  # characters, on the system that allows the most

SEAL = re.compile(rb'\{"format":(\d{1,9}),"checksum":"([0-9a-f]{8})",')


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str) or not os.fspath(path):
        raise TypeError(f"the path of a folder or file is needed, not {describe(path)}")
    if "\0" in (text := os.fspath(path)) or len(text) > _LONGEST_PATH:
        raise ValueError(f"a path can have up to {_LONGEST_PATH:,} characters and no NUL, so {describe(text)} is none")
    return Path(os.path.expanduser(path)).absolute()  # Path's own raises for a name such as ~draft


def open_plain(path: Path, mode: str = "rb") -> FileIO:
    """Open a regular file. A pipe or a device could block for ever, and a link could have another file overwritten."""
    extra = getattr(os, "O_NONBLOCK", 0) | (0 if mode == "rb" else getattr(os, "O_NOFOLLOW", 0))
    with contextlib.suppress(OSError):  # which the opening will raise, if it matters
        if not stat.S_ISREG(os.stat(path, follow_symlinks=mode == "rb").st_mode):
            raise CheckpointError(f"{path} isn't a regular file")
    file = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | extra, 0o666))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise CheckpointError(f"{path} isn't a regular file")
    return file


def write_all(file: FileIO, data: Any) -> None:
    rest = memoryview(data)
    while len(rest):
        rest = rest[file.write(rest) :]


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder last, where the file system has a way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def seal(content: dict[str, Any]) -> bytes:
    """A JSON object as one line, led by its `format`, by default the first, and the CRC-32 of all that follows."""
    content = dict(content)
    number = content.pop("format", 1)
    body = json.dumps(content, separators=(",", ":"), allow_nan=False).encode()[1:]
    if len(body) > MAX_DOCUMENT - 64:
        raise ValueError(f"a manifest can take {MAX_DOCUMENT:,} bytes, but this one needs {len(body):,}")
    return b'{"format":%d,"checksum":"%08x",%s' % (number, zlib.crc32(body), body)


def unseal(text: bytes, name: object) -> dict[str, Any]:
    if len(text) > MAX_DOCUMENT:
        raise CheckpointError(f"{name} is larger than the limit of {MAX_DOCUMENT:,} bytes")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is damaged or cut short: it isn't JSON ({error})") from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{name} is damaged, or wasn't written by jitreplay: it has no format number")
    if version > FORMAT:
        raise CheckpointError(
            f"{name} is of format {describe(version)}, newer than this version reads ({FORMAT}). Upgrade jitreplay."
        )
    if not (head := SEAL.match(text)) or int(head[2], 16) != zlib.crc32(text[head.end() :]):
        raise CheckpointError(f"{name} is damaged or was edited: its checksum doesn't match")
    return content


def read_document(path: Path) -> tuple[dict[str, Any], bytes]:
    """A sealed file's content, and its bytes."""
    with open_plain(path) as file:
        text = file.readall() if os.fstat(file.fileno()).st_size <= MAX_DOCUMENT else file.read(MAX_DOCUMENT + 1)
    return unseal(text, path), text


def new_draft_name(folder: Path) -> Path:
    return folder / f"draft-{os.urandom(8).hex()}.tmp"


def drafts_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if DRAFT_NAME.fullmatch(path.name)]


@contextlib.contextmanager
def sole_draft(folder: Path) -> Iterator[Path]:
    """A new, empty file for `commit_draft`. The folder's other drafts are removed, so they can never be committed.

    Of two writers that overlap, at least one sees the other's draft. So if this one is committed, no other was since
    the block began. That takes no lock.
    """
    draft = new_draft_name(folder)
    try:
        open_plain(draft, "xb").close()
        for other in drafts_in(folder):
            if other != draft:
                other.unlink(missing_ok=True)
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def commit_draft(draft: Path, path: Path, text: bytes) -> None:
    """Write, sync and put in place, in one step as far as any reader can tell. It fails if the draft is gone."""
    with open_plain(draft, "r+b") as file:
        write_all(file, text)
        sync(file.fileno())
    sync_folder(path.parent)  # the files that it names must be there before it is
    draft.replace(path)
    sync_folder(path.parent)


def write_document(path: Path, content: dict[str, Any]) -> None:
    with sole_draft(path.parent) as draft:
        commit_draft(draft, path, seal(content))
