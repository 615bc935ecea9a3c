"""Rows from image files. Pixels are never resized, rescaled or guessed at."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common import disk
from hecompile.errors import InputError
from hecompile.runtime.interface.steps import ModelInput

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = {
    "AVIF": ".avif",
    "BMP": ".bmp .dib",
    "GIF": ".gif",
    "JPEG": ".jfif .jpe .jpeg .jpg",
    "JPEG2000": ".j2k .jp2",
    "PNG": ".apng .png",
    "PPM": ".pbm .pgm .pnm .ppm",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
}
SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
_NO_IMAGES = frozenset(
    {".csv", ".db", ".ini", ".json", ".log", ".md", ".tsv", ".txt", ".xml", ".xmp", ".yaml", ".yml"}
)
"""What lies beside images: labels, notes and thumbnails."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SUBFILE_TYPE, _BITS_PER_SAMPLE = 254, 258
"""Tags of TIFF."""


def images_in(folder: Path) -> list[Path]:
    """In order of name, with 9 before 10. Whatever may be an image is read as one, or refused."""
    with disk.explaining(f"read {folder}"):
        files = [file for file in folder.iterdir() if file.suffix.lower() not in _NO_IMAGES]
    files = [file for file in files if file.name[0] != "." and file.name != "__MACOSX"]
    files.sort(key=lambda file: (re.sub(r"\d+", lambda n: n[0].zfill(20), file.name), file.name))
    others = [file for file in files if file.is_dir() or file.suffix.lower() not in SUFFIXES]
    if not files or (len(others) == len(files) and not others[0].is_dir()):
        raise InputError(
            f"the folder {folder} holds no images that can be read; name a file of rows"
        )
    if others:
        kind = "a folder" if others[0].is_dir() else "in no format that can be read as an image"
        raise InputError(
            f"{others[0]} is {kind}; move it out of {folder}, convert it to PNG, or name the "
            "images themselves"
        )
    return files


def read_image(path: Path, spec: ModelInput) -> Iterator[NDArray[Any]]:
    """A row for each page or frame, with the channels that the model has, where it has them."""
    from PIL import Image, ImageSequence, UnidentifiedImageError

    try:
        with _opened(path) as stored:
            # A camera's JPEG may carry a second picture, and a TIFF a thumbnail: they are no pages.
            pages = [stored] if stored.format == "MPO" else ImageSequence.Iterator(stored)
            for page in pages:
                if not (page.tell() and getattr(page, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & 1):
                    yield _laid_out(_pixels(page, spec), spec)
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, UserWarning) as error:
        detail = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
        raise InputError(f"it is not a readable image{detail}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"it is too large an image: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    from PIL import Image

    Image.init()
    with open(path, "rb") as file:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            if path.suffix.lower() in _FORMATS["TIFF"].split():
                # Pillow only warns of a damaged list of pages, and leaves the rest of them out.
                warnings.filterwarnings("error", "(Possibly c|C)orrupt|Truncated")
            stored = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
            getattr(stored, "n_frames", 1)
        yield stored


def _pixels(stored: "Image", spec: ModelInput) -> NDArray[Any]:
    """`[height, width, channels]`."""
    from PIL import ImageOps

    width, height = stored.size
    channels, rest = divmod(spec.size, width * height)
    if rest or channels not in _MODES:
        raise InputError(_misfit(width, height, spec))
    is_deep = stored.mode[0] in "IF"  # Grey of 16 or 32 bits, which converting would clip at 255.
    if not is_deep and _has_deep_channels(stored):
        raise InputError(
            "it has 16 bits for each of several channels, of which only 8 can be read; save it "
            "with 8 bits, or as .npy"
        )
    image = ImageOps.exif_transpose(stored) or stored
    if is_deep and channels < 4:
        return np.repeat(np.atleast_3d(np.asarray(image)), channels, axis=2)
    if is_deep:
        raise InputError("it has 16-bit grey, and the model takes four channels; save it as .npy")
    if channels == 4 and image.mode == "CMYK":
        raise InputError("it is CMYK, and the model's four channels may be RGBA; save it as .npy")
    if channels < 4 and image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image)[..., 3].min() < 255:
            raise InputError(
                "it has transparent pixels, and the model has no channel for that; put it on the "
                "background that the training images had"
            )
    return np.asarray(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)


def _has_deep_channels(stored: "Image") -> bool:
    """Pillow opens these in a mode of 8 bits, so only the file's own description tells."""
    if stored.format == "TIFF":
        return bool(np.max(getattr(stored, "tag_v2", {}).get(_BITS_PER_SAMPLE, 8)) > 8)
    arguments = [tile[3] for tile in getattr(stored, "tile", ())]
    if stored.format == "PPM":
        return any(
            isinstance(a, tuple) and isinstance(a[-1], int) and a[-1] > 255 for a in arguments
        )
    return stored.format == "PNG" and ";16" in str(arguments)


def _laid_out(pixels: NDArray[Any], spec: ModelInput) -> NDArray[Any]:
    wanted = [length for length in spec.shape if length != 1]
    for layout in (pixels.transpose(2, 0, 1), pixels):
        if wanted in (list(layout.squeeze().shape), [spec.size]):
            if len(wanted) == 1 and pixels.shape[2] > 1:
                raise InputError(
                    "the model takes flat rows, so the order of the image's channels is unknown; "
                    "flatten it as in training, and save it as .npy"
                )
            return np.asarray(layout).reshape(1, *spec.shape)
    raise InputError(_misfit(pixels.shape[1], pixels.shape[0], spec))


def _misfit(width: int, height: int, spec: ModelInput) -> str:
    return (
        f"the image is {width} wide and {height} high, but the model takes rows of shape "
        f"{spec.shape}; resize it as in training"
    )
