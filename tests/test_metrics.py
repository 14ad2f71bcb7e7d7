"""The scores against scikit-learn, and against cases worked by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import adjusted_rand_score, jaccard_score
from sklearn.metrics.cluster import contingency_matrix

import metrics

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


@given(id_maps)
def test_ari_equals_scikit_learn_whatever_the_ids(maps):
    pred, truth = maps[:, maps[1] != 255]
    assert metrics.ari(*maps) == approx(adjusted_rand_score(truth, pred))
    assert metrics.fg_ari(pred * 10**9, truth * 10**9) == approx(metrics.fg_ari(pred, truth))


def test_a_frame_without_objects_is_left_out():
    assert metrics.fg_ari_per_frame([[0, 1]] * 3, [[1, 1], [0, 0], [255, 255]]) == 0


def test_the_six_pixel_lesson():
    assert metrics.fg_ari([0, 0, 1, 1, 1, 1], [1, 1, 1, 2, 2, 2]) == approx((4 - 2.8) / (6.5 - 2.8))


@given(id_maps)
def test_counted_pixels_score_as_the_pixels_do(maps):
    pred, truth, counts = metrics.cells(metrics.overlaps(*maps))
    for score in (metrics.fg_ari, metrics.mbo, metrics.ari, metrics.f1):
        assert score(pred, truth, counts=counts) == approx(score(*maps), nan_ok=True)


SCORES = [metrics.fg_ari, metrics.fg_ari_per_frame, metrics.ari, metrics.mbo, metrics.f1, metrics.purity]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "form",
    ["soft", "soft slots first", "one-hot", "one-hot bytes", "one-hot truth", "objects only", "nan", "transposed"],
)
def test_masks_that_are_no_id_maps_get_no_score(score, form):
    ids = torch.randint(4, (2, 6, 8))
    planes, soft = F.one_hot(ids), torch.rand(2, 6, 8, 4, requires_grad=True).softmax(3)
    pred, truth = {
        "soft": (soft, planes.float()),
        "soft slots first": (soft.movedim(3, 1), ids),
        "one-hot": (planes.flip(1), planes),
        "one-hot bytes": (255 * planes.flip(1), planes.bool()),
        "one-hot truth": (ids, planes),
        "objects only": (planes.flip(1), planes * (ids > 0)[..., None]),
        "nan": (ids / ids, ids),
        "transposed": (ids.mT, ids),
    }[form]
    with pytest.raises(ValueError, match="argmax"):
        score(pred, truth)


@pytest.mark.parametrize("score", SCORES)
def test_whole_floats_and_an_axis_of_one_are_id_maps(score):
    ids = torch.randint(4, (2, 6, 8))
    assert score(ids.float(), ids[..., None]) == 1


def test_a_clip_with_one_object_is_not_taken_for_one_hot():
    ids = torch.zeros(2, 6, 8, dtype=torch.long)
    ids[0, :, :2], ids[1, :, 5:] = 1, 1
    assert metrics.mbo(ids, ids) == metrics.mbo(1 - ids, ids) == 1
