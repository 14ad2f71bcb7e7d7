"""DINOSAUR's other two tasks: localization and segmentation."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment

import metrics
from baselines import lost, tokencut
from data import Clip, InputError, progress
from metrics import VOID, percent
from nanoslots.datasets import coco_voc
from nanoslots.datasets.source import Source
from nanoslots.interface import Model
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.scoring import discovery
from nanoslots.scoring.samples import Report, crop_size, protocol


def found_boxes(pred: metrics.Ids, boxes: np.ndarray) -> np.ndarray:
    """Which true boxes (x0, y0, x1, y1) have an IoU of 0.5 or more with some slot's box? Id -1 proposes none.

    CorLoc is the share of photos with any found; the detection rate is the mean share found.
    """
    spans = filter(None, find_objects(metrics.array(pred) + 1))
    own = np.array([[x.start, y.start, x.stop, y.stop] for y, x in spans])  # (K, 4)
    true = np.asarray(boxes, float)[:, None]  # (objects, 1, 4)

    def area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
        return (bottom_right - top_left).clip(0).prod(-1)

    shared = area(np.maximum(true, own)[..., :2], np.minimum(true, own)[..., 2:])  # (objects, K)
    union = area(true[..., :2], true[..., 2:]) + area(own[:, :2], own[:, 2:]) - shared
    return (shared >= 0.5 * union).any(1)


def matched_miou(table: np.ndarray, background: bool) -> tuple[float, float]:
    """Mean IoU and pixel accuracy from a (classes, clusters) table, each class given one cluster.

    Spare clusters are errors; with `background`, they all count as class 0 instead.
    """
    first = int(background)
    classes, clusters = linear_sum_assignment(metrics.iou(table)[first:], maximize=True)
    occurs = table.sum(1) > 0
    keep = occurs[classes + first]  # a class that is nowhere in the truth must not use up a cluster
    named = np.full(table.shape[1], 0 if background else -1)
    named[clusters[keep]] = classes[keep] + first
    confusion = table @ (named[:, None] == np.arange(len(table)))  # (classes, classes)
    hits = confusion.diagonal()
    union = table.sum(1) + confusion.sum(0) - hits
    return float((hits[occurs] / union[occurs]).mean()), float(hits.sum() / table.sum())


def rivals(vit: Any, path: Path) -> dict[str, np.ndarray]:
    """The one object that LOST and TokenCut each find in a photo, as id 0 among -1."""
    photo = Clip({"video": path}).read("video")[0]
    keys, ids = lost.keys(vit, photo.to(vit.mean.device)), {}
    for name, find in {"lost": lost.find, "tokencut": tokencut.find}.items():
        pixels = find(keys).repeat(vit.patch, 0).repeat(vit.patch, 1)
        ids[name] = np.where(pixels[: photo.shape[1], : photo.shape[2]], 0, -1)
    return ids


def localization(model: Model, boxed: list[tuple[Path, np.ndarray]], source: Source, vit: Any = None) -> Report:
    """The whole photo is squashed to the model's size, and each slot proposes the box around its mask.

    With a `vit`, the `rivals` are scored beside it.
    """
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with_boxes = [pair for pair in boxed if len(pair[1])]
    if not with_boxes:
        raise InputError(f"found no photo with boxes in {source.root}")
    for path, boxes in progress(with_boxes, "scoring"):
        (out,) = inference.run_clip(model, Clip({"video": path}), crop=None)
        proposed: dict[str, Any] = {"model": metrics.to_ids(out["masks"], imaging.upright_size(path))}
        if vit is not None:
            proposed |= rivals(vit, path)
        for who, ids in proposed.items():
            found = found_boxes(ids, boxes)
            scores[who]["corloc"].append(float(found.any()))
            scores[who]["detection_rate"].append(float(found.mean()))
    facts = {"data": source.data, "samples": len(with_boxes), "sample": "whole photo", "mask_size": "original"}
    facts |= {"without_objects": f"{len(boxed) - len(with_boxes)}, left out", "left_out": source.left_out}
    own: Report = percent(scores.pop("model"))
    return own | {who: percent(found) for who, found in scores.items()} | {"protocol": protocol(model, **facts)}


@torch.no_grad()
def segmentation(model: Model, clips: list[Clip], source: Source, kind: str, vit: Any) -> Report:
    """DINOSAUR, Appendix C.3: describe each slot, cluster all slots, and give each class its best cluster."""
    stuff = source.data == "coco_stuff"
    labels = coco_voc.stuff_labels(kind) if stuff else np.arange(256)
    clusters = 27 if kind == "stuff27" else 172
    if source.data == "voc":
        clusters = 105
    crop, mask_size, seen = None, None, (224, 224)
    if kind != "objects":
        crop, mask_size, seen = (0.5, 0.5), crop_size(model), crop_size(model, 224)
    vectors, columns = [], []
    for clip in progress(clips, f"scoring {kind}"):
        (out,) = inference.run_clip(model, clip, crop)
        classes = clip.read("classes", mask_size)[0].numpy()
        if classes.max() > VOID:
            raise InputError(f"--task segmentation takes 254 classes at most, and {source.data} has more")
        truth = labels[classes]
        table = metrics.overlaps(metrics.to_ids(out["masks"], truth.shape), truth)  # (classes, slots)
        # A slot's vector is the sum of block 9's features under its mask, at unit length.
        x = vit(clip.read("video", seen, crop=crop).to(vit.mean.device), depth=9)[0]  # (h, w, E)
        masks = F.interpolate(out["masks"][None], x.shape[:2], mode="bilinear")[0]
        for k in np.flatnonzero(table.any(0)):  # a slot that won no pixel has nothing to describe
            vectors.append(F.normalize(torch.einsum("hw,hwf->f", masks[k], x), dim=0).cpu())
            columns.append(np.pad(table[:, k], (0, 256 - len(table))))
    members = F.one_hot(discovery.kmeans(torch.stack(vectors), clusters, restarts=20)).numpy()  # (all slots, clusters)
    table = np.stack(columns, 1) @ members  # (classes, clusters)
    if not table[int(kind == "objects") :].any():
        raise InputError(
            f"there is no score: the masks of --data {source.data} show no object, only background and ignored pixels"
        )
    miou, accuracy = matched_miou(table, background=kind == "objects")
    facts = {
        "data": source.data,
        "samples": len(clips),
        "left_out": source.left_out,
        "clusters": clusters,
        "classes_present": int(table.any(1).sum()),
        "sample": "centre crop" if crop else "whole photo",
        "mask_size": "{}x{}".format(*mask_size) if mask_size else "original",
    }
    return percent({"miou": [miou], "pixel_accuracy": [accuracy]}) | {"protocol": protocol(model, **facts)}
