"""A user's own tensors, arrays or Dataset. They stay where they are, and a Dataset is read anew at every step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import data
from data import Clip, InputError
from nanoslots.datasets import npy
from nanoslots.datasets.source import DataRequest, Source

CHANNELS = {"video": 3, "flow": 2, "depth": 1, "motion": 0, "truth": 0, "classes": 0}  # ids have no such axis
MOTION_KEYS = {"files": "motion", "gt": "motion", "all": "truth"}  # the other kinds of --motion start from "flow"
# These give the same at every reading. A subclass of TensorDataset need not: that is where people add augmentation.
FIXED = np.ndarray, np.memmap, torch.Tensor, list, tuple, torch.utils.data.TensorDataset

# ---- One sample --------------------------------------------------------------------------------


def as_array(x: Any, name: str) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        if x.is_floating_point():  # NumPy has no bfloat16
            x = x.float()
    array = np.asarray(x)
    if array.dtype.kind not in "buif" or not array.size or not np.isfinite(array).all():
        raise InputError(f"a sample's {name} must hold finite numbers, but it is empty or has NaN, inf or non-numbers")
    return array


def channels_last(x: np.ndarray, name: str) -> np.ndarray:
    """(T, C, H, W), (T, H, W, C), or either without T, as (T, H, W, C)."""
    channels = CHANNELS[name]
    frames = x[None] if x.ndim == 3 else x
    if frames.ndim == 4 and (frames.shape[1] == channels) != (frames.shape[3] == channels):
        return frames if frames.shape[3] == channels else np.moveaxis(frames, 1, 3)
    expected = f"(T, {channels}, H, W), or ({channels}, H, W) for a photo"
    raise InputError(f"each sample's {name} must be {expected}, but one is {x.shape}")


def as_bytes(video: np.ndarray) -> np.ndarray:
    if video.dtype == np.uint8:
        return video
    white = 255 if video.dtype.kind in "ui" else 1
    low, high = float(video.min()), float(video.max())
    if low < -1e-3 or high > white + 1e-3:
        raise InputError(
            "frames must be floats in 0..1 or integers in 0..255, "
            f"but these {video.dtype} values go from {low:g} to {high:g}"
        )
    return (video * (255 / white)).round().astype(np.uint8)


def id_maps(x: np.ndarray, name: str, length: int) -> np.ndarray:
    """(T, H, W), or (H, W) for a photo, or either with an axis of 1 for channels, as (T, H, W)."""
    sides = [side for side in x.shape if side != 1]
    if len(sides) < 2 or x.size != length * sides[-2] * sides[-1] or (length > 1 and len(x) != length):
        cure = "if they are one-hot, take the argmax over the objects"
        raise InputError(f"a sample's {name} masks must be ids (T, H, W) with T = {length}, not {x.shape}; {cure}")
    return x.reshape(length, *sides[-2:])


def checked(sample: Mapping[str, Any], names: list[str]) -> dict[str, np.ndarray]:
    """The sample's video, and those of these entries that it has."""
    unknown = [name for name, x in sample.items() if name not in CHANNELS and getattr(x, "ndim", 0) > 1]
    if "video" not in sample or (unknown and "truth" in names and "truth" not in sample):
        raise InputError(f"a sample must have 'video', and any labels as 'truth', but its keys are {list(sample)}")
    video = as_bytes(channels_last(as_array(sample["video"], "video"), "video"))
    arrays = {"video": video}
    for name in sorted(sample.keys() & names):
        x = as_array(sample[name], name)
        x = channels_last(x, name).astype(np.float32) if CHANNELS[name] else id_maps(x, name, len(video))
        if len(x) != len(video):
            raise InputError(f"a sample's {name} must have {len(video)} frames like its video, but has {len(x)}")
        arrays[name] = x
    return arrays


class Samples:
    """Videos, a pair (videos, masks) or a Dataset, as a row of dicts."""

    def __init__(self, given: Any, motion: Any = None) -> None:
        is_pair = isinstance(given, tuple) and len(given) == 2
        self.videos, masks = given if is_pair else (given, None)
        is_indexed = hasattr(self.videos, "__len__") and hasattr(self.videos, "__getitem__")
        if not is_indexed or isinstance(self.videos, str | Mapping) or not len(self.videos):
            raise InputError("data and val must be N > 0 videos (N, T, 3, H, W), a pair (videos, masks), or a Dataset")
        self.count = len(self.videos)
        self.beside = {name: x for name, x in {"truth": masks, "motion": motion}.items() if x is not None}
        for name, x in self.beside.items():
            if len(x) != self.count:
                raise InputError(
                    f"give {name} masks for each of the {self.count} samples; there are masks for {len(x)}"
                )
        self.shape = checked(self[0], [])["video"].shape[:3]  # frames, height and width
        if not any(checked(self[n], [])["video"].max() > 1 for n in range(self.count)):
            raise InputError("frames must be floats in 0..1 or bytes in 0..255, but these are black all over")

    def __getitem__(self, n: int) -> dict[str, Any]:
        sample = self.videos[n]
        if isinstance(sample, tuple | list):  # as from a TensorDataset. A class's number is no mask
            has_masks = len(sample) > 1 and np.ndim(sample[1]) > 1
            sample = {"video": sample[0], "truth": sample[1]} if has_masks else {"video": sample[0]}
        elif not isinstance(sample, Mapping):
            sample = {"video": sample}
        return {**sample, **{name: x[n] for name, x in self.beside.items()}}


# ---- As clips ----------------------------------------------------------------------------------


@dataclass
class OwnSource(Source):
    """Its samples follow the rules of --data npy."""

    samples: Any = None
    split: str = "val"  # what they are for


class Clips:
    """To ask for a clip is to read its sample."""

    def __init__(self, source: OwnSource, wanted: DataRequest) -> None:
        self.samples, self.wanted = source.samples, wanted
        self.keys = {name: name for name in wanted.with_labels}  # what a sample calls each entry
        if "motion" in self.keys:
            self.keys["motion"] = MOTION_KEYS.get(wanted.motion, "flow")
        self.rules = npy.rules_for(source, wanted, self.arrays)

    def arrays(self, name: str) -> Iterator[np.ndarray]:
        key = self.keys[name]
        return (checked(self.samples[n], [key]).get(key, np.zeros(0)) for n in range(len(self)))

    def __len__(self) -> int:
        return len(range(self.samples.count)[: self.wanted.limit])

    def __iter__(self) -> Iterator[Clip]:  # the usual one would take an IndexError in the user's code for the end
        return (self[n] for n in range(len(self)))

    def __getitem__(self, n: int) -> Clip:
        names = self.wanted.with_labels
        arrays = checked(self.samples[int(n)], list(self.keys.values()))
        clip = Clip({"video": arrays["video"]}, range(len(arrays["video"])), f"sample {n}")
        for name, key in self.keys.items():
            if key in arrays:
                data.check_array(
                    name, data.FILES.get(key, key), arrays[key], arrays["video"], f"the {key} of {clip.name}"
                )
                clip.files[name] = arrays[key]

        npy.completed(clip, names, self.wanted.motion, self.rules, None)
        lacking = set(names) - {"truth", *clip.files}
        if lacking and self.wanted.split == "train":
            raise InputError(f"{clip.name} has no {lacking.pop()}, which this model trains on")
        return clip


def read(source: OwnSource, wanted: DataRequest) -> Any:
    """A list of clips; but for training on a Dataset, the `Clips` themselves, so that its augmentation stays alive."""
    if wanted.split != source.split:
        return []
    source.part = "the samples given as val"
    clips = Clips(source, wanted)
    if type(source.samples.videos) not in FIXED and wanted.split == "train":
        return clips
    return npy.keep_found(list(data.progress(clips, "reading samples")), source.cache)
