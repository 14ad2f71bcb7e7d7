"""The slots of many clips as arrays, with the object that each one holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from scipy import ndimage

import data
import metrics
from data import Clip, InputError
from nanoslots import prepare
from nanoslots.datasets.source import Source
from nanoslots.interface import Model, evaluating
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.prediction.objects import Maps, by_id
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
    table = metrics.overlaps(metrics.to_ids(out["masks"], (truth.shape[0], truth.shape[1])), truth)  # (ids, slots)
    areas, ious = table.sum(1), metrics.iou(table)
    return {int(i): (int(ious[i].argmax()), ious[i].max()) for i in np.argsort(-areas) if areas[i]}


def of_clip(model: Model, clip: Clip) -> Iterator[inference.Frame]:
    for out in inference.run_clip(model, clip):
        if not out["slots"].shape[1]:
            raise InputError("the model must also return its 'slots', (B, T, K, D)")
        yield out


def as_stored(ids: np.ndarray, clip: Clip, t: int) -> np.ndarray:
    """Labels are numbered anew as they are read. These are the numbers that they came with."""
    if clip.stored_ids is None or not ids.any():
        return ids
    truth = clip.read("truth", None, [t])[0].numpy()
    stored = imaging.resized(np.atleast_3d(clip.stored_ids(t))[..., 0].astype(np.int32), truth.shape)
    numbers = ndimage.maximum(stored, truth, ids)  # a soft edge has lower values
    numbers[numbers == 0] = stored[truth == 0].max(initial=0)  # 0 is no object, so such a one gets the background's
    return np.where(ids > 0, numbers, 0).astype(int)


def held(out: inference.Frame, clip: Clip, t: int, crop: data.Size) -> tuple[np.ndarray, np.ndarray]:
    """The true id of each slot's object, and their IoU."""
    objects, ious = np.zeros(len(out["slots"]), int), np.zeros(len(out["slots"]), np.float32)
    best = {}
    if "truth" in clip.files:
        best = best_slots(out, clip.read("truth", crop if clip.is_photo else None, [t])[0].numpy())
    if not best:  # this frame has no labels
        return objects - 1, ious
    for i, (slot, iou) in best.items():
        if iou > ious[slot]:  # of two that have one slot, it holds the one that fits better
            objects[slot], ious[slot] = i, iou
    ious[objects == 0] = 0
    return as_stored(objects, clip, t), ious


def collect(model: Model, source: Source, split: str) -> Slots:
    if split not in ("train", "val"):
        raise InputError(f"split must be train or val, not {split}")
    wanted = replace(prepare.wanted_by(model, source, "val"), split=split)
    if split == "train":  # these labels go to the caller, and not to the model
        wanted = replace(wanted, names=[*wanted.names, "truth"], limit=source.train_samples)
    clips = prepare.load(source, wanted)
    if not clips:
        raise InputError(f"--data {source.data} has no {split} samples here")

    found: list[list[Maps]] = [[] for _ in clips]
    grid = None  # all masks get the size of the first
    with evaluating(model):
        for clip, rows in zip(data.progress(clips, "reading slots"), found, strict=True):
            for t, out in zip(clip.frames, of_clip(model, clip), strict=True):
                grid = grid or out["coarse"].shape[1:]
                masks = F.interpolate(out["coarse"][None].float(), grid, mode="bilinear")[0].cpu().numpy()
                objects, ious = held(out, clip, t, samples.crop_size(model))
                in_use = np.isin(range(len(masks)), masks.argmax(0)) | (ious > 0)
                row = {"ids": inference.ids_of(out), "slots": out["slots"].float().cpu().numpy(), "masks": masks}
                rows.append(row | {"in_use": in_use, "objects": objects, "iou": ious})
    arrays = {name: by_id(found, name) for name in ("slots", "masks", "in_use", "objects", "iou")}
    return Slots(**arrays, lengths=np.array([len(rows) for rows in found]))
