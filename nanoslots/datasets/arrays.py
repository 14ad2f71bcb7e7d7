"""A user's tensors, arrays or Dataset, checked and written to the cache in the npy layout.

From there on they are data like any other: they can be resumed on, given motion masks, and scored again.
"""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nanoslots import cache
from nanoslots.datasets.ground_truth import same_proportions
from nanoslots.errors import InputError, progress

# The entries of a sample, as data.py names them: each one's file, and its channels. Ids have no such axis.
ENTRIES = {
    "video": ("rgb", 3),
    "flow": ("forward_flow", 2),
    "depth": ("depth", 1),
    "motion": ("estimated", 0),
    "truth": ("segment", 0),
    "classes": ("classes", 0),
}


class Stored(NamedTuple):
    folder: Path
    shape: tuple[int, ...]  # frames, height and width of the first sample
    has_motion: bool


def as_array(x: Any, name: str) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() else x  # NumPy has no bfloat16
    array = np.asarray(x)
    if array.dtype.kind not in "buif" or not array.size or not np.isfinite(array).all():
        raise InputError(f"a sample's {name} must be finite numbers, but is empty or holds NaN, inf or other things")
    return array


def channels_last(x: np.ndarray, name: str) -> np.ndarray:
    """(T, C, H, W), (T, H, W, C), or either without T, as (T, H, W, C)."""
    channels = ENTRIES[name][1]
    frames = x[None] if x.ndim == 3 else x
    if frames.ndim == 4 and (frames.shape[1] == channels) != (frames.shape[3] == channels):
        return frames if frames.shape[3] == channels else np.moveaxis(frames, 1, 3)
    expected = f"(T, {channels}, H, W), or ({channels}, H, W) for a photo"
    raise InputError(f"each sample's {name} must be {expected}, but one is {x.shape}")


def as_bytes(video: np.ndarray) -> np.ndarray:
    white = 255 if video.dtype.kind in "ui" else 1
    low, high = float(video.min()), float(video.max())
    if low < -1e-3 or high > white + 1e-3:
        raise InputError(f"frames must be floats in 0..1 or bytes, but these {video.dtype} go from {low:g} to {high:g}")
    return (video * (255 / white)).round().astype(np.uint8)


def id_maps(x: np.ndarray, name: str, length: int) -> np.ndarray:
    """(T, H, W), or (H, W) for a photo, or either with an axis of 1 for channels, as (T, H, W, 1)."""
    sides = [side for side in x.shape if side != 1]
    if len(sides) < 2 or x.size != length * sides[-2] * sides[-1] or (length > 1 and len(x) != length):
        raise InputError(f"each sample's {name} masks must be ids (T, H, W) with T = {length}, but one is {x.shape}")
    if x.min() < 0 or (x != x.astype(np.int32)).any():
        raise InputError(f"the {name} masks must be whole numbers, with 0 for the background and 255 for void")
    return x.astype(np.int32).reshape(length, *sides[-2:], 1)


def checked(sample: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if "video" not in sample or sample.keys() & {"mask", "masks", "segment", "segmentation"}:
        raise InputError(f"a sample must have 'video', and any labels as 'truth', but its keys are {list(sample)}")
    video = as_bytes(channels_last(as_array(sample["video"], "video"), "video"))
    arrays = {"video": video}
    for name in sorted(sample.keys() & ENTRIES.keys() - {"video"}):
        x = as_array(sample[name], name)
        x = channels_last(x, name).astype(np.float32) if ENTRIES[name][1] else id_maps(x, name, len(video))
        if len(x) != len(video) or not same_proportions(x.shape[1:], video.shape[1:]):
            raise InputError(f"a sample's {name} must fit its video's (T, H, W) = {video.shape[:3]}, not {x.shape[:3]}")
        arrays[name] = x
    return arrays


def samples(given: Any, motion: Any) -> Iterator[Mapping[str, Any]]:
    """Videos, (videos, masks) or a Dataset, as dicts."""
    videos, masks = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    is_indexed = hasattr(videos, "__len__") and hasattr(videos, "__getitem__")
    if not is_indexed or isinstance(videos, str | Mapping) or not len(videos):
        raise InputError(
            "data and val must be videos (N, T, 3, H, W), a pair (videos, masks), or a Dataset, with N > 0"
        )
    beside = {name: x for name, x in {"truth": masks, "motion": motion}.items() if x is not None}
    for name, x in beside.items():
        if len(x) != len(videos):
            raise InputError(f"there must be {name} masks for each of the {len(videos)} samples, not for {len(x)}")

    for n in progress(range(len(videos)), "reading samples"):
        sample = videos[n]
        if isinstance(sample, tuple | list):  # as from a TensorDataset. A class's number is no mask
            has_masks = len(sample) > 1 and np.ndim(sample[1]) > 1
            sample = {"video": sample[0], "truth": sample[1]} if has_masks else {"video": sample[0]}
        elif not isinstance(sample, Mapping):
            sample = {"video": sample}
        yield {**sample, **{name: x[n] for name, x in beside.items()}}


def store(given: Any, split: str, cache_dir: Path, motion: Any = None) -> Stored:
    """The folder is named by its content, so the same samples find the same caches, and others never do."""
    digest, brightest = hashlib.sha256(split.encode()), 0
    with cache.writing(cache_dir / "arrays"), tempfile.TemporaryDirectory(prefix=".draft", dir=cache_dir) as scratch:
        draft = Path(scratch, "arrays")
        for n, sample in enumerate(map(checked, samples(given, motion))):
            if n == 0:
                first = sample
            brightest = max(brightest, sample["video"].max())
            (draft / split / str(n)).mkdir(parents=True)
            for name, array in sample.items():
                np.save(draft / split / str(n) / ENTRIES[name][0], np.ascontiguousarray(array))
                digest.update(f"{name} {array.shape}".encode() + array.tobytes())
        if brightest <= 1:
            raise InputError("frames must be floats in 0..1 or bytes in 0..255, but these are black all over")

        folder = cache_dir / "arrays" / digest.hexdigest()[:24]
        folder.parent.mkdir(exist_ok=True)
        with suppress(OSError):  # it is there already
            draft.rename(folder)
    return Stored(folder, first["video"].shape[:3], "motion" in first)
