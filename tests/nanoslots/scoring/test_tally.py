"""Scores that are added up over a clip's frames."""

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linear_sum_assignment

import metrics
from nanoslots.scoring import tally
from nanoslots.scoring.tally import FullTally
from tests.helpers.pictures import X, Y


def test_f1_counts_wasted_slots_and_needs_more_than_half():
    truth = [0, 0, 0, 0, 1, 1, 2, 2]
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 6], truth) == 1
    assert metrics.f1([0, 0, 3, 3, 5, 5, 6, 6], truth) == approx(4 / 5)
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 6], truth, background=False) == approx(4 / 5)
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 0], truth) == 0.5


@pytest.mark.parametrize(
    "seed, expected",  # J, F, and both of the foreground, by davisvideochallenge/davis2017-evaluation
    [(0, [0.73557, 0.638844, 0.798424, 0.738414]), (5, [0.684285, 0.569679, 0.573593, 0.526217])],
)
def test_j_and_f_equal_the_davis_toolkit(seed, expected):
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:120, :200]
    truth, pred = np.zeros((2, 4, 120, 200), np.uint8)
    for i in (1, 2, 3):  # objects and slots come late, hide each other, and leave the frame
        cy, cx, radius = rng.integers(0, 120), rng.integers(0, 200), rng.integers(15, 40)
        for t in range(4):
            truth[t][(np.hypot(y - cy, x - cx - 3 * t) < radius) & ((i, t) != (2, 0))] = i
            pred[t][(np.hypot(1.1 * (y - cy), x - cx - 2 * t) < radius) & (t >= i - 1)] = 5 - i
    truth[:, 50:54] = 255
    tally = FullTally(background=True, outlines=True)
    for ids, known in zip(pred, truth, strict=True):
        tally.add(ids, {"truth": known})
    found = tally.scores()
    assert [np.mean(found[name]) for name in ("j", "f", "foreground_j", "foreground_f")] == approx(expected, abs=1e-6)
    assert found["fg_ari"] + found["mbo"] + found["ari"] == approx(
        [f(pred, truth) for f in (metrics.fg_ari, metrics.mbo, metrics.ari)]
    )


@pytest.mark.parametrize("shift, f", [(4, 1), (5, 0)])
def test_an_outline_may_be_off_by_a_share_of_the_diagonal(shift, f):
    columns = np.tile(np.arange(300), (300, 1))  # 0.8% of this diagonal is 3.4 pixels, rounded up
    assert tally.j_and_f([columns < 100 + shift], [columns < 100])[1].item() == f


def test_a_slot_that_comes_late_was_right_only_while_its_object_was_absent():
    tally, square = FullTally(background=True, outlines=True), (X < 9) & (Y < 9)
    for truth, pred in [(0, 0), (0, 0), (1, 0), (1, 5)]:
        tally.add(pred * square, {"truth": truth * square})
    assert tally.scores()["j"] == [3 / 4]


@pytest.mark.parametrize(
    "preds, switches, count_error",
    [
        ([[0, 7, 7, 9, 9]] * 3, 0, 0),
        ([[0, 7, 7, 9, 9], [0, 9, 9, 7, 7], [0, 7, 7, 9, 9]], 2, 0),  # each of the two changes twice
        ([[0, 7, 7, 9, 9], [0, 0, 0, 9, 9], [0, 7, 7, 9, 9]], 0, 0),  # lost, and found with its id
        ([[0, 7, 7, 9, 9], [0, 0, 0, 9, 9], [0, 3, 3, 9, 9]], 0.5, 0.5),  # and with another
        ([[0, 7, 7, 9, 9], [0, 9, 9, 9, 9], [0, 7, 7, 9, 9]], 0, 0),  # half of a mask is no match
        ([[0, 7, 7, 7, 7]] * 3, 0, 0.5),
    ],
)
def test_switches_and_the_count_on_worked_cases(preds, switches, count_error):
    tally = FullTally(background=True, outlines=False)
    for pred in preds:
        tally.add(np.array([pred]), {"truth": np.array([[0, 1, 1, 2, 2]])})
    assert (tally.scores()["id_switches"], tally.scores()["count_error"]) == ([switches], [count_error])


@pytest.mark.parametrize(
    "preds, share",
    [
        ([[0, 7, 7, 9, 9]] * 2, 1),
        ([[0, 0, 0, 0, 0]] * 2, 0),
        ([[1, 2, 3, 4, 5]] * 2, 0),
        ([[0, 7, 7, 0, 0]] * 2, 2 / 3),
    ],
)
def test_no_switches_come_with_the_share_of_objects_that_were_found(preds, share):
    tally = FullTally(background=True, outlines=False)
    for pred, truth in zip(preds, [[0, 1, 1, 2, 2], [0, 1, 1, 0, 0]], strict=True):
        tally.add(np.array([pred]), {"truth": np.array([truth])})
    assert (tally.scores()["id_switches"], tally.scores()["objects_found"]) == ([0], [approx(share)])


def dense_j_and_f(pred, truth, background):
    """As DAVIS's toolkit does it: every object against every id up to the highest, in every frame."""
    objects = np.setdiff1d(truth, [0, 255])
    ids = range(int(background), max(pred.max() + 1, background + len(objects)))
    frames = [
        tally.j_and_f([(p == k) & (t != 255) for k in ids], [t == i for i in objects])
        for p, t in zip(pred, truth, strict=True)
        if (t != 255).any()
    ]
    means = np.mean(frames, 0)
    rows, columns = linear_sum_assignment(means.mean(0), maximize=True)
    return means[:, rows, columns]


def random_ids(rng, ids):
    """Six frames of rectangles that come and go. Some fill the frame, and so have no outline."""
    clip = np.zeros((6, 12, 16), int)
    for i in ids:
        top, left, side = rng.integers(4), rng.integers(6), rng.integers(3, 9)
        area = np.s_[top : top + side, left : left + side] if rng.random() < 0.9 else np.s_[:, :]
        for frame in np.flatnonzero(rng.random(6) < rng.random()):
            clip[frame][area] = i
    return clip


@pytest.mark.parametrize("background", [False, True])
def test_j_and_f_of_what_each_frame_holds_equal_those_of_all_pairs(background):
    rng = np.random.default_rng(0)
    for _ in range(40):
        truth = random_ids(rng, [1, 2, 4, 255])
        truth[0, -1, -1] = 1
        pred = random_ids(rng, rng.choice(8, rng.integers(6)))
        sparse = FullTally(background, outlines=True)
        for ids, known in zip(pred, truth, strict=True):
            sparse.add(ids, {"truth": known})
        found = sparse.scores()
        assert np.array([found["j"], found["f"]]) == approx(dense_j_and_f(pred, truth, background))


def test_ten_times_the_frames_with_ever_new_ids_compare_ten_times_the_masks(monkeypatch):
    real, pairs = tally.j_and_f, []
    monkeypatch.setattr(tally, "j_and_f", lambda a, b: pairs.append(len(a) * len(b)) or real(a, b))
    work, square = [], np.pad(np.ones((2, 2), int), 2)
    for length in (6, 60):
        pairs.clear()
        counted = FullTally(background=True, outlines=True)
        for t in range(length):
            counted.add(square * (1 + t), {"truth": square * (1 + t // 2)})
        work.append((sum(pairs), len(counted.outlines.changes)))
    assert np.all(np.divide(work[1], work[0]) <= 10)
