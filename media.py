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

from plumbing.errors import InputError

PHOTOS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".heic", ".heif"}
VIDEOS = set(".gif .apng .mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .3gp .3g2 .wmv .flv .ogv".split())
MAY_MOVE = {".png", ".webp", ".avif"}  # these hold a photo or an animation
MAX_PIXELS = 64_000_000  # in a photo or frame
MASK_FOLDERS = r"annotations?(_\w+)?|masks?|labels?|segmentation(s|class|object)?|gt|ground_?truth"
MARK = "made by nanoslots"  # the comment in every file that predict.py writes
VOC_VOID = 224 << 16 | 224 << 8 | 192  # the colour of void in the palette of VOC and DAVIS


def listing(folder: Path) -> list[Path]:
    """A folder's entries, with 2.png before 10.png, and without what operating systems leave there."""
    entries = [
        p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE", "System Vol"))
    ]
    return sorted(entries, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), p.stem.casefold()), p.name))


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
        elif not re.fullmatch(MASK_FOLDERS, path.name.casefold()) and not (path / "checkpoint.pt").exists():
            yield from find(path, as_clips)  # neither masks nor a run's pictures are footage


def is_photo(path: Path) -> bool:
    if path.suffix.lower() in MAY_MOVE:
        with suppress(InputError), opened(path) as image:  # a damaged file is named when it is read
            return not getattr(image, "is_animated", False)
    return not path.is_dir() and path.suffix.lower() not in VIDEOS


def is_result(path: Path) -> bool:
    """Did predict.py write this? An MP4 and a file of slots have no comment; the overlay beside them tells."""
    if path.is_symlink():
        return False
    if path.is_dir():  # hidden entries count too, and we write neither empty folders nor nested ones
        entries = list(path.iterdir())
        return bool(entries) and all(entry.is_file() and is_result(entry) for entry in entries)
    if path.name.endswith(("_overlay.mp4", "_slots.npz")):
        stem = path.name.rpartition("_")[0]
        return any(is_result(path.with_name(f"{stem}_overlay{ending}")) for ending in (".gif", ".jpg"))
    with suppress(InputError), opened(path) as image:
        return image.info.get("comment") in (MARK, MARK.encode())
    return False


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


def to_rgb(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)  # phones store a photo sideways, with a note to turn it
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip to white
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        if white == 65535 and 0 < values.max() < 4096:
            raise InputError(f"it has 16 bits, but no value above {values.max():.0f}, so would be black; save it in 8")
        image = Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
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


def open_video(path: Path, raw: bool = False) -> Any:
    """OpenCV's reader. A `raw` one gives packets and does not decode them, which is quick."""
    import cv2

    video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1] if raw else [])
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone's video is turned upright; 4.11 has this off
    if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
        raise InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels")
    return video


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
        packets = open_video(path, raw=True)
        count = sum(1 for _ in islice(iter(packets.grab, False), limit + 1))
    if count > limit:
        raise InputError(f"{path} is past the limit of {limit} frames; cut it into shorter clips")


def frame_rate(path: Path) -> float:
    """Frames a second. A folder has none of its own, and gets 24."""
    if is_animation(path):
        with opened(path) as image:
            durations = []
            for frame in islice(ImageSequence.Iterator(image), 100):
                frame.load()  # WebP knows a frame's duration only then
                durations.append(frame.info.get("duration") or 100)  # as browsers take a duration of 0
        return 1000 * len(durations) / sum(durations)
    if path.is_dir() or is_photo(path):
        return 24.0
    import cv2

    rate: float = open_video(path).get(cv2.CAP_PROP_FPS)
    return rate if 0 < rate < 1000 else 24.0


def frames(path: Path, limit: int | None = None) -> Iterator[np.ndarray]:
    """The frames (H, W, 3) of a folder, animation, video file or photo, one at a time; at most `limit` may be there."""
    if limit:
        check_length(path, limit)
    if path.is_dir():
        shape, photos = None, photos_in(path)
        for photo in photos:
            frame = read_photo(photo)
            if frame.shape != (shape := shape or frame.shape):
                raise InputError(f"{photo} differs in size from {photos[0].name}, so this folder is not one clip")
            yield frame
    elif is_photo(path):
        yield read_photo(path)
    elif is_animation(path):
        with opened(path) as image:
            yield from map(to_rgb, ImageSequence.Iterator(image))
    else:
        video = open_video(path)
        more, frame = video.read()
        if not more:
            raise InputError(f"cannot read {path}: it is missing, damaged, or in a codec that OpenCV lacks")
        while more:
            yield np.ascontiguousarray(frame[..., ::-1])  # OpenCV has blue first
            more, frame = video.read()


def flow_scale(old: tuple[int, ...], new: tuple[int, int]) -> np.ndarray:
    """Flow counts pixels, so its (dy, dx) scale with the frame."""
    return np.array([new[0] / old[0], new[1] / old[1]], np.float32)


def resized(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An RGB frame, an id map, a depth map or a flow at another (height, width)."""
    if array.ndim == 3 and array.shape[2] == 2:
        return np.stack([resized(array[..., i], size) for i in (0, 1)], -1) * flow_scale(array.shape, size)
    method = Image.Resampling.BILINEAR if array.ndim == 3 else Image.Resampling.NEAREST
    return np.array(Image.fromarray(array).resize(size[::-1], method))
