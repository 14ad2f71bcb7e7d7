"""Photos, videos and folders as people have them, read as upright 8-bit RGB frames."""

import os
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from plumbing import moved, video
from plumbing.errors import InputError
from plumbing.results import is_result
from plumbing.video import MAX_PIXELS

PHOTOS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".heic", ".heif"}
VIDEOS = set(".gif .apng .mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .3gp .3g2 .wmv .flv .ogv".split())
VIDEOS |= {".ts", ".m2v", ".mxf", ".vob", ".asf", ".dv", ".qt", ".y4m"}
MAY_MOVE = {".png", ".webp", ".avif"}  # these hold a photo or an animation
VERSION = 2  # part of the cache's key: raise it when any file comes to be read otherwise
MASK_FOLDERS = r"annotations?(_\w+)?|masks?|labels?|segmentation(s|class|object)?|gt|ground_?truth"
VOC_VOID = 224 << 16 | 224 << 8 | 192  # the colour of void in the palette of VOC and DAVIS


def listing(folder: Path) -> list[Path]:
    """A folder's entries, with 2.png before 10.png, and without what operating systems leave there."""
    entries = [
        p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE", "System Vol"))
    ]
    # 0.25 comes before 0.5. But no one who writes 1.5 writes 1.10, so that one is a counter after a dot.
    counts = any(re.search(r"\d\.\d+0(?!\d)", p.stem) for p in entries)
    number = r"(\d+)()" if counts else r"(\d+)(?:\.(\d+))?"

    def padded(match: re.Match[str]) -> str:
        return match[1].zfill(20) + (match[2] or "").ljust(20, "0")

    return sorted(entries, key=lambda p: (re.sub(number, padded, p.stem.casefold()), p.name))


def files(folder: Path, endings: set[str]) -> list[Path]:
    return [path for path in listing(folder) if path.suffix.lower() in endings and not path.is_dir()]


def photos_in(folder: Path) -> list[Path]:
    return [path for path in files(folder, PHOTOS) if is_photo(path) and not is_result(path)]


def find(folder: Path, as_clips: bool) -> Iterator[Path]:
    """The videos and photos in and under a folder. With `as_clips`, a folder of photos stands for them."""
    photos = photos_in(folder)
    yield from [folder] if photos and as_clips else photos
    yield from (path for path in files(folder, VIDEOS | MAY_MOVE) if not is_photo(path) and not is_result(path))
    for path in filter(Path.is_dir, listing(folder)):
        if not os.access(path, os.R_OK | os.X_OK):
            print(f"warning: {path} is left out: there is no permission to read it", file=sys.stderr)
        elif re.fullmatch(MASK_FOLDERS, path.name.casefold()) or (path / "checkpoint.pt").exists() or is_result(path):
            continue  # masks, a run's pictures and our own results are no footage
        else:
            yield from find(path, as_clips)


def is_photo(path: Path) -> bool:
    if path.suffix.lower() in MAY_MOVE:
        with suppress(InputError), opened(path) as image:  # a damaged file is named when it is read
            return not getattr(image, "is_animated", False)
    return not os.path.isdir(path) and path.suffix.lower() not in VIDEOS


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
        raise InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, EOFError, IndexError, TypeError, ValueError, struct.error) as error:
        cause = "save HEIC photos as JPEG first" if path.suffix.lower() in (".heic", ".heif") else error
        raise InputError(f"cannot read {path}: {cause}") from None


def is_deep_colour(image: Image.Image) -> bool:
    """Has this file 16 bits a colour? Pillow keeps the upper 8, and knows only until the pixels are read."""
    return len(image.getbands()) > 1 and any(re.search(";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", []))


def from_deep_grey(image: Image.Image) -> Image.Image:
    """`convert` would clip it to white."""
    values = np.asarray(image, np.float32)
    white = 65535
    if image.mode == "F":
        white = 255 if values.max() > 1 and not (values % 1).any() else 1
    if not 0 <= values.min() <= values.max() <= white * 1.001:
        raise InputError(
            f"its values run from {values.min():.4g} to {values.max():.4g}, so white is unclear; save it in 8 bits"
        )
    if white == 65535 and 0 < values.max() < 4096:
        raise InputError(f"it has 16 bits, but no value above {values.max():.0f}, so would be black; save it in 8")
    return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))


def to_rgb(image: Image.Image) -> np.ndarray:
    if is_deep_colour(image) and np.asarray(image.convert("RGB")).max() < 16:
        raise InputError("it has 16 bits, but no value above 4095, so would be black; save it in 8")
    image = ImageOps.exif_transpose(image)  # phones store a photo sideways, with a note to turn it
    if image.mode.startswith(("I", "F")):
        image = from_deep_grey(image)
    if image.has_transparency_data:  # what hides under transparent pixels is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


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


def read_ids(path: Path) -> np.ndarray:
    """A mask's own numbers: a palette's indices, grey values, or one number for each colour, with black as 0."""
    with opened(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode == "P":
        colours = {colour for _, colour in image.convert("RGB").getcolors() or []}
        if colours - {(0, 0, 0), (255, 255, 255)} or len(colours) < len(image.getcolors() or []):
            return np.array(image)
        image = image.convert("L")  # black and white, in a palette whose order means nothing
    if len(image.getbands()) == 1:
        return np.array(image.convert("L") if image.mode == "1" else image)
    r, g, b, alpha = np.moveaxis(np.array(image.convert("RGBA"), np.int32), 2, 0)
    ids = r if (r == g).all() and (g == b).all() else r << 16 | g << 8 | b
    if alpha.min() < 255 and len(np.unique(ids[alpha > 0])) == 1:  # a shape in one colour on nothing
        return alpha
    return np.where(alpha > 0, ids, 0)


def as_frames(source: Any) -> np.ndarray:
    """A PIL image, or an array or list of RGB frames in 0..255 or in 0..1, as bytes (T, H, W, 3)."""
    if isinstance(source, Image.Image):
        frames = ImageSequence.Iterator(source) if source.format in ("GIF", "PNG", "WEBP") else [source]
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


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; if it is UTF-16, as PowerShell writes it, save it as UTF-8")
    return text


def is_animation(path: Path) -> bool:
    return path.suffix.lower() in {".gif", ".apng", *MAY_MOVE} and not path.is_dir() and not is_photo(path)


def check_length(path: Path, limit: int) -> None:
    """Frames are counted, for a header's count is only a hint: it can be missing, or far too high."""
    if path.is_dir():
        count = len(files(path, PHOTOS))
    elif is_photo(path) or is_animation(path):
        with opened(path) as image:
            count = getattr(image, "n_frames", 1)
    else:
        with video.stream(path) as stream:
            count = sum(packet.size > 0 for packet in islice(video.packets(stream), limit + 2))
    if count > limit:
        raise InputError(f"{path} is past the limit of {limit} frames; cut it into shorter clips")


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


def timed_frames(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """The frames (H, W, 3) of a folder, animation, video file or photo, one at a time, with the second of each."""
    if path.is_dir():
        shape, photos = None, photos_in(path)
        for t, photo in enumerate(photos):
            frame = read_photo(photo)
            if frame.shape != (shape := shape or frame.shape):
                raise InputError(f"{photo} differs in size from {photos[0].name}, so this folder is not one clip")
            yield t / 24, frame
    elif is_photo(path):
        yield 0.0, read_photo(path)
    elif is_animation(path):
        with opened(path) as image:
            time = 0.0
            for picture in ImageSequence.Iterator(image):
                yield time, to_rgb(picture)
                time += duration(picture)
    else:
        yield from video.read(path)


def frames(path: Path, limit: int | None = None) -> Iterator[np.ndarray]:
    """The same without their times. At most `limit` may be there."""
    if limit:
        check_length(path, limit)
    yield from (frame for _, frame in timed_frames(path))


def flow_scale(old: tuple[int, ...], new: tuple[int, int]) -> np.ndarray:
    """Flow counts pixels, so its (dy, dx) scale with the frame."""
    return np.array([new[0] / old[0], new[1] / old[1]], np.float32)


def resized(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An RGB frame, an id map, a depth map or a flow at another (height, width)."""
    if array.ndim == 3 and array.shape[2] == 2:
        return np.stack([resized(array[..., i], size) for i in (0, 1)], -1) * flow_scale(array.shape, size)
    method = Image.Resampling.BILINEAR if array.ndim == 3 else Image.Resampling.NEAREST
    return np.array(Image.fromarray(array).resize(size[::-1], method))


__getattr__ = moved(__name__, {"plumbing.marks": "MARK", "plumbing.retired": "open_video"})
