"""Scores: pure functions from id maps to numbers between 0 and 1.

An id map is an integer tensor, array or list of any shape: a photo, or a whole clip. In `truth`,
0 is the background and 255 is void, a pixel that no score counts. All scores start from one
table, which says how many pixels each true object shares with each slot.
"""

from typing import Any

import numpy as np
import torch
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment

VOID = 255
Ids = Any  # a tensor, an array or a list


def array(ids: Ids) -> np.ndarray:
    return np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids).astype(np.int64)


def overlaps(pred: Ids, truth: Ids) -> np.ndarray:
    """table[i, j] counts the pixels of true id i that were given id j. Row 0 is the background."""
    pred, truth = array(pred).ravel(), array(truth).ravel()
    pred, truth = pred[truth != VOID], truth[truth != VOID]
    rows, columns = truth.max(initial=0) + 1, pred.max(initial=0) + 1
    # As floats: the pair counts of a long clip overflow integers when they are multiplied.
    return np.bincount(truth * columns + pred, minlength=rows * columns).reshape(rows, columns).astype(float)


def fg_ari(pred: Ids, truth: Ids) -> float:
    """Foreground adjusted Rand index: are two pixels in one slot just when they are in one object?

    1 is perfect and 0 is chance. The background is left out, so a mask that spills over it costs
    nothing. A clip counts as one sample: a slot that changes its object is punished.
    """
    table = overlaps(pred, truth)[1:]
    counts = table, table.sum(1), table.sum(0), table.sum()
    both, in_object, in_slot, pairs = (np.sum(n * (n - 1) / 2) for n in counts)
    chance = in_object * in_slot / max(pairs, 1)
    best = (in_object + in_slot) / 2
    # 0/0 where there is nothing to get wrong: no object, or one object inside one slot.
    return 1.0 if both == best else float((both - chance) / (best - chance))


def fg_ari_per_frame(pred: Ids, truth: Ids) -> float:
    """The mean FG-ARI of a clip's frames. It cannot see slots that swap objects."""
    return float(np.mean([fg_ari(p, t) for p, t in zip(pred, truth, strict=True)]))


def iou(table: np.ndarray) -> np.ndarray:
    """Intersection over union of every row's mask with every column's."""
    return table / np.maximum(table.sum(1, keepdims=True) + table.sum(0) - table, 1)


def mbo(pred: Ids, truth: Ids) -> float:
    """Mean best overlap: each object's IoU with the slot that fits it best. NaN with no object."""
    table = overlaps(pred, truth)
    best = iou(table).max(1)[1:][table[1:].any(1)]
    return float(best.mean()) if len(best) else float("nan")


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
    return (blocks.cumsum() - blocks)[column] + y * blocks[column] // height


def found_boxes(pred: Ids, boxes: np.ndarray) -> np.ndarray:
    """Which true boxes (x0, y0, x1, y1) have an IoU over 0.5 with some slot's box?

    CorLoc is the share of photos with any found; the detection rate is the mean share found.
    """
    spans = filter(None, find_objects(array(pred) + 1))
    own = np.array([[x.start, y.start, x.stop - 1, y.stop - 1] for y, x in spans])  # (K, 4)
    true = np.asarray(boxes, float)[:, None]  # (objects, 1, 4)
    shared = (np.minimum(true, own)[..., 2:] - np.maximum(true, own)[..., :2]).clip(0).prod(-1)
    areas = (true[..., 2:] - true[..., :2]).prod(-1) + (own[:, 2:] - own[:, :2]).prod(-1)
    return (shared > 0.5 * (areas - shared)).any(1)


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
