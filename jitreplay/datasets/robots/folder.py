"""A dataset's folder, which no path from its metadata and no link in it may lead out of."""

import os
from pathlib import Path

from jitreplay.utils.messages import printable


class DatasetFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self._allowed = [self.path]
        # Hugging Face's cache keeps a repository's files in `blobs`, and links to them from `snapshots/<revision>`.
        for parent in self.path.parents:
            if parent.name == "snapshots" and parent.parent.name.startswith(("datasets--", "models--")):
                self._allowed.append(parent.parent / "blobs")

    def find(self, name: str | Path) -> Path:
        """The path of a file or folder, which needn't exist."""
        path = self.path / name
        real = None if "\0" in str(name) else Path(os.path.realpath(path))
        if real is None or not any(real.is_relative_to(folder) for folder in self._allowed):
            raise ValueError(
                f"{printable(str(name))!r} leads outside the dataset's folder {str(self.path)!r}, so it isn't read. "
                "If you trust it, move or copy what it leads to into the folder."
            )
        if os.path.exists(real) and not real.is_file() and not real.is_dir():  # a pipe could block for ever
            raise ValueError(f"{str(path)!r} must be a plain file, but is a pipe, a socket or a device")
        return path

    def check_below(self, name: str) -> None:
        """Refuse any link in a subfolder, at any depth, that leads outside."""
        pending, seen = [self.find(name)], set()
        while pending:
            folder = pending.pop()
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_file(follow_symlinks=False):
                        path = self.find(Path(entry.path).relative_to(self.path))
                        if entry.is_symlink() and not path.exists():
                            raise FileNotFoundError(f"{entry.path!r} is a link to a file that is missing")
                        if entry.is_dir():
                            pending.append(path)
