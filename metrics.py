"""Scores: functions from id maps to numbers between 0 and 1. The end of the file scores a model, and draws its masks.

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

import colorsys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

if TYPE_CHECKING:  # only for the type hints, so that you can copy this file alone
    from data import Clip, Size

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


# ---- Scoring a model ---------------------------------------------------------------------------

Frame = dict[str, Tensor]  # a model's output for one frame: "masks" (K, h, w), "slots" (K, D), and perhaps more


def evaluate(model: Any, clips: list["Clip"]) -> tuple[dict[str, Any], np.ndarray]:
    """The scores of the model and of the block pattern, and a picture. Look at it before you trust the scores."""
    c = model.config
    rows: list[np.ndarray] = []

    def compare(clip: "Clip") -> Iterator[tuple[dict[str, Ids], Ids]]:
        """Yield each frame's id maps and truth. We also draw the first clips here, so the model runs only once."""
        samples = ({"video": clip.read("video", (c.height, c.width), [t])} for t in clip.frames)
        for t, out in zip(clip.frames, run_model(model, samples), strict=True):
            if len(rows) < 4 and t == clip.frames[len(clip.frames) // 2]:
                rows.append(titled(panels(model, clip, t, out, to_ids(out["masks"], panel_size(model)))))
            if "truth" in clip.files:
                truth = clip.read("truth", None, [t])[0].numpy()
                blocks = block_pattern(truth.shape[0], truth.shape[1], c.slots)
                yield {"model": to_ids(out["masks"], truth.shape), "block_pattern": blocks}, truth

    scores = score_clips(map(compare, clips))
    if not scores["model"]:
        return {"note": "there is no score, as this data has no masks of objects"}, stack(rows)
    count = len(scores["model"]["mbo"])
    protocol = {"samples": count, "split": "validation", "without_objects": f"{len(clips) - count}, left out"}
    protocol["sample"] = "whole clip" if any(len(clip.frames) > 1 for clip in clips) else "frame"
    baseline = percent(scores["block_pattern"])
    return percent(scores["model"]) | {"block_pattern": baseline, "protocol": protocol}, stack(rows)


@torch.no_grad()
def run_model(model: Any, samples: Iterable[dict[str, Tensor]], at_once: int | None = 6) -> Iterator[Frame]:
    """The model's output for each frame of a clip. It gets a few frames at once, so a long clip fits in memory."""
    device, samples = next(model.parameters()).device, iter(samples)
    state = None  # what a video model remembers of the earlier frames
    while some := list(islice(samples, at_once)):
        batch = {name: torch.cat([sample[name] for sample in some])[None].to(device) for name in some[0]}
        out = model(batch, state) if model.temporal else model(batch)
        state = out.get("state")
        names = out.keys() & {"masks", "slots", "tokens", "reconstruction", "features"}
        for t in range(len(some)):
            yield {name: out[name][0, t] for name in names}


def to_ids(masks: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Each pixel's slot. The soft masks (K, h, w) are enlarged first, for outlines that are finer than their grid."""
    wide = F.interpolate(masks[None], (masks.shape[1], size[1]), mode="bilinear")  # (1, K, h, W)
    strips = []
    for strip in wide.split(512, dim=3):  # all masks at the size of a phone's photo would take gigabytes
        strip = strip.contiguous(memory_format=torch.channels_last)  # for speed
        enlarged = F.interpolate(strip, (size[0], strip.shape[3]), mode="bilinear")[0]
        strips.append(enlarged.max(dim=0).indices.to(torch.uint8 if len(masks) <= 256 else torch.int32))
    return torch.cat(strips, dim=1).cpu().numpy()


def add_tables(table: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The sum of two tables of any sizes."""
    total = np.zeros(np.maximum(table.shape, other.shape))
    for part in (table, other):
        total[: len(part), : part.shape[1]] += part
    return total


class Tally:
    """One method's scores on one sample. A clip's table is the sum of its frames' tables, so no frame is kept."""

    def __init__(self) -> None:
        self.table = np.zeros((1, 1))

    def add(self, pred: Ids, truth: Ids) -> np.ndarray:
        table = overlaps(pred, truth)
        self.table = add_tables(self.table, table)
        return table

    def scores(self) -> dict[str, list[float]]:
        """A score that you add here is reported under its name. A sample without objects has no score."""
        pred, truth, counts = cells(self.table)
        if not truth.any():
            return {}
        return {"fg_ari": [fg_ari(pred, truth, counts)], "mbo": [mbo(pred, truth, counts)]}


def score_clips(clips: Iterable[Iterable[Any]], make_tally: Callable[[str], Any] = lambda method: Tally()) -> Any:
    """Returns scores[method][name]: a list with the score of each clip.

    For each of its frames, a clip yields two things: the id maps by the methods that made them, and the truth.
    """
    scores: Any = defaultdict(lambda: defaultdict(list))
    for frames in clips:
        tallies: dict[str, Tally] = {}
        for predictions, truth in frames:
            for method, pred in predictions.items():
                if method not in tallies:
                    tallies[method] = make_tally(method)
                tallies[method].add(pred, truth)
        for method, tally in tallies.items():
            for name, values in tally.scores().items():
                scores[method][name] += values
    return scores


def percent(scores: dict[str, list[float]]) -> dict[str, Any]:
    """Each score's mean over the samples that have one."""
    return {name: round(100 * float(np.nanmean(x)), 2) for name, x in scores.items() if not np.isnan(x).all()}


# ---- Drawing masks -----------------------------------------------------------------------------
# A picture is an array of bytes (H, W, 3).

# Steps of the golden ratio around the colour wheel give near ids very different colours.
COLOURS = [colorsys.hsv_to_rgb(i * 0.618 % 1, 0.9 - i // 3 % 2 * 0.35, 255 - i % 3 * 40) for i in range(256)]
PALETTE = np.array(COLOURS, np.uint8)


def panel_size(model: Any) -> "Size":
    return 160, 160 * model.config.width // model.config.height


@torch.no_grad()
def panels(model: Any, clip: "Clip", t: int, out: Frame, ids: np.ndarray) -> dict[str, np.ndarray]:
    """The pictures of frame t, by their titles. They get the size of `ids`, the model's id map."""
    size = ids.shape[0], ids.shape[1]
    rgb = pixels(clip.read("video", size, [t])[0])
    row = {"input": rgb}
    if "truth" in clip.files:
        row["truth"] = overlay(rgb, clip.read("truth", size, [t])[0].numpy(), background=True)
    row["the slots' masks"] = overlay(rgb, ids, getattr(model.config, "background", False))
    if hasattr(model, "draw"):
        drawing = model.draw(out["slots"][None], out["masks"][None])
        row["what the slots draw"] = pixels(F.interpolate(drawing.float(), size, mode="bilinear")[0])
    return row


def motion_picture(samples: list[dict[str, Tensor]], size: "Size") -> np.ndarray:
    """What the motion loss teaches: the motion masks on each sample's first frame, four in a row."""
    tiles = []
    for sample in samples:
        rgb = pixels(F.interpolate(sample["video"], size, mode="bilinear")[0])
        ids = F.interpolate(sample["motion"][None].float(), size, mode="nearest-exact")[0, 0]
        tiles.append(overlay(rgb, ids.numpy(), background=True))
    return stack([np.hstack(tiles[first : first + 4]) for first in range(0, len(tiles), 4)])


def overlay(rgb: np.ndarray, ids: np.ndarray, background: bool = False) -> np.ndarray:
    """Each id's colour over the frame, with white outlines. With `background`, id 0 is only dimmed."""
    picture: np.ndarray = rgb // 2
    coloured = np.nonzero(ids) if background else np.s_[:, :]
    grey = picture[..., 1:2][coloured]  # the frame's own colours would mix with the slot's
    picture[coloured] = grey + PALETTE.take(ids[coloured].astype(np.uint8), axis=0) // 2
    picture[1:][np.nonzero(ids[1:] != ids[:-1])] = 255
    picture[:, 1:][np.nonzero(ids[:, 1:] != ids[:, :-1])] = 255
    return picture


def pixels(x: Tensor) -> np.ndarray:
    """A frame (3, H, W) in 0..1 as a picture."""
    return (x.float().cpu().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()


def titled(panels: dict[str, np.ndarray]) -> np.ndarray:
    """The pictures side by side, each under its title."""
    row = []
    for title, panel in panels.items():
        image = Image.fromarray(np.pad(panel, [(14, 2), (0, 2), (0, 0)], constant_values=255))
        ImageDraw.Draw(image).text((1, 1), title, "black")
        row.append(np.asarray(image))
    return np.hstack(row)


def stack(rows: list[np.ndarray]) -> np.ndarray:
    width = max(row.shape[1] for row in rows)  # a sample without labels has one panel less
    return np.vstack([np.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)], constant_values=255) for row in rows])


if __name__ == "__main__":
    pred, truth = [0, 0, 1, 1, 1, 1], [1, 1, 1, 2, 2, 2]  # the six pixels of `adjusted_rand`
    print(f"FG-ARI {fg_ari(pred, truth):.2f}, mBO {mbo(pred, truth):.2f}")
