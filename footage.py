"""A user's own photos, videos and masks, and DAVIS, converted once for data.py.

Masks of objects become ids by the rule in plumbing/labels.py, and masks of classes through `class_labels`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

import cache
import download
import media
import motion
from data import Clip, Size
from metrics import VOID
from plumbing import labels as rules
from plumbing import moved
from plumbing.errors import InputError, progress
from plumbing.labels import GUESS, KNOWN, Mask, Rule

MAX_FRAMES = 20_000  # in one clip to train on: 11 minutes of video
LABELS_VERSION = 2  # part of the cache's key: raise it when the rule for labels changes
DAVIS_URL = "https://data.vision.ee.ethz.ch/csergi/share/davis"
Maps = Callable[[], Iterable[np.ndarray | None]]  # gives a clip's id maps anew; None is a frame without a mask

# ---- Labels ------------------------------------------------------------------------------------


def labels(maps: Maps, name: object, void: Literal["no", "maybe", "yes"]) -> Iterator[np.ndarray]:
    """The rule, for id maps whose background is known to be 0. `void` says whether 255 is void."""
    rule = replace(KNOWN, ignore={"no": "none", "maybe": None, "yes": str(VOID)}[void])
    return rules.ids(lambda: (None if ids is None else Mask(ids, void=True) for ids in maps()), name, rule)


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


def mask_files(masks: list[Path | None], photos: list[Path], rule: Rule = GUESS) -> Iterator[np.ndarray]:
    """The ids of these files, each checked against its photo."""

    @lru_cache(maxsize=1)  # the rule goes through a clip more than once, and a photo need not be decoded again
    def fitted(file: Path, photo: Path) -> Mask:
        mask = rules.read(file)
        return replace(mask, values=upright(mask.values, photo, file))

    def read() -> Iterator[Mask | None]:
        return (fitted(file, photo) if file else None for file, photo in zip(masks, photos, strict=True))

    return rules.ids(read, next(filter(None, masks)), rule)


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


def npy_labels(path: Path, cache_dir: Path, rule: Rule = KNOWN) -> Path:
    array = np.load(path, mmap_mode="r")
    array = array.view(np.uint8) if array.dtype == bool else array
    maps = rules.ids(lambda: (Mask(ids, void=True) for ids in array.reshape(array.shape[:3])), path, rule)
    return cache.stacked(cache_dir / "labels", [LABELS_VERSION, rule, path], maps)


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
        key = [kind, size, motion.VERSION, media.VERSION, *sources(path)]
        files[name] = cache.stacked(cache_dir / "footage", key, frames(name))
    length = len(np.load(files["video"], mmap_mode="r"))
    if path.is_dir():
        return Clip(files, range(length), path.absolute().name, tuple(photo.stem for photo in sources(path)))
    return Clip(files, range(length), path.stem)


def convert_photo(path: Path, size: Size, cache_dir: Path) -> Clip:
    """An upright RGB copy just large enough to crop from, so that a phone's megapixels are decoded once."""
    copy = cache_dir / "footage" / f"{cache.key(path, size, media.VERSION)}.png"
    if not copy.exists():
        with cache.atomic(copy) as draft:
            photo = ImageOps.cover(Image.fromarray(media.read_photo(path)), (2 * size[1], 2 * size[0]))
            photo.save(draft, compress_level=1)
    return Clip({"video": copy}, name=path.stem)


# ---- Layouts -----------------------------------------------------------------------------------


@dataclass(frozen=True)
class Masks:
    """Where a folder's masks are, and how to read them."""

    folder: str | None = None  # --mask_dir
    rule: Rule = GUESS
    root: Path = Path()  # --data_dir


ANY_MASKS = Masks()


def twins(path: Path) -> dict[Path, Path]:
    """For a clip or photo in images/x or JPEGImages/x: each folder beside that one, and its own x."""
    for parts in (path.absolute().parts, path.resolve().parts):  # either folder may be a link
        for at in reversed(range(len(parts))):
            if parts[at].casefold() in ("jpegimages", "images"):
                inner = parts[at + 1 :] if path.is_dir() else parts[at + 1 : -1]
                beside = [p for p in media.listing(Path(*parts[:at])) if p.is_dir() and p.name != parts[at]]
                if found := {p: p.joinpath(*inner) for p in beside if p.joinpath(*inner).is_dir()}:
                    return found
    return {}


def may_hold_masks(twin: Path, path: Path) -> bool:
    """Has it a picture with the name of one of the frames, itself or in its first subfolder?"""
    stems = {photo.stem for photo in sources(path)}
    found, subfolders = contents(twin, twin.stat().st_mtime_ns)
    return any(stem in found for stem in stems) or any(stems & masks_in(sub).keys() for sub in subfolders[:1])


def mask_folder(path: Path, masks: Masks = ANY_MASKS) -> Path | None:
    """The masks of JPEGImages/x are in Annotations/x, and those of images/x in masks/x. If in doubt, it asks."""
    beside = twins(path)
    if masks.folder == "none":
        return None
    if masks.folder:
        given = Path(masks.folder).expanduser()
        for folder, twin in beside.items():
            if masks.folder == folder.name or given.resolve() == folder.resolve():
                return twin
        inner = (path if path.is_dir() else path.parent).relative_to(masks.root).parts
        places = [given.joinpath(*inner[skipped:]) for skipped in range(len(inner) + 1)]
        return next((place for place in places if place.is_dir() and may_hold_masks(place, path)), None)

    candidates = [folder for folder, twin in beside.items() if may_hold_masks(twin, path)]
    likely = [p for p in candidates if re.search("mask|label|annot|seg|gt|truth", p.name.casefold())]
    if len(likely) == 1 and re.fullmatch(media.MASK_FOLDERS, likely[0].name.casefold()):
        return beside[likely[0]]
    if candidates:
        names = " or ".join(folder.name for folder in likely or candidates)
        raise InputError(f"the masks of {path} may be in {names}; name their folder with --mask_dir, or give it none")
    return None


def davis_masks(path: Path, cache_dir: Path, masks: Masks = ANY_MASKS) -> dict[str, Path]:
    """The truth of a photo or a folder of frames, if it has any. A frame without a mask is void."""
    twin = mask_folder(path, masks) if path.is_dir() or media.is_photo(path) else None
    if not twin:
        return {}
    photos, by_stem = sources(path), masks_in(twin)
    files = [by_stem.get(photo.stem) for photo in photos]
    if not any(files):
        if may_hold_masks(twin, path):
            raise InputError(f"{twin} has a folder for each object; merge them into one mask for each frame")
        return {}
    key: list[object] = [LABELS_VERSION, masks.rule, *files, *photos]
    maps = mask_files(files, photos, masks.rule)
    return {
        "truth": cache.stacked(cache_dir / "labels", key, maps) if path.is_dir() else photo_labels(cache_dir, key, maps)
    }


@lru_cache(maxsize=16)
def contents(folder: Path, changed: int) -> tuple[dict[str, Path], list[Path]]:
    """Its pictures by name, and its subfolders. Kept, as each of a folder's thousands of photos asks for them."""
    return {mask.stem: mask for mask in media.files(folder, media.PHOTOS)}, list(
        filter(Path.is_dir, media.listing(folder))
    )


def masks_by_stem(folder: Path, changed: int) -> dict[str, Path]:
    return contents(folder, changed)[0]


def masks_in(folder: Path) -> dict[str, Path]:
    return masks_by_stem(folder, folder.stat().st_mtime_ns) if folder.is_dir() else {}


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
    masks: Masks = ANY_MASKS,
) -> list[Clip]:
    """Everything under `root`, or under its train/ or val/. Only "val" has masks, if there are any."""
    if val := held_out(root):
        root = subfolder(root, "train") if split == "train" else val
    paths = list(media.find(root, as_clips=temporal)) if root.is_dir() else [root]
    masks = replace(masks, root=root if root.is_dir() else root.parent)

    # Masks are never footage: neither those in use, nor their twins under another folder.
    labelled = {folder.resolve() for path in paths if (folder := mask_folder(path, masks))}
    if masks.folder not in (None, "none") and not labelled and split == "val":
        raise InputError(f"--mask_dir {masks.folder} has no mask with the name of a frame in {root}")
    if masks.folder or labelled:
        labelled |= {twin.resolve() for path in paths for twin in twins(path).values() if may_hold_masks(twin, path)}
    paths = [path for path in paths if labelled.isdisjoint([path.resolve(), *path.resolve().parents][:2])]
    return convert_all(paths[:limit], split, cache_dir, size, names, temporal, source, left_out, masks)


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
    masks: Masks = ANY_MASKS,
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
                clip.files |= davis_masks(path, cache_dir, masks)
            if "truth" in clip.files and clip.files["truth"].suffix == ".png" and not clip.is_photo:
                ids = np.array(Image.open(clip.files["truth"]))  # a photo as a clip of one frame is not cropped
                clip.files["truth"] = cache.stacked(cache_dir / "labels", [clip.files["truth"]], [ids])
            clips.append(clip)
        except InputError as error:
            if len(paths) == 1:
                raise
            if split == "train":
                tqdm.write(f"left out: {error}")
            elif left_out is not None and mask_folder(path, masks):  # else it would not have been scored anyway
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


__getattr__ = moved(__name__, {"plumbing.labels": "MAX_OBJECTS", "plumbing.retired": "read_mask"})
