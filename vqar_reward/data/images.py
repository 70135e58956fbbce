"""Every accepted form of image, turned into the RGB picture that a viewer would show."""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, Union

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from vqar_reward.errors import InputError

MAX_PIXELS = 120_000_000

ImageLike: TypeAlias = Union[str, os.PathLike, bytes, Image.Image, np.ndarray, torch.Tensor, Mapping[str, Any], "Photo"]


class Photo:
    """An image that is read only when its pixels or its content hash are needed."""

    def __init__(self, image: ImageLike, name: str | None = None) -> None:
        self._source = _as_source(image)
        self.name = name or (str(self._source) if isinstance(self._source, Path) else "in memory")

    @classmethod
    def of(cls, image: ImageLike) -> "Photo":
        return image if isinstance(image, Photo) else cls(image)

    @cached_property
    def key(self) -> str:
        """A hash of the file's bytes, or of the pixels where there is no file."""
        source = self._source
        if isinstance(source, Image.Image):
            picture = self.open()
            content = repr(picture.size).encode() + picture.tobytes()
        else:
            with self._naming_errors():
                content = source.read_bytes() if isinstance(source, Path) else source
        return hashlib.sha256(content).hexdigest()[:16]

    def check(self) -> None:
        """Raise if the file is missing, too large or not an image. Reads the header only."""
        with self._header():
            pass

    def open(self) -> Image.Image:
        """Decode to upright RGB, with transparency flattened on white."""
        with self._header() as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values instead of scaling them.
                upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
            elif upright.mode == "F":
                raise InputError("its floating-point pixels have no standard range; convert it to 8 or 16 bits")
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")

    @contextmanager
    def _header(self) -> Iterator[Image.Image]:
        source = self._source
        with self._naming_errors():
            if isinstance(source, Image.Image):
                yield _within_limit(source)
            else:
                with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                    yield _within_limit(image)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"Photo {self.name} does not exist. Check the path.") from None
        except UnidentifiedImageError:
            raise InputError(f"Photo {self.name} is not an image that Pillow reads. Replace or remove it.") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"Photo {self.name} cannot be read: {str(error).rstrip('.')}.") from error


def _within_limit(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"it has {image.width} x {image.height} pixels and the limit is {MAX_PIXELS:,}; resize it")
    return image


def _as_source(image: ImageLike) -> Path | bytes | Image.Image:
    if isinstance(image, Photo):
        return image._source
    if isinstance(image, Mapping) and (image.get("bytes") or image.get("path")):  # an undecoded `datasets` cell
        return _as_source(image.get("bytes") or image["path"])
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        raise InputError(f"{image} is a URL, and URLs are not fetched. Download it and pass the path or the bytes.")
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, torch.Tensor):
        return _from_array((image.float() if image.is_floating_point() else image).numpy(force=True))
    if isinstance(image, np.ndarray):
        return _from_array(image)
    raise InputError(f"Expected a path, PIL image, bytes, array or datasets image cell, got {type(image).__name__}.")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and (array.shape[0] in (1, 3, 4)) != (array.shape[2] in (1, 3, 4)):
        array = array if array.shape[2] in (1, 3, 4) else array.transpose(1, 2, 0)
        array = array[..., 0] if array.shape[2] == 1 else array
    elif array.ndim != 2:
        raise InputError(
            f"Cannot tell how an array of shape {array.shape} is laid out. Pass one image as (height, width), "
            "(height, width, channels) or (channels, height, width), and several as a list."
        )
    if array.dtype.kind == "f" and ((array >= 0) & (array <= 1)).all():
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(
            f"The range of this {array.dtype} array is ambiguous. Pass uint8 from 0 to 255 or floats from 0 to 1, "
            "not a processor's normalised pixel values."
        )
    return Image.fromarray(array)
