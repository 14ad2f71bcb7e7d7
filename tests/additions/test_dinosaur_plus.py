"""What we add to DINOSAUR."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dinosaur
from additions import dinosaur_plus
from tests.helpers.models import small_dinosaur_plus


def test_table_12s_smaller_target_is_for_training_only(encoder):
    model, h = (
        small_dinosaur_plus(encoder, decoder="transformer", masks="decoder", target_scale=0.5),
        torch.randn(1, 1, 4, 6, 64),
    )
    out = model({"features": h})
    target = F.interpolate(h[0].movedim(3, 1), scale_factor=0.5, mode="bicubic").flatten(2).mT
    assert_close(out["loss"], (model.decoder(out["slots"][0], target)[0] - target).square().mean())
    out = model.eval()({"features": h})
    assert_close(out["masks"][0].flatten(2), model.decoder(out["slots"][0], h.flatten(1, 3))[1])


def test_hiding_takes_whole_patches_in_training_and_leaves_their_places():
    hide, x = dinosaur_plus.Hide(8, 0.75), torch.ones(50, 60, 8)
    places = hide(0 * x, (6, 10))
    shown = hide(x, (6, 10)) - places
    assert_close(shown, shown[..., :1].round().expand_as(x))
    assert shown.mean().item() == pytest.approx(0.25, abs=0.03) and len(places[0].unique(dim=0)) == 60
    assert_close(hide.eval()(x, (6, 10)), x + places)


@pytest.mark.parametrize("decoder", ["mlp", "transformer"])
def test_with_no_addition_the_model_is_the_papers_to_the_last_bit(encoder, decoder):
    sizes = dict(encoder=encoder, dim=16, decoder=decoder, layers=2, hidden=16, height=32, width=48)
    video, found = torch.rand(2, 1, 3, 32, 48), []
    for make in (lambda: dinosaur.Dinosaur(**sizes), lambda: dinosaur_plus.Model(dinosaur_plus.Config(**sizes))):
        torch.manual_seed(0)
        out = (model := make())({"video": video})
        out["loss"].backward()
        found.append((out, {name: p.grad for name, p in model.named_parameters()}))
    assert_close(*found, rtol=0, atol=0)


def test_top_k_lets_the_most_attentive_slots_draw(encoder):
    model, h = small_dinosaur_plus(encoder, top_k=1, smooth=0).eval(), torch.randn(1, 1, 4, 4, 64)
    attention = model({"features": h})["masks"]
    model.config.masks = "decoder"
    assert torch.equal(model({"features": h})["masks"].argmax(2), attention.argmax(2))


def test_vit_block_takes_an_earlier_block(encoder):
    model = dinosaur_plus.Model(
        replace(dinosaur_plus.preset("quick", "coco"), encoder=encoder, vit_block=1, final_norm=False)
    )
    video = torch.rand(1, 1, 3, 32, 32)
    assert_close(model.encode(video).flatten(1, 3), model.frozen.blocks[0](model.frozen.embed(video[0]))[:, 1:])


def test_top_k_against_a_loop(encoder):
    config = dinosaur_plus.Config(encoder, slots=4, dim=8, decoder="mlp", hidden=16, height=32, width=48, top_k=2)
    model, slots, attention = dinosaur_plus.Model(config), torch.randn(2, 4, 8), torch.rand(2, 4, 2, 3)
    y, _, masks = model.decode(slots, torch.zeros(2, 2, 3, 64), attention)
    decoder = model.decoder
    for b, n in np.ndindex(2, 6):
        chosen = attention[b].flatten(1)[:, n].topk(2).indices
        x = decoder.first(slots[b, chosen] + decoder.table[0, :, n // 3, n % 3]).relu()
        x = decoder.middle[1](decoder.middle[0](x).relu()).relu()
        m = decoder.alpha(x).softmax(0)
        assert_close((y[b, n], masks.flatten(2)[b, chosen, n]), ((decoder.feature(x) * m).sum(0), m[:, 0]))


def test_the_paper_preset_adds_nothing_to_the_papers_own():
    for kind in "movi_e", "voc", "coco":
        assert dinosaur_plus.preset("paper", kind) == dinosaur_plus.Config(**vars(dinosaur.preset("paper", kind)))
