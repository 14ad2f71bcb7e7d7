"""The objects in a user's frames: their ids, boxes, slots and rows of x_tracks.csv."""

import math
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import find_objects

from data import InputError
from nanoslots.interface import Model
from nanoslots.media import frames, imaging
from nanoslots.prediction import inference

# One frame's "masks" (H, W) of ids, and any "tokens". For each of its K "ids", "slots" (K, D), "boxes" and "scores".
Maps = dict[str, np.ndarray]
COLUMNS = "frame time id x y area x0 y0 x1 y1 score".split()  # of x_tracks.csv


def boxes(masks: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each id's (x0, y0, x1, y1), so that masks[y0:y1, x0:x1] holds it. All 0 if it has no pixel."""
    rank = np.zeros(ids.max() + 1, np.int32)
    rank[ids] = np.arange(1, len(ids) + 1)  # find_objects passes over 0
    corners = np.zeros((len(ids), 4), np.int32)
    for k, span in enumerate(find_objects(rank[masks])):
        if span:
            rows, columns = span
            corners[k] = columns.start, rows.start, columns.stop, rows.stop
    return corners


def visible(maps: Maps, background: bool) -> list[tuple[int, list[int], float]]:
    """The id, box and score of each mask that has a pixel, but for the `background`."""
    rows = zip(maps["ids"].tolist(), maps["boxes"].tolist(), maps["scores"].tolist(), strict=True)
    return sorted(row for row in rows if row[1][2] and (row[0] or not background))


def track(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Maps]]:
    """Each RGB frame, with what is found in it at its own size."""
    for frame, out in inference.run_frames(model, frames):
        masks, ids = inference.id_map(out, frame.shape[:2]), inference.ids_of(out)
        soft = out["masks"].flatten(1).float()
        # How sure the model is of an object: the mean of its soft mask, weighted by itself.
        sureness = soft.square().sum(1) / (soft.sum(1) + 1e-8)

        maps = {"masks": masks, "ids": ids, "boxes": boxes(masks, ids), "scores": sureness.cpu().numpy()}
        maps["slots"] = out["slots"].float().cpu().numpy()
        if "tokens" in out:
            maps["tokens"] = imaging.resized(out["tokens"].byte().cpu().numpy(), frame.shape[:2])
        yield frame, maps


def rows_of(maps: Maps, frame: int, time: float) -> list[dict[str, Any]]:
    """One frame's rows of x_tracks.csv. x and y are the mean column and row of the object's pixels."""
    rows = []
    for i, (x0, y0, x1, y1), score in visible(maps, background=True):
        ys, xs = np.nonzero(maps["masks"][y0:y1, x0:x1] == i)
        centre = round(x0 + float(xs.mean()), 2), round(y0 + float(ys.mean()), 2)
        values = frame, round(time, 4), i, *centre, len(xs), x0, y0, x1, y1, round(score, 3)
        rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def by_id(clips: list[list[Maps]], name: str) -> np.ndarray:
    """Every frame's rows of this name, each at the place of its id: (clips, T, highest id + 1, ...). The rest is 0.

    With ever new ids most of it is 0. So its memory is a fresh mapping, which costs nothing until it is written to.
    """
    first, count = clips[0][0][name], 1 + max(int(maps["ids"].max()) for clip in clips for maps in clip)
    shape = len(clips), max(map(len, clips)), count, *first.shape[1:]
    memory = mmap.mmap(-1, max(math.prod(shape) * first.itemsize, 1), access=mmap.ACCESS_COPY)
    table = np.ndarray(shape, first.dtype, memory)
    for n, clip in enumerate(clips):
        for t, maps in enumerate(clip):
            table[n, t, maps["ids"]] = maps[name]
    return table


@dataclass(frozen=True)
class FrameRange:
    """Which frames of a clip to take."""

    stride: int = 1  # take every nth frame of a clip
    start: float = 0.0  # start at this time, in seconds; a folder of frames counts as 24 frames per second
    end: float | None = None  # stop at this time, in seconds

    def count(self, path: Path) -> int:
        """About how many frames are taken."""
        length, rate = frames.length(path), frames.frame_rate(path)
        last = length if self.end is None else min(length, self.end * rate)
        return math.ceil((last - self.start * rate) / self.stride)

    def frames(self, source: Path | np.ndarray, taken: list[tuple[int, float]]) -> Iterator[np.ndarray]:
        """The frames that are taken. The list `taken` gets the number and second of each in the whole clip."""
        part = FrameRange() if isinstance(source, Path) and frames.is_photo(source) else self
        for number, time, frame in frames.timed_frames(source):
            if part.end is not None and time >= part.end - 1e-6:
                break
            is_due = not taken or (number - taken[0][0]) % part.stride == 0
            if time >= part.start - 1e-6 and is_due:
                taken.append((number, time))
                yield frame
        if not taken:
            span = "" if part == FrameRange() else " from --start to --end"
            raise InputError(f"{source} has no frame{span}")
