"""Scores: pure functions from id maps to numbers between 0 and 1.

An id map is an integer tensor, array or list of any shape: a photo, or a whole clip. In `truth`,
0 is the background and 255 is void, a pixel that no score counts. All scores start from one
table, which says how many pixels each true object shares with each slot.

Whatever is passed in is one sample. A batch of images would be taken for one clip, in which object 1
of every image is the same object. Score a batch image by image:

    np.mean([fg_ari(p, t) for p, t in zip(pred, truth)])
"""

from typing import Any

import numpy as np
import torch
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

VOID = 255
Ids = Any  # a tensor, an array or a list

# ---- The table ---------------------------------------------------------------------------------


def array(ids: Ids) -> np.ndarray:
    return np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids).astype(np.int64)


def overlaps(pred: Ids, truth: Ids) -> np.ndarray:
    """table[i, j] counts the pixels of true id i that were given id j. Row 0 is the background."""
    pred, truth = array(pred).ravel(), array(truth).ravel()
    counted = truth != VOID
    pred, truth = pred[counted], truth[counted]
    rows, columns = truth.max(initial=0) + 1, pred.max(initial=0) + 1
    cells = truth * columns + pred  # each pixel's place in the table, read row by row
    counts = np.bincount(cells, minlength=rows * columns)
    # As floats: the pair counts of a long clip overflow integers when they are multiplied.
    return counts.reshape(rows, columns).astype(float)


def compact(ids: Ids) -> np.ndarray:
    """Ids as 1, 2, 3, ..., passing over 255, so that a table has no empty rows. 0 and void stay."""
    ids = array(ids)
    objects = np.setdiff1d(ids, [0, VOID])
    ranks = np.searchsorted(objects, ids) + 1
    ranks += ranks >= VOID
    return np.where((ids == 0) | (ids == VOID), ids, ranks)


def add(table: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The sum of two tables of any sizes. A clip's table is that of its frames, so it need not fit in memory."""
    total = np.zeros(np.maximum(table.shape, other.shape))
    for part in (table, other):
        total[: len(part), : part.shape[1]] += part
    return total


def iou(table: np.ndarray) -> np.ndarray:
    """Intersection over union of every row's mask with every column's."""
    unions = table.sum(1, keepdims=True) + table.sum(0) - table
    return table / np.maximum(unions, 1)


# ---- Scores of a table -------------------------------------------------------------------------


def adjusted_rand(table: np.ndarray) -> float:
    """Are two pixels in one slot just when they are in one row? 1 is perfect and 0 is chance."""

    def pairs(counts: np.ndarray) -> float:
        return float(np.sum(counts * (counts - 1) / 2))

    in_both, in_object, in_slot = pairs(table), pairs(table.sum(1)), pairs(table.sum(0))
    chance = in_object * in_slot / max(pairs(table.sum()), 1)
    best = (in_object + in_slot) / 2
    # 0/0 where there is nothing to get wrong: no object, or one object inside one slot.
    return 1.0 if in_both == best else (in_both - chance) / (best - chance)


def best_overlap(table: np.ndarray) -> float:
    """The mean over the objects of their best IoU with a slot. NaN with no object."""
    is_there = table[1:].any(1)
    best = iou(table)[1:].max(1)[is_there]
    return float(best.mean()) if len(best) else float("nan")


def detections(table: np.ndarray, background: bool) -> np.ndarray:
    """Three counts: the hits at an IoU over 0.5, the masks, and the objects. With `background`, id 0 is no mask."""
    first = int(background)
    hits = np.sum(iou(table)[1:, first:] > 0.5)  # at over a half, no mask or object can hit twice
    return np.array([hits, table[:, first:].any(0).sum(), table[1:].any(1).sum()])


def f1_of(table: np.ndarray, background: bool) -> float:
    hits, masks, objects = detections(table, background)
    return float(2 * hits / (masks + objects)) if objects else float("nan")


# ---- Scores of id maps -------------------------------------------------------------------------


def fg_ari(pred: Ids, truth: Ids) -> float:
    """Foreground adjusted Rand index: are two pixels in one slot just when they are in one object?

    The background is left out, so a mask that spills over it costs nothing. A clip counts as one
    sample: a slot that changes its object is punished. So does a batch; see the top of this file.
    """
    table = overlaps(compact(pred), compact(truth))
    return adjusted_rand(table[1:])


def fg_ari_per_frame(pred: Ids, truth: Ids) -> float:
    """The mean FG-ARI of those of a clip's frames that show an object. It cannot see slots that swap objects."""
    scores = [fg_ari(p, t) for p, t in zip(pred, truth, strict=True) if not np.isin(array(t), [0, VOID]).all()]
    return float(np.mean(scores)) if scores else float("nan")


def ari(pred: Ids, truth: Ids) -> float:
    """The same index over all pixels. The background is one more object, so to cut it up costs much."""
    return adjusted_rand(overlaps(compact(pred), compact(truth)))


def mbo(pred: Ids, truth: Ids) -> float:
    """Mean best overlap: each object's IoU with the slot that fits it best. NaN with no object."""
    return best_overlap(overlaps(compact(pred), compact(truth)))


def f1(pred: Ids, truth: Ids, background: bool = True) -> float:
    """F1 at an IoU of 0.5. Unlike the scores above, it is lowered by each slot that is no object."""
    return f1_of(overlaps(compact(pred), compact(truth)), background)


def purity(tokens: Ids, classes: Ids) -> float:
    """The share of pixels that belong to the commonest class of their token."""
    table = overlaps(tokens, classes)
    return float(table.max(0).sum() / table.sum())


def block_pattern(height: int, width: int, masks: int) -> np.ndarray:
    """Rectangles drawn without a look at the image (DINOSAUR, Appendix C.2): the score to beat."""
    columns = min(masks, 2 if masks < 9 else 3 if masks < 16 else 4)
    y, x = np.mgrid[:height, :width]
    column = x * columns // width
    blocks = masks // columns + (np.arange(columns) < masks % columns)  # in each column
    first = blocks.cumsum() - blocks  # the id of each column's top block
    row = y * blocks[column] // height
    return first[column] + row


# ---- DAVIS's scores, of one frame (Perazzi et al. 2016) ----------------------------------------


def outline(mask: np.ndarray) -> np.ndarray:
    """The (y, x) of the pixels that differ from their neighbour to the right, below, or between those."""
    padded = np.pad(mask, [(0, 1), (0, 1)], mode="edge")
    differs = (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])
    return np.argwhere(differs)


def j_and_f(preds: list[np.ndarray], truths: list[np.ndarray]) -> np.ndarray:
    """J and F of every true mask with every predicted one, (2, truths, preds). Two empty masks agree.

    J is the IoU. F is the F1 of the outlines, where a point counts as found if the other outline
    passes within 0.8% of the frame's diagonal.
    """
    scores = np.ones((2, len(truths), len(preds)))
    found, true = ([KDTree(outline(mask)) for mask in masks] for masks in (preds, truths))
    for i, k in np.ndindex(len(truths), len(preds)):
        if union := np.count_nonzero(truths[i] | preds[k]):
            scores[0, i, k] = np.count_nonzero(truths[i] & preds[k]) / union
        if true[i].n and found[k].n:
            reach = np.ceil(0.008 * np.hypot(*truths[i].shape)) + 1e-6
            precision = np.mean(true[i].query(found[k].data, distance_upper_bound=reach)[0] < reach)
            recall = np.mean(found[k].query(true[i].data, distance_upper_bound=reach)[0] < reach)
            scores[1, i, k] = 2 * precision * recall / max(precision + recall, 1e-9)
        elif true[i].n or found[k].n:
            scores[1, i, k] = 0
    return scores


# ---- DINOSAUR's other two tasks ----------------------------------------------------------------


def found_boxes(pred: Ids, boxes: np.ndarray) -> np.ndarray:
    """Which true boxes (x0, y0, x1, y1) have an IoU over 0.5 with some slot's box?

    CorLoc is the share of photos with any found; the detection rate is the mean share found.
    """
    spans = filter(None, find_objects(array(pred) + 1))
    own = np.array([[x.start, y.start, x.stop - 1, y.stop - 1] for y, x in spans])  # (K, 4)
    true = np.asarray(boxes, float)[:, None]  # (objects, 1, 4)

    def area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
        return (bottom_right - top_left).clip(0).prod(-1)

    shared = area(np.maximum(true, own)[..., :2], np.minimum(true, own)[..., 2:])  # (objects, K)
    union = area(true[..., :2], true[..., 2:]) + area(own[:, :2], own[:, 2:]) - shared
    return (shared > 0.5 * union).any(1)


def matched_miou(table: np.ndarray, background: bool) -> tuple[float, float]:
    """Mean IoU and pixel accuracy from a (classes, clusters) table, each class given one cluster.

    Spare clusters are errors; with `background`, they all count as class 0 instead.
    """
    first = int(background)
    classes, clusters = linear_sum_assignment(iou(table)[first:], maximize=True)
    occurs = table.sum(1) > 0
    keep = occurs[classes + first]  # a class that is nowhere in the truth must not use up a cluster
    named = np.full(table.shape[1], 0 if background else -1)
    named[clusters[keep]] = classes[keep] + first
    confusion = table @ (named[:, None] == np.arange(len(table)))  # (classes, classes)
    hits = confusion.diagonal()
    union = table.sum(1) + confusion.sum(0) - hits
    return float((hits[occurs] / union[occurs]).mean()), float(hits.sum() / table.sum())
