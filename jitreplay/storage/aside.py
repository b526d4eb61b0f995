"""Make way in a mapped buffer's folder for another, in such a way that it can be taken back."""

import shutil
from pathlib import Path

from jitreplay.storage.files import SUFFIX
from jitreplay.storage.mapped import NOTE

_ASIDE = "before-resize"


class FilesAside:
    """The files that a folder's buffer has now. Their mappings hold wherever they are moved.

    `put_back` and `discard` are right however far any call has come. The note leaves first and returns last, so the
    folder never seems to hold a buffer that isn't whole.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._aside = folder, folder / _ASIDE
        self._names = [path.name for path in folder.glob(f"*{SUFFIX}")]
        self.discard()  # what a killed process has left

    def set_aside(self) -> None:
        self._aside.mkdir()
        for name in (NOTE, *self._names):
            (self._folder / name).rename(self._aside / name)

    def put_back(self) -> None:
        if (self._aside / NOTE).exists():
            (self._folder / NOTE).unlink(missing_ok=True)
        for path in self._folder.glob(f"*{SUFFIX}"):
            if path.name not in self._names:
                path.unlink()
        for name in (*self._names, NOTE):
            if (self._aside / name).exists():
                (self._aside / name).replace(self._folder / name)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._aside, ignore_errors=True)
