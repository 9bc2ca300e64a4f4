"""From an image file to pixels at the working size."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from moras.data.capacity import check_fits
from moras.errors import InputError

Pixels = NDArray[np.uint8]
# Pillow cannot read HEIC. It is listed so that such photos are refused, and not silently left out.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".avif", ".jp2", ".heic", ".heif"),
)
DECODING_THREADS = 8
ORIENTATION = ExifTags.Base.Orientation
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

# Pillow refuses an image past 179 megapixels, and its warning at half of that tells a user nothing.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Sizing:
    """An image of another size is stretched to this one, or else cut to its central square."""

    height: int
    width: int
    central_share: float | None = None  # of the shorter side
    channels: int = 3
    bit_depth: int = 16  # that 16-bit files use

    def describe(self) -> str:
        """For whoever prepares images without moras."""
        share, bits = self.central_share, self.bit_depth
        cut = f"cut out the central square, {share:g} of the shorter side, and " if share else ""
        white = f" with {2**bits - 1} as white" if 8 < bits < 16 else ""
        return (
            f"Read the image as {'grey' if self.channels == 1 else 'RGB'}. Apply the EXIF "
            f"rotation, scale 16-bit values to 8 bits{white}, and lay transparent images on white. "
            f"Unless the image is {self.width} wide and {self.height} high, {cut}resize it "
            "to that with Pillow's BILINEAR filter. Divide by 255."
        )

    def apply(self, image: Image.Image) -> Image.Image:
        if image.size == (self.width, self.height):
            return image
        box = None
        if self.central_share:
            x, y, half = image.width / 2, image.height / 2, self.central_share * min(image.size) / 2
            box = (x - half, y - half, x + half, y + half)
        return image.resize((self.width, self.height), Image.Resampling.BILINEAR, box)


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def upright_size(path: str) -> tuple[int, int]:
    """Height and width, mostly from the header alone."""
    return survey(path)[:2]


def survey(path: str) -> tuple[int, int, int]:
    """Height and width and, of a 16-bit file, the bits that it uses."""
    with opened(path) as image:
        deep = _deep_values(image, path)
        bits = 0 if deep is None else int(_without_hot_pixels(deep).max()).bit_length()
        tagged = image.format != "TIFF"  # Pillow turns a TIFF by itself
        turned = tagged and image.width != image.height
        turned = turned and image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
        return (*image.size, bits) if turned else (image.height, image.width, bits)


def count_pages(image: Any) -> int:
    if not str(image).lower().endswith((".tif", ".tiff", ".gif")):
        return 1
    with opened(image) as stored:
        return int(getattr(stored, "n_frames", 1))


def _deep_values(image: Image.Image, path: str) -> NDArray[Any] | None:
    """Of a 16-bit file that is not yet loaded."""
    if image.mode[0] == "I":
        return np.asarray(image)
    if image.mode != "RGB" or ";16" not in str(getattr(image, "tile", "")):
        return None
    # Pillow keeps only the high byte of a colour. Told the other byte order, it keeps the low one.
    with Image.open(path) as again:
        tiles: Any = again.tile
        again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in tiles]
        high, low = (np.asarray(_upright(each), np.int32) for each in (image, again))
        return high * 256 + low


def _other_byte_order(args: Any) -> Any:
    if isinstance(args, str):
        return args[:-1] + ("L" if args.endswith("B") else "B")
    return (_other_byte_order(args[0]), *args[1:])


def _without_hot_pixels(values: NDArray[Any], white: int = 0) -> NDArray[Any]:
    """A sensor's few stuck pixels say nothing of its depth."""
    hot = values == 65535
    return np.where(hot, white, values) if hot.sum() <= max(1, values.size // 1000) else values


def depth_for(bits: int) -> int:
    """The fewest bits that cameras and scanners use, and that hold `bits`."""
    return min(16, max(8, bits + bits % 2))


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the tags, and fails on many a camera's."""
    image.load()
    turn = TURNS.get(image.getexif().get(ORIENTATION, 1))
    return image.transpose(Image.Transpose[turn]) if turn else image


def in_8_bits(image: Image.Image, bit_depth: int = 16) -> Image.Image:
    """Pillow's own conversion would clip deep pixels, and show what transparent ones hide."""
    if image.mode[0] in "IF":
        return _scaled(np.asarray(image), 1 if image.mode == "F" else 2**bit_depth - 1)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _scaled(values: NDArray[Any], white: int) -> Image.Image:
    values = _without_hot_pixels(values, white)
    if not 0 <= values.min() <= values.max() <= white:
        advice = "; see --bit-depth" if 1 < white < 65535 else ""
        raise ValueError(f"its pixels lie outside 0..{white}{advice}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def decoded(path: str, bits: int = 16) -> Pixels:
    """RGB at its own size, as C x H x W."""
    with opened(path) as stored:
        deep = _deep_values(stored, path) if bits < 16 and stored.mode == "RGB" else None
        image = in_8_bits(_upright(stored), bits) if deep is None else _scaled(deep, 2**bits - 1)
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def at_size(pixels: Pixels, sizing: Sizing) -> Pixels:
    if pixels.shape == (sizing.channels, sizing.height, sizing.width):
        return pixels
    image = as_image(pixels).convert("L" if sizing.channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(sizing.apply(image))).transpose(2, 0, 1)


def decode(path: str, sizing: Sizing | None = None) -> Pixels:
    return at_size(decoded(path, sizing.bit_depth), sizing) if sizing else decoded(path)


def decode_all(paths: Sequence[str], sizing: Sizing) -> Pixels:
    size = math.prod(upright_size(paths[0]))
    return np.stack(in_threads(partial(decode, sizing=sizing), paths, size))


def in_threads(work: Callable[[Any], Any], images: Sequence[Any], size: int) -> list[Any]:
    if size < 128**2:  # they decode faster than threads take turns
        return list(map(work, images))
    with ThreadPoolExecutor(DECODING_THREADS) as threads:
        return list(threads.map(work, images))


def resized(pixels: Pixels, sizing: Sizing) -> Pixels:
    """N x C x H x W, a channel at a time."""
    if pixels.shape[2:] == (sizing.height, sizing.width):
        return pixels
    shape = (*pixels.shape[:2], sizing.height, sizing.width)
    check_fits(math.prod(shape), f"{len(pixels):,} images of {sizing.height} x {sizing.width}")
    scaled = np.empty(shape, np.uint8)
    for place in np.ndindex(pixels.shape[:2]):
        scaled[place] = np.asarray(sizing.apply(Image.fromarray(pixels[place])))
    return scaled


def with_channels(pixels: Pixels, channels: int | None) -> Pixels:
    if channels in (None, pixels.shape[1]):
        return pixels
    if channels == 3:
        return pixels.repeat(3, 1)
    rows = Image.fromarray(pixels.transpose(0, 2, 3, 1).reshape(-1, pixels.shape[3], 3))
    return np.array(rows.convert("L")).reshape(len(pixels), 1, *pixels.shape[2:])


@dataclass(frozen=True)
class Files:
    """Stands in for an array of pixels that stays on disk."""

    paths: NDArray[np.bytes_]
    sizing: Sizing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), self.sizing.channels, self.sizing.height, self.sizing.width

    def __getitem__(self, rows: Any) -> "Files":
        return Files(self.paths[rows], self.sizing)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Pixels:
        return decode_all(list(map(os.fsdecode, self.paths.tolist())), self.sizing)

    def arrays(self, name: str) -> dict[str, NDArray[Any]]:
        sizing = [value or 0 for value in astuple(self.sizing)]
        return {f"{name}/paths": self.paths, f"{name}/sizing": np.array(sizing, float)}

    @classmethod
    def from_arrays(cls, paths: NDArray[Any], sizing: NDArray[Any]) -> "Files":
        height, width, _, channels, bits = map(int, sizing)
        return cls(paths, Sizing(height, width, float(sizing[2]) or None, channels, bits))
