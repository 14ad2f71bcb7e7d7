"""Photos, videos and folders as people have them, read as upright 8-bit RGB frames."""

import os
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

PHOTOS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".heic", ".heif"}
VIDEOS = {".gif", ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv"}
MAX_PIXELS = 64_000_000  # in a photo or frame


def listing(folder: Path) -> list[Path]:
    """A folder's entries, with 2.png before 10.png, and without what operating systems leave there."""
    entries = [
        p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE", "System Vol"))
    ]
    return sorted(entries, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), p.stem.casefold()), p.name))


def files(folder: Path, endings: set[str]) -> list[Path]:
    return [path for path in listing(folder) if path.suffix.lower() in endings and not path.is_dir()]


def find(folder: Path, as_clips: bool) -> Iterator[Path]:
    """The videos and photos in and under a folder. With `as_clips`, a folder of photos stands for them."""
    photos = files(folder, PHOTOS)
    yield from [folder] if photos and as_clips else photos
    yield from files(folder, VIDEOS)
    for path in listing(folder):
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            print(f"warning: {path} is left out: there is no permission to read it", file=sys.stderr)
        elif path.is_dir() and path.name != "Annotations" and not (path / "checkpoint.pt").exists():
            yield from find(path, as_clips)  # neither DAVIS's masks nor a run's pictures are footage


def is_photo(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in VIDEOS


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Image.open, with a size limit and an error that names the file."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, EOFError, IndexError, ValueError, struct.error) as error:
        cause = "save HEIC photos as JPEG first" if path.suffix.lower() in (".heic", ".heif") else error
        raise ValueError(f"cannot read {path}: {cause}") from None


def to_rgb(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)  # phones store a photo sideways, with a note to turn it
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip to white
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # what hides under transparent pixels is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def read_photo(path: Path) -> np.ndarray:
    with opened(path) as image:
        return to_rgb(image)


def read_ids(path: Path) -> np.ndarray:
    """A mask's own numbers: for a palette image, the indices and not the colours."""
    with opened(path) as image:
        ids = np.array(image)
    if ids.ndim != 2:
        raise ValueError(f"{path} has colours; a mask must be a grey or palette image of ids")
    return ids


def frames(path: Path, limit: int | None = None) -> Iterator[np.ndarray]:
    """The frames (H, W, 3) of a folder, GIF, video file or photo, one at a time; at most `limit` may be there."""

    def check(count: float) -> None:
        if limit and count > limit:
            raise ValueError(f"{path} has {count:.0f} frames, past the limit of {limit}; cut it into shorter clips")

    if path.is_dir():
        check(len(photos := files(path, PHOTOS)))
        shape = None
        for photo in photos:
            frame = read_photo(photo)
            if frame.shape != (shape := shape or frame.shape):
                raise ValueError(f"{photo} differs in size from {photos[0].name}, so this folder is not one clip")
            yield frame
    elif is_photo(path):
        yield read_photo(path)
    elif path.suffix.lower() == ".gif":
        with opened(path) as image:
            count = getattr(image, "n_frames", 1)
        check(count)
        with opened(path) as image:
            yield from map(to_rgb, ImageSequence.Iterator(image))
    else:
        import cv2

        video = cv2.VideoCapture(str(path))  # it turns a phone's video upright
        check(count := video.get(cv2.CAP_PROP_FRAME_COUNT))
        if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise ValueError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels")
        more, frame = video.read()
        if not more:
            raise ValueError(f"cannot read {path}: it is missing, damaged, or in a codec that OpenCV lacks")
        while more:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            (more, frame), count = video.read(), count - 1
        if count > 2 + 0.1 * video.get(cv2.CAP_PROP_FRAME_COUNT):  # some formats only estimate their length
            print(f"warning: {path} may be damaged: it ends {count:.0f} frames early", file=sys.stderr)


def resized(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An RGB frame, an id map, a depth map or a flow at another (height, width)."""
    if array.ndim == 3 and array.shape[2] == 2:  # flow counts pixels, so it scales with the frame
        return np.stack([resized(array[..., i], size) * (size[i] / array.shape[i]) for i in (0, 1)], -1)
    method = Image.Resampling.BILINEAR if array.ndim == 3 else Image.Resampling.NEAREST
    return np.array(Image.fromarray(array).resize(size[::-1], method))
