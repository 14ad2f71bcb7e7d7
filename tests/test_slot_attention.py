"""Slot Attention: slots that paint pixels."""

import torch
from torch.testing import assert_close

import train
from nanoslots import checkpoint, toy
from nanoslots.prediction import inference

SHAPES_RGB = toy.make_shapes(10**6)["rgb"]


def test_lesson_zero_draws_its_own_reconstruction(run):
    model, _ = checkpoint.load_model(run("--model", "slot_attention"))
    ((_, out),) = inference.run_frames(model, SHAPES_RGB[:1])
    torch.testing.assert_close(inference.drawing(model, out), (out["reconstruction"] / 2 + 0.5).clamp(0, 1))


def test_lesson_zero_blends_its_slots_paintings():
    lesson = train.MODELS["slot_attention"]
    model, video, painted = lesson.Model(lesson.preset("quick", "toy")), torch.rand(1, 1, 3, 32, 32), []
    model.decoder.register_forward_hook(lambda *x: painted.append(x[2]))
    out = model({"video": video})
    rgb, alpha = painted[0][:, :3], painted[0][:, 3:].exp()
    blend = (rgb * alpha).sum(0) / alpha.sum(0)
    assert_close(
        (out["loss"], out["masks"][0, 0]), ((blend - (2 * video - 1)).square().mean(), alpha[:, 0] / alpha.sum(0))
    )
