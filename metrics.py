"""Scores: pure functions from id maps to numbers between 0 and 1.

An id map is an integer tensor, array or list of any shape: a photo, or a whole clip. In `truth`,
0 is the background and 255 is void, a pixel that no score counts. All scores start from one
table, which says how many pixels each true object shares with each slot.

Whatever is passed in is one sample. A batch of images would be taken for one clip, in which object 1
of every image is the same object. Score a batch image by image:

    np.mean([fg_ari(p, t) for p, t in zip(pred, truth)])

No score sees everything, so read several:

    score    asks                                              misses
    fg_ari   are two object pixels together when they should   all that happens on the background
    ari      the same of all pixels                            small objects, as the ground has most pairs
    mbo      how well does each object's best slot fit it      wasted slots, and one slot that is best twice
    f1       how many slots are objects, and objects found     how good a fit is, once its IoU is over a half

Training and evaluate.py report what these very functions return, through `Tally`. A long clip does not fit
in memory, so `Tally` passes each kind of pixel once, with its number in `counts`. If you rewrite a score, heed those.
"""

from collections import defaultdict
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


def overlaps(pred: Ids, truth: Ids, counts: Ids = None) -> np.ndarray:
    """table[i, j] counts the pixels of true id i that were given id j. Row 0 is the background.

    With `counts`, each entry of the id maps stands for so many pixels.
    """
    pred, truth = array(pred).ravel(), array(truth).ravel()
    counted = truth != VOID
    pred, truth = pred[counted], truth[counted]
    rows, columns = truth.max(initial=0) + 1, pred.max(initial=0) + 1
    places = truth * columns + pred  # each pixel's place in the table, read row by row
    weights = None if counts is None else np.ravel(counts)[counted]
    table = np.bincount(places, weights, minlength=rows * columns)
    # As floats: the pair counts of a long clip overflow integers when they are multiplied.
    return table.reshape(rows, columns).astype(float)


def cells(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The way back: the shortest `pred`, `truth` and `counts` that have this table."""
    truth, pred = np.nonzero(table)
    return pred, truth, table[truth, pred]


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
    """Are two pixels in one slot just when they are in one row? 1 is perfect and 0 is chance.

    Slots have no names, so we cannot ask whether a pixel has the right one. We can ask of each pair of
    pixels whether it is rightly together. Take six pixels of two objects:

        truth   1 1 1 2 2 2                 slot a   slot b
        pred    a a b b b b      object 1      2        1
                                 object 2      0        3

    n pixels make n (n - 1) / 2 pairs, so there are 15. Of these,

        in_object = 3 + 3     = 6   lie within one object (the rows' sums are 3 and 3),
        in_slot   = 1 + 6     = 7   lie within one slot (the columns' are 2 and 4),
        in_both   = 1 + 0 + 3 = 4   lie within both (the cells are 2, 1 and 3).

    Is 4 good? Shuffle `pred`, and each of the 6 pairs is in one slot with a chance of 7 / 15, so luck
    alone gives 2.8. A perfect `pred` would make all three equal, so the aim is (6 + 7) / 2 = 6.5.
    The index is the share of the way from luck to that aim: (4 - 2.8) / (6.5 - 2.8) = 0.32.
    """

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


def fg_ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Foreground adjusted Rand index: are two pixels in one slot just when they are in one object?

    The background is left out, so a mask that spills over it costs nothing. A clip counts as one
    sample: a slot that changes its object is punished. So does a batch; see the top of this file.
    """
    table = overlaps(compact(pred), compact(truth), counts)
    return adjusted_rand(table[1:])


def fg_ari_per_frame(pred: Ids, truth: Ids) -> float:
    """The mean FG-ARI of those of a clip's frames that show an object. It cannot see slots that swap objects."""
    scores = [fg_ari(p, t) for p, t in zip(pred, truth, strict=True) if not np.isin(array(t), [0, VOID]).all()]
    return float(np.mean(scores)) if scores else float("nan")


def ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """The same index over all pixels. The background is one more object, so to cut it up costs much."""
    return adjusted_rand(overlaps(compact(pred), compact(truth), counts))


def mbo(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Mean best overlap: each object's IoU with the slot that fits it best. NaN with no object."""
    return best_overlap(overlaps(compact(pred), compact(truth), counts))


def f1(pred: Ids, truth: Ids, background: bool = True, counts: Ids = None) -> float:
    """F1 at an IoU of 0.5. Unlike the scores above, it is lowered by each slot that is no object."""
    return f1_of(overlaps(compact(pred), compact(truth), counts), background)


def purity(tokens: Ids, classes: Ids, counts: Ids = None) -> float:
    """The share of pixels that belong to the commonest class of their token."""
    table = overlaps(tokens, classes, counts)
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


# ---- What the slots draw ------------------------------------------------------------------------
# Good masks do not show that a slot holds its object. These two scores do.


def drawing_errors(drawn: np.ndarray, frame: np.ndarray) -> tuple[float, float]:
    """The squared error of a drawing (3, H, W), and that of the frame's mean colour: the error to beat."""
    flat = frame.mean((1, 2), keepdims=True)
    return float(np.square(drawn - frame).mean()), float(np.square(flat - frame).mean())


def removal(drawn: np.ndarray, without: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """How much a drawing (3, H, W) changes inside an object (H, W), and outside it, `without` that object's slot."""
    change = abs(drawn - without).mean(0)
    return float(change[inside].mean()), float(change[~inside].mean())


# ---- A clip, frame by frame --------------------------------------------------------------------


class Tally:
    """One method on one sample. Frames are added as they come, so a clip of any length takes the same memory."""

    def __init__(self, background: bool, outlines: int) -> None:
        self.background = background  # id 0 is the method's background
        self.outlines = outlines  # with this many objects to find, J and F are taken too
        self.tables = {"truth": np.zeros((1, 1)), "classes": np.zeros((1, 1))}
        self.frame_scores: dict[str, list[float]] = defaultdict(list)
        self.pairs = np.zeros((2, outlines, 0))  # the sums of J and F of each object with each slot
        self.absent = np.zeros(outlines)  # frames without each object, where an empty slot is right
        self.frames = 0

    def add(self, pred: np.ndarray, labels: dict[str, np.ndarray]) -> None:
        for name, truth in labels.items():
            table = overlaps(pred, truth)
            self.tables[name] = add(self.tables[name], table)
            if name == "truth" and table[1:].any():
                self.frame_scores["fg_ari_per_frame"].append(fg_ari(*cells(table)))
            if name == "truth" and table.any() and self.outlines:
                self.add_outlines(pred, truth)

    def add_outlines(self, pred: np.ndarray, truth: np.ndarray) -> None:
        known, first = truth != VOID, int(self.background)
        objects = [truth == i + (i >= VOID) for i in range(1, self.outlines + 1)]
        for _ in range(first + self.pairs.shape[2], max(int(pred.max()) + 1, first + self.outlines)):
            so_far = np.stack([self.absent] * 2)[..., None]  # a new slot has been empty until now
            self.pairs = np.concatenate([self.pairs, so_far], 2)
        slots = [(pred == first + k) & known for k in range(self.pairs.shape[2])]
        self.pairs += j_and_f(slots, objects)
        self.absent += [not mask.any() for mask in objects]
        self.frames += 1
        if self.background:
            j, f = j_and_f([(pred > 0) & known], [(truth > 0) & known]).ravel()
            self.frame_scores["foreground_j"].append(j)
            self.frame_scores["foreground_f"].append(f)

    def scores(self) -> dict[str, list[float]]:
        """Each has one value, but J and F have one for each object. A sample without objects has none."""
        pred, truth, counts = cells(self.tables["truth"])
        found = {}
        if truth.any():
            found["fg_ari"] = [fg_ari(pred, truth, counts)]
            found["mbo"] = [mbo(pred, truth, counts)]
            found["ari"] = [ari(pred, truth, counts)]
            found["f1"] = [f1(pred, truth, self.background, counts)]
            found |= {name: [float(np.mean(values))] for name, values in self.frame_scores.items()}
            if self.outlines:  # DAVIS's unsupervised task: each object gets a slot of its own
                objects, slots = linear_sum_assignment(self.pairs.mean(0), maximize=True)
                found["j"], found["f"] = (self.pairs[:, objects, slots] / self.frames).tolist()
        return found | {"mbo_class": [mbo(*cells(self.tables["classes"]))]}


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
