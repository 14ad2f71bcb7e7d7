"""The objects in a user's frames: their ids, boxes, slots and rows of x_tracks.csv."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import find_objects

from nanoslots.errors import InputError
from nanoslots.interface import Model
from nanoslots.media import footage, imaging
from nanoslots.prediction import inference

# One frame's "masks" (H, W) of ids; by id, its "slots" (K, D), "boxes" (K, 4) and "scores" (K,); and any "tokens".
Maps = dict[str, np.ndarray]
COLUMNS = "frame time id x y area x0 y0 x1 y1 score".split()  # of x_tracks.csv


def boxes(ids: np.ndarray, slots: int) -> np.ndarray:
    """Each slot's (x0, y0, x1, y1), so that ids[y0:y1, x0:x1] holds it. All 0 if it has no pixel."""
    corners = np.zeros((slots, 4), np.int32)
    for slot, span in enumerate(find_objects(ids.astype(np.int32) + 1)):  # it passes over id 0
        if span:
            rows, columns = span
            corners[slot] = columns.start, rows.start, columns.stop, rows.stop
    return corners


def track(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Maps]]:
    """Each RGB frame, with what is found in it at its own size."""
    for frame, out in inference.run_frames(model, frames):
        ids = inference.id_map(out, frame.shape[:2]).numpy()
        numbers = out["ids"].numpy() if "ids" in out else np.arange(len(out["masks"]))
        soft = out["masks"].flatten(1).float()
        # How sure the model is of an object: the mean of its soft mask, weighted by itself.
        sureness = soft.square().sum(1) / (soft.sum(1) + 1e-8)

        maps = {"masks": ids, "boxes": boxes(ids, numbers.max() + 1)}
        for name, rows in {"slots": out["slots"], "scores": sureness}.items():
            maps[name] = by_id(numbers, rows.float().cpu().numpy())
        if "tokens" in out:
            maps["tokens"] = imaging.resized(out["tokens"].byte().cpu().numpy(), frame.shape[:2])
        yield frame, maps


def rows_of(maps: Maps, frame: int, time: float) -> list[dict[str, Any]]:
    """One frame's rows of x_tracks.csv. x and y are the mean column and row of the object's pixels."""
    rows = []
    for i in np.flatnonzero(maps["boxes"][1:, 2]) + 1:
        x0, y0, x1, y1 = maps["boxes"][i].tolist()
        ys, xs = np.nonzero(maps["masks"][y0:y1, x0:x1] == i)
        centre = round(x0 + float(xs.mean()), 2), round(y0 + float(ys.mean()), 2)
        values = frame, round(time, 4), int(i), *centre, len(xs), x0, y0, x1, y1, round(float(maps["scores"][i]), 3)
        rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def by_id(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The rows, each at the place of its id. Those of absent ids are 0."""
    spread = np.zeros((ids.max() + 1, *rows.shape[1:]), rows.dtype)
    spread[ids] = rows
    return spread


def stacked(arrays: list[np.ndarray]) -> np.ndarray:
    """Arrays as one, filled up with 0 to the largest: there are more ids as new objects come."""
    shape = np.max([x.shape for x in arrays], axis=0)
    return np.stack([np.pad(x, [(0, more) for more in shape - x.shape]) for x in arrays])


@dataclass(frozen=True)
class Part:
    """Which frames of a clip to take."""

    stride: int = 1  # take every nth frame of a clip
    start: float = 0.0  # from this second on; a folder of frames counts 24 to a second
    end: float | None = None  # and up to this second

    def frames(self, path: Path, taken: list[tuple[int, float]]) -> Iterator[np.ndarray]:
        """The frames that are taken. The list `taken` gets the number and second of each in the whole clip."""
        part = Part() if footage.is_photo(path) else self
        for number, time, frame in footage.timed_frames(path):
            if part.end is not None and time >= part.end - 1e-6:
                break
            is_due = not taken or (number - taken[0][0]) % part.stride == 0
            if time >= part.start - 1e-6 and is_due:
                taken.append((number, time))
                yield frame
        if not taken:
            raise InputError(f"{path} has no frame" if part == Part() else f"{path} has no frame from --start to --end")
