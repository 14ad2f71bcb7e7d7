import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import adjusted_rand_score, jaccard_score
from sklearn.metrics.cluster import contingency_matrix

import metrics
from nanoslots.prediction import inference
from nanoslots.scoring import discovery, drawings, tally, tasks
from nanoslots.scoring.tally import Tally

id_maps = st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 7, 255])), min_size=1).map(np.transpose)


@given(id_maps)
def test_fg_ari_equals_scikit_learn(maps):
    pred, truth = maps
    objects = truth % 255 != 0
    assert metrics.fg_ari(pred, truth) == approx(adjusted_rand_score(truth[objects], pred[objects]))


@given(id_maps)
def test_mbo_and_purity_equal_scikit_learn(maps):
    pred, truth = maps[:, maps[1] != 255]
    best = [max(jaccard_score(truth == i, pred == k) for k in set(pred)) for i in set(truth) - {0}]
    assert metrics.mbo(*maps) == approx(np.mean(best) if best else math.nan, nan_ok=True)
    if len(truth):
        assert metrics.purity(*maps) == approx(contingency_matrix(truth, pred).max(0).sum() / len(truth))


def test_swapped_slots_cost_only_per_video():
    pred, truth = torch.tensor([[0, 0, 1, 1], [1, 1, 0, 0]]), torch.tensor([[1, 1, 2, 2]] * 2)
    assert metrics.fg_ari_per_frame(pred, truth) == 1
    assert metrics.fg_ari(pred, truth) == approx(-1 / 6)


def test_edge_cases():
    assert metrics.fg_ari([0, 0, 0, 0], [1, 1, 1, 1]) == 1
    assert metrics.fg_ari([0, 0, 0, 1], [1, 1, 1, 1]) == 0
    assert metrics.fg_ari([0, 1], [0, 0]) == 1
    assert metrics.mbo([0] * 8, [0, 0, 0, 0, 0, 0, 1, 1]) == 0.25
    assert metrics.mbo([0, 0, 0, 1], [1, 1, 255, 0]) == 1


def test_pair_counts_do_not_overflow():
    rng = np.random.default_rng(0)
    truth = rng.integers(1, 4, (24, 256, 256), np.uint8)
    pred = np.where(rng.random(truth.shape) < 0.7, truth, 0)
    assert metrics.fg_ari(pred, truth) == approx(adjusted_rand_score(truth.ravel(), pred.ravel()))


@pytest.mark.parametrize("masks, columns", [(1, 1), (7, 2), (11, 3), (24, 4)])
def test_block_pattern(masks, columns):
    blocks = metrics.block_pattern(48, 60, masks)
    assert set(blocks.ravel()) == set(range(masks)) and len(set(blocks[0])) == columns


def test_a_box_needs_more_than_half():
    pred = np.zeros((40, 40), int)
    pred[:11, :11] = 3  # its box is (0, 0, 10, 10)
    boxes = [[0, 0, 10, 10], [0, 0, 10, 19], [0, 0, 10, 20], [20, 20, 25, 25]]
    assert tasks.found_boxes(pred, boxes).tolist() == [True, True, False, False]


def test_matched_miou_by_hand():
    table = np.array([[5.0, 3, 0], [0, 1, 4], [0, 0, 0]])  # class 2 occurs nowhere
    assert tasks.matched_miou(table, background=True) == approx(((8 / 9 + 4 / 5) / 2, 12 / 13))
    assert tasks.matched_miou(table, background=False) == approx(((5 / 8 + 4 / 5) / 2, 9 / 13))


def test_slots_keep_their_numbers_from_frame_to_frame():
    masks = (torch.randn(5, 8, 8) * 5).softmax(0)
    assert torch.equal(masks[[2, 0, 4, 1, 3]][inference.slot_order(masks[[2, 0, 4, 1, 3]], recent=masks)[0]], masks)


def test_harden_in_strips_equals_one_resize():
    masks = torch.rand(4, 5, 7, dtype=torch.float64)
    whole = torch.nn.functional.interpolate(masks[None], (30, 1100), mode="bilinear")[0].argmax(0)
    assert torch.equal(inference.harden(masks, (30, 1100)), whole)


def test_soft_masks_are_resized_before_the_argmax():
    masks = torch.tensor([[[1.0, 0.4]], [[0.0, 0.6]]])
    assert inference.harden(masks, (1, 8)).tolist() == [[0, 0, 0, 0, 0, 1, 1, 1]]


@given(id_maps)
def test_ari_equals_scikit_learn_whatever_the_ids(maps):
    pred, truth = maps[:, maps[1] != 255]
    assert metrics.ari(*maps) == approx(adjusted_rand_score(truth, pred))
    assert metrics.fg_ari(pred * 10**9, truth * 10**9) == approx(metrics.fg_ari(pred, truth))


def test_f1_counts_wasted_slots_and_needs_more_than_half():
    truth = [0, 0, 0, 0, 1, 1, 2, 2]
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 6], truth) == 1
    assert metrics.f1([0, 0, 3, 3, 5, 5, 6, 6], truth) == approx(4 / 5)
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 6], truth, background=False) == approx(4 / 5)
    assert metrics.f1([0, 0, 0, 0, 5, 5, 6, 0], truth) == 0.5


def test_a_frame_without_objects_is_left_out():
    assert metrics.fg_ari_per_frame([[0, 1]] * 3, [[1, 1], [0, 0], [255, 255]]) == 0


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
    tally = Tally(background=True, outlines=3)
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


def test_k_means_keeps_its_best_restart():
    points = torch.rand(60, 2)

    def error(restarts):
        groups = discovery.kmeans(points, 6, restarts)
        return sum((points[groups == i] - points[groups == i].mean(0)).square().sum().item() for i in range(6))

    errors = [error(restarts) for restarts in (1, 3, 10)]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0]


def test_the_six_pixel_lesson():
    assert metrics.fg_ari([0, 0, 1, 1, 1, 1], [1, 1, 1, 2, 2, 2]) == approx((4 - 2.8) / (6.5 - 2.8))


@given(id_maps)
def test_counted_pixels_score_as_the_pixels_do(maps):
    pred, truth, counts = metrics.cells(metrics.overlaps(*maps))
    for score in (metrics.fg_ari, metrics.mbo, metrics.ari, metrics.f1):
        assert score(pred, truth, counts=counts) == approx(score(*maps), nan_ok=True)


def test_drawing_scores_by_hand():
    frame = np.array([[[0.0, 1]], [[1, 1]], [[0, 0]]])
    assert drawings.drawing_errors(0 * frame, frame) == approx((3 / 6, 0.5 / 6))
    assert drawings.removal(frame, 0 * frame, np.array([[False, True]])) == approx((2 / 3, 1 / 3))
