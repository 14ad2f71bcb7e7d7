"""The npy layout, in which a clip is a folder of arrays. The built-in clips and MOVi are converted to it."""

from collections.abc import Callable
from dataclasses import dataclass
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
REMEMBERED: dict[str, np.ndarray] = {}  # what was last found in a Dataset's frames, which may well come again

# ---- From arrays to a clip ---------------------------------------------------------------------


def finder(name: str, kind: str, video: np.ndarray, flow: np.ndarray | None, t: int) -> partial:
    """The call that finds frame t's "flow" or "motion": in the clip's true flow, or if it has none, in its frames."""
    if flow is not None:
        return partial(FROM_FLOW[kind], flow[t])
    before = video[t - 1] if t > 0 else None
    after = video[t + 1] if t + 1 < len(video) else None
    return partial(motion.estimated, name, kind, before, video[t], after)


def found(name: str, kind: str, video: Any, flow: Any, cache_dir: Path) -> Path:
    """What `finder` finds in all frames, kept in the cache. `video` and `flow` are arrays, or their files."""
    if flow is None:
        cli.warn(
            "some clips have no optical flow, so it is estimated from their frames; check the result in motion.png"
        )
        key = [video, motion.VERSION, name, kind, cache.code_key(motion.estimated)]
    else:
        key = [flow, motion.VERSION, FROM_FLOW[kind].__name__]
    key += [cache.code_key(*MOTION_CODE, *CAMERA_CODE), data.TOLERANCE, data.SMALLEST]
    video, flow = data.as_array(video), data.as_array(flow)
    size = (video if flow is None else flow).shape[1:3]
    frames = (imaging.resized(finder(name, kind, video, flow, t)(), size) for t in range(len(video)))
    return cache.stacked(cache_dir / "motion", key, frames)


@dataclass
class FoundLater:
    """In place of what is `found`. A Dataset may change at each reading, so only the frames in use are worked on."""

    name: str
    kind: str
    video: np.ndarray
    flow: np.ndarray | None

    def __getitem__(self, frames: list[int]) -> np.ndarray:
        size, rows = self.video.shape[1:3], []
        for t in frames:
            find = finder(self.name, self.kind, self.video, self.flow, t)
            key = cache.key(find.func.__name__, size, *find.args)
            if key not in REMEMBERED:
                REMEMBERED[key] = imaging.resized(find(), size)
            rows.append(REMEMBERED[key])
        while len(REMEMBERED) * rows[0].nbytes > 2e8:
            del REMEMBERED[next(iter(REMEMBERED))]  # the oldest
        return np.stack(rows)


def check_values(name: str, array: np.ndarray, place: object) -> None:
    if name in ("depth", "flow") and not all(np.isfinite(frame).all() for frame in array):
        raise InputError(f"{place} holds inf or NaN; give those pixels (such as the sky) a finite value")
    if name == "classes" and (array.min() < 0 or array.max() > 255 or (array != array.round()).any()):
        raise InputError(f"{place} must hold integers from 0 to 255")
    if name == "depth" and array.min() < 0:
        raise InputError(f"{place} holds {array.min():.3g}; a depth cannot be negative")


def as_clip(given: dict[str, Any], title: str, names: list[str], kind: str, rule: Rule, cache_dir: Path | None) -> Clip:
    """Arrays, or their files, as a clip with these `names`. They are checked now, not when training first meets them.

    The given "motion" is what this `kind` of motion masks starts from: a flow, or masks. With no `cache_dir`,
    nothing is found before it is asked for.
    """
    video = data.as_array(given["video"])
    clip = Clip(dict(given), range(len(video)), title)
    for name, x in given.items():
        place = x if isinstance(x, Path) else f"the {name} of {title}"
        ground_truth.check_proportions(data.as_array(x).shape[1:], video.shape[1:], place, "its frames")
        check_values(name, data.as_array(x), place)
        if name == "truth":
            clip.files[name] = ground_truth.array_ids(x, place, rule, cache_dir)
            clip.stored_ids = partial(ground_truth.frame_of, x)
        elif name == "motion" and kind not in FROM_FLOW:  # an estimate may be ragged, or all object
            lenient = Rule(rule.background or "0", rule.ignore, exact=True)
            clip.files[name] = ground_truth.array_ids(x, place, ground_truth.for_arrays(lenient, [x]), cache_dir)

    find = partial(found, cache_dir=cache_dir) if cache_dir else FoundLater
    if "motion" in names and kind in FROM_FLOW:
        clip.files["motion"] = find("motion", kind, given["video"], given.get("motion"))
    if "flow" in names and "flow" not in given:
        clip.files["flow"] = find("flow", kind, given["video"], None)
    return clip


# ---- Folders of arrays -------------------------------------------------------------------------


def clip(folder: Path, names: list[str], kind: str, cache_dir: Path, rule: Rule = KNOWN) -> Clip:
    """One folder of the npy layout. `kind` is --motion."""
    stems = data.FILES | {"classes": "classes", "motion": MOTION_FILES.get(kind, "")}
    files = {"video": folder / "rgb.npy"}
    length = len(data.open_array(files["video"]))
    for name in names:
        path = folder / f"{stems[name]}.npy"
        if path.exists():
            data.open_array(path, length)
            files[name] = path
        elif path.stem != "forward_flow" and "truth" not in names:  # flow can be estimated, and labels may be lacking
            why = f"; --motion {kind} needs it" if name == "motion" else ""
            raise FileNotFoundError(f"{path} is missing{why}")
    return as_clip(files, folder.name, names, kind, rule, cache_dir)


def clips(folders: list[Path], source: Source, wanted: DataRequest) -> list[Clip]:
    names, rule = wanted.with_labels, source.rule
    if "truth" in names:
        masks = filter(Path.exists, (folder / "segment.npy" for folder in folders))
        rule = ground_truth.for_arrays(rule, map(data.open_array, masks))
    read_clip = partial(clip, names=names, kind=wanted.motion, cache_dir=source.cache, rule=rule)
    return workers.on_every_core(read_clip, folders, f"preparing {wanted.split}")


def built_in(source: Source, wanted: DataRequest) -> list[Clip]:
    version = f"_{cache.code_key(data.make_clip, data.paint)}" if source.data == "toy" else toy.VERSION
    folders = toy.write(source.data, wanted.split, source.cache / f"{source.data}{version}", wanted.limit)
    return clips(folders, source, wanted)


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    for name in {"train": ["train"], "val": ["val", "validation", "test"]}[wanted.split]:
        if (source.root / name).is_dir():
            source.part = f"the folder's {name} split"
            folders = [path for path in frames.listing(source.root / name) if path.is_dir()]
            return clips(folders[: wanted.limit], source, wanted)
    return []
