"""The slots of many clips as arrays, with the object that each one holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.nn.functional as F

import data
import metrics
from data import Clip
from nanoslots import cli, prepare
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError
from nanoslots.interface import Model, evaluating
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.prediction.objects import by_id
from nanoslots.scoring import samples


@dataclass
class Slots:
    """N clips of T frames, with K slots. A clip that is shorter than T is filled up with 0."""

    slots: np.ndarray  # (N, T, K, D)
    masks: np.ndarray  # (N, T, K, h, w), soft, as `draw` takes them
    in_use: np.ndarray  # (N, T, K): does the slot win any position?
    objects: np.ndarray  # (N, T, K): the true id of its object; 0 if it holds none; -1 without labels
    iou: np.ndarray  # (N, T, K): how well its mask fits that object, 0 to 1
    lengths: np.ndarray  # (N,): each clip's frames


def best_slots(out: inference.Frame, truth: np.ndarray) -> dict[int, tuple[int, float]]:
    """For each id in a frame's truth, the background too: the slot that fits it best, and their IoU. Largest first."""
    table = metrics.overlaps(inference.to_ids(out["masks"], (truth.shape[0], truth.shape[1])), truth)  # (ids, slots)
    areas, ious = table.sum(1), metrics.iou(table)
    return {int(i): (int(ious[i].argmax()), ious[i].max()) for i in np.argsort(-areas) if areas[i]}


def of_clip(model: Model, clip: Clip) -> Iterator[inference.Frame]:
    for out in inference.run_clip(model, clip):
        if not out["slots"].shape[1]:
            raise InputError("the model must also return its 'slots', (B, T, K, D)")
        yield out


def as_stored(ids: np.ndarray, clip: Clip, t: int) -> np.ndarray:
    """Labels are numbered anew as they are read. These are the numbers that they came with."""
    if clip.stored_ids is None:
        return ids
    truth = data.read(clip, "truth", None, [t])[0].numpy()
    stored = np.zeros(truth.max() + 1, int)
    stored[truth] = imaging.resized(np.atleast_3d(clip.stored_ids(t))[..., 0].astype(np.int32), truth.shape)
    return np.where(ids > 0, stored[ids], 0)


def of_frame(out: inference.Frame, clip: Clip, t: int, grid: Any, crop: data.Size) -> dict[str, np.ndarray]:
    K = len(out["slots"])
    masks = F.interpolate(out["coarse"][None].float(), grid, mode="bilinear")[0].cpu().numpy()
    in_use, objects, ious = np.isin(np.arange(K), masks.argmax(0)), np.full(K, -1), np.zeros(K, np.float32)
    if "truth" in clip.files:
        objects[:] = 0
        truth = data.read(clip, "truth", crop if clip.is_photo else None, [t])[0].numpy()
        for i, (slot, iou) in best_slots(out, truth).items():
            if iou > ious[slot]:  # of two that have one slot, it holds the one that fits better
                objects[slot], ious[slot] = i, iou
        in_use, ious, objects = in_use | (objects > 0), ious * (objects > 0), as_stored(objects, clip, t)
    row = {"slots": out["slots"].float().cpu().numpy(), "masks": masks, "in_use": in_use, "objects": objects}
    return row | {"iou": ious, "ids": inference.ids_of(out)}


def collect(model: Model, source: Source, split: str) -> Slots:
    if split not in ("train", "val"):
        raise InputError(f"split must be train or val, not {split}")
    wanted = replace(prepare.wanted_by(model, source, "val"), split=split)
    if split == "train":  # these labels go to the caller, and not to the model
        wanted = replace(wanted, names=[*wanted.names, "truth"], limit=source.train_samples)
    clips = prepare.load(source, wanted)
    if not clips:
        raise InputError(f"--data {source.data} has no {split} samples here")

    found: list[list[dict[str, np.ndarray]]] = []
    with evaluating(model):
        for clip in cli.progress(clips, "reading slots"):
            found.append([])
            for t, out in zip(clip.frames, of_clip(model, clip), strict=True):
                grid = found[0][0]["masks"].shape[1:] if found[0] else out["coarse"].shape[1:]  # that of the first
                found[-1].append(of_frame(out, clip, t, grid, samples.crop_size(model)))
    arrays = {name: by_id(found, name) for name in ("slots", "masks", "in_use", "objects", "iou")}
    return Slots(**arrays, lengths=np.array([len(rows) for rows in found]))
