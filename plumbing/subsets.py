"""--subset: the parts of COCO and DAVIS behind docs/results.md, taken from the official downloads."""

import re
import shutil
import tomllib
from functools import cache as once
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import cache
import download
import footage
import media
import photos
from plumbing.errors import progress

SHORT_SIDE = 240  # of DAVIS's frames


@once
def listed(name: str) -> dict[str, Any]:
    return dict(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))[name])


def was_seen(photo: Path) -> bool:
    """Does --subset coco train on this photo? COCO's names end in the id, which is the same in 2014 and 2017."""
    number = re.search(r"\d{12}$", photo.stem)
    return bool(number and int(number[0]) in listed("coco")["train"])


def coco(split: str, root: Path, url: str | None, limit: int | None = None) -> list[Path]:
    """The photos of a split. Each is looked for in both official folders, and downloaded if it is in neither."""
    names = [f"{number:012}.jpg" for number in listed("coco")[split][:limit]]
    parts = ["val2017", "train2017"] if split == "train" else ["val2017"]
    folders = [photos.coco_place(root, part) for part in parts]

    def missing() -> list[str]:
        return [name for name in names if not any((folder / name).exists() for folder in folders)]

    for folder in folders:
        index = folder.with_suffix(".index")
        if missing() and (index.exists() or not folder.exists()):  # else the folder is the user's, and is only read
            archive = f"{url or photos.COCO_URL}/zips/{folder.name}.zip"
            download.unzip(archive, folder, folder.name, index=index, only=set(missing()))
    if lacking := missing():
        raise FileNotFoundError(f"{root} lacks {len(lacking)} photos of --subset coco, such as {lacking[0]}")
    return [next(folder / name for folder in folders if (folder / name).exists()) for name in names]


def davis(name: str, split: str, root: Path, url: str | None, cache_dir: Path, limit: int | None = None) -> list[Path]:
    """The folders of a split's frames, cut to length and at 240p, with their masks in Annotations beside them."""
    clips = []
    for clip in progress(listed(name)[split][:limit], "cutting the subset"):
        frames, masks = (media.files(folder, media.PHOTOS) for folder in davis_clip(clip, root, url))
        frames, masks = frames[: listed(name).get("frames")], masks[: listed(name).get("frames")]
        place = cache_dir / "subsets" / cache.key(name, *frames, *masks)
        if not place.exists():
            with cache.atomic(place) as draft:
                for file in frames:
                    shrink_frame(file, draft / "JPEGImages" / clip / file.name)
                for file in masks:
                    shrink_mask(file, draft / "Annotations" / clip / file.name, one_object=name == "davis16")
        clips.append(place / "JPEGImages" / clip)
    return clips


def davis_clip(clip: str, root: Path, url: str | None) -> list[Path]:
    """Its frames and masks. The archive that --data davis downloads has other masks, so this one gets its own place."""
    own = root / "DAVIS-2017"
    for folder in (root, root / "DAVIS", own):
        for size in ("480p", ""):
            found = [folder / kind / size / clip for kind in ("JPEGImages", "Annotations")]
            if all(map(Path.is_dir, found)):
                return found
    if own.exists():
        raise FileNotFoundError(f"{own} lacks the frames or masks of {clip}")
    download.unpack(f"{url or footage.DAVIS_URL}/DAVIS-2017-trainval-480p.zip", own, "DAVIS", keep=root)
    return davis_clip(clip, root, url)


def smaller(picture: np.ndarray) -> np.ndarray:
    scale = min(1, SHORT_SIDE / min(picture.shape[:2]))
    return media.resized(picture, (round(picture.shape[0] * scale), round(picture.shape[1] * scale)))


def shrink_frame(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    frame = media.read_photo(file)
    if min(frame.shape[:2]) <= SHORT_SIDE:
        shutil.copyfile(file, to)  # to save a JPEG again would change it
    else:
        Image.fromarray(smaller(frame)).save(to, quality=95)


def shrink_mask(file: Path, to: Path, one_object: bool) -> None:
    """DAVIS 2016 counts a rider and a bike as one object. From 2017's masks, all objects together stand for it."""
    to.parent.mkdir(parents=True, exist_ok=True)
    ids = smaller(media.read_ids(file).astype(np.int32))
    Image.fromarray((ids > 0 if one_object else ids).astype(np.uint8)).save(to)
