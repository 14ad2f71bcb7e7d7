"""The npy layout, in which a clip is a folder of arrays. The built-in clips and MOVi are converted to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from data import Clip, InputError
from nanoslots import cache, motion, workers
from nanoslots.datasets import ground_truth, rendered
from nanoslots.datasets.source import DataRequest, Source
from nanoslots.media import imaging
from nanoslots.media.read_masks import Rule

FROM_FLOW: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "auto": motion.plane_or_flow,
    "plane": data.off_plane_objects,
    "flow": motion.moving_objects,
    "parallax": motion.outlined_objects,
    "salient": motion.outlined_objects,
}
MOTION_FILES = data.MOTION_FILES | dict.fromkeys(FROM_FLOW, "forward_flow")
REMEMBERED: dict[str, np.ndarray] = {}  # what was last found in a Dataset's frames, which may well come again

# ---- From arrays to a clip ---------------------------------------------------------------------


@dataclass
class Found:
    """A clip's "flow" or "motion", found when a frame is asked for: in its true flow, or else in its frames.

    `video` and `flow` are arrays, or their files. `keep_found` replaces this by a file in the cache. But a
    user's Dataset may change at each reading, so there we work only on the frames in use.
    """

    name: str
    kind: str
    video: Any
    flow: Any

    def finder(self, t: int) -> partial:
        if self.flow is not None:
            return partial(FROM_FLOW[self.kind], data.as_array(self.flow)[t])
        video = data.as_array(self.video)
        before = video[t - 1] if t > 0 else None
        after = video[t + 1] if t + 1 < len(video) else None
        return partial(motion.estimated, self.name, self.kind, before, video[t], after)

    def all_frames(self) -> Iterator[np.ndarray]:
        length, *size = data.as_array(self.video if self.flow is None else self.flow).shape[:3]
        return (imaging.resized(self.finder(t)(), (size[0], size[1])) for t in range(length))

    def __getitem__(self, frames: list[int]) -> np.ndarray:
        size, rows = data.as_array(self.video).shape[1:3], []
        for find in map(self.finder, frames):
            key = cache.key(find.func.__name__, size, *find.args)
            if key not in REMEMBERED:
                REMEMBERED[key] = imaging.resized(find(), size)
            rows.append(REMEMBERED[key])
        while len(REMEMBERED) * rows[0].nbytes > 2e8:
            del REMEMBERED[next(iter(REMEMBERED))]  # the oldest
        return np.stack(rows)


def keep_found(clips: list[Clip], cache_dir: Path) -> list[Clip]:
    """Replace each `Found` by a file in the cache."""
    for name in "motion", "flow":
        waiting = [clip for clip in clips if isinstance(clip.files.get(name), Found)]
        jobs: list[cache.Job] = []
        for found in (clip.files[name] for clip in waiting):
            jobs.append(([found.video if found.flow is None else found.flow, found.kind], found.all_frames))
        paths = cache.checked_stacks(cache_dir, name, jobs)
        missing = [(path, job) for path, job in zip(paths, jobs, strict=True) if not path.exists()]
        in_memory = any(isinstance(clip.files["video"], np.ndarray) for clip in waiting)
        workers.on_every_core(fill, missing, f"finding the {name}", in_this_process=in_memory)
        for clip, path in zip(waiting, paths, strict=True):
            clip.files[name] = path
    return clips


def fill(missing: tuple[Path, cache.Job]) -> None:
    cache.filled(*missing)


def completed(clip: Clip, names: list[str], kind: str, rules: dict[str, Rule], cache_dir: Path | None) -> Clip:
    """A clip of checked arrays, with its masks read by the `rules`, and with the flow and motion masks that it lacks.

    Its "motion" is at first what this `kind` of motion masks starts from: a flow, or masks.
    """
    given = dict(clip.files)
    for name in given.keys() & rules.keys():
        place = given[name] if isinstance(given[name], Path) else f"the {name} of {clip.name}"
        clip.files[name] = ground_truth.array_ids(given[name], place, rules[name], cache_dir)
    if "truth" in given:
        clip.stored_ids = partial(ground_truth.frame_of, given["truth"])
    if "classes" in given and not all(np.isin(ids, range(256)).all() for ids in data.as_array(given["classes"])):
        raise InputError(f"the classes of {clip.name} must be integers from 0 to 255")

    if "motion" in names and kind in FROM_FLOW:
        clip.files["motion"] = Found("motion", kind, given["video"], given.get("motion"))
    if "flow" in names and "flow" not in given:
        clip.files["flow"] = Found("flow", kind, given["video"], None)
    if any(isinstance(x, Found) and x.flow is None for x in clip.files.values()):
        data.warn("some clips have no optical flow, so it is estimated from their frames; check it in motion.png")
    elif "motion" in names and kind == "salient":
        data.warn("these clips have optical flow, so --motion salient runs the method of --motion parallax")
    return clip


def rules_for(source: Source, wanted: DataRequest, arrays: Callable[[str], Iterator[Any]]) -> dict[str, Rule]:
    """How to read "truth", and "motion" if that is given as masks. `arrays` yields all that a name has."""
    rules = {"truth": source.rule} if "truth" in wanted.with_labels else {}
    if "motion" in wanted.names and wanted.motion not in FROM_FLOW:  # an estimate may be ragged, or all object
        rules["motion"] = Rule(source.rule.background or "0", source.rule.ignore, exact=True)
    for name, rule in rules.items():
        if not rule.ignore and data.are_black_and_white(arrays(name)):
            rules[name] = replace(rule, ignore="none")
    return rules


# ---- Folders of arrays -------------------------------------------------------------------------


def clips(folders: list[Path], source: Source, wanted: DataRequest) -> list[Clip]:
    names, known = wanted.with_labels, data.FILES | {"motion": MOTION_FILES.get(wanted.motion, "")}
    stems = {name: known[name] for name in names}
    # Flow can be estimated, and a clip to score may lack anything.
    optional = [name for name in names if stems[name] == "forward_flow" or "truth" in names]
    found = [data.npy_clip(folder, stems, optional) for folder in data.progress(folders, "checking clips")]
    rules = rules_for(source, wanted, lambda name: (clip.files[name] for clip in found if name in clip.files))
    for clip in data.progress(found, "reading masks"):
        completed(clip, names, wanted.motion, rules, source.cache)
    return keep_found(found, source.cache)


def built_in(source: Source, wanted: DataRequest) -> list[Clip]:
    return clips(rendered.cached(source.data, wanted.split, wanted.limit, source.cache), source, wanted)


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    folders = data.npy_folders(source.root, wanted.split)[: wanted.limit]
    if folders:
        source.part = f"the folder's {folders[0].parent.name} split"
    return clips(folders, source, wanted)
