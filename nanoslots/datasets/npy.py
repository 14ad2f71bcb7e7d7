"""The npy layout, in which a clip is a folder of arrays. The built-in clips and MOVi are converted to it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import data
from data import Clip
from nanoslots import cache, motion, toy
from nanoslots.datasets import ground_truth
from nanoslots.datasets.source import Source, Wanted
from nanoslots.errors import InputError, progress, warn
from nanoslots.media import footage, imaging, surfaces
from nanoslots.media.mask_rule import KNOWN, Rule

FROM_FLOW: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "plane": data.off_plane_objects,
    "flow": motion.moving_objects,
    "parallax": motion.outlined_objects,
    "salient": motion.outlined_objects,
}
MOTION_FILES = data.MOTION_FILES | dict.fromkeys(FROM_FLOW, "forward_flow")
# All of those build on these functions of data.py, which a student may edit.
MOTION_CODE = data.off_plane_objects, data.split_by_flow, data.connected, data.largest_first
CAMERA_CODE = data.camera_flow, data.geometry, data.trust, data.median, data.length


def estimated(frames: np.ndarray, name: str, source: str) -> Iterator[np.ndarray]:
    """The "flow" or "motion" of frames (T, H, W, 3), at their own size."""
    found = surfaces.flows(frames)
    if name == "motion" and source == "salient":
        found = motion.salient_objects(frames)
    elif name == "motion":  # an estimate has more specks than true flow has
        found = (motion.largest_first(motion.moving_objects(flow), smallest=0.008) for flow in found)
    return (imaging.resized(x, frames.shape[1:3]) for x in found)


def clip(folder: Path, names: list[str], source: str, cache_dir: Path, rule: Rule = KNOWN) -> Clip:
    """One folder of the npy layout. Its files are checked now, not when training first meets them."""
    stems = data.FILES | {"motion": MOTION_FILES.get(source, "")}
    files = {name: folder / f"{stems[name]}.npy" for name in ["video", *names]}
    guessed = []  # those that need a flow which the folder lacks
    for name in {"flow", "motion"} & files.keys():
        if files[name].stem == "forward_flow" and not files[name].exists() and "truth" not in names:
            del files[name]
            guessed.append(name)
    if "truth" in names:  # to score and draw, the frames alone will do
        files["classes"] = folder / "classes.npy"
        files = {name: path for name, path in files.items() if name == "video" or path.exists()}
    arrays: dict[str, np.ndarray] = {}
    for name, path in files.items():
        if not path.exists():
            why = f"; --motion {source} needs it" if name == "motion" else ""
            raise FileNotFoundError(f"{path} is missing{why}")
        arrays[name] = array = data.open_array(path, len(arrays["video"]) if arrays else None)
        ground_truth.check_proportions(array.shape[1:], arrays["video"].shape[1:], path, files["video"])
        if name in ("depth", "flow") and not all(np.isfinite(frame).all() for frame in array):
            raise InputError(f"{path} holds inf or NaN; give such pixels, the sky's for one, a finite value")
        if name == "classes" and (array.dtype.kind == "f" or not 0 <= array.min() <= array.max() <= 255):
            raise InputError(f"{path} must hold integers from 0 to 255")
        if name == "depth" and array.min() < 0:
            raise InputError(f"{path} holds {array.min():.3g}; a depth cannot be negative")

    for name in files.keys() & {"truth", "motion"}:
        if name == "motion" and source in FROM_FLOW:
            find = FROM_FLOW[source]
            key = [files[name], motion.VERSION, find.__name__]
            key += [cache.code_key(*MOTION_CODE, *CAMERA_CODE), data.TOLERANCE, data.SMALLEST]
            files[name] = cache.stacked(cache_dir / "motion", key, map(find, arrays[name]))
        else:
            taught = Rule(rule.background or "0", rule.ignore, exact=True)  # an estimate may be ragged, or all object
            files[name] = ground_truth.npy_labels(files[name], cache_dir, rule if name == "truth" else taught)
    for name in guessed:
        warn("some clips come with no flow, so it is estimated from their frames; motion.png shows how well")
        key = [files["video"], motion.VERSION, name, source]
        files[name] = cache.stacked(cache_dir / "motion", key, estimated(arrays["video"], name, source))
    return Clip(files, range(len(arrays["video"])), folder.name)


def clips(folders: list[Path], source: Source, wanted: Wanted) -> list[Clip]:
    names = wanted.names if wanted.split == "train" else [*wanted.names, "truth"]
    folders = progress(folders, f"preparing {wanted.split}")
    return [clip(folder, names, wanted.motion, source.cache, source.rule) for folder in folders]


def built_in(source: Source, wanted: Wanted) -> list[Clip]:
    version = f"_{cache.code_key(data.make_clip, data.paint)}" if source.data == "toy" else toy.VERSION
    folders = toy.write(source.data, wanted.split, source.cache / f"{source.data}{version}", wanted.limit)
    return clips(folders, source, wanted)


def read(source: Source, wanted: Wanted) -> list[Clip]:
    for name in ["train"] if wanted.split == "train" else ["val", "validation", "test"]:
        if (source.root / name).is_dir():
            return clips(list(filter(Path.is_dir, footage.listing(source.root / name)))[: wanted.limit], source, wanted)
    return []
