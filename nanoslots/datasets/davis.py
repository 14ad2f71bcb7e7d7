"""DAVIS 2016 and 2017 in their official layouts, and the two parts of them that --subset names."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import data
from data import Clip, InputError
from nanoslots import cache
from nanoslots.datasets import download, folders
from nanoslots.datasets.source import DataRequest, Source, subset
from nanoslots.media import frames, imaging, read_masks

URL = "https://data.vision.ee.ethz.ch/csergi/share/davis"
SHORT_SIDE = 240  # of a subset's frames


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    if source.subset == "none":
        paths = listed(wanted.split, source.root, source.data_url)
    else:
        names = subset(source.subset)[wanted.split][: wanted.limit]
        paths = [cut_down(clip, source) for clip in data.progress(names, "cutting")]
    if paths and not source.mask_dir and "Annotations_unsupervised" in [p.name for p in folders.counterparts(paths[0])]:
        source.mask_dir = "Annotations_unsupervised"  # DAVIS 2017 may have both kinds
    return folders.convert_all(paths, source, replace(wanted, temporal=True))


def listed(split: str, root: Path, url: str | None) -> list[Path]:
    """The clip folders on a split's official list: 2017's if it is there, else 2016's. An empty `root` gets 2017."""
    if not (root / "JPEGImages").is_dir():
        if not (root / "DAVIS").is_dir():
            download.unpack(f"{url or URL}/DAVIS-2017-Unsupervised-trainval-480p.zip", root / "DAVIS", "DAVIS", root)
        root = root / "DAVIS"
    lists = [root / "ImageSets" / year / f"{split}.txt" for year in ("2017", "2016", "480p")]
    file = next(filter(Path.exists, lists), None)
    if file is None:
        raise FileNotFoundError(
            f"found no list of clips at {lists[0]} (DAVIS 2017) or {lists[2]} (DAVIS 2016); "
            "if you have no such list, use --data folder"
        )
    # 2017 has a clip's name on each line. 2016 has a line for each frame: /JPEGImages/480p/bear/00000.jpg, its mask.
    words = [line.split()[0] for line in frames.read_text(file).splitlines() if line.strip()]
    if not words:
        raise InputError(f"{file} names no clip")
    clips = dict.fromkeys(word.split("/")[-2] if "/" in word else word for word in words)
    sizes = [root / "JPEGImages" / "480p", *data.listing(root / "JPEGImages")]
    folder = next(filter(Path.is_dir, sizes), sizes[0])
    for clip in clips:
        if not (folder / clip).is_dir():
            raise FileNotFoundError(f"{file} names {clip}, but {folder / clip} is missing")
    return [folder / clip for clip in clips]


def with_2017_masks(clip: str, root: Path, url: str | None) -> list[Path]:
    """Its frames and masks. The archive that --data davis downloads has other masks, so this one gets its own place."""
    own = root / "DAVIS-2017"
    for folder in (root, root / "DAVIS", own):
        for size in ("480p", ""):
            found = [folder / kind / size / clip for kind in ("JPEGImages", "Annotations")]
            if all(map(Path.is_dir, found)):
                return found
    if own.exists():
        raise FileNotFoundError(f"{own} lacks the frames or masks of {clip}")
    download.unpack(f"{url or URL}/DAVIS-2017-trainval-480p.zip", own, "DAVIS", keep=root)
    return with_2017_masks(clip, root, url)


def cut_down(clip: str, source: Source) -> Path:
    """The folder of a subset's frames, cut to length and at 240p, with their masks in Annotations beside them."""
    length = subset(source.subset).get("frames")
    both = with_2017_masks(clip, source.root, source.data_url)
    photos, masks = (frames.files_in(folder, frames.PHOTOS)[:length] for folder in both)
    place = source.cache / "subsets" / cache.key(source.subset, *photos, *masks)
    if not place.exists():
        with data.atomic(place) as draft:
            (draft / "JPEGImages" / clip).mkdir(parents=True)
            (draft / "Annotations" / clip).mkdir(parents=True)
            for file in photos:
                to, frame = draft / "JPEGImages" / clip / file.name, imaging.read_photo(file)
                if min(frame.shape[:2]) <= SHORT_SIDE:
                    shutil.copyfile(file, to)  # to save a JPEG again would change it
                else:
                    Image.fromarray(smaller(frame)).save(to, quality=95)
            for file in masks:
                ids = smaller(read_masks.stored_numbers(file).astype(np.int32))
                if source.subset == "davis16":  # it counts a rider and a bike as one, so all of 2017's objects are one
                    ids = ids > 0
                Image.fromarray(ids.astype(np.uint8)).save(draft / "Annotations" / clip / file.name)
    return place / "JPEGImages" / clip


def smaller(picture: np.ndarray) -> np.ndarray:
    scale = min(1, SHORT_SIDE / min(picture.shape[:2]))
    return imaging.resized(picture, (round(picture.shape[0] * scale), round(picture.shape[1] * scale)))
