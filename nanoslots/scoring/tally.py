"""One method's scores on one clip, added up frame by frame. J and F are DAVIS's (Perazzi et al. 2016)."""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

import metrics
from metrics import VOID

ABSENT = -1  # stands for every object, or every id, that a frame lacks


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
        union = np.count_nonzero(truths[i] | preds[k])
        if union:
            scores[0, i, k] = np.count_nonzero(truths[i] & preds[k]) / union
        if true[i].n and found[k].n:
            reach = np.ceil(0.008 * np.hypot(*truths[i].shape)) + 1e-6
            precision = np.mean(true[i].query(found[k].data, distance_upper_bound=reach)[0] < reach)
            recall = np.mean(found[k].query(true[i].data, distance_upper_bound=reach)[0] < reach)
            scores[1, i, k] = 2 * precision * recall / max(precision + recall, 1e-9)
        elif true[i].n or found[k].n:
            scores[1, i, k] = 0
    return scores


class Outlines:
    """J and F of every object with every id, over a clip. A frame costs only as much as what is in it."""

    def __init__(self, first: int) -> None:
        self.first = first  # the lowest id that may be an object's
        self.frames = 0
        # Two empty masks score 1. For each pair (object, id), this sums how far its frames' J and F lie from that.
        self.changes: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, pred: np.ndarray, truth: np.ndarray) -> None:
        known = truth != VOID
        truths = {i: truth == i for i in np.unique(truth[known]).tolist() if i}
        preds = {k: (pred == k) & known for k in np.unique(pred).tolist() if k >= self.first}
        truths[ABSENT] = preds[ABSENT] = np.zeros_like(known)
        change = j_and_f(list(preds.values()), list(truths.values())) - 1  # (2, truths, preds)
        change[:, :-1, :-1] -= change[:, :-1, -1:] + change[:, -1:, :-1]  # `scores` adds those two to every pair
        for (row, i), (column, k) in product(enumerate(truths), enumerate(preds)):
            self.changes[i, k] += change[:, row, column]
        self.frames += 1

    def scores(self) -> Any:
        """J and F of each object. As in DAVIS's unsupervised task, each gets an id of its own, even an unused one."""
        objects = sorted({i for i, _ in self.changes} - {ABSENT})
        highest = max(self.first + len(objects) - 1, *(k for _, k in self.changes))
        table = np.zeros((objects[-1] + 2, highest + 2, 2))  # its last row and column are those of ABSENT
        for pair, change in self.changes.items():
            table[pair] = change
        sums = table + table[:, [ABSENT]] + table[[ABSENT]]
        means = 1 + sums[objects, self.first : ABSENT] / self.frames  # (objects, ids, 2)
        rows, columns = linear_sum_assignment(means.mean(2), maximize=True)
        return means[rows, columns].T.tolist()


class FullTally(metrics.Tally):
    """More scores of the same tables, and the scores of classes and outlines."""

    def __init__(self, background: bool, outlines: bool) -> None:
        super().__init__()
        self.background = background  # id 0 is the method's background
        self.outlines = Outlines(first=int(background)) if outlines else None
        self.classes, self.frames = metrics.Tally(), 0
        self.frame_scores: dict[str, list[float]] = defaultdict(list)
        self.last_ids: dict[int, int] = {}  # the id that each object had when it was last found
        self.switches = self.found = self.visible = 0  # the last two count objects in frames

    def add(self, pred: np.ndarray, labels: dict[str, np.ndarray]) -> np.ndarray:
        self.frames += 1
        if "classes" in labels:
            self.classes.add(pred, labels["classes"])
        if "truth" not in labels:
            return self.table
        table = super().add(pred, labels["truth"])
        if table[1:].any():
            self.frame_scores["fg_ari_per_frame"].append(metrics.fg_ari(*metrics.cells(table)))
            self.add_switches(table)
        if table.any() and self.outlines:
            self.outlines.add(pred, labels["truth"])
            if self.background:
                self.add_foreground(pred, labels["truth"])
        return table

    def add_switches(self, table: np.ndarray) -> None:
        """As in MOTS (Voigtlaender et al. 2019): an object is found at an IoU over 0.5, with another id than before."""
        self.visible += table[1:].any(1).sum()
        for thing, found in np.argwhere(metrics.iou(table) > 0.5).tolist():
            if thing and (found or not self.background):
                self.switches += self.last_ids.get(thing, found) != found
                self.last_ids[thing] = found
                self.found += 1

    def add_foreground(self, pred: np.ndarray, truth: np.ndarray) -> None:
        known = truth != VOID
        j, f = j_and_f([(pred > 0) & known], [(truth > 0) & known]).ravel()
        self.frame_scores["foreground_j"].append(j)
        self.frame_scores["foreground_f"].append(f)

    def scores(self) -> dict[str, list[float]]:
        """Each has one value, but J and F have one for each object. A sample without objects has none."""
        pred, truth, counts = metrics.cells(self.table)
        found = super().scores()
        if found:
            objects = len(np.unique(truth[truth > 0]))
            found["objects"] = [objects]
            found["ari"] = [metrics.ari(pred, truth, counts)]
            found["f1"] = [metrics.f1(pred, truth, self.background, counts)]
            if self.frames > 1:
                found |= {name: [float(np.mean(values))] for name, values in self.frame_scores.items()}
                found["id_switches"] = [self.switches / objects]
                found["objects_found"] = [self.found / self.visible]  # with nothing found, nothing can switch
            if self.background:
                found["count_error"] = [abs(len(np.unique(pred[pred > 0])) - objects) / objects]
            if self.outlines:
                found["j"], found["f"] = self.outlines.scores()
        return found | {"mbo_class": self.classes.scores().get("mbo", [])}
