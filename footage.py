"""A user's own photos and videos, and any frames that come without flow, converted once for data.py."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

import cache
import media
import motion
from data import Clip, Size
from metrics import VOID

MAX_FRAMES = 20_000  # in one clip to train on: 11 minutes of video


def sources(path: Path) -> list[Path]:
    return media.files(path, media.PHOTOS) if path.is_dir() else [path]


def convert(path: Path, names: list[str], size: Size, cache_dir: Path) -> Clip:
    """A video, or a folder of frames, at the training size; with estimated flow and motion if named."""

    def frames(name: str) -> Iterator[np.ndarray]:
        arrays = media.frames(path, MAX_FRAMES)
        if name != "video":
            flows = motion.estimate_flow(arrays)
            arrays = (motion.moving_objects(flow, proven) if name == "motion" else flow for flow, proven in flows)
        for array in tqdm(arrays, f"{name} of {path.name}", unit="frame", leave=False):
            yield media.resized(array, size)

    files: dict[str, Path] = {
        name: cache.stacked(cache_dir / "footage", [name, size, motion.VERSION, *sources(path)], frames(name))
        for name in ("video", "flow", "motion")
        if name == "video" or name in names
    }
    return Clip(files, range(len(np.load(files["video"], mmap_mode="r"))))


def convert_photo(path: Path, size: Size, cache_dir: Path) -> Clip:
    """An upright RGB copy just large enough to crop from, so that a phone's megapixels are decoded once."""
    copy = cache_dir / "footage" / f"{cache.key(path, size)}.png"
    if not copy.exists():
        with cache.atomic(copy) as draft:
            photo = ImageOps.cover(Image.fromarray(media.read_photo(path)), (2 * size[1], 2 * size[0]))
            photo.save(draft, compress_level=1)
    return Clip({"video": copy})


def davis_masks(path: Path, cache_dir: Path) -> dict[str, Path]:
    """The masks of JPEGImages/x are in Annotations/x. A frame without one is void."""
    parts = path.resolve().parts
    if "JPEGImages" not in parts:
        return {}
    at = len(parts) - 1 - parts[::-1].index("JPEGImages")
    twin = Path(*parts[:at], "Annotations", *parts[at + 1 :])
    masks = [(twin if path.is_dir() else twin.parent) / f"{frame.stem}.png" for frame in sources(path)]
    present = [mask for mask in masks if mask.exists()]
    if not present or not (path.is_dir() or media.is_photo(path)):
        return {}

    def read(mask: Path) -> np.ndarray:
        ids = media.read_ids(mask)
        with media.opened(mask) as image:  # 255 is void in a palette mask, but the object in a grey one
            return (ids if image.mode == "P" else np.where(ids == 255, 254, ids)).astype(np.uint8)

    def frames() -> Iterator[np.ndarray]:
        void = np.full_like(read(present[0]), VOID)
        for mask in masks:
            yield media.resized(read(mask), void.shape) if mask.exists() else void

    if path.is_dir():
        return {"truth": cache.stacked(cache_dir / "footage", [str(masks), *present], frames())}
    copy = cache_dir / "footage" / f"{cache.key(*present)}.png"  # an image file, to be cropped like its photo
    if not copy.exists():
        with cache.atomic(copy) as draft:
            Image.fromarray(read(present[0])).save(draft)
    return {"truth": copy}


def folder(
    split: str, root: Path, cache_dir: Path, limit: int | None, size: Size, names: list[str], temporal: bool
) -> list[Clip]:
    """Everything under `root`. Both splits are the same files; only "val" has their masks, if there are any."""
    clips = []
    paths = list(media.find(root, as_clips=temporal)) if root.is_dir() else [root]
    for path in tqdm(paths[:limit], "reading files", leave=False):
        try:
            photo = media.is_photo(path) and not temporal
            clip = convert_photo(path, size, cache_dir) if photo else convert(path, names, size, cache_dir)
        except ValueError as error:
            if len(paths) == 1:
                raise
            if split == "train":
                tqdm.write(f"left out: {error}")
            continue
        if split == "val":
            clip.files |= davis_masks(path, cache_dir)
        clips.append(clip)
    return clips
