"""Scores: pure functions from id maps to numbers between 0 and 1.

An id map holds one id for each pixel of a photo or of a whole clip. It is an integer tensor, array or list of any
shape. In `truth`, 0 is the background and 255 is void, a pixel that no score counts. All scores start from one
table, which says how many pixels each true object shares with each slot.

Whatever is passed in is one sample. A batch of images would be taken for one clip, in which object 1
of every image is the same object. Score a batch image by image:

    np.mean([fg_ari(p, t) for p, t in zip(pred, truth)])

Each score misses some mistakes, so read several. IoU is the intersection of two masks, divided by their union.

    score    what it asks                                  what it misses
    fg_ari   Are the objects' pixels grouped correctly?    every mistake on the background
    ari      Are all pixels grouped correctly?             small objects, as most pairs of pixels are background
    mbo      How well does each object's best slot fit?    wasted slots, and a slot that is best for two objects
    f1       How many slots and objects have a match?      how good a match is, once its IoU is above 0.5

Training and evaluate.py compute their scores with these functions. A long clip does not fit in memory, so they
pass each (prediction, truth) pair of ids once, with its pixel count in `counts`. If you rewrite a score, weight
it by `counts`.
"""

from typing import Any

import numpy as np
import torch

VOID = 255
Ids = Any  # a tensor, an array or a list
TAKE_ARGMAX = "a score takes one id for each pixel, so take the argmax over the slots and over the objects"

# ---- The table ---------------------------------------------------------------------------------


def array(ids: Ids) -> np.ndarray:
    values = np.asarray(ids.detach().cpu() if isinstance(ids, torch.Tensor) else ids)
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise ValueError(f"these are soft masks, or not whole numbers; {TAKE_ARGMAX}")
    return values.astype(np.int64)


def overlaps(pred: Ids, truth: Ids, counts: Ids = None) -> np.ndarray:
    """table[i, j] counts the pixels of true id i that were given id j. Row 0 is the background.

    With `counts`, entry n of the id maps stands for counts[n] pixels.
    """
    pred, truth = array(pred).ravel(), array(truth).ravel()
    counted = truth != VOID
    pred, truth = pred[counted], truth[counted]
    rows, columns = truth.max(initial=0) + 1, pred.max(initial=0) + 1
    places = truth * columns + pred  # each pixel's place in the table, read row by row
    weights = None if counts is None else np.ravel(counts)[counted]
    table = np.bincount(places, weights, minlength=rows * columns)
    # Return floats. In a long clip, the product of two pair counts would overflow an integer.
    return table.reshape(rows, columns).astype(float)


def cells(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inverse of `overlaps`: the shortest `pred`, `truth` and `counts` that give this table."""
    truth, pred = np.nonzero(table)
    return pred, truth, table[truth, pred]


def skip_void_id(rank: Any) -> Any:
    """The id for the object with this rank. The id 255 is skipped, because it means void."""
    return rank + (rank >= VOID)


def compact(ids: Ids) -> np.ndarray:
    """Renumber the ids as 1, 2, 3, ..., so that the table has no empty rows. 0 and void do not change."""
    ids = array(ids)
    objects = np.setdiff1d(ids, [0, VOID])
    ranks = skip_void_id(np.searchsorted(objects, ids) + 1)
    return np.where((ids == 0) | (ids == VOID), ids, ranks)


def are_one_hot(pred: np.ndarray, truth: np.ndarray) -> bool:
    """Are these one-hot masks, with a channel for each id and exactly one channel set at each pixel?

    In `truth`, the background may have no channel.
    """
    if pred.size <= 16 or pred.ndim < 2 or pred.shape != truth.shape:  # tiny maps can look one-hot by chance
        return False
    axes = [axis for axis in range(pred.ndim) if (np.count_nonzero(pred, axis) == 1).all()]
    return any(np.count_nonzero(truth, axis).max() == 1 for axis in axes) and len(np.unique(pred)) == 2


def checked_table(pred: Ids, truth: Ids, counts: Ids = None) -> np.ndarray:
    """Check the input, then call `overlaps`. Soft or one-hot masks would otherwise get a meaningless score."""
    pred, truth = array(pred).squeeze(), array(truth).squeeze()
    is_flat = pred.size == truth.size and min(pred.ndim, truth.ndim) == 1
    if pred.shape != truth.shape and not is_flat:
        raise ValueError(f"pred is {pred.shape} and truth {truth.shape}; {TAKE_ARGMAX}")
    if are_one_hot(pred, truth):
        raise ValueError(f"these masks are one-hot; {TAKE_ARGMAX}")
    return overlaps(compact(pred), compact(truth), counts)


def iou(table: np.ndarray) -> np.ndarray:
    """Intersection over union of every row's mask with every column's."""
    unions = table.sum(1, keepdims=True) + table.sum(0) - table
    return table / np.maximum(unions, 1)


# ---- Scores of a table -------------------------------------------------------------------------


def adjusted_rand(table: np.ndarray) -> float:
    """The adjusted Rand index: how well do the slots group the pixels into objects? 1 is perfect and 0 is chance.

    Slots have no names, so we cannot ask whether a pixel has the right one. We can ask of each pair of
    pixels whether they are correctly together or apart. Take six pixels of two objects:

        truth   1 1 1 2 2 2                 slot a   slot b
        pred    a a b b b b      object 1      2        1
                                 object 2      0        3

    n pixels make n (n - 1) / 2 pairs, so there are 15. Of these,

        in_object = 3 + 3     = 6   lie within one object (the rows' sums are 3 and 3),
        in_slot   = 1 + 6     = 7   lie within one slot (the columns' are 2 and 4),
        in_both   = 1 + 0 + 3 = 4   lie within both (the cells are 2, 1 and 3).

    Is 4 good? Shuffle `pred`, and each of the 6 pairs is in one slot with a chance of 7 / 15, so luck
    alone gives 2.8. A perfect `pred` would make all three equal, so the aim is (6 + 7) / 2 = 6.5.
    The index says how far we got from luck towards that aim: (4 - 2.8) / (6.5 - 2.8) = 0.32.
    """

    def pairs(counts: np.ndarray) -> float:
        return float(np.sum(counts * (counts - 1) / 2))

    in_both, in_object, in_slot = pairs(table), pairs(table.sum(1)), pairs(table.sum(0))
    chance = in_object * in_slot / max(pairs(table.sum()), 1)
    best = (in_object + in_slot) / 2
    # The formula gives 0/0 if there is no object, or only one object that lies in one slot. That counts as perfect.
    return 1.0 if in_both == best else (in_both - chance) / (best - chance)


def detections(table: np.ndarray, background: bool) -> np.ndarray:
    """Count the hits, the predicted masks and the true objects. A hit is a mask and an object with an IoU above 0.5.

    With `background`, the predicted id 0 is the background, and does not count as a mask.
    """
    first = int(background)
    hits = np.sum(iou(table)[1:, first:] > 0.5)  # above 0.5, a mask or an object has at most one match
    return np.array([hits, table[:, first:].any(0).sum(), table[1:].any(1).sum()])


# ---- Scores of id maps -------------------------------------------------------------------------


def fg_ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Foreground adjusted Rand index: do two pixels share a slot exactly when they belong to the same object?

    The background is left out, so a mask that spills over it costs nothing. A clip counts as one
    sample, so the score drops if a slot switches to another object. A batch would also count as
    one sample; see the top of this file.
    """
    table = checked_table(pred, truth, counts)
    return adjusted_rand(table[1:])


def fg_ari_per_frame(pred: Ids, truth: Ids) -> float:
    """The mean FG-ARI over the frames that show an object. It does not notice if slots swap objects between frames."""
    scores = [fg_ari(p, t) for p, t in zip(pred, truth, strict=True) if not np.isin(array(t), [0, VOID]).all()]
    return float(np.mean(scores)) if scores else float("nan")


def ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """The same index over all pixels. The background counts as one object, so splitting it lowers the score a lot."""
    return adjusted_rand(checked_table(pred, truth, counts))


def mbo(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Mean best overlap: each object's IoU with the slot that fits it best. NaN if there is no object."""
    table = checked_table(pred, truth, counts)
    is_there = table[1:].any(1)
    best = iou(table)[1:].max(1)[is_there]
    return float(best.mean()) if len(best) else float("nan")


def f1(pred: Ids, truth: Ids, background: bool = True, counts: Ids = None) -> float:
    """F1 at an IoU of 0.5. Unlike the scores above, it is lowered by each slot that matches no object."""
    hits, masks, objects = detections(checked_table(pred, truth, counts), background)
    return float(2 * hits / (masks + objects)) if objects else float("nan")


def purity(tokens: Ids, classes: Ids, counts: Ids = None) -> float:
    """The share of pixels that belong to the most common class of their token."""
    table = checked_table(tokens, classes, counts)
    return float(table.max(0).sum() / table.sum())


def block_pattern(height: int, width: int, masks: int) -> np.ndarray:
    """A fixed pattern of rectangles that ignores the image (DINOSAUR, Appendix C.2). It is the baseline to beat."""
    columns = 2 + (masks >= 9) + (masks >= 16)
    columns = min(columns, masks)
    y, x = np.mgrid[:height, :width]
    column = x * columns // width
    blocks = masks // columns + (np.arange(columns) < masks % columns)  # the number of blocks in each column
    first = blocks.cumsum() - blocks  # the id of each column's top block
    row = y * blocks[column] // height
    return first[column] + row


if __name__ == "__main__":
    pred, truth = [0, 0, 1, 1, 1, 1], [1, 1, 1, 2, 2, 2]  # the six pixels of `adjusted_rand`
    print(f"FG-ARI {fg_ari(pred, truth):.2f}, mBO {mbo(pred, truth):.2f}")
