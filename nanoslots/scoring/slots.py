"""The slots of many clips as arrays, with the object that each one holds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

import data
import metrics
from nanoslots import own_model, prepare
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError, progress
from nanoslots.interface import Model
from nanoslots.prediction import inference
from nanoslots.prediction.objects import by_id, stacked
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


def held(pred: np.ndarray, truth: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's object and their IoU. No two slots get the same. The ground takes part, and so keeps its slot."""
    ious = metrics.iou(metrics.overlaps(pred, truth))  # (ids, slots)
    objects, fits = np.zeros(slots, int), np.zeros(slots, np.float32)
    for i, k in zip(*linear_sum_assignment(ious, maximize=True), strict=True):
        if i > 0 and ious[i, k] > 0:
            objects[k], fits[k] = i, ious[i, k]
    return objects, fits


def of_frame(out: inference.Frame, truth: np.ndarray | None, grid: Any) -> dict[str, np.ndarray]:
    K, D = out["slots"].shape
    if not D:
        raise InputError("the model must also return its 'slots', (B, T, K, D)")
    masks = F.interpolate(out["coarse"][None].float(), grid, mode="bilinear")[0].cpu().numpy()
    row = {"slots": out["slots"].float().cpu().numpy(), "masks": masks}
    row["in_use"] = np.isin(np.arange(K), masks.argmax(0))
    row["objects"], row["iou"] = np.full(K, -1), np.zeros(K, np.float32)
    if truth is not None:
        pred = inference.harden(out["masks"], (truth.shape[0], truth.shape[1])).numpy()
        row["objects"], row["iou"] = held(pred, truth, K)
        row["in_use"] |= row["objects"] > 0
    if "ids" in out:  # a model that follows objects gives only those that are there
        return {name: by_id(out["ids"].numpy(), x) for name, x in row.items()}
    return row


def collect(model: Model, source: Source, split: str) -> Slots:
    if split not in ("train", "val"):
        raise InputError(f"split must be train or val, not {split}")
    wanted = replace(prepare.wanted_by(model, source, "val"), split=split)
    if split == "train":  # these labels go to the caller, and not to the model
        wanted = replace(wanted, names=[*wanted.names, "truth"], limit=source.train_samples)
    clips = prepare.load(source, wanted)
    if not clips:
        raise InputError(f"--data {source.data} has no {split} samples here")

    found, grid = [], None
    with own_model.evaluating(model):
        for clip in progress(clips, "reading slots"):
            rows = []
            for t, out in zip(clip.frames, inference.run_clip(model, clip), strict=True):
                grid = grid or out["coarse"].shape[1:]  # all masks get the size of the first
                truth = None
                if "truth" in clip.files:
                    size = samples.crop_size(model) if clip.is_photo else None
                    truth = data.read(clip, "truth", size, [t])[0].numpy()
                rows.append(of_frame(out, truth, grid))
            found.append({name: stacked([row[name] for row in rows]) for name in rows[0]})
    arrays = {name: stacked([one[name] for one in found]) for name in found[0]}
    return Slots(**arrays, lengths=np.array([len(clip.frames) for clip in clips]))
