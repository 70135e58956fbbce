"""Every accepted form of image, turned into the RGB picture that a viewer would show."""

import hashlib
import io
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeAlias, Union

import numpy as np
import torch
from PIL import ExifTags, Image, ImageChops, ImageFilter, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from vqar_reward.errors import InputError, import_extra

MAX_PIXELS = 120_000_000  # It bounds the memory that decoding one photo can take.
FULL_SIZE_PIXELS = 4096**2  # A larger photo is decoded at a half, a quarter or an eighth of its width.
FULL_SIZE = MAX_PIXELS  # as a side: no photo is reduced to fit it
PHOTO_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)

_DISK_BLOCK = 4096  # bytes. What a disk loses reads back as whole blocks of zeros.
_NEARLY_WHITE = 230  # of 255
_OVERSHOOT = 0.25  # Resizing takes values a little past 0 and 1. Normalising takes them much further.
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the other tags, and fails on an odd one.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_DECODING_A_LARGE_PHOTO = threading.Lock()  # Threads take turns at those, or memory would grow with their number.


@dataclass(frozen=True)
class Member:
    """A file inside an archive."""

    archive: Path
    name: str
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def __str__(self) -> str:
        return str(self.archive / self.name)


ImageLike: TypeAlias = Union[
    str, os.PathLike, bytes, Image.Image, np.ndarray, torch.Tensor, Mapping[str, Any], Member, "Photo"
]


class Photo:
    """An image that is read only when its pixels or its content hash are needed.

    It is decoded at a half, a quarter or an eighth of its size, if its shorter side keeps `needed_side` pixels.
    """

    def __init__(self, image: ImageLike, name: str | None = None, needed_side: int = FULL_SIZE) -> None:
        self._source = _as_source(image)
        self._needed_side = needed_side
        self._kept: Image.Image | None = None
        self.resized: dict[str, np.ndarray] = {}  # what a loader's worker has made of it for each model
        self.name = name or (str(self._source) if isinstance(self._source, Path | Member) else "in memory")

    @classmethod
    def of(cls, image: ImageLike) -> "Photo":
        return image if isinstance(image, Photo) else cls(image)

    @cached_property
    def key(self) -> str:
        """A hash of the file's bytes, or of the pixels where there is no file."""
        if not isinstance(self._source, Image.Image):
            return hashlib.sha256(self.content()).hexdigest()[:16] + self._reduction_mark()
        picture = self.open()
        return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()[:16]

    @property
    def size(self) -> int:
        """In bytes, or 0 for pixels in memory. Copies of a file agree on it, and it is found without reading them."""
        source = self._source
        if isinstance(source, Path):
            return source.stat().st_size
        if isinstance(source, Member):
            return source.size
        return len(source) if isinstance(source, bytes) else 0

    def content(self) -> bytes:
        """The file's bytes, or a PNG of pixels in memory."""
        source = self._source
        buffer = io.BytesIO()
        if isinstance(source, Image.Image):
            self.open().save(buffer, "PNG", compress_level=1)
            return buffer.getvalue()
        with self._naming_errors():
            return source if isinstance(source, bytes) else source.read_bytes()

    def check(self) -> None:
        """Raise if the file is missing, too large or not an image. No pixel is decoded."""
        with self._header() as image:
            if isinstance(self._source, Member) and isinstance(image, JpegImageFile) and _has_lost_blocks(image):
                raise InputError("a block of it is zeros, so its shard is damaged; copy or download that again")

    def open(self) -> Image.Image:
        """Decode to upright RGB, with transparency flattened on white, or on black where white would hide it."""
        if self._kept is not None:
            return self._kept.copy()
        with self._header() as image, _DECODING_A_LARGE_PHOTO if _reduction(image) > 1 else nullcontext():
            factor = _reduction(image, self._needed_side)
            full_width = image.width
            if image is not self._source:  # JPEG can skip the detail while it decodes.
                image.draft(None, (image.width // factor, image.height // factor))
            factor //= round(full_width / image.width)
            image.load()
            transposition = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            picture = _eight_bit(image)
            if factor > 1:
                picture = picture.reduce(factor)
            if picture.mode == "RGBA":
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, _background(picture)), picture)
            if transposition is not None:
                picture = picture.transpose(transposition)
            return picture.convert("RGB")

    def decode(self) -> None:
        """Do the slow work now, as in a worker process, and keep the pixels for every later `open`."""
        self._kept = self.open()
        _ = self.key  # Reading it caches it.

    def _reduction_mark(self) -> str:
        """Features of reduced pixels differ a little, so a cache must keep them apart."""
        if self._needed_side == FULL_SIZE:
            return ""
        with self._header() as image:
            factor = _reduction(image, self._needed_side)
            return "" if factor == _reduction(image) else f"/{factor}"

    @contextmanager
    def _header(self) -> Iterator[Image.Image]:
        source = self.content() if isinstance(self._source, Member) else self._source
        with self._naming_errors():
            if isinstance(source, Image.Image):
                yield _within_limit(source)
            else:
                with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                    yield _within_limit(_opened(file))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"Photo {self.name} does not exist. Check the path.") from None
        except UnidentifiedImageError:
            raise InputError(f"Photo {self.name} is not an image that Pillow reads. Replace or remove it.") from None
        except Exception as error:  # Decoders fail on a damaged file in every way there is.
            raise InputError(f"Photo {self.name} cannot be read: {str(error).rstrip('.')}.") from error


def _opened(file: IO[bytes]) -> Image.Image:
    is_heic = file.read(12)[4:11] in (b"ftyphei", b"ftyphev")
    file.seek(0)
    if is_heic:
        return import_extra("pillow_heif", "heic", "HEIC").HeifImageFile(file)
    return Image.open(file)


def _has_lost_blocks(image: JpegImageFile) -> bool:
    """Tar has no checksums, and JPEG decodes zeros. A plain background gives runs of them too, but of any length."""
    assert image.fp is not None
    pixels = image.fp.read().partition(b"\xff\xd9")[0]  # from the end of the header to the end mark
    runs = re.findall(rb"\0+", pixels) if bytes(_DISK_BLOCK) in pixels else []
    return any(len(run) >= _DISK_BLOCK and len(run) % _DISK_BLOCK < 4 for run in runs)


def _reduction(image: Image.Image, needed_side: int = FULL_SIZE) -> int:
    """By which factor to divide its sides."""
    factors = 1, 2, 4, 8
    for_memory = min(factor for factor in factors if image.width * image.height <= FULL_SIZE_PIXELS * factor**2)
    for_speed = max(factor for factor in factors if factor == 1 or min(image.size) >= factor * needed_side)
    return min(max(for_memory, for_speed), *image.size)


def _eight_bit(image: Image.Image) -> Image.Image:
    """In RGB, or RGBA if it has transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        is_sixteen_bit = image.mode.startswith("I;16") or (image.mode == "I" and 255 < values.max() <= 65535)
        if not is_sixteen_bit:
            raise InputError("its 32-bit pixels have no standard range; convert it to 8 or 16 bits")
        image = Image.fromarray((values.clip(0) >> 8).astype(np.uint8))  # Pillow would clip 16 bits, not scale them.
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _background(picture: Image.Image) -> str:
    """Black for a figure that is mostly white up to its edge, such as an icon for a dark page."""
    opacity = picture.getchannel("A")
    is_white = np.asarray(picture.convert("L")) >= _NEARLY_WHITE

    def is_mostly_white(part: Image.Image) -> bool:
        weights = np.asarray(part)
        return bool(weights.sum(where=is_white) > weights.sum() / 2)

    if not is_mostly_white(opacity):
        return "white"
    edge = ImageChops.subtract(opacity, opacity.filter(ImageFilter.MinFilter(3)))
    return "black" if is_mostly_white(edge) else "white"


def _within_limit(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"it has {image.width} x {image.height} pixels and the limit is {MAX_PIXELS:,}; resize it")
    return image


def _as_source(image: ImageLike) -> Path | Member | bytes | Image.Image:
    if isinstance(image, Photo):
        return image._source
    if isinstance(image, Mapping) and (image.get("bytes") or image.get("path")):  # an undecoded `datasets` cell
        return _as_source(image.get("bytes") or image["path"])
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        raise InputError(f"{image} is a URL, and URLs are not fetched. Download it and pass the path or the bytes.")
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, Member | bytes | Image.Image):
        return image
    if isinstance(image, torch.Tensor):
        return _from_array((image.float() if image.is_floating_point() else image).numpy(force=True))
    if isinstance(image, np.ndarray):
        return _from_array(image)
    raise InputError(f"Expected a path, PIL image, bytes, array or datasets image cell, got {type(image).__name__}.")


def _from_array(array: np.ndarray) -> Image.Image:
    channels_first = array.ndim == 3 and array.shape[0] in (1, 3, 4)
    channels_last = array.ndim == 3 and array.shape[2] in (1, 3, 4)
    if channels_first != channels_last:
        if channels_first:
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[..., 0]
    elif array.ndim != 2:
        raise InputError(
            f"Cannot tell how an array of shape {array.shape} is laid out. Pass one image as (height, width), "
            "(height, width, channels) or (channels, height, width), and several as a list."
        )
    if array.dtype.kind == "f" and ((array >= -_OVERSHOOT) & (array <= 1 + _OVERSHOOT)).all():
        array = (array.clip(0, 1) * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(
            f"The range of this {array.dtype} array is ambiguous. Pass uint8 from 0 to 255 or floats from 0 to 1, "
            "not a processor's normalised pixel values."
        )
    return Image.fromarray(array)
