"""A user's own photos, videos and masks, and DAVIS, converted once for data.py.

Every data set's masks of objects come in through `labels`, and its masks of classes through `class_labels`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from tqdm import tqdm

import cache
import download
import media
import metrics
import motion
from data import Clip, Size
from metrics import VOID
from plumbing.errors import InputError, progress

MAX_FRAMES = 20_000  # in one clip to train on: 11 minutes of video
MAX_OBJECTS = 10_000  # in one clip or photo
LABELS_VERSION = 1  # part of the cache's key: raise it when `labels` changes
DAVIS_URL = "https://data.vision.ee.ethz.ch/csergi/share/davis"
Maps = Callable[[], Iterable[np.ndarray | None]]  # gives a clip's id maps anew; None is a frame without a mask

# ---- Labels ------------------------------------------------------------------------------------


def labels(maps: Maps, name: object, void: Literal["no", "maybe", "yes"]) -> Iterator[np.ndarray]:
    """Id maps as their files have them, to the ids of data.py: 0, void, and the objects from 1 on.

    `void` says whether 255 is void. "maybe" takes it so where it stands beside lower ids only: a
    mask of 0 and 255 shows one object, and in one with the id 256 it is an id like any other.
    """
    present, shape = np.zeros(1, np.int64), None
    for ids in maps():
        if ids is not None:
            values, shape = np.unique(ids), shape or ids.shape
            if wrong := [x for x in values[[0, -1]] if not 0 <= x < 2**53] or list(values[values % 1 != 0]):
                raise InputError(f"{name} holds the value {wrong[0]:.3g}; ids must be whole numbers, from 0 on")
            present = np.union1d(present, values.astype(np.int64))
            if len(present) > MAX_OBJECTS:
                raise InputError(f"{name} is past the limit of {MAX_OBJECTS} objects; is it a picture, and no mask?")
    assert shape
    is_void = void == "yes" or void == "maybe" and present[-1] == VOID and len(present) > 2
    # Ids from 255 on that name objects are first moved out of void's way.
    lifted = present if is_void else present + (present >= VOID)
    kind = np.uint8 if len(present) < VOID else np.uint16
    new_ids = metrics.compact(lifted).astype(kind)
    for ids in maps():
        if ids is None:
            yield np.full(shape, VOID, kind)
        else:
            renumbered = new_ids[np.searchsorted(present, ids)]
            yield renumbered if ids.shape == shape else media.resized(renumbered, shape)


def read_mask(mask: Path) -> tuple[np.ndarray, bool]:
    """A mask's ids, and whether 255 may be void in it. Grey edges go to the nearer of black and white."""
    ids = media.read_ids(mask)
    with media.opened(mask) as image:
        mode = image.mode
    if mode == "P" or (ids == media.VOC_VOID).any():
        return np.where(ids == media.VOC_VOID, VOID, ids), True
    if mode.startswith(("I", "F")) or len(values := np.unique(ids)) < 3:
        return ids, False

    # An object has an inside. The greys of a smooth edge, or of JPEG's ripples, have none.
    inside = ndimage.maximum_filter(ids, 3) == ndimage.minimum_filter(ids, 3)
    solid = np.unique(ids[inside])
    thin = len(values) - len(solid)
    two_tone = np.minimum(solid, abs(255 - solid.astype(int))).max(initial=0) < 8
    if values[-1] == 255 and two_tone and (len(solid) <= 2 or thin >= 16):
        return (ids > 127).astype(np.uint8), False
    if thin >= 16 and thin > 2 * len(solid):
        raise InputError(f"{mask} has blended edges, so its objects are unclear; save it as a PNG without smoothing")
    return ids, False


def upright(ids: np.ndarray, photo: Path, name: object) -> np.ndarray:
    """Labels checked against their photo, and turned upright if they were drawn on it as it is stored."""
    turn, stored, shown = media.orientation(photo)
    if turn not in range(2, 9) or not same_proportions(ids.shape, stored):
        check_proportions(ids.shape, shown, name, photo)
        return ids
    if same_proportions(ids.shape, shown):
        raise InputError(f"{photo} has an EXIF rotation, and {name} may show it either way up; save the photo upright")
    turned = {5: ids.T, 6: np.rot90(ids, -1), 7: ids[::-1, ::-1].T, 8: np.rot90(ids)}
    return np.ascontiguousarray(turned[turn])


def same_proportions(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a[:2], *b[:2])  # up to a pixel's rounding


def check_proportions(shape: tuple[int, ...], frame: tuple[int, ...], name: object, video: Path) -> None:
    if not same_proportions(shape, frame):
        sizes = ["{1}x{0}".format(*size) for size in (shape, frame)]
        raise InputError(f"{name} is {sizes[0]}, which does not fit {video}, of {sizes[1]}")


def mask_files(masks: list[Path | None], photos: list[Path]) -> Iterator[np.ndarray]:
    """`labels` of these files, each checked against its photo."""

    def maps() -> Iterator[np.ndarray | None]:
        for mask, photo in zip(masks, photos, strict=True):
            yield upright(read_mask(mask)[0], photo, mask) if mask else None

    present = [mask for mask in masks if mask]
    may_be_void = any(read_mask(mask)[1] for mask in present)
    yield from labels(maps, present[0], "maybe" if may_be_void else "no")


def photo_labels(cache_dir: Path, inputs: list[object], maps: Iterator[np.ndarray]) -> Path:
    """One id map as an image file, to be cropped like its photo. `maps` runs only if that is not there yet."""
    path = cache_dir / "labels" / f"{cache.key(LABELS_VERSION, *inputs)}.png"
    if not path.exists():
        ids = next(maps)
        with cache.atomic(path) as draft:
            Image.fromarray(ids).save(draft, compress_level=1)
    return path


def class_labels(mask: Path, photo: Path, cache_dir: Path) -> Path:
    """Unlike an object, a class keeps its number, which means the same in every photo."""

    def maps() -> Iterator[np.ndarray]:
        ids = upright(media.read_ids(mask), photo, mask)
        if ids.max() > VOID:
            raise InputError(f"{mask} has colours or ids past 255; a class mask must be a grey or palette image")
        yield ids.astype(np.uint8)

    return photo_labels(cache_dir, [mask, photo, "classes"], maps())


def npy_labels(path: Path, cache_dir: Path) -> Path:
    array = np.load(path, mmap_mode="r")
    maps = labels(lambda: array.reshape(array.shape[:3]), path, "maybe")
    return cache.stacked(cache_dir / "labels", [LABELS_VERSION, path], maps)


# ---- Frames ------------------------------------------------------------------------------------


def sources(path: Path) -> list[Path]:
    return media.photos_in(path) if path.is_dir() else [path]


def convert(path: Path, names: list[str], size: Size | None, cache_dir: Path, source: str = "flow") -> Clip:
    """A video, or a folder of frames, at the training size; with estimated flow and motion if named.

    With no `size` it keeps its proportions, at a short side of 360 at most. `source` is --motion.
    """

    def frames(name: str) -> Iterator[np.ndarray]:
        arrays = media.frames(path, MAX_FRAMES)
        if name == "motion" and source == "salient":
            arrays = motion.salient_objects(arrays)
        elif name != "video":
            flows = motion.estimate_flow(arrays)
            arrays = (motion.moving_objects(flow, proven) if name == "motion" else flow for flow, proven in flows)
        for array in progress(arrays, f"{name} of {path.name}", unit="frame"):
            scale = min(1, 360 / min(array.shape[:2]))
            yield media.resized(array, size or (round(array.shape[0] * scale), round(array.shape[1] * scale)))

    files = {}
    for name in ["video", *(name for name in ("flow", "motion") if name in names)]:
        kind = source if name == "motion" and source == "salient" else name
        key = [kind, size, motion.VERSION, *sources(path)]
        files[name] = cache.stacked(cache_dir / "footage", key, frames(name))
    length = len(np.load(files["video"], mmap_mode="r"))
    return Clip(files, range(length), path.absolute().name if path.is_dir() else path.stem)


def convert_photo(path: Path, size: Size, cache_dir: Path) -> Clip:
    """An upright RGB copy just large enough to crop from, so that a phone's megapixels are decoded once."""
    copy = cache_dir / "footage" / f"{cache.key(path, size)}.png"
    if not copy.exists():
        with cache.atomic(copy) as draft:
            photo = ImageOps.cover(Image.fromarray(media.read_photo(path)), (2 * size[1], 2 * size[0]))
            photo.save(draft, compress_level=1)
    return Clip({"video": copy}, name=path.stem)


# ---- Layouts -----------------------------------------------------------------------------------


def mask_folder(path: Path) -> Path | None:
    """The masks of JPEGImages/x are in Annotations/x, and those of images/x in masks/x."""
    for parts in (path.absolute().parts, path.resolve().parts):  # either folder may be a link
        for at in reversed(range(len(parts))):
            if parts[at].casefold() in ("jpegimages", "images"):
                beside = filter(Path.is_dir, media.listing(Path(*parts[:at])))
                names = [p for p in beside if re.fullmatch(media.MASK_FOLDERS, p.name.casefold())]
                names.sort(key=lambda p: p.name != "Annotations_unsupervised")  # DAVIS 2017 may have both
                twins = [name.joinpath(*parts[at + 1 :]) for name in names]
                twins = twins if path.is_dir() else [twin.parent for twin in twins]
                if found := next(filter(Path.is_dir, twins), None):
                    return found
    return None


def davis_masks(path: Path, cache_dir: Path) -> dict[str, Path]:
    """The truth of a photo or a folder of frames, if it has any. A frame without a mask is void."""
    twin = mask_folder(path)
    if not twin or not (path.is_dir() or media.is_photo(path)):
        return {}
    photos, by_stem = sources(path), masks_by_stem(twin, twin.stat().st_mtime_ns)
    masks = [by_stem.get(photo.stem) for photo in photos]
    if not any(masks):
        return {}
    if not path.is_dir():
        return {"truth": photo_labels(cache_dir, [*masks, path], mask_files(masks, photos))}
    return {"truth": cache.stacked(cache_dir / "labels", [LABELS_VERSION, *masks, *photos], mask_files(masks, photos))}


@lru_cache(maxsize=4)
def masks_by_stem(folder: Path, changed: int) -> dict[str, Path]:
    """Kept, as each of a folder's thousands of photos asks for it."""
    return {mask.stem: mask for mask in media.files(folder, media.PHOTOS)}


def folder(
    split: str,
    root: Path,
    cache_dir: Path,
    limit: int | None,
    size: Size | None,
    names: list[str],
    temporal: bool,
    source: str = "flow",
    left_out: list[str] | None = None,
) -> list[Clip]:
    """Everything under `root`, or under its train/ or val/. Only "val" has masks, if there are any."""
    if val := held_out(root):
        root = subfolder(root, "train") if split == "train" else val
    paths = list(media.find(root, as_clips=temporal)) if root.is_dir() else [root]
    return convert_all(paths[:limit], split, cache_dir, size, names, temporal, source, left_out)


def subfolder(root: Path, *names: str) -> Path:
    """The first of these that `root` has, in any case of letters."""
    there = {path.name.casefold(): path for path in media.listing(root)} if root.is_dir() else {}
    return next((there[name] for name in names if name in there), root / names[0])


def held_out(root: Path) -> Path | None:
    val = subfolder(root, "val", "validation", "valid", "test")
    return val if val.is_dir() and subfolder(root, "train").is_dir() else None


def convert_all(
    paths: list[Path],
    split: str,
    cache_dir: Path,
    size: Size | None,
    names: list[str],
    temporal: bool,
    source: str,
    left_out: list[str] | None,
) -> list[Clip]:
    """One bad file does not stop the rest. It is named: at once for "train", and in `left_out` for "val"."""
    clips = []
    for path in progress(paths, "reading files"):
        try:
            if size and media.is_photo(path) and not temporal:
                clip = convert_photo(path, size, cache_dir)
            else:
                clip = convert(path, names, size, cache_dir, source)
            if split == "val":
                clip.files |= davis_masks(path, cache_dir)
            if "truth" in clip.files and clip.files["truth"].suffix == ".png" and not clip.is_photo:
                ids = np.array(Image.open(clip.files["truth"]))  # a photo as a clip of one frame is not cropped
                clip.files["truth"] = cache.stacked(cache_dir / "labels", [clip.files["truth"]], [ids])
            clips.append(clip)
        except InputError as error:
            if len(paths) == 1:
                raise
            if split == "train":
                tqdm.write(f"left out: {error}")
            elif left_out is not None and mask_folder(path):  # else it would not have been scored anyway
                left_out.append(str(error))
    return clips


def davis(split: str, root: Path, url: str | None) -> list[Path]:
    """The clip folders on a split's official list: 2017's if it is there, else 2016's. An empty `root` gets 2017."""
    if not (root / "JPEGImages").is_dir():
        if not (root / "DAVIS").is_dir():
            unpack_davis(root, url or DAVIS_URL)
        root = root / "DAVIS"
    lists = [root / "ImageSets" / year / f"{split}.txt" for year in ("2017", "2016", "480p")]
    file = next(filter(Path.exists, lists), None)
    if file is None:
        raise FileNotFoundError(f"{lists[0]} is missing, and so is 2016's {lists[2]}; without lists, use --data folder")
    # 2017 has a clip's name on each line. 2016 has a line for each frame: /JPEGImages/480p/bear/00000.jpg, its mask.
    words = [line.split()[0] for line in media.read_text(file).splitlines() if line.strip()]
    if not words:
        raise InputError(f"{file} names no clip")
    clips = dict.fromkeys(word.split("/")[-2] if "/" in word else word for word in words)
    sizes = chain([root / "JPEGImages" / "480p"], media.listing(root / "JPEGImages"))
    frames = next(filter(Path.is_dir, sizes), root / "JPEGImages" / "480p")
    for clip in clips:
        if not (frames / clip).is_dir():
            raise FileNotFoundError(f"{file} names {clip}, but {frames / clip} is missing")
    return [frames / clip for clip in clips]


def unpack_davis(root: Path, url: str) -> None:
    download.unpack(f"{url}/DAVIS-2017-Unsupervised-trainval-480p.zip", root / "DAVIS", "DAVIS", keep=root)
