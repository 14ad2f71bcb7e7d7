"""What is in a folder, and the frames of anything that is found there."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from data import MASK_FOLDERS, InputError, listing, opened, warn
from nanoslots.media import video
from nanoslots.media.imaging import read_photo, to_rgb
from nanoslots.media.results import is_result

PHOTOS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".heic", ".heif"}
VIDEOS = set(".gif .apng .mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .3gp .wmv .flv .ogv".split())
MAY_MOVE = {".png", ".webp", ".avif", ".tif", ".tiff"}  # these hold a photo or a clip


def files_in(folder: Path, endings: set[str]) -> list[Path]:
    return [path for path in listing(folder) if path.suffix.lower() in endings and not path.is_dir()]


def photos_in(folder: Path) -> list[Path]:
    return [path for path in files_in(folder, PHOTOS) if is_photo(path) and not is_result(path)]


def pictures_in(folder: Path) -> dict[str, Path]:
    """By their stems. They are remembered, as each of thousands of photos asks for its folder of masks."""
    return remembered(folder, folder.stat().st_mtime_ns) if folder.is_dir() else {}


@lru_cache(maxsize=16)
def remembered(folder: Path, changed: int) -> dict[str, Path]:
    return {path.stem: path for path in files_in(folder, PHOTOS)}


def find(folder: Path, as_clips: bool) -> Iterator[Path]:
    """The videos and photos in and under a folder. With `as_clips`, a folder of photos stands for them."""
    photos = photos_in(folder)
    yield from [folder] if photos and as_clips else photos
    yield from (path for path in listing(folder) if not (path.is_dir() or is_photo(path) or is_result(path)))
    for path in filter(Path.is_dir, listing(folder)):
        is_masks = re.fullmatch(MASK_FOLDERS, path.name.casefold())
        if not os.access(path, os.R_OK | os.X_OK):
            warn(f"{path} is left out: there is no permission to read it")
        elif not (is_masks or is_result(path) or (path / "checkpoint.pt").exists()):  # nor are a run's pictures footage
            yield from find(path, as_clips)


def clip_names(paths: list[Path]) -> dict[Path, str]:
    """A file goes by its stem. Frames in A/rgb and B/rgb go by A and B, and so do those in MOT's A/img1 alone."""
    names = {path: path.stem for path in paths if not os.path.isdir(path)}
    parts = {path: list(Path(os.path.abspath(path)).parts) for path in paths if os.path.isdir(path)}
    uses = Counter(own[-1] for own in parts.values())
    for path, own in parts.items():
        is_shared = uses[own[-1]] > 1 or own[-1] == "img1"
        names[path] = own[-2] if is_shared else own[-1]
    uses = Counter(names[path] for path in parts)
    return names | {path: "_".join(own[1:][-3:]) for path, own in parts.items() if uses[names[path]] > 1}


def is_photo(path: Path) -> bool:
    """Anything but a clip. A damaged file is named when it is read."""
    ending = path.suffix.lower()
    if os.path.isdir(path) or ending in VIDEOS:
        return False
    if ending not in PHOTOS:
        return not video.is_video(path)
    if ending in MAY_MOVE:
        with suppress(InputError), opened(path) as image:
            if getattr(image, "is_animated", False):
                size = image.size
                image.seek(1)
                return image.size != size  # a TIFF's second page may be a thumbnail
    return True


def is_animation(path: Path) -> bool:
    return path.suffix.lower() in {".gif", ".apng", *MAY_MOVE} and not path.is_dir() and not is_photo(path)


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 (PowerShell may have saved it as UTF-16)")
    return text


def length(path: Path, limit: int | None = None) -> int:
    """Frames are counted, for a header's count is only a hint: it can be missing, or far too high."""
    if path.is_dir():
        return len(files_in(path, PHOTOS))
    if is_photo(path) or is_animation(path):
        with opened(path) as image:
            return int(getattr(image, "n_frames", 1))
    with video.stream(path) as stream:
        return sum(packet.size > 0 for packet in islice(video.packets(stream, []), limit and limit + 2))


def duration(frame: Image.Image) -> float:
    """Of an animation's frame, in seconds. Browsers take a duration of 0 for a tenth."""
    frame.load()  # WebP knows it only then
    return (frame.info.get("duration") or 100) / 1000


def frame_rate(path: Path) -> float:
    """Frames a second, on average. A folder has none of its own, and gets 24."""
    if is_animation(path):
        with opened(path) as image:
            durations = [duration(frame) for frame in islice(ImageSequence.Iterator(image), 100)]
        return round(len(durations) / sum(durations), 6)
    if path.is_dir() or is_photo(path):
        return 24.0
    with video.stream(path) as stream:
        return video.rate(stream)


def check_one_series(folder: Path, photos: list[Path]) -> None:
    """A renderer may put rgb_0.png and depth_0.png side by side: the same numbers, in several series."""
    series = defaultdict(set)
    for photo in photos:
        series[re.sub(r"\d+", "#", photo.name)].add(tuple(re.findall(r"\d+", photo.name)))
    uses = Counter(number for numbers in series.values() for number in numbers)
    mixed = [name for name, numbers in series.items() if sum(uses[number] > 1 for number in numbers) > 1]
    if mixed:
        raise InputError(f"{folder} mixes {', '.join(mixed[:6])}, so it is not one clip; give each its own folder")


def timed_frames(path: Path | np.ndarray) -> Iterator[tuple[int, float, np.ndarray]]:
    """The frames (H, W, 3) of a folder, animation, video file, photo or array, each with its number and its second."""
    if isinstance(path, np.ndarray):
        yield from ((t, t / 24, frame) for t, frame in enumerate(path))
    elif is_photo(path):
        yield 0, 0.0, read_photo(path)
    elif path.is_dir():
        photos = photos_in(path)
        check_one_series(path, photos)
        for t, photo in enumerate(photos):
            frame = read_photo(photo)
            if t == 0:
                shape = frame.shape
            if frame.shape != shape:
                raise InputError(f"{photo} differs in size from {photos[0].name}, so this folder is not one clip")
            yield t, t / 24, frame
    elif is_animation(path):
        with opened(path) as image:
            time, size = 0.0, image.size
            for t, picture in enumerate(ImageSequence.Iterator(image)):
                if picture.size != size:
                    raise InputError(f"its page {t} differs in size from the first, so it is not one clip")
                yield t, time, to_rgb(picture)
                time += duration(picture)
    else:
        yield from video.read(path)


def read(path: Path, limit: int | None = None) -> Iterator[np.ndarray]:
    """The same without their times. At most `limit` may be there."""
    if limit and length(path, limit) > limit:
        raise InputError(f"{path} is past the limit of {limit} frames; cut it into shorter clips")
    yield from (frame for _, _, frame in timed_frames(path))
