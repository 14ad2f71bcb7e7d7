"""The npy layout, in which a clip is a folder of arrays. The built-in clips and MOVi are converted to it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from data import Clip
from nanoslots import cache, cli, motion, toy, workers
from nanoslots.datasets import ground_truth
from nanoslots.datasets.source import DataRequest, Source
from nanoslots.errors import InputError
from nanoslots.media import frames, imaging
from nanoslots.media.read_masks import KNOWN, Rule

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


def finder(name: str, kind: str, video: np.ndarray, flow: np.ndarray | None, t: int) -> partial:
    """The call that finds frame t's "flow" or "motion": in the clip's true flow, or if it has none, in its frames."""
    if flow is not None:
        return partial(FROM_FLOW[kind], flow[t])
    before, after = (video[other] if 0 <= other < len(video) else None for other in (t - 1, t + 1))
    return partial(motion.estimated, name, kind, before, video[t], after)


def found(name: str, kind: str, video: Any, flow: Any, cache_dir: Path) -> Path:
    """What `finder` finds in all frames, kept in the cache. `video` and `flow` are arrays, or their files."""
    if flow is None:
        cli.warn("some clips come with no flow, so it is estimated from their frames; motion.png shows how well")
        key = [video, motion.VERSION, name, kind, cache.code_key(motion.estimated)]
    else:
        key = [flow, motion.VERSION, FROM_FLOW[kind].__name__]
    key += [cache.code_key(*MOTION_CODE, *CAMERA_CODE), data.TOLERANCE, data.SMALLEST]
    video, flow = data.as_array(video), data.as_array(flow)
    size = (video if flow is None else flow).shape[1:3]
    frames = (imaging.resized(finder(name, kind, video, flow, t)(), size) for t in range(len(video)))
    return cache.stacked(cache_dir / "motion", key, frames)


def taught(rule: Rule, masks: Any) -> Rule:
    """The rule for motion masks that come with a clip. An estimate may be ragged, or all object."""
    return ground_truth.for_arrays(Rule(rule.background or "0", rule.ignore, exact=True), [masks])


def clip(folder: Path, names: list[str], source: str, cache_dir: Path, rule: Rule = KNOWN) -> Clip:
    """One folder of the npy layout. Its files are checked now, not when training first meets them."""
    stems = data.FILES | {"motion": MOTION_FILES.get(source, "")}
    files = {name: folder / f"{stems[name]}.npy" for name in ["video", *names]}
    lacks_flow = "truth" not in names and not (folder / "forward_flow.npy").exists()
    guessed = [name for name, path in files.items() if path.stem == "forward_flow" and lacks_flow]
    files = {name: path for name, path in files.items() if name not in guessed}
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

    stored = partial(ground_truth.frame_of, files["truth"]) if "truth" in files else None
    for name in files.keys() & {"truth", "motion"}:
        if name == "motion" and source in FROM_FLOW:
            files[name] = found(name, source, files["video"], files[name], cache_dir)
        else:
            own_rule = rule if name == "truth" else taught(rule, arrays[name])
            maps = ground_truth.array_ids(arrays[name], files[name], own_rule)
            files[name] = cache.stacked(cache_dir / "labels", [ground_truth.VERSION, own_rule, files[name]], maps)
    for name in guessed:
        files[name] = found(name, source, files["video"], None, cache_dir)
    return Clip(files, range(len(arrays["video"])), folder.name, stored_ids=stored)


def clips(folders: list[Path], source: Source, wanted: DataRequest) -> list[Clip]:
    names = wanted.names if wanted.split == "train" else [*wanted.names, "truth"]
    rule = source.rule
    if "truth" in names:
        masks = filter(Path.exists, (folder / "segment.npy" for folder in folders))
        rule = ground_truth.for_arrays(rule, map(data.open_array, masks))
    read_clip = partial(clip, names=names, source=wanted.motion, cache_dir=source.cache, rule=rule)
    return workers.on_every_core(read_clip, folders, f"preparing {wanted.split}")


def built_in(source: Source, wanted: DataRequest) -> list[Clip]:
    version = f"_{cache.code_key(data.make_clip, data.paint)}" if source.data == "toy" else toy.VERSION
    folders = toy.write(source.data, wanted.split, source.cache / f"{source.data}{version}", wanted.limit)
    return clips(folders, source, wanted)


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    for name in ["train"] if wanted.split == "train" else ["val", "validation", "test"]:
        if (source.root / name).is_dir():
            source.part = f"the folder's {name} split"
            return clips(list(filter(Path.is_dir, frames.listing(source.root / name)))[: wanted.limit], source, wanted)
    return []
