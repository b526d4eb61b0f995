"""Pictures that are encoded one by one, as in a LeRobot image feature."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.robots.folder import DatasetFolder
from jitreplay.utils.messages import describe

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")  # for some others, Pillow starts a program


def decode_image(
    what: str, cell: Any, folder: DatasetFolder, declared: tuple[int, ...], size: tuple[int, int] | None
) -> NDArray[Any]:
    """A cell's bytes, or the file that it names, as (height, width, channels). Depths keep their dtype."""
    from PIL import Image

    source = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    if not isinstance(source, bytes | str):
        raise ValueError(f"{what} must hold an encoded image or its path, not {describe(cell)}")
    encoded = io.BytesIO(source) if isinstance(source, bytes) else folder.find(source)
    try:
        with Image.open(encoded, formats=_FORMATS) as file:
            is_depth = file.mode.startswith(("I", "F"))
            channels = min(declared[0], declared[-1]) if len(declared) == 3 else 1 if len(declared) == 2 else 3
            image = file if is_depth else file.convert({1: "L", 4: "RGBA"}.get(channels, "RGB"))
            if size is not None:  # a blend of two depths would be a surface that isn't there
                image = image.resize(size[::-1], Image.Resampling.NEAREST if is_depth else Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{what} can't be decoded as {', '.join(_FORMATS)}: {error}") from None
