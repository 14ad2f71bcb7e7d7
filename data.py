"""Clips and photos on disk, read into the one sample format that every model takes.

A sample is a dict of tensors. A photo is a clip with T = 1, and a batch has one more axis in front.

    video     (T, 3, H, W)  RGB, 0 to 1
    flow      (T, 2, H, W)  (dy, dx) to the next frame, in pixels of this size
    depth     (T, 1, H, W)  in the data set's units
    motion    (T, H, W)     ids of the things that move; 0 is the rest
    features  (T, h, w, F)  a frozen encoder's view of the video, from the cache
    truth     (T, H, W)     ids of all objects, for scoring only; 0 is background, 255 is void
    classes   (T, H, W)     the same by class

prepare.py brings every data set to the two kinds of file read here: .npy arrays (T, H, W, channels),
of which only the frames in use are loaded, and image files.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

import media

IDS = ("motion", "truth", "classes")
Size = tuple[int, int]  # height, width
Crop = tuple[float, float] | None  # where the crop sits, 0 to 1 across and down; None squashes


@dataclass
class Clip:
    """Where a sample is: a file for each name above, and which frames of those files belong to it."""

    files: dict[str, Path]
    frames: range = range(1)

    @property
    def is_photo(self) -> bool:
        return self.files["video"].suffix != ".npy"


def read(clip: Clip, name: str, size: Size | None = None, frames: Any = None, crop: Crop = (0.5, 0.5)) -> Tensor:
    """One entry of a sample. Photos are cropped to `size`, and clips squashed; None keeps their own."""
    path = clip.files[name]
    if name.startswith("features"):
        return torch.from_numpy(np.load(path))
    if path.suffix == ".npy":
        array = np.load(path, mmap_mode="r")[list(frames or clip.frames)]
    else:
        with media.opened(path) as file:
            # Ids are names, not amounts: between objects 0 and 7 there is no object 3.
            method = Image.Resampling.NEAREST if name in IDS else Image.Resampling.BICUBIC
            image = file if name in IDS else file.convert("RGB")
            if size and crop:
                image = ImageOps.fit(image, size[::-1], method, centering=crop)
            elif size:
                image = image.resize(size[::-1], method)
            array = np.array(image)[None]
    array = array.astype(np.int32 if name in IDS else np.float32)
    x = torch.from_numpy(array).reshape(*array.shape[:3], -1).movedim(3, 1)  # (T, channels, H, W)

    if size and x.shape[2:] != size:
        scale = torch.tensor([size[0] / x.shape[2], size[1] / x.shape[3]]).view(2, 1, 1)
        if name == "video":
            x = F.interpolate(x, size, mode="bilinear", antialias=True)
        else:
            x = F.interpolate(x.float(), size, mode="nearest-exact").to(x.dtype)
        x = x * scale if name == "flow" else x  # flow counts pixels, so it scales with the frame
    x = x.masked_fill(x == 255, 0) if name == "motion" else x  # void is no object
    return x[:, 0] if name in IDS else x.div_(255) if name == "video" else x


def mirror(name: str, x: Tensor) -> Tensor:
    """Left becomes right. So does the direction of flow."""
    return x.flip(-1) * torch.tensor([1, -1]).view(2, 1, 1) if name == "flow" else x.flip(-1)


def as_photos(clips: list[Clip], count: int) -> list[Clip]:
    """Up to `count` evenly spread frames of each clip, each as a sample of its own."""
    return [
        Clip(clip.files, clip.frames[t : t + 1])
        for clip in clips
        for t in sorted({(2 * i + 1) * len(clip.frames) // (2 * count) for i in range(count)})
    ]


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

    def __getitem__(self, i: int) -> dict[str, Tensor]:
        samples = [self.sample(n) for n in range(i * self.batch_size, (i + 1) * self.batch_size)]
        return {name: torch.stack([sample[name] for sample in samples]) for name in self.names}

    def sample(self, n: int) -> dict[str, Tensor]:
        epoch, place = divmod(n, len(self.clips))
        clip = self.clips[shuffled(len(self.clips), self.seed, epoch)[place]]
        rng = np.random.default_rng([self.seed, epoch, place, 1])
        start = rng.integers(max(len(clip.frames) - self.frames, 0) + 1)
        last = len(clip.frames) - 1  # a clip that is too short ends frozen
        frames = [clip.frames[min(start + t, last)] for t in range(self.frames)]
        flip = self.flip and rng.random() < 0.5
        crop = (rng.random(), rng.random()) if self.crop else (0.5, 0.5)
        if self.names == ["features"]:  # a ViT's view of a mirrored photo is not its view, mirrored
            return {"features": read(clip, "features_mirrored" if flip else "features")}
        sample = {name: read(clip, name, self.size, frames, crop) for name in self.names}
        return {name: mirror(name, x) if flip else x for name, x in sample.items()}
