"""The two rivals that need no training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from baselines import lost, tokencut
from dinosaur import ViT
from nanoslots.scoring import tasks
from tests.helpers.pictures import picture


@pytest.mark.parametrize("find", [lost.find, tokencut.find])
@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_small_thing_that_is_unlike_the_rest(find, seed):
    torch.manual_seed(seed)
    thing = torch.zeros(12, 16, dtype=torch.bool)
    thing[2:6, 3 + seed : 8 + seed] = True
    features = torch.where(thing[..., None], torch.tensor([1, -0.5, 0]), torch.tensor([-0.5, 1, 0.2]))
    features[9, 14] = torch.tensor([1, 1, 0])  # like the thing, but apart from it, and like the ground too
    assert np.array_equal(find(features + 0.02 * torch.randn(12, 16, 3)), thing)


def test_the_keys_are_those_of_timms_last_block(timm, encoder):
    from safetensors.torch import load_file

    reference = timm.models.VisionTransformer(embed_dim=64, depth=2, num_heads=1, num_classes=0).eval()
    reference.load_state_dict(load_file(encoder))
    heard = []
    reference.blocks[-1].attn.qkv.register_forward_hook(lambda _, __, out: heard.append(out))
    vit, photo = ViT(encoder), torch.rand(3, 220, 211)
    reference(F.pad((photo - vit.mean) / vit.std, (0, 13, 0, 4))[None])
    torch.testing.assert_close(lost.keys(vit, photo).flatten(0, 1), heard[0][0, 1:, 64:128], atol=1e-4, rtol=0)


def test_a_rival_proposes_one_box_at_the_photos_size(encoder, tmp_path, monkeypatch):
    picture(tmp_path / "x.jpg", 40, 60)
    monkeypatch.setattr(lost, "find", lambda keys: np.pad([[True, True]], [(2, 0), (2, 0)]))
    ids = tasks.rivals(ViT(encoder), tmp_path / "x.jpg")["lost"]
    assert tasks.found_boxes(ids, np.array([[32, 32, 59, 39], [0, 0, 59, 39]])).tolist() == [True, False]
