"""A user's own photos, videos and masks, in a folder, converted once for data.py."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import data
from data import Clip, InputError, Size, as_array
from nanoslots import cache, motion
from nanoslots.datasets import ground_truth, npy
from nanoslots.datasets.source import DataRequest, Source
from nanoslots.media import frames, imaging

MAX_FRAMES = 20_000  # in one clip to train on: 11 minutes of video
SPLITS = {"train": "train|training", "val": "val|valid|validation|eval", "test": "test|testing"}
CAMERA_FILES = ".jpg", ".jpeg", ".jfif", ".heic", ".heif"

# ---- Frames ------------------------------------------------------------------------------------


def sources(path: Path) -> list[Path]:
    return frames.photos_in(path) if path.is_dir() else [path]


def converted(path: Path, name: str, size: Size | None, kind: str) -> Iterator[np.ndarray]:
    """A video's frames, or its estimated flow or motion masks. `kind` is --motion.

    With no `size` it keeps its proportions, at a short side of 360 at most.
    """
    arrays = frames.read(path, MAX_FRAMES)
    if not size:
        height, width = next(frames.read(path)).shape[:2]
        scale = min(1, 360 / min(height, width))
        size = round(height * scale), round(width * scale)
    if name != "video":
        arrays = (motion.estimated(name, kind, *three) for three in motion.with_neighbours(arrays))
    for array in data.progress(arrays, f"{name} of {path.name}", frames.length(path, MAX_FRAMES)):
        yield imaging.resized(array, size)


def clip_reader(
    paths: list[Path], names: list[str], size: Size | None, cache_dir: Path, kind: str = "flow"
) -> Callable[[Path], Clip]:
    """A function that gives one of these videos, or folders of frames, as a clip. Each is converted only once."""
    stored = {}
    for name in ["video", *{"flow", "motion"}.intersection(names)]:
        method = kind if name == "motion" and kind != "flow" else name
        jobs: list[cache.Job] = []
        for path in paths:  # earlier releases had 1 and 3 in these files' keys
            jobs.append(([method, size, 1, 3, *sources(path)], partial(converted, path, name, size, kind)))
        places = cache.checked_stacks(cache_dir, f"footage_{name}", jobs, earlier=cache_dir / "footage")
        stored[name] = dict(zip(paths, zip(places, jobs, strict=True), strict=True))

    def read(path: Path) -> Clip:
        files = {name: cache.filled(*stored[name][path]) for name in stored}
        stems = tuple(photo.stem for photo in sources(path)) if path.is_dir() else ()
        return Clip(files, range(len(as_array(files["video"]))), stems=stems)

    return read


def photo_reader(paths: list[Path], size: Size | None, cache_dir: Path) -> Callable[[Path], Path]:
    """A function that gives an upright RGB copy of 8 bits of one of these photos. Each is converted only once."""

    def photo(path: Path) -> Image.Image:
        return data.reduced(Image.fromarray(imaging.read_photo(path)), size)

    def is_same(n: int, copy: Path) -> bool:
        return np.array_equal(np.array(photo(paths[n])), imaging.read_photo(copy))

    names = [f"{cache.key(path, size)}.png" for path in paths]
    copies = dict(zip(paths, cache.checked(cache_dir, "photos", names, is_same), strict=True))

    def read(path: Path) -> Path:
        if not copies[path].exists():
            with data.atomic(copies[path]) as draft:
                photo(path).save(draft, compress_level=1)
        return copies[path]

    return read


# ---- Finding the masks -------------------------------------------------------------------------


def counterparts(path: Path, mask_dir: str | None = None) -> dict[Path, Path]:
    """For a clip or photo in images/x, JPEGImages/x or beside --mask_dir: each folder beside it, and its own x."""
    for parts in (path.absolute().parts, path.resolve().parts):  # either folder may be a link
        for at in reversed(range(len(parts))):
            folder = Path(*parts[: at + 1])
            is_beside_masks = (
                mask_dir and folder.is_dir() and os.sep not in mask_dir and (folder.parent / mask_dir).is_dir()
            )
            if parts[at].casefold() in ("jpegimages", "images") or (is_beside_masks and mask_dir not in parts[at:]):
                inner = parts[at + 1 :] if path.is_dir() else parts[at + 1 : -1]
                beside = [p for p in data.listing(Path(*parts[:at])) if p.is_dir() and p.name != parts[at]]
                found = {p: p.joinpath(*inner) for p in beside if p.joinpath(*inner).is_dir()}
                if found:
                    return found
    return {}


def may_hold_masks(folder: Path, path: Path) -> bool:
    """Has it a picture with the name of one of the frames, itself or in its first subfolder?"""
    stems = {photo.stem for photo in sources(path)}
    if not frames.pictures_in(folder):
        folder = next(filter(Path.is_dir, data.listing(folder)), folder)
    return any(stem in frames.pictures_in(folder) for stem in stems)


def mask_folder(path: Path, source: Source) -> Path | None:
    """The masks of JPEGImages/x are in Annotations/x, and those of images/x in masks/x. If in doubt, it asks."""
    beside = counterparts(path, source.mask_dir)
    if source.mask_dir == "none":
        return None
    if source.mask_dir:
        given = Path(source.mask_dir).expanduser()
        for folder, own in beside.items():
            if source.mask_dir == folder.name or given.resolve() == folder.resolve():
                return own
        root = source.root if source.root.is_dir() else source.root.parent
        inner = (path if path.is_dir() else path.parent).relative_to(root).parts
        places = [given.joinpath(*inner[skipped:]) for skipped in range(len(inner) + 1)]
        return next((place for place in places if place.is_dir() and may_hold_masks(place, path)), None)

    candidates = [folder for folder, own in beside.items() if may_hold_masks(own, path)]
    likely = [p for p in candidates if re.search("mask|label|annot|seg|gt|truth", p.name.casefold())]
    if len(likely) == 1 and re.fullmatch(data.MASK_FOLDERS, likely[0].name.casefold()):
        return beside[likely[0]]
    if candidates:
        names = " or ".join(folder.name for folder in likely or candidates)
        raise InputError(
            f"the masks of {path} may be in {names}; name their folder with --mask_dir, "
            "or use --mask_dir none if there are no masks"
        )
    return None


def add_truth(path: Path, clip: Clip, source: Source) -> None:
    """Give a photo or a folder of frames its truth, if it has any. A frame without a mask is void."""
    folder = mask_folder(path, source) if path.is_dir() or frames.is_photo(path) else None
    if not folder:
        return
    photos = sources(path)
    files = [frames.pictures_in(folder).get(photo.stem) for photo in photos]
    if not any(files):
        if may_hold_masks(folder, path):
            raise InputError(f"{folder} has a folder for each object; merge them into one mask for each frame")
        return
    clip.stored_ids = partial(ground_truth.stored_ids, files, photos)
    key: list[object] = [ground_truth.VERSION, source.rule, *files, *photos]
    maps = ground_truth.mask_files(files, photos, source.rule)
    if clip.is_photo:
        clip.files["truth"] = ground_truth.photo_labels(source.cache, key, maps)
    else:
        clip.files["truth"] = cache.stacked(source.cache / "labels", key, maps)


def check_stray_masks(path: Path, source: Source) -> None:
    """No frame has found its mask. Masks that are there all the same must have other names."""
    for folder, own in counterparts(path, source.mask_dir).items():
        is_for_masks = bool(re.fullmatch(data.MASK_FOLDERS, folder.name.casefold()))
        if source.mask_dir:
            is_for_masks = source.mask_dir == folder.name
        if is_for_masks and frames.pictures_in(own):
            mask, frame = next(iter(frames.pictures_in(own).values())), sources(path)[0]
            raise InputError(
                f"no mask has the name of a frame: found {mask}, but expected {frame.stem}.png; "
                "give each mask the name of its frame"
            )
    if source.mask_dir:
        raise InputError(f"--mask_dir {source.mask_dir} has no mask with the name of a frame in {source.root}")


# ---- The whole folder --------------------------------------------------------------------------


def split_of(path: Path, root: Path) -> str | None:
    """The split that a file or clip belongs to, by the first folder above it that is named for one."""
    for name in (path if path.is_dir() else path.parent).relative_to(root).parts:
        for split, pattern in SPLITS.items():
            if re.fullmatch(rf"(\w+[_ -])?({pattern})([_ -]?(set|images|data|\d{{4}}|[ab]))?", name.casefold()):
                return split
    return None


def check_no_labels(paths: list[Path]) -> None:
    """A data set may keep masks and depth beside its photos. Then most photos share their number with a label."""
    files = [file.absolute() for path in paths for file in sources(path) if file.suffix.lower() in frames.PHOTOS]
    if not files:
        return
    top = Path(os.path.commonpath([file.parent for file in files]))
    stems = Counter(file.with_suffix("") for file in files)

    photos: dict[Path, object] = {}  # each with its number
    labels: dict[Path, object] = {}
    is_certain = False
    for file in files:
        # A label is named like depth_1.png or depth/1.png; or beside a photo x, like x.png or x_flat.png.
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", file.stem)
        words += [re.sub(r"[_ -]?(maps?|images?)$", "", folder) for folder in file.relative_to(top).parts[:-1]]
        has_word = any(re.fullmatch(data.LABELS, word.casefold()) for word in words)
        shorter = [file.stem[: cut.start()] for cut in re.finditer(r"[_.-][a-zA-Z]", file.stem)]
        owner = next((stem for stem in shorter if file.parent / stem in stems), file.stem)
        has_twin = stems[file.with_suffix("")] > 1 and file.suffix.lower() in (".png", ".bmp")
        is_extension = owner != file.stem and file.suffix.lower() not in CAMERA_FILES  # x_edited.jpg is a photo
        is_certain |= has_word and is_extension  # x_mask.png beside x is a label, however few there are
        kind = labels if has_word or has_twin or is_extension else photos
        kind[file] = tuple(re.findall(r"\d+(?![\da-z])", owner)) or owner

    pairs = Counter(photos.values()) & Counter(labels.values())
    if pairs and (is_certain or pairs.total() > max(1, len(photos) / 2)):
        photo = next(file for file in photos if photos[file] in pairs)
        label = min((file for file in labels if labels[file] == photos[photo]), key=lambda file: len(file.name))
        cure = "those files look like labels, so give a folder that holds only the photos"
        raise InputError(f"the folder mixes photos such as {photo} with files such as {label}; {cure}")


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    """Everything in the folder; or if it has splits, at any depth, one of them. Only "val" has masks."""
    root = source.root
    if root.is_file() and root.suffix in (".npy", ".npz", ".h5", ".hdf5", ".pt"):
        raise InputError(f"{root} is not a photo or a video{source.hint}")
    paths = list(frames.find(root, as_clips=wanted.temporal)) if root.is_dir() else [root]
    splits = [split_of(path, root) for path in paths] if root.is_dir() else []
    held_out = [split for split in ("val", "test") if split in splits]
    source.part = "the whole folder"
    if "train" in splits and held_out:
        split = "train" if wanted.split == "train" else held_out[0]
        source.part = f"the folder's {split} split"
        if None in splits:
            data.warn(f"files outside the split folders of {root} are left out, such as {paths[splits.index(None)]}")
        paths = [path for path, own in zip(paths, splits, strict=True) if own == split]

    # Masks are never footage: neither those in use, nor their counterparts under another folder.
    in_use = {mask_folder(path, source) for path in paths}
    of_masks = {folder.resolve() for folder in in_use if folder}
    if paths and not of_masks and wanted.split == "val" and source.mask_dir != "none":
        check_stray_masks(paths[0], source)
    if source.mask_dir or of_masks:
        for path in paths:
            of_masks |= {
                own.resolve() for own in counterparts(path, source.mask_dir).values() if may_hold_masks(own, path)
            }
    paths = [path for path in paths if of_masks.isdisjoint([path.resolve(), path.resolve().parent])]
    if wanted.split == "train":
        check_no_labels(paths)
    return convert_all(paths, source, wanted)


def convert_all(paths: list[Path], source: Source, wanted: DataRequest) -> list[Clip]:
    """One bad file does not stop the rest. It is named: at once for "train", and in the report for "val"."""
    # Footage has no motion masks of its own, only those from its estimated flow.
    names = [name for name in wanted.names if name != "motion" or wanted.motion in npy.FROM_FLOW]
    clips, clip_names, paths = [], frames.clip_names(paths), paths[: wanted.limit]
    is_photo = {path: frames.is_photo(path) and not wanted.temporal for path in paths}
    read_photo = photo_reader([path for path in paths if is_photo[path]], wanted.size, source.cache)
    size = None if wanted.any_shape else wanted.size
    read_clip = clip_reader([path for path in paths if not is_photo[path]], names, size, source.cache, wanted.motion)
    if "motion" in names and wanted.motion not in ("flow", "salient"):
        data.warn(f"--motion {wanted.motion} needs true flow, so on real video it runs the method of --motion salient")
    for path in data.progress(paths, "reading files"):
        try:
            clip = Clip({"video": read_photo(path)}) if is_photo[path] else read_clip(path)
            if wanted.split == "val":
                add_truth(path, clip, source)
            clips.append(replace(clip, name=clip_names[path]))
        except InputError as error:
            if len(paths) == 1:
                raise
            if wanted.split == "train":
                print(f"left out: {error}")
            elif mask_folder(path, source):  # else it would not have been scored anyway
                source.left_out.append(str(error))
    return clips
