"""From a model's soft masks to ids, frame by frame."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

import data
import metrics
from additions import dinosaur_plus
from nanoslots.media import surfaces
from nanoslots.prediction import features, inference, objects
from tests.helpers.models import small_common_fate
from tests.helpers.videos import RGB


def test_cached_live_and_streamed_agree_and_the_vit_skips_frames(encoder, tmp_path):
    model, calls = small_common_fate(encoder, refine=32).eval(), []
    torch.nn.init.normal_(model.foreground.linear.weight)
    np.save(tmp_path / "rgb.npy", RGB[:8])
    clip = data.Clip({"video": tmp_path / "rgb.npy"}, range(8))
    with model.frozen.patchify.register_forward_hook(lambda _, inputs, out: calls.append(len(out))):
        streamed = np.stack([maps["masks"] for _, maps in objects.track(model, RGB[:8])])
    assert sum(calls) == 3 and len(np.unique(streamed)) > 1
    for _ in range(2):
        ids = np.stack([metrics.to_ids(out["masks"], (64, 64)) for out in inference.run_clip(model, clip)])
        assert (ids == streamed).mean() > 0.98
        features.attach(model, [clip], inference.clip_size(model, clip), tmp_path)
        assert "features" in clip.files


@pytest.mark.parametrize(
    "cut, blended", [(99, [0, 1, 2, 3, 4, 5, 6, 6]), (5, [0, 1, 2, 3, 3, 5, 6, 6]), (6, [0, 1, 2, 3, 3, 3, 6, 6])]
)
def test_frames_between_are_blended_but_not_across_a_cut(encoder, monkeypatch, cut, blended):
    monkeypatch.setattr(inference, "run_samples", lambda _, seen: ({"masks": one["t"]} for one in seen))
    pictures = torch.rand(2, 1, 3, 16, 16)
    inputs = [inference.Input({"video": pictures[int(t >= cut)], "t": torch.tensor(float(t))}, None) for t in range(8)]
    assert [out["masks"] for _, out in inference.run_inputs(small_common_fate(encoder), inputs)] == approx(blended)


def test_refine_moves_an_outline_onto_the_edge():
    y, x = np.mgrid[:64, :64]
    truth = torch.from_numpy((y > 19) & (y < 45) & (abs(x - 30) < y - 15) & (abs(x - 30) < 19)).long()
    coarse = F.avg_pool2d(F.one_hot(truth).movedim(2, 0).float(), 8)
    refined = surfaces.refine(coarse, 0.8 * truth.expand(3, -1, -1))
    errors = [(metrics.to_ids(masks, (64, 64)) != truth.numpy()).sum() for masks in (coarse, refined)]
    assert errors[0] > 30 and errors[1] == 0
    assert_close(refined.sum(0), torch.ones(64, 64))


def test_an_image_models_slots_follow_its_masks(encoder):
    model = dinosaur_plus.Model(replace(dinosaur_plus.preset("quick", "toy"), encoder=encoder, slots=4)).eval()
    orders = iter([[0, 1, 2, 3], [2, 0, 3, 1]])

    def shuffle(module, inputs, out):
        order = next(orders)
        return {"masks": torch.eye(4).view(1, 1, 4, 2, 2)[:, :, order], "slots": out["slots"][:, :, order]}

    model.register_forward_hook(shuffle)
    first, second = inference.run_samples(model, [{"video": torch.rand(1, 3, 32, 32)}] * 2)
    assert_close(first, second)


def test_slots_that_an_image_model_keeps_swapping_stay_in_order():
    masks, recent = torch.eye(3).view(3, 1, 3), None
    for order in [[0, 1, 2]] + [[1, 2, 0]] * 6:
        found, recent = inference.slot_order(masks[order], recent)
        ordered = masks[order][found]
        assert torch.equal(ordered, masks)


def test_refine_treats_rows_and_columns_alike():
    masks, photo = torch.rand(2, 3, 9), torch.rand(3, 24, 72) / 8
    assert_close(surfaces.refine(masks.mT, photo.mT).mT, surfaces.refine(masks, photo))


def test_slots_keep_their_numbers_from_frame_to_frame():
    masks = (torch.randn(5, 8, 8) * 5).softmax(0)
    assert torch.equal(masks[[2, 0, 4, 1, 3]][inference.slot_order(masks[[2, 0, 4, 1, 3]], recent=masks)[0]], masks)


def test_to_ids_in_strips_equals_one_resize():
    masks = torch.rand(4, 5, 7, dtype=torch.float64)
    whole = torch.nn.functional.interpolate(masks[None], (30, 1100), mode="bilinear")[0].argmax(0)
    assert np.array_equal(metrics.to_ids(masks, (30, 1100)), whole)


def test_soft_masks_are_resized_before_the_argmax():
    masks = torch.tensor([[[1.0, 0.4]], [[0.0, 0.6]]])
    assert metrics.to_ids(masks, (1, 8)).tolist() == [[0, 0, 0, 0, 0, 1, 1, 1]]
