import pytest
import torch
import torch.nn.functional as F

import metrics

SCORES = [metrics.fg_ari, metrics.fg_ari_per_frame, metrics.ari, metrics.mbo, metrics.f1, metrics.purity]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "form", ["soft", "soft slots first", "one-hot", "one-hot bytes", "one-hot truth", "transposed"]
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
        "transposed": (ids.mT, ids),
    }[form]
    with pytest.raises(ValueError, match="argmax"):
        score(pred, truth)


@pytest.mark.parametrize("score", SCORES)
def test_whole_floats_and_an_axis_of_one_are_id_maps(score):
    ids = torch.randint(4, (2, 6, 8))
    assert score(ids.float(), ids[..., None]) == 1
