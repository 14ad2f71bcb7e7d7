"""Clips and photos on disk, read into the one sample format that every model takes.

A sample is a dict of tensors. A photo is a clip with T = 1, and a batch has one more axis in front.

    video     (T, 3, H, W)  RGB, 0 to 1
    flow      (T, 2, H, W)  (dy, dx) to the next frame, in pixels of this size
    depth     (T, 1, H, W)  in the data set's units
    motion    (T, H, W)     ids of the things that move; 0 is the rest
    features  (T, h, w, E)  a frozen encoder's view of the video, from the cache
    truth     (T, H, W)     ids of all objects, for scoring only; 0 is background, 255 is void
    classes   (T, H, W)     the same by class

nanoslots/prepare.py brings every data set to the two kinds of file read here: .npy arrays (T, H, W, channels),
of which only the frames in use are loaded, and image files of 8 bits.
"""

import tempfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

IDS = ("motion", "truth", "classes")
Size = tuple[int, int]  # height, width
Crop = tuple[float, float] | None  # where the crop sits, 0 to 1 across and down; None squashes


@dataclass
class Clip:
    """Where a sample is: a file for each name above, and which frames of those files belong to it."""

    files: dict[str, Path]
    frames: range = range(1)
    name: str = ""  # what its data set calls it
    stems: tuple[str, ...] = ()  # and its frames, if they came as files

    @property
    def is_photo(self) -> bool:
        return self.files["video"].suffix != ".npy"


def read(clip: Clip, name: str, size: Size | None = None, frames: Any = None, crop: Crop = (0.5, 0.5)) -> Tensor:
    """One entry of a sample. Photos are cropped to `size`, and clips squashed; None keeps their own."""
    return unpack(name, read_packed(clip, name, size, frames, crop))


def unpack(name: str, x: Tensor) -> Tensor:
    """Frames and motion ids travel as bytes, a quarter of the size, and are widened where the model is."""
    if name == "video":
        return x / 255
    return x.int() if name in IDS else x


def read_packed(clip: Clip, name: str, size: Size | None, frames: Any, crop: Crop) -> Tensor:
    path, frames = clip.files[name], list(frames or clip.frames)
    if name.startswith("features"):  # this file holds the clip's own frames and no others
        rows = [clip.frames.index(t) for t in frames]
        return torch.from_numpy(np.load(path, mmap_mode="r")[rows])

    array = np.load(path, mmap_mode="r")[frames] if path.suffix == ".npy" else read_image(path, name, size, crop)
    kind = np.int32 if name in IDS else {"video": np.uint8}.get(name, np.float32)
    x = torch.from_numpy(array.astype(kind, copy=False))
    x = x.reshape(*x.shape[:3], -1).movedim(3, 1)  # (T, channels, H, W)
    if size and x.shape[2:] != size:
        x = resize(name, x, size)

    if name == "motion":
        return torch.stack([as_bytes(ids) for ids in x[:, 0]])
    return x[:, 0] if name in IDS else x


def read_image(path: Path, name: str, size: Size | None, crop: Crop) -> np.ndarray:
    """A photo or its labels, as a clip of one frame. Both are cut alike."""
    try:
        with Image.open(path) as file:  # phones store a photo sideways, with a note to turn it
            image = file.convert("I") if name in IDS else ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        raise OSError(f"cannot read {path}: {error}") from None
    # Ids are names, not amounts: between objects 0 and 7 there is no object 3.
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
    if name == "flow":  # it counts pixels, so it scales with the frame
        return resized * torch.tensor([size[0] / x.shape[2], size[1] / x.shape[3]]).view(2, 1, 1)
    return resized


def as_bytes(ids: Tensor) -> Tensor:
    """A frame's motion ids. They need not agree between frames, so high ones can be numbered anew."""
    ids = ids.masked_fill(ids == 255, 0)  # void is no object
    if ids.max() > 32:
        present = ids.unique()
        ids = torch.searchsorted(present[present > 0], ids, right=True)
    return ids.masked_fill(ids > 254, 0).byte()


def mirror(name: str, x: Tensor) -> Tensor:
    """Left becomes right. So does the direction of flow."""
    if name == "flow":
        x = x * torch.tensor([1, -1]).view(2, 1, 1)
    return x.flip(-1)


def as_photos(clips: list[Clip], count: int) -> list[Clip]:
    """Up to `count` evenly spread frames of each clip, each as a sample of its own."""
    photos = []
    for clip in clips:
        middles = {(2 * i + 1) * len(clip.frames) // (2 * count) for i in range(count)}  # of `count` equal spans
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
    """An endless row of training batches. Batch i depends on i and the seed alone, so a resumed run
    goes on exactly where it stopped, and processes share the work by taking different numbers."""

    clips: list[Clip]
    names: list[str]  # nothing else is read, so labels cannot leak into training
    size: Size
    batch_size: int
    frames: int = 1
    flip: bool = False
    crop: bool = False
    seed: int = 0
    packed: bool = False  # leave `unpack` to the caller

    def __getitem__(self, i: int) -> dict[str, Tensor]:
        first = i * self.batch_size
        samples = [self.sample(n) for n in range(first, first + self.batch_size)]
        return {name: torch.stack([sample[name] for sample in samples]) for name in self.names}

    def sample(self, n: int) -> dict[str, Tensor]:
        # Which clip: an epoch takes each clip once, in an order of its own.
        epoch, place = divmod(n, len(self.clips))
        order = shuffled(len(self.clips), self.seed, epoch)
        clip = self.clips[order[place]]

        # Which frames, and which view of them. A new view each time makes a small data set go further.
        rng = np.random.default_rng([self.seed, epoch, place, 1])
        spare = max(len(clip.frames) - self.frames, 0)
        start = rng.integers(spare + 1)
        last = len(clip.frames) - 1  # a clip that is too short ends frozen
        frames = [clip.frames[min(start + t, last)] for t in range(self.frames)]
        flip = self.flip and rng.random() < 0.5
        crop = (rng.random(), rng.random()) if self.crop else (0.5, 0.5)

        sample = {}
        for name in self.names:
            if name == "features" and flip:  # a ViT's view of a mirrored photo is not its view, mirrored
                x = read_packed(clip, "features_mirrored", self.size, frames, crop)
            else:
                x = read_packed(clip, name, self.size, frames, crop)
                if flip:
                    x = mirror(name, x)
            sample[name] = x if self.packed else unpack(name, x)
        return sample


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rgb.npy"), np.random.randint(256, size=(8, 48, 48, 3), dtype=np.uint8))
        clips = [Clip({"video": Path(folder, "rgb.npy")}, range(8))]
        print("video", tuple(Batches(clips, ["video"], size=(32, 32), batch_size=4, frames=2)[0]["video"].shape))
