"""The data: built-in clips, folders of clips or photos, motion masks, and the batches that every model takes.

A sample is a dict of tensors that describe one clip: T frames of H x W pixels. A photo is a clip with T = 1.
A batch has one more axis in front.

    video     (T, 3, H, W)  RGB, 0 to 1
    flow      (T, 2, H, W)  optical flow: how far each pixel moves to the next frame, as (dy, dx) in pixels
    depth     (T, 1, H, W)  in the data set's units
    motion    (T, H, W)     motion masks: an id for each object that moves, and 0 for everything else
    features  (T, h, w, E)  a frozen encoder's cached output: E numbers for each of h x w patches
    truth     (T, H, W)     ids of all objects, for scoring only; 0 is background, 255 is void (never scored)
    classes   (T, H, W)     like truth, but with an id for each class

On disk, a photo is an image file. A clip is a folder of NumPy arrays. We call this the npy layout:

    DIR/train/NAME/rgb.npy            (T, H, W, 3) uint8
    DIR/train/NAME/forward_flow.npy   (T, H, W, 2), from which MoTok's motion masks are made
    DIR/val/NAME/rgb.npy
    DIR/val/NAME/segment.npy          (T, H, W, 1), the true ids

In the whole project, nanoslots/prepare.py converts MOVi, COCO and the other data sets to these two forms.
Start reading at `Batches`. The last section has the helpers that write files and print progress.
"""

import errno
import glob
import math
import os
import re
import shutil
import struct
import sys
import tempfile
import time
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock  # it is installed with torch
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

IDS = ("motion", "truth", "classes")
MAX_PIXELS = 64_000_000  # in a photo or a frame
Size = tuple[int, int]  # height, width
# Where the crop lies: 0 to 1 from left to right, and from top to bottom. None resizes the image without cropping it.
Crop = tuple[float, float] | None


class InputError(ValueError):
    """Something is wrong with a flag or a file, not with the code. A command shows it as one line."""


# ---- From files to samples ---------------------------------------------------------------------


@dataclass
class Clip:
    """Where a sample is stored: a file for each entry ("video", "flow", ...), and which frames of the files to use."""

    files: dict[str, Any]  # paths, or the arrays themselves if the sample is in memory
    frames: range = range(1)
    name: str = ""  # the clip's name in its data set
    stems: tuple[str, ...] = ()  # the names of its frames, if each frame was a file
    stored_ids: Callable[[int], np.ndarray] | None = None  # returns a frame's truth, with the data set's original ids

    @property
    def is_photo(self) -> bool:
        return is_image(self.files["video"])

    def read(self, name: str, size: Size | None = None, frames: Any = None, crop: Crop = (0.5, 0.5)) -> Tensor:
        """Read one entry, such as "video". A photo is resized and cropped to `size`, and a clip is only resized."""
        return unpack(name, read_packed(self, name, size, frames, crop))


def is_image(file: Any) -> bool:
    return isinstance(file, Path) and file.suffix != ".npy"


def as_array(file: Any) -> np.ndarray:
    """One entry of `Clip.files` as an array. A .npy file is read from the disk only when its frames are used."""
    return np.load(file, mmap_mode="r") if isinstance(file, Path) else file


def unpack(name: str, x: Tensor) -> Tensor:
    """Convert bytes to the types that a model takes. Until then, frames and motion ids need a quarter of the memory."""
    if name == "video":
        return x / 255
    return x.int() if name in IDS else x


def read_packed(clip: Clip, name: str, size: Size | None, frames: Any, crop: Crop) -> Tensor:
    path, frames = clip.files[name], list(frames or clip.frames)
    if name.startswith("features"):  # a file of features holds only the frames in clip.frames
        rows = [clip.frames.index(t) for t in frames]
        return torch.from_numpy(as_array(path)[rows])

    array = read_image(path, name, size, crop) if is_image(path) else as_array(path)[frames]
    kind = np.int32 if name in IDS else {"video": np.uint8}.get(name, np.float32)
    x = torch.from_numpy(array.astype(kind, copy=False))
    x = x.reshape(*x.shape[:3], -1).movedim(3, 1)  # (T, channels, H, W)
    if size and x.shape[2:] != size:
        x = resize(name, x, size)

    if name == "motion":
        return torch.stack([as_bytes(ids) for ids in x[:, 0]])
    return x[:, 0] if name in IDS else x


def read_image(path: Path, name: str, size: Size | None, crop: Crop) -> np.ndarray:
    """Read a photo or its labels as a clip of one frame. Photo and labels get the same crop."""
    with opened(path) as file:
        image = file.convert("I") if name in IDS else to_rgb(file)
    # Ids must not be interpolated: that would invent an object 3 on the border between ids 0 and 7.
    method = Image.Resampling.NEAREST if name in IDS else Image.Resampling.BICUBIC
    if size and crop:
        image = ImageOps.fit(image, size[::-1], method, centering=crop)
    elif size:
        image = image.resize(size[::-1], method)
    return np.array(image)[None]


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


def to_rgb(image: Image.Image) -> Image.Image:
    """The photo as a viewer shows it, with 8 bits for each of red, green and blue."""
    image = ImageOps.exif_transpose(image)  # phones store a photo sideways, with a tag that says how to turn it
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535 or 0 < values.max() < 4096:
            raise InputError(f"its values run from {values.min()} to {values.max()}, so white is unclear; use 8 bits")
        image = Image.fromarray((values / 257).round().astype(np.uint8))
    if image.has_transparency_data:  # any colour may hide under a transparent pixel
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resize(name: str, x: Tensor, size: Size) -> Tensor:
    if name == "video":
        return F.interpolate(x.float(), size, mode="bilinear", antialias=True).round().byte()
    resized = F.interpolate(x.float(), size, mode="nearest-exact").to(x.dtype)
    if name == "flow":  # flow is measured in pixels, so it must be scaled with the frame
        return resized * torch.tensor([size[0] / x.shape[2], size[1] / x.shape[3]]).view(2, 1, 1)
    return resized


def as_bytes(ids: Tensor) -> Tensor:
    """One frame's motion ids as bytes. Large ids are renumbered. That is safe, as ids need not match across frames."""
    ids = ids.masked_fill(ids == 255, 0)  # void is not an object
    if ids.max() > 32:
        present = ids.unique()
        ids = torch.searchsorted(present[present > 0], ids, right=True)
    return ids.masked_fill(ids > 254, 0).byte()


def mirror(name: str, x: Tensor) -> Tensor:
    """Flip left and right. The horizontal part of the flow also changes its sign."""
    if name == "flow":
        x = x * torch.tensor([1, -1]).view(2, 1, 1)
    return x.flip(-1)


# ---- From samples to batches -------------------------------------------------------------------


def as_photos(clips: list[Clip], count: int) -> list[Clip]:
    """Up to `count` evenly spread frames of each clip, each as a sample of its own."""
    photos = []
    for clip in clips:
        # Cut the clip into `count` equal parts, and take the middle frame of each part.
        middles = {(2 * i + 1) * len(clip.frames) // (2 * count) for i in range(count)}
        photos += [replace(clip, frames=clip.frames[t : t + 1]) for t in sorted(middles)]
    return photos


def different_photos(photos: list[Clip]) -> int:
    """How many of these really differ. Three successive frames of a clip count as one."""
    return len({(id(photo.files["video"]), photo.frames[0] // 3) for photo in photos})


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


@dataclass
class Batches(torch.utils.data.Dataset):
    """An endless sequence of training batches.

    Batch i depends only on i and the seed. So a resumed run continues exactly where it stopped,
    and several processes can share the work by taking different values of i.
    """

    clips: Any  # a list of Clip, or any object that has a length and returns a Clip for each index
    names: list[str]  # the entries to read; nothing else is read, so labels cannot reach training by accident
    size: Size
    batch_size: int
    frames: int = 1
    flip: bool = False
    crop: bool = False
    seed: int = 0
    gap: int = 1  # consecutive frames of a sample are up to this many frames apart in the clip
    packed: bool = False  # return bytes; the caller must then call `unpack`

    def __getitem__(self, i: int) -> dict[str, Tensor]:
        first = i * self.batch_size
        samples = [self.sample(n) for n in range(first, first + self.batch_size)]
        return {name: torch.stack([sample[name] for sample in samples]) for name in self.names}

    def sample(self, n: int) -> dict[str, Tensor]:
        # Choose the clip. Each epoch takes every clip once, in a new random order.
        epoch, place = divmod(n, len(self.clips))
        order = shuffled(len(self.clips), self.seed, epoch)
        clip = self.clips[order[place]]

        # Choose the frames, the flip and the crop at random. This data augmentation helps on a small data set.
        rng = np.random.default_rng([self.seed, epoch, place, 1])
        widest = min(self.gap, (len(clip.frames) - 1) // max(self.frames - 1, 1))
        gap = rng.integers(1, widest + 1) if widest > 1 else 1
        spare = max(len(clip.frames) - 1 - gap * (self.frames - 1), 0)
        start = rng.integers(spare + 1)
        last = len(clip.frames) - 1  # if the clip is too short, its last frame is repeated
        frames = [clip.frames[min(start + gap * t, last)] for t in range(self.frames)]
        flip = self.flip and rng.random() < 0.5
        crop = (rng.random(), rng.random()) if self.crop else (0.5, 0.5)

        sample = {}
        for name in self.names:
            # Flipping the features differs from encoding the flipped photo, so both are cached.
            if name == "features" and flip:
                x = read_packed(clip, "features_mirrored", self.size, frames, crop)
            else:
                x = read_packed(clip, name, self.size, frames, crop)
                if flip:
                    x = mirror(name, x)
            sample[name] = x if self.packed else unpack(name, x)
        return sample


def make_batches(model: Any, clips: Any, batch_size: int, settings: dict[str, Any], places: Callable) -> Batches:
    """The training batches for this model. `places` says where to keep features; see `store_features`."""
    c = model.config
    size, crop = (c.height, c.width), getattr(c, "crop", False)
    if crop and not all(clip.is_photo for clip in clips):
        raise InputError("--crop works only on photo files, and this data has clips or arrays; give --no-crop")
    names = [name for name in model.needs if name != "features"]
    # If `clips` is not a list, it is a user's Dataset, which may return different frames each time it is read.
    is_fixed = isinstance(clips, list)

    # A video model takes a short sequence of frames. An image model takes frames one by one, as photos.
    frames = c.frames if model.temporal else 1
    if is_fixed and not model.temporal:
        # A model that sees few photos learns them by heart, and then needs no objects to reconstruct them.
        # So if the clips are few, we take more frames of each.
        enough = getattr(c, "photo_count", 0) // len(clips)
        photos = as_photos(clips, max(c.frames, enough))
        worth = min(different_photos(photos), 8 * len(clips))  # even a long clip shows only one scene
        if hasattr(c, "photo_count") and worth < 500 and not settings["init_from"]:
            cure = "use the trained checkpoints/dinosaur.pt as it is, or start from it with --init_from"
            warn(f"this data is worth {worth} different photos, and DINOSAUR needs about 500 to learn from; {cure}")
        clips = photos

    # A frozen encoder gives a frame the same features in every epoch, and running it is most of the work. So we
    # compute the features once. The batches then hold features instead of pixels, unless the model needs both.
    if is_fixed and not crop and has_fixed_features(model):
        store_features(model, clips, ["features", "features_mirrored"] if c.flip else ["features"], size, places)
        if "features" in clips[0].files:  # the package's `places` gives no paths if its disk is too full
            names = model.needs if "features" in model.needs else ["features", *set(names) - {"video"}]

    return Batches(clips, names, size, batch_size, frames, c.flip, crop, settings["seed"], getattr(c, "frame_gap", 1))


def limited_steps(batches: Batches, settings: dict[str, Any]) -> int:
    """The run's number of steps. --max_epochs lowers it if the photos are few."""
    steps: int = settings["steps"]
    if not settings.get("max_epochs") or not isinstance(batches.clips, list):
        return steps
    most = math.ceil(settings["max_epochs"] * different_photos(batches.clips) / settings["batch_size"])
    if most < steps:
        print(f"{most} steps in place of {steps}, as more would overfit this data; give --steps to choose")
    return min(steps, most)


def has_fixed_features(model: Any) -> bool:
    """Does `encode` always return the same features for a frame? Not if it is random, or if its weights learn."""
    if not hasattr(model, "frozen_encoder"):
        return False
    frame = torch.full((1, 1, 3, model.config.height, model.config.width), 0.5, device=next(model.parameters()).device)
    frame[..., :8, :4] = 1  # make the frame asymmetric, so that a random flip changes it
    first, *others = (model.encode(frame) for _ in range(8))
    return not first.requires_grad and all(torch.allclose(first, x, atol=1e-3) for x in others)


def encoded(model: Any, views: list[tuple[Clip, str]], size: Size) -> Iterator[np.ndarray]:
    """Yield a frozen encoder's features, frame by frame.

    Each of the `views` is a clip and a name. The name is "features", or "features_mirrored" to flip the frames first.
    """

    def frames() -> Iterator[Tensor]:
        for clip, name in views:
            for t in clip.frames:
                frame = clip.read("video", size, [t])
                yield frame.flip(-1) if name == "features_mirrored" else frame

    device = next(model.parameters()).device
    waiting = frames()
    while batch := list(islice(waiting, 8)):
        features = model.encode(torch.stack(batch).to(device))  # (8, 1, h, w, E)
        yield from features[:, 0].half().cpu().numpy()


def store_features(model: Any, clips: list[Clip], names: list[str], size: Size, places: Callable) -> None:
    """Compute each clip's features, and add their files to the clip. `places` returns a path for each view."""
    views = [(clip, name) for clip in clips for name in names]
    stored = list(zip(places(views), views, strict=False))
    missing = {path: view for path, view in stored if not path.exists()}
    rows = encoded(model, list(missing.values()), size)
    for path, (clip, _) in progress(missing.items(), "computing features"):
        save_frames(path, islice(rows, len(clip.frames)))
    for path, (clip, name) in stored:
        clip.files = clip.files | {name: path}  # a new dict, as photos from the same clip share the old one


# A resumed run must have the same data. So a checkpoint keeps these facts about it.
FACTS = {"frames": "the number of frames to train on", "looks": "the frames to train on", "moving": "the motion masks"}


def summary(batches: Batches) -> dict[str, Any]:
    """Say what we train on, and return its FACTS."""
    clips = batches.clips
    print(f"{len(clips)} samples to train on")
    some = spread_over(clips)
    if "motion" in batches.names:
        masks = (clip.read("motion", None, [t]) for clip in some for t in clip.frames)
        if not any(ids.min() < ids.max() for ids in masks):
            print("warning: nothing moves in these clips; with no motion mask, the motion loss teaches nothing")
    if not isinstance(clips, list):  # a user's Dataset may give other frames at each reading
        return {}
    facts = {"frames": sum(len(clip.frames) for clip in clips), "looks": thumbnails(some)}
    if "motion" in batches.names:
        moving = torch.cat([clip.read("motion", (32, 32), clip.frames[:1], None) > 0 for clip in some])
        facts["moving"] = F.avg_pool2d(moving.float(), 8).mean(0)
    return facts


def spread_over(clips: Any) -> list[Clip]:
    """Up to 256 of the clips, from all over the data set."""
    return [clips[n] for n in range(0, len(clips), math.ceil(len(clips) / 256))]


def thumbnails(clips: list[Clip]) -> Tensor:
    """Each clip's first frame at 2x2 pixels. Unlike a checksum, it survives another computer's rounding."""
    return torch.cat([clip.read("video", (2, 2), clip.frames[:1], None) for clip in clips]).half()


def are_close(a: Any, b: Any) -> bool:
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    return a.shape == b.shape and bool(((a - b).abs() <= 0.02).all())


# ---- From folders to clips ---------------------------------------------------------------------

FILES = {"video": "rgb", "flow": "forward_flow", "depth": "depth", "truth": "segment", "classes": "classes"}
# For each value of --motion, the file that the motion masks are made from. "gt" and "all" use true labels.
MOTION_FILES = {"auto": "forward_flow", "plane": "forward_flow", "files": "estimated", "gt": "moving", "all": "segment"}
LABELS = r"(depth|disparity|flow|mask|label|seg|segment|segmentation|semantic|instance|annotation)s?|albedo|normals|gt"
MASK_FOLDERS = r"annotations?(_\w+)?|masks?|labels?|segmentation(s|class|object)?|gt|ground_?truth"


def prepare(model: Any, settings: dict[str, Any], batch_size: int, scratch: Path) -> tuple[Batches, list[Clip]]:
    """The batches to train on, and the clips to score and to draw. What we make on the way goes into `scratch`."""
    kind, size = settings["data"], (model.config.height, model.config.width)
    train_count, val_count = settings["train_samples"], settings["val_samples"]
    if kind not in ("toy", "npy", "folder") or (kind == "folder" and model.temporal):
        raise InputError(f"--model {settings['model']} on --data {kind} needs the whole project")
    needs_folder = kind != "toy"
    if needs_folder != bool(settings["data_dir"]):
        raise InputError("--data_dir goes together with --data npy or --data folder")
    root = Path(settings["data_dir"] or scratch)

    if kind == "toy":
        train_count = train_count or (10_000 if settings["preset"] == "gpu" else 600)
        for split, count in ("train", train_count), ("val", val_count or 64):
            for seed in progress(seeds_of(split, count), "drawing clips"):
                save_clip(root / split / str(seed), make_clip(seed))
    if kind == "folder":
        clips, val_clips = photo_clips(root, train_count, size, scratch), []
    else:
        clips = npy_clips(npy_folders(root, "train")[:train_count], model.needs, settings.get("motion"), scratch)
        val_clips = npy_clips(npy_folders(root, "val")[:val_count], ["video", "truth"], None, scratch)
    if not clips:
        raise InputError(f"found nothing to train on in {root}; the top of data.py describes the layout")

    def places(views: list[Any]) -> list[Path]:
        return [scratch / f"features{n}.npy" for n in range(len(views))]

    if not any("truth" in clip.files for clip in val_clips):  # there is nothing to score, so we only draw a few
        val_clips = [replace(clip, frames=clip.frames[:48]) for clip in (val_clips or clips)[:4]]
    if not model.temporal:
        val_clips = as_photos(val_clips, model.config.frames)
    return make_batches(model, clips, batch_size, settings, places), val_clips


def listing(folder: Path) -> list[Path]:
    """A folder's entries, with 2.png before 10.png, and without what operating systems leave there."""
    litter = ".", "__MACOSX", "@eaDir", "$RECYCLE", "System Vol"
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith(litter))
    # 0.25 comes before 0.5. But if a name has a number like 1.10, the digits after a dot are a counter.
    fractions = [digits for path in entries for digits in re.findall(r"\d\.(\d+)", path.stem)]
    is_decimal = fractions and not any(digits[1:].endswith("0") for digits in fractions)
    pattern, number = (r"(\d+\.?\d*|\.\d+)", float) if is_decimal else (r"(\d+)", int)

    def in_order(path: Path) -> list[Any]:
        pieces = re.split(pattern, unicodedata.normalize("NFD", path.stem.casefold()))  # text, number, text, ...
        return [number(piece) if n % 2 else piece for n, piece in enumerate(pieces)]

    return sorted(entries, key=in_order)


def photos_under(folder: Path) -> Iterator[Path]:
    """The JPEG and PNG files in a folder and its subfolders, except labels and the pictures of a run."""
    entries = listing(folder)
    for path in filter(Path.is_file, entries):
        words = [folder.name.casefold(), *re.findall("[a-z]+", path.stem.casefold())]
        if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            warn(f"files that end in {path.suffix} are left out, as they are not JPEG or PNG photos")
        elif path.suffix.lower() == ".png" and any(re.fullmatch(LABELS, word) for word in words):
            warn(f"some PNG files in {folder} are left out, as their names suggest masks or other labels")
        else:
            yield path
    for path in filter(Path.is_dir, entries):
        if not re.fullmatch(MASK_FOLDERS, path.name.casefold()) and not (path / "checkpoint.pt").exists():
            yield from photos_under(path)


def photo_clips(root: Path, count: int | None, size: Size, scratch: Path) -> list[Clip]:
    """The first `count` photos, from root/train if there is such a folder. A bad file does not stop the rest."""
    paths = list(islice(photos_under(root / "train" if (root / "train").is_dir() else root), count))
    clips = []
    for n, path in enumerate(progress(paths, "reading photos")):
        try:
            with opened(path) as file:
                photo = reduced(to_rgb(file), size)
            photo.save(scratch / f"photo{n}.png", compress_level=1)
            clips.append(Clip({"video": scratch / f"photo{n}.png"}))
        except InputError as error:
            print(f"left out: {error}")
    return clips


def reduced(photo: Image.Image, size: Size | None) -> Image.Image:
    """We keep each photo at twice the model's size, so that a phone's many megapixels are decoded only once."""
    return ImageOps.cover(photo, (2 * size[1], 2 * size[0])) if size else photo


def npy_folders(root: Path, split: str) -> list[Path]:
    """The folders of the clips in "train" or "val"."""
    for name in ["train"] if split == "train" else ["val", "validation", "test"]:
        if (root / name).is_dir():
            return [path for path in listing(root / name) if path.is_dir()]
    return []


def npy_clips(folders: list[Path], names: list[str], motion: str | None, scratch: Path) -> list[Clip]:
    """A Clip for each folder. Its ids are renumbered, and its motion masks are found in its flow."""
    if "motion" in names and motion not in MOTION_FILES:
        raise InputError(f"--motion {motion} needs the whole project; these files have {', '.join(MOTION_FILES)}")
    stems = FILES | {"motion": MOTION_FILES.get(str(motion), "")}
    clips = [npy_clip(folder, {name: stems[name] for name in names}, optional=["truth"]) for folder in folders]
    for name in set(names) & set(IDS):
        having = [clip for clip in clips if name in clip.files]
        is_flow = stems[name] == "forward_flow"
        has_void = not is_flow and not are_black_and_white(clip.files[name] for clip in having)
        for n, clip in enumerate(progress(having, f"preparing the {name} masks")):
            if is_flow:
                find = off_plane_objects if motion == "plane" else objects_unless_walls
                maps: Iterable[np.ndarray] = map(find, as_array(clip.files[name]))
            else:
                maps = renumbered(clip.files[name], has_void, is_scored=name == "truth")
            clip.files[name] = scratch / f"{name}{n}.npy"
            save_frames(clip.files[name], maps)
    return clips


def npy_clip(folder: Path, stems: dict[str, str], optional: Iterable[str]) -> Clip:
    """One folder of the npy layout. `stems` has each entry's file name. The `optional` entries may be missing."""
    files = {name: folder / f"{stem}.npy" for name, stem in ({"video": "rgb"} | stems).items()}
    for name, path in list(files.items()):
        if path.exists():
            check_array(name, path.stem, path, files["video"], path)
        elif name in optional:
            del files[name]
        else:
            raise FileNotFoundError(f"{path} is missing, and this run takes its {name} from that file")
    return Clip(files, range(len(as_array(files["video"]))), folder.name)


def check_array(name: str, stem: str, file: Any, video: Any, place: object) -> None:
    """Check one entry of a clip now, so that it cannot stop or mislead training later. `place` is for messages."""
    try:
        array = as_array(file).view()  # an .npz archive under this name has no `view`, so it fails here
    except (ValueError, EOFError, AttributeError):
        raise InputError(f"{place} is damaged, or is not a NumPy array") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"{place} holds {array.dtype.name} values, which are not numbers")
    frames, channels = as_array(video), {"rgb": 3, "forward_flow": 2}.get(stem, 1)
    has_channels = (array.shape[3:] or (1,)) == (channels,)
    if array.ndim < 3 or not array.size or not has_channels or len(array) != len(frames):
        cure = "; if these are one-hot masks, take the argmax" if channels == 1 else ""
        raise InputError(f"{place} has shape {array.shape}, not (frames of rgb.npy, height, width, {channels}){cure}")
    check_proportions(array.shape[1:], frames.shape[1:], place, "its frames")

    if name == "video" and array.dtype != np.uint8:
        raise InputError(f"{place} is {array.dtype}, whose range is unclear; save it as uint8, 0 to 255")
    if name in ("flow", "depth") and not all(np.isfinite(frame).all() for frame in array):
        raise InputError(f"{place} holds inf or NaN; give those pixels (such as the sky) a finite value")
    if name == "depth" and array.min() < 0:
        raise InputError(f"{place} holds {array.min():.3g}; a depth cannot be negative")
    if stem == "forward_flow":  # MOVi and KITTI store codes of 16 bits, which are far larger than any true flow
        low, high, side = float(array[::4].min()), float(array[::4].max()), max(array.shape[1:3])
        are_whole_codes = array.dtype.kind in "ui" and max(high, -low) > side / 2
        if are_whole_codes or (low >= 0 and 2 * side < high < np.inf):
            raise InputError(f"{place} seems to hold codes, from {low:g} to {high:g}; convert this flow to pixels")


def check_proportions(shape: tuple[int, ...], frame: tuple[int, ...], name: object, video: object) -> None:
    if not same_proportions(shape, frame):
        raise InputError(f"{name} is {shape[1]}x{shape[0]}, which does not fit {video}, of {frame[1]}x{frame[0]}")


def same_proportions(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a[:2], *b[:2])  # up to a pixel's rounding


def are_black_and_white(files: Iterable[Any]) -> bool:
    """If all masks of a data set hold only 0 and 255, then 255 is their one object, and not void."""
    has_black = False
    for ids in chain.from_iterable(map(as_array, files)):
        if not np.isin(ids, [0, 255]).all():
            return False
        has_black = has_black or not ids.all()
    return has_black


def check_ids(values: np.ndarray, place: object) -> None:
    with np.errstate(invalid="ignore"):
        wrong = values[(values < 0) | (values >= 2.0**53) | (values % 1 != 0)]
    if len(wrong):
        raise InputError(f"{place} holds the value {wrong[0]:.3g}; ids must be whole numbers, from 0 on")


def blended(values: np.ndarray, skipped: np.ndarray) -> np.ndarray:
    """Count the pixels that lie in a thin line between a lower and a higher value, and those on any edge."""
    low, high = ndimage.minimum_filter(values, 3), ndimage.maximum_filter(values, 3)
    edge = (low < high) & ~ndimage.maximum_filter(skipped, 3)
    thin = ~ndimage.maximum_filter(low == high, 3)  # in no 3x3 square of its own value
    between = (low < values) & (values < high)
    return np.array([np.sum(edge & thin & between), np.sum(edge)])


def border(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[0], x[-1], x[:, 0], x[:, -1]])


def renumbered(path: Path, has_void: bool, is_scored: bool) -> Iterator[np.ndarray]:
    """A file's id maps, with the objects numbered 1, 2, 3 and so on, whatever ids they had."""
    array = as_array(path)
    array = array.reshape(array.shape[:3])  # (frames, H, W), without a channel axis
    if array.dtype in (bool, np.float16):  # SciPy takes neither
        array = array.astype(np.float32)
    values = np.unique(np.concatenate([np.unique(ids) for ids in array]))
    check_ids(values, path)
    if is_scored and len(values) > 1:
        rim = np.concatenate([border(ids) for ids in array])
        commonest = np.unique(rim, return_counts=True)[1].max() / rim.size
        if commonest > 0.5 and np.mean(rim == 0) < 0.1:  # what fills most of the frames' border should be 0
            raise InputError(f"{path} has one id all around, so its background is unclear; give the background id 0")
        thin, edge = np.sum([blended(ids, skipped=has_void & (ids == 255)) for ids in array], axis=0)
        if thin > 0.08 * edge:  # interpolation has invented ids along the outlines
            raise InputError(f"{path} seems to have blended edges; resize masks with nearest-neighbour interpolation")
    numbers = np.cumsum(values != 0, dtype=np.int32)
    numbers += numbers >= 255  # skip 255, which means void
    if has_void:
        numbers[values == 255] = 255
    return (numbers[np.searchsorted(values, ids)] for ids in array)


# ---- Motion masks ------------------------------------------------------------------------------
# MoTok's authors train a detector of moving objects. We use geometry, which needs no labels. First we estimate
# the flow that the camera's motion causes. Then we keep the pixels whose flow is different.
# In this section, flow has the shape (H, W, 2).

# In pixels per frame. Slower motion counts as standing still. A larger jump in the flow counts as an object's edge.
TOLERANCE = 0.5
SMALLEST = 0.002  # a segment that covers less than this share of the frame is dropped as noise


@cache
def geometry(height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel's (y, x), the 8 basis flows of a plane (pixels, 2, 8), and 400 random pixels for the fit."""
    y, x = (np.mgrid[:height, :width].reshape(2, -1) - [[height / 2], [width / 2]]) / max(height, width)
    o, i = np.zeros_like(x), np.ones_like(x)
    # For any small motion of the camera, the flow of a flat surface is a weighted sum of these 8 flows.
    basis = np.array([[i, y, x, o, o, o, y * y, x * y], [o, o, o, i, y, x, x * y, x * x]])
    some = np.random.default_rng(0).permutation(height * width)[:400]
    return np.stack([y, x], 1), np.ascontiguousarray(basis.transpose(2, 0, 1), np.float32), some


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


def median(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=0)[len(values) // 2]  # much faster than np.median for so few values


def trust(error: np.ndarray) -> np.ndarray:
    """Weights for the next round of least squares. Pixels that fit badly get a weight near 0."""
    return 1 / (1 + (error / (median(error) + 0.01)) ** 2) ** 2


def camera_flow(flow: np.ndarray, some: np.ndarray | None = None) -> np.ndarray:
    """Estimate the flow that the camera's motion causes, by fitting the flow of a plane.

    The fit follows the majority of the pixels, which usually show the floor or the distant scene.
    If `some` is given, only the pixels with those indices are used.
    """
    _, basis, everywhere = geometry(*flow.shape[:2])
    some = everywhere if some is None else some
    rows, seen = basis[some].reshape(-1, 8).astype(float), flow.reshape(-1, 2)[some]
    fitted = median(seen)
    for _ in range(6):
        weighted = rows.T * trust(length(seen - fitted)).repeat(2)
        plane = np.linalg.solve(weighted @ rows + 1e-9 * np.eye(8), weighted @ seen.ravel())
        fitted = (rows @ plane).reshape(-1, 2)
    return (basis.reshape(-1, 8) @ plane.astype(np.float32)).reshape(flow.shape)


def connected(inside: np.ndarray, down: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Give each connected region of the mask `inside` (H, W) a number.

    `down` and `right` say whether a pixel is connected to the pixel below it, and to the pixel on its right.
    """
    # Use a grid of twice the size. The cell between two pixels is True if those pixels are connected.
    links = np.zeros((2 * inside.shape[0] - 1, 2 * inside.shape[1] - 1), bool)
    links[::2, ::2] = inside
    links[1::2, ::2] = inside[1:] & inside[:-1] & down
    links[::2, 1::2] = inside[:, 1:] & inside[:, :-1] & right
    return ndimage.label(links)[0][::2, ::2]


def largest_first(parts: np.ndarray, smallest: float = SMALLEST) -> np.ndarray:
    """Renumber the regions from the largest to the smallest. Drop tiny regions, and keep at most 64."""
    areas = np.bincount(parts[parts > 0], minlength=1)
    count = min(int(np.sum(areas > smallest * parts.size)), 64)
    largest = np.argsort(-areas, kind="stable")[:count]
    ids = np.zeros(len(areas), np.uint8)
    ids[largest] = np.arange(1, count + 1)
    return ids[parts]


def are_similar(own_flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Is each pixel's flow similar to that of the pixel below it, and to that of the pixel on its right?"""
    edge = np.maximum(TOLERANCE, 0.25 * length(own_flow))  # the flow varies more inside a fast object
    return length(np.diff(own_flow, axis=0)) < edge[1:], length(np.diff(own_flow, axis=1)) < edge[:, 1:]


def split_by_flow(moving: np.ndarray, own_flow: np.ndarray) -> np.ndarray:
    """An id map of the `moving` pixels (H, W). Neighbours belong to one object if their flow is similar."""
    return largest_first(connected(moving, *are_similar(own_flow)))


def off_plane_objects(flow: np.ndarray) -> np.ndarray:
    """--motion plane: an id map (H, W) of everything that moves differently from the background, which gets 0."""
    own_flow = without_camera(flow)
    return split_by_flow(length(own_flow) > TOLERANCE, own_flow)


def without_camera(flow: np.ndarray) -> np.ndarray:
    flow = np.nan_to_num(np.asarray(flow, np.float32), posinf=0, neginf=0)
    return flow - camera_flow(flow)


def has_walls(flow: np.ndarray) -> bool:
    """If the camera moves through a room or a street, the walls are off the plane too, and would pass for objects.

    A wall differs from an object in two ways. Its flow fades into the plane's, with no jump. And it
    fills much of the frame's border.
    """
    own_flow = without_camera(flow)
    moving = length(own_flow) > TOLERANCE
    surfaces = connected(np.ones_like(moving), *are_similar(own_flow))
    walls = moving & np.isin(surfaces, surfaces[~moving])
    return bool(border(walls).mean() > 0.1)


def objects_unless_walls(flow: np.ndarray) -> np.ndarray:
    """--motion auto. A missed object does little harm, but a false one teaches the wrong thing."""
    if not has_walls(flow):
        return off_plane_objects(flow)
    warn("some frames show walls under a moving camera, and get no motion masks; the whole project finds those")
    return np.zeros(flow.shape[:2], np.uint8)


# ---- The toy clips: textured blobs under a moving camera ---------------------------------------


def paint(rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
    """A random texture at the points z: a colour with three ripples and a grid of spots, (..., 3)."""
    waves = (rng.normal(size=5) + 1j * rng.normal(size=5)) * rng.uniform(0.15, 0.6)
    ripples = np.sin((z[..., None] * waves.astype(np.complex64)).real + rng.random(5, np.float32) * 6.28)
    ripples[..., 3] = np.sign(ripples[..., 3] * ripples[..., 4])
    base, tints = rng.uniform(0.1, 0.9, 3), rng.normal(0, 0.08, (4, 3))
    colours = base.astype(np.float32) + ripples[..., :4] @ tints.astype(np.float32)
    return (colours.clip(0, 1) * 255).astype(np.uint8)


def make_clip(seed: int) -> dict[str, np.ndarray]:
    """A toy clip. Blobs and background have the same kind of texture, so colour does not reveal what is an object."""
    rng = np.random.default_rng([seed, 1])
    frames, size = 12, 64

    def heading(low: float, high: float) -> complex:
        return complex(rng.uniform(low, high) * np.exp(2j * np.pi * rng.random()))

    # A point is the complex number x + iy, so that rotating and zooming are multiplications.
    t, y, x = np.mgrid[:frames, :size, :size].astype(np.float32)
    t, pixel = t - frames / 2, x - size / 2 + 1j * (y - size / 2)
    pan, zoom = heading(0.1, 0.9), 1 + rng.normal(0, 0.005)
    world = pixel / zoom**t + pan * t  # the point of the scene that each pixel shows
    goes_to = world.copy()  # where that point will be in the next frame
    rgb = paint(rng, world / 2)
    segment, moving = np.zeros((2, *t.shape), np.uint8)

    for i in range(1, rng.integers(3, 7) + 1):  # each blob is drawn on top of the earlier blobs
        centre, radius = complex(*rng.uniform(-22, 22, 2)), rng.uniform(6, 10.5)
        moves = rng.random() < 0.6
        velocity, spin = moves * heading(0.9, 2), moves * rng.uniform(-0.03, 0.03)
        offset = world - centre - velocity * t
        near = np.nonzero(abs(offset) < 1.3 * radius)
        own = offset[near] * np.exp(-1j * spin * t[near])  # in the blob's own coordinates
        outline = radius * (1 + rng.uniform(0, 0.25) * np.sin(rng.integers(2, 6) * np.angle(own * heading(1, 1))))
        inside = abs(own) < outline
        at = tuple(index[inside] for index in near)
        rgb[at], segment[at], moving[at] = paint(rng, own[inside]), i, i * moves
        goes_to[at] = centre + velocity * (t[at] + 1) + offset[at] * np.exp(1j * spin)

    flow = (goes_to - pan * (t + 1)) * zoom ** (t + 1) - pixel
    return {
        "rgb": rgb,
        "segment": segment[..., None],
        "moving": moving[..., None],
        "forward_flow": np.stack([flow.imag, flow.real], -1).astype(np.float16),
        "depth": ((8 - segment) / zoom**t)[..., None].astype(np.float16),
    }


def seeds_of(split: str, count: int) -> range:
    """The seeds of the first clips of "train" or "val". The two splits share no seed."""
    first = 0 if split == "train" else 10**6
    return range(first, first + count)


# ---- Writing files, and printing progress ------------------------------------------------------


@contextmanager
def atomic(path: Path, skip_if_locked: bool = False) -> Iterator[Path]:
    """Write a file or folder as a hidden draft, and rename it when it is whole. So a crash cannot leave half of it."""
    with drafts_for(path) as hidden:
        draft = hidden / path.name
        yield draft
        try:
            os.replace(draft, path)
        except OSError as error:
            if skip_if_locked and isinstance(error, PermissionError):  # as on Windows, while a program shows the file
                warn(f"{path} is open in another program, so it is not up to date")
            elif not (draft.is_dir() and path.is_dir()):  # another run may have made the same folder meanwhile
                raise


@contextmanager
def drafts_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`. Its lock tells other runs that it is in use, and not left by a crash."""
    hidden = path.parent / f".draft-{uuid4().hex}"
    try:
        hidden.mkdir(parents=True)
        with FileLock(hidden / ".lock"):
            yield hidden
    except OSError as error:
        is_full = hidden.exists() and shutil.disk_usage(hidden).free < 2**20  # NumPy's error does not say so
        if is_full or error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(f"the disk is full: cannot write {path}") from None
        if error.errno == errno.EFBIG or (error.errno and hidden.name in str(error.filename)):
            raise OSError(f"cannot write {path}: {error.strerror}") from None
        raise
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def sweep(folder: Path, depth: int = 0) -> None:
    """Remove the drafts that killed runs have left, down to so many folders deep."""
    patterns = ["*/" * level + ".draft-" + "[0-9a-f]" * 32 for level in range(depth + 1)]
    drafts = [folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)]
    if drafts:
        time.sleep(1)  # a living run may have made its draft just now, and needs a moment to take the lock
    for draft in filter(Path.exists, drafts):
        with suppress(OSError):  # the lock is taken if the draft is still in use
            FileLock(draft / ".lock").acquire(timeout=0).lock.release()
            shutil.rmtree(draft)


def save_clip(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomic(folder) as draft:
        draft.mkdir()
        for name, array in arrays.items():
            np.save(draft / name, array)


def save_frames(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Write a .npy file one frame at a time, as a clip may not fit in memory."""
    with atomic(path) as draft, draft.open("wb") as file:
        for count, frame in enumerate(frames, 1):
            header = {"descr": frame.dtype.str, "fortran_order": False, "shape": (count, *frame.shape)}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)  # NumPy leaves room in it for the count to grow
            file.seek(0, os.SEEK_END)
            file.write(frame.tobytes())


def progress(items: Any, title: str, total: int | None = None, first: int = 0, note: Any = None) -> Iterator[Any]:
    """Yield the items, and now and then print the time left. If there is a `note`, the first line comes at once."""
    total = len(items) if total is None else total
    start, next_line = time.monotonic(), 0.0 if note else 3.0  # in seconds
    for done, item in enumerate(items, first + 1):
        yield item
        seconds = time.monotonic() - start
        if seconds >= next_line and done < total:
            left = timedelta(seconds=round(seconds / (done - first) * (total - done)))
            print(f"{title}: {done} of {total}, {left} left{note(item) if note else ''}", flush=True)
            next_line = seconds + 10


@lru_cache(maxsize=256)  # the same warning is given only once
def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_clip(Path(folder, "clip"), make_clip(seed=0))
        clips = npy_clips([Path(folder, "clip")], ["video", "motion"], "plane", Path(folder))
        for name, x in Batches(clips, ["video", "motion"], size=(32, 32), batch_size=4, frames=2)[0].items():
            print(name, tuple(x.shape))
