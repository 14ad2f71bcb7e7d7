"""DINOSAUR with a ResNet, pretrained or from scratch."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from scipy import stats
from torch.testing import assert_close

import dinosaur
from baselines import dinosaur_resnet
from tests.helpers.commands import fails
from tests.helpers.models import as_eq_2, quick_rival, random_clip
from tests.helpers.project import from_hub


def test_resnet50s_features_equal_timms(timm):
    theirs = timm.create_model("resnet50.a1_in1k").eval()
    theirs.load_state_dict(load_file(from_hub(dinosaur_resnet.RESNET50)))
    model, photo = quick_rival(dinosaur_resnet).train(), torch.rand(1, 3, 96, 64)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    (expected,) = theirs.forward_intermediates((photo - mean) / std, indices=[3], intermediates_only=True)
    assert_close(model.encode(photo[None])[0], expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)


def test_a_resnet_with_a_tensor_less_or_more_is_refused(resnet50, encoder, run, tmp_path):
    weights = load_file(resnet50)
    save_file({k: x for k, x in weights.items() if k != "layer3.5.bn3.running_var"}, tmp_path / "less.safetensors")
    save_file(weights | {"layer3.6.bn1.bias": torch.zeros(256)}, tmp_path / "more.safetensors")
    for file in (tmp_path / "less.safetensors", tmp_path / "more.safetensors", encoder):
        assert "is not a ResNet-50" in fails(run, "--model", "dinosaur_resnet", "--encoder", file)


def test_from_scratch_the_slots_read_the_photo_and_redraw_the_vit(encoder):
    model = quick_rival(dinosaur_resnet, scratch=True, encoder=encoder, sample=0, spotlight=False).eval()
    video, features = random_clip(1)["video"], torch.randn(1, 1, 2, 2, 64)
    out, total = model({"video": video, "features": features}), 0
    for place, target in zip(model.decoder.positions(2, 2), features.view(4, 64), strict=True):
        y, _ = as_eq_2(model.decoder, out["slots"][0], place[None])
        total += (y - target).square().mean() / 4
    assert_close(out["loss"], total)
    assert_close(model({"video": video})["slots"], out["slots"])  # the target differs, the slots do not
    assert not torch.allclose(model({"video": 1 - video, "features": features})["slots"], out["slots"])


def test_a_spotlight_is_the_gaussian_of_its_attention_and_biases_the_papers_decoder():
    grid, attention = dinosaur_resnet.coordinates(5, 7, "cpu"), torch.rand(1, 2, 35) ** 8
    bias = dinosaur_resnet.spotlights(attention, grid, grid)
    for k, weights in enumerate(attention[0].numpy()):
        variance = np.cov(grid.numpy().T, aweights=weights, bias=True).trace() / 2 + 0.003
        gaussian = stats.multivariate_normal(np.average(grid, 0, weights), variance)
        assert bias[0, k].numpy() == approx(gaussian.logpdf(grid) + math.log(2 * math.pi), abs=1e-4)

    decoder, slots = dinosaur.BroadcastMLP(8, 6, 16, 3, 5, 7), torch.randn(1, 2, 8)
    y, masks = as_eq_2(decoder, slots, positions := decoder.positions(5, 7))
    assert_close(decoder.paint(slots[:, :, None], positions, 0 * bias), (y, masks))
    assert_close(decoder.paint(slots[:, :, None], positions, bias)[1], (masks.log() + bias).softmax(1))


@pytest.mark.parametrize("name, teacher", [("quick", "dinov2_small"), ("paper", "dino_vitb16")])
def test_scratch_has_a_vit_to_redraw(name, teacher):
    assert replace(dinosaur_resnet.preset(name, "coco"), scratch=True).encoder == teacher
