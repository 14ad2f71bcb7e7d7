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

Training and evaluate.py report what these very functions return. A long clip does not fit in memory, so
they pass each kind of pixel once, with its number in `counts`. If you rewrite a score, heed those.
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


def skip_void_id(rank: Any) -> Any:
    """The id of the object that comes at this place: 255 is passed over."""
    return rank + (rank >= VOID)


def compact(ids: Ids) -> np.ndarray:
    """Ids as 1, 2, 3, ..., so that a table has no empty rows. 0 and void stay."""
    ids = array(ids)
    objects = np.setdiff1d(ids, [0, VOID])
    ranks = skip_void_id(np.searchsorted(objects, ids) + 1)
    return np.where((ids == 0) | (ids == VOID), ids, ranks)


def are_one_hot(pred: np.ndarray, truth: np.ndarray) -> bool:
    """Is there a plane for each id, with one set at each pixel? In `truth`, the background may have no plane."""
    if pred.size <= 16 or pred.ndim < 2 or pred.shape != truth.shape:  # a few pixels can look so by chance
        return False
    axes = [axis for axis in range(pred.ndim) if (np.count_nonzero(pred, axis) == 1).all()]
    return any(np.count_nonzero(truth, axis).max() == 1 for axis in axes) and len(np.unique(pred)) == 2


def checked_table(pred: Ids, truth: Ids, counts: Ids = None) -> np.ndarray:
    """`overlaps`, for id maps that come from anywhere. Masks in another form would get a score that means nothing."""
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


def detections(table: np.ndarray, background: bool) -> np.ndarray:
    """Three counts: the hits at an IoU over 0.5, the masks, and the objects. With `background`, id 0 is no mask."""
    first = int(background)
    hits = np.sum(iou(table)[1:, first:] > 0.5)  # at over a half, no mask or object can hit twice
    return np.array([hits, table[:, first:].any(0).sum(), table[1:].any(1).sum()])


# ---- Scores of id maps -------------------------------------------------------------------------


def fg_ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Foreground adjusted Rand index: are two pixels in one slot just when they are in one object?

    The background is left out, so a mask that spills over it costs nothing. A clip counts as one
    sample: a slot that changes its object is punished. So does a batch; see the top of this file.
    """
    table = checked_table(pred, truth, counts)
    return adjusted_rand(table[1:])


def fg_ari_per_frame(pred: Ids, truth: Ids) -> float:
    """The mean FG-ARI of those of a clip's frames that show an object. It cannot see slots that swap objects."""
    scores = [fg_ari(p, t) for p, t in zip(pred, truth, strict=True) if not np.isin(array(t), [0, VOID]).all()]
    return float(np.mean(scores)) if scores else float("nan")


def ari(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """The same index over all pixels. The background is one more object, so to cut it up costs much."""
    return adjusted_rand(checked_table(pred, truth, counts))


def mbo(pred: Ids, truth: Ids, counts: Ids = None) -> float:
    """Mean best overlap: each object's IoU with the slot that fits it best. NaN with no object."""
    table = checked_table(pred, truth, counts)
    is_there = table[1:].any(1)
    best = iou(table)[1:].max(1)[is_there]
    return float(best.mean()) if len(best) else float("nan")


def f1(pred: Ids, truth: Ids, background: bool = True, counts: Ids = None) -> float:
    """F1 at an IoU of 0.5. Unlike the scores above, it is lowered by each slot that is no object."""
    hits, masks, objects = detections(checked_table(pred, truth, counts), background)
    return float(2 * hits / (masks + objects)) if objects else float("nan")


def purity(tokens: Ids, classes: Ids, counts: Ids = None) -> float:
    """The share of pixels that belong to the commonest class of their token."""
    table = checked_table(tokens, classes, counts)
    return float(table.max(0).sum() / table.sum())


def block_pattern(height: int, width: int, masks: int) -> np.ndarray:
    """Rectangles drawn without a look at the image (DINOSAUR, Appendix C.2): the score to beat."""
    columns = 2 + (masks >= 9) + (masks >= 16)
    columns = min(columns, masks)
    y, x = np.mgrid[:height, :width]
    column = x * columns // width
    blocks = masks // columns + (np.arange(columns) < masks % columns)  # in each column
    first = blocks.cumsum() - blocks  # the id of each column's top block
    row = y * blocks[column] // height
    return first[column] + row


if __name__ == "__main__":
    pred, truth = [0, 0, 1, 1, 1, 1], [1, 1, 1, 2, 2, 2]  # the six pixels of `adjusted_rand`
    print(f"FG-ARI {fg_ari(pred, truth):.2f}, mBO {mbo(pred, truth):.2f}")
