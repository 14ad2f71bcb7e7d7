"""One picture, whatever its format, depth and rotation."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence

import data
from data import InputError, opened


def is_deep_colour(image: Image.Image) -> bool:
    """Has this file 16 bits a colour? Pillow keeps the upper 8, and knows only until the pixels are read."""
    return len(image.getbands()) > 1 and any(re.search(";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", []))


def from_floats(image: Image.Image) -> Image.Image:
    """A TIFF of floats may run to 1 or to 255."""
    values = np.asarray(image, np.float32)
    white = 255 if values.max() > 1 and not (values % 1).any() else 1
    if not 0 <= values.min() <= values.max() <= white * 1.001:
        raise InputError(
            f"its values run from {values.min():.4g} to {values.max():.4g}, so white is unclear; save it in 8 bits"
        )
    return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))


def to_rgb(image: Image.Image) -> np.ndarray:
    """`data.to_rgb`, for the formats beyond JPEG and PNG too."""
    if is_deep_colour(image) and np.asarray(image.convert("RGB")).max() < 16:
        raise InputError("it has 16 bits, but no value above 4095, so would be black; save it in 8")
    if image.mode == "F":
        image = from_floats(ImageOps.exif_transpose(image))
    return np.array(data.to_rgb(image))


def read_photo(path: Path) -> np.ndarray:
    with opened(path) as image:
        return to_rgb(image)


def orientation(path: Path) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """A photo's EXIF orientation, from 1 to 8, and its (height, width) as stored and as shown."""
    with opened(path) as image:
        turn, stored = image.getexif().get(0x0112, 1), (image.height, image.width)
    return turn, stored, stored[::-1] if turn in (5, 6, 7, 8) else stored


def upright_size(path: Path) -> tuple[int, int]:
    return orientation(path)[2]


def as_frames(source: Any) -> np.ndarray:
    """A PIL image, or an array or list of RGB frames in 0..255 or in 0..1, as bytes (T, H, W, 3)."""
    if isinstance(source, Image.Image):
        frames = ImageSequence.Iterator(source) if source.format in ("GIF", "PNG", "WEBP", "TIFF") else [source]
        return np.stack([to_rgb(frame) for frame in frames])
    array = np.asarray(source)
    if array.ndim == 2:
        array = np.dstack([array] * 3)
    if array.ndim not in (3, 4) or array.shape[-1] != 3 or not array.size or array.dtype.kind not in "uif":
        raise InputError(f"an array must be RGB, (H, W, 3) or (T, H, W, 3), and this one is {array.shape}")
    white = 1 if array.dtype.kind == "f" else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise InputError(f"an array of {array.dtype} must lie in 0..{white}, not in {array.min()}..{array.max()}")
    array = (array * 255).round() if white == 1 else array
    return array.astype(np.uint8).reshape(-1, *array.shape[-3:])


def resized(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An RGB frame, an id map, a depth map or a flow at another (height, width)."""
    if array.ndim == 3 and array.shape[2] == 2:
        scale = np.array([size[0] / array.shape[0], size[1] / array.shape[1]], np.float32)  # flow counts pixels
        return np.stack([resized(array[..., i], size) for i in (0, 1)], -1) * scale
    method = Image.Resampling.BILINEAR if array.ndim == 3 else Image.Resampling.NEAREST
    return np.array(Image.fromarray(array).resize(size[::-1], method))


def as_tensor(frame: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
    """An RGB frame as a model takes it: (3, H, W) in 0..1."""
    return torch.from_numpy(resized(frame, size)).permute(2, 0, 1) / 255
