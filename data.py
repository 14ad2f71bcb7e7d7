"""The data: built-in clips, folders of clips, their motion masks, and the batches that every model takes.

A sample is a dict of tensors that describe one clip: T frames of H x W pixels. A photo is a clip with T = 1.
A batch has one more axis in front.

    video     (T, 3, H, W)  RGB, 0 to 1
    flow      (T, 2, H, W)  optical flow: how far each pixel moves to the next frame, as (dy, dx) in pixels
    depth     (T, 1, H, W)  in the data set's units
    motion    (T, H, W)     motion masks: an id for each object that moves, and 0 for everything else
    features  (T, h, w, E)  a frozen encoder's cached output: E numbers for each of h x w patches
    truth     (T, H, W)     ids of all objects, for scoring only; 0 is background, 255 is void (never scored)
    classes   (T, H, W)     like truth, but with an id for each class

On disk, a photo is an 8-bit image file. A clip is a folder of NumPy arrays. We call this the npy layout:

    DIR/train/NAME/rgb.npy            (T, H, W, 3) uint8
    DIR/train/NAME/forward_flow.npy   (T, H, W, 2), from which MoTok's motion masks are made
    DIR/val/NAME/rgb.npy
    DIR/val/NAME/segment.npy          (T, H, W, 1), the true ids

In the whole project, nanoslots/prepare.py converts MOVi, COCO and the other data sets to these two forms.
Start reading at `Batches`.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

IDS = ("motion", "truth", "classes")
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


def is_image(file: Any) -> bool:
    return isinstance(file, Path) and file.suffix != ".npy"


def as_array(file: Any) -> np.ndarray:
    """One entry of `Clip.files` as an array. A .npy file is read from the disk only when its frames are used."""
    return np.load(file, mmap_mode="r") if isinstance(file, Path) else file


def read(clip: Clip, name: str, size: Size | None = None, frames: Any = None, crop: Crop = (0.5, 0.5)) -> Tensor:
    """Read one entry of a sample, such as "video".

    A photo is resized and cropped to `size`. A clip is resized without cropping. With size=None, nothing is resized.
    """
    return unpack(name, read_packed(clip, name, size, frames, crop))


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
    try:
        with Image.open(path) as file:  # phones store a photo sideways, with an EXIF tag that says how to rotate it
            image = file.convert("I") if name in IDS else ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        raise OSError(f"cannot read {path}: {error}") from None
    # Ids must not be interpolated: that would invent an object 3 on the border between ids 0 and 7.
    method = Image.Resampling.NEAREST if name in IDS else Image.Resampling.BICUBIC
    if size and crop:
        image = ImageOps.fit(image, size[::-1], method, centering=crop)
    elif size:
        image = image.resize(size[::-1], method)
    return np.array(image)[None]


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


def thinned(clip: Clip, every: int) -> Clip:
    """The clip with every nth frame only."""
    return replace(clip, frames=clip.frames[::every])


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
    names: list[str]  # the entries to read; nothing else is read, so labels cannot leak into training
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
                frame = read(clip, "video", size, [t])
                yield frame.flip(-1) if name == "features_mirrored" else frame

    device = next(model.parameters()).device
    waiting = frames()
    while batch := list(islice(waiting, 8)):
        features = model.encode(torch.stack(batch).to(device))  # (8, 1, h, w, E)
        yield from features[:, 0].half().cpu().numpy()


def store_features(model: Any, clips: list[Clip], names: list[str], size: Size, scratch: Path) -> None:
    """Compute each clip's features, save them in the folder `scratch`, and add the new files to the clip."""
    views = [(clip, name) for clip in clips for name in names]
    rows = encoded(model, views, size)
    for number, (clip, name) in enumerate(views):
        path = scratch / f"features{number}.npy"
        np.save(path, list(islice(rows, len(clip.frames))))
        clip.files = clip.files | {name: path}  # a new dict, as photos from the same clip share the old one


# ---- The npy layout ----------------------------------------------------------------------------

FILES = {"video": "rgb", "flow": "forward_flow", "depth": "depth", "truth": "segment"}
# For each value of --motion, the file that the motion masks are made from. "gt" and "all" use true labels.
MOTION_FILES = {"plane": "forward_flow", "files": "estimated", "gt": "moving", "all": "segment"}


def open_array(path: Path, frames: int | None = None) -> np.ndarray:
    """Open one array of a clip without loading it. Check it now, so that a bad file does not stop training later."""
    try:
        array: np.ndarray = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise InputError(f"{path} is damaged, or is not a NumPy array") from None
    if array.dtype.kind not in "buif":
        raise InputError(f"{path} holds {array.dtype.name} values, which are not numbers")
    channels = {"rgb": 3, "forward_flow": 2}.get(path.stem, 1)
    last_axis = array.shape[3:] or (1,)
    if array.ndim < 3 or not array.size or last_axis != (channels,) or frames not in (None, len(array)):
        cure = "; if these are one-hot masks, take the argmax" if channels == 1 else ""
        raise InputError(f"{path} has shape {array.shape}, not (frames of rgb.npy, height, width, {channels}){cure}")
    if path.stem == "rgb" and array.dtype != np.uint8:
        raise InputError(f"{path} is {array.dtype}, whose range is unclear; save it as uint8, 0 to 255")
    return array


def npy_clips(folders: list[Path], names: list[str], motion: str, scratch: Path) -> list[Clip]:
    """Make a Clip of each folder, with the files for `names`. Motion masks made from flow are saved in `scratch`."""
    if "motion" in names and motion not in MOTION_FILES:
        raise InputError(f"--motion {motion} needs the whole project; these files have {', '.join(MOTION_FILES)}")
    stems = FILES | {"motion": MOTION_FILES.get(motion, "")}
    clips = []
    for number, folder in enumerate(folders):
        length = len(open_array(folder / "rgb.npy"))
        files = {name: folder / f"{stems[name]}.npy" for name in names}
        arrays = {name: open_array(path, length) for name, path in files.items()}
        for name, array in arrays.items():
            is_ids = name in IDS and files[name].stem != "forward_flow"
            if is_ids and (array.min() < 0 or (array % 1).any()):
                raise InputError(f"{files[name]} must hold ids: whole numbers, with 0 for the background")
        if "motion" in names and motion == "plane":
            files["motion"] = scratch / f"motion{number}.npy"
            np.save(files["motion"], [off_plane_objects(flow) for flow in arrays["motion"]])
        clips.append(Clip(files, range(length), folder.name))
    return clips


def npy_folders(root: Path, split: str) -> list[Path]:
    """The folders of the clips in "train" or "val", sorted so that clip2 comes before clip10."""

    def in_order(folder: Path) -> list[Any]:
        pieces = re.split(r"(\d+)", folder.stem.casefold())
        return [int(piece) if piece.isdecimal() else piece for piece in pieces]

    folders = sorted(path for path in (root / split).glob("*") if path.is_dir())
    folders = [folder for folder in folders if not folder.name.startswith((".", "__MACOSX"))]
    return sorted(folders, key=in_order)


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


def split_by_flow(moving: np.ndarray, own_flow: np.ndarray) -> np.ndarray:
    """An id map of the `moving` pixels (H, W). Neighbours belong to one object if their flow is similar."""
    edge = np.maximum(TOLERANCE, 0.25 * length(own_flow))  # the flow varies more inside a fast object
    down = length(np.diff(own_flow, axis=0)) < edge[1:]
    right = length(np.diff(own_flow, axis=1)) < edge[:, 1:]
    return largest_first(connected(moving, down, right))


def off_plane_objects(flow: np.ndarray) -> np.ndarray:
    """--motion plane: an id map (H, W) of everything that moves differently from the background, which gets 0."""
    flow = np.nan_to_num(np.asarray(flow, np.float32), posinf=0, neginf=0)
    own_flow = flow - camera_flow(flow)
    return split_by_flow(length(own_flow) > TOLERANCE, own_flow)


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


def toy_folders(root: Path, split: str, count: int | None) -> list[Path]:
    """Generate the first `count` toy clips of "train" or "val", and save them in `root`, in the npy layout."""
    seeds = range(count or 600) if split == "train" else range(10**6, 10**6 + (count or 64))
    for seed in seeds:
        folder = root / split / str(seed)
        folder.mkdir(parents=True)
        for name, array in make_clip(seed).items():
            np.save(folder / name, array)
    return npy_folders(root, split)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        names = ["video", "motion"]
        clips = npy_clips(toy_folders(Path(folder), "train", 4), names, "plane", Path(folder))
        for name, x in Batches(clips, names, size=(32, 32), batch_size=4, frames=2)[0].items():
            print(name, tuple(x.shape))
