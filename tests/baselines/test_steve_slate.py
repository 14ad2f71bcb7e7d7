"""STEVE's and SLATE's tokens and losses."""

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

import motok
from baselines import slate, steve
from tests.helpers.models import quick_rival, random_clip


@pytest.mark.parametrize("module", [steve, slate])
@pytest.mark.parametrize("patch", [4, 8])
def test_the_decoder_is_told_the_frames_colour(module, patch):
    model, prompts = quick_rival(module, patch=patch), []
    model.decoder.register_forward_pre_hook(lambda _, inputs: prompts.append(inputs[1]))
    model({"video": torch.tensor([1, 0.5, 0]).view(3, 1, 1).expand(1, 1, 3, 32, 32)})
    assert_close(prompts[0][0, :, :3], torch.tensor([8.0, 0, -8]).expand(model.config.slots, 3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("module", [steve, slate])
def test_a_palette_token_is_the_nearest_colour_even_in_training(module):
    dvae, images = quick_rival(module).dvae.train(), (torch.rand(1, 3, 8, 8) * 2 - 1).repeat_interleave(4, 2)
    ids, _ = dvae(images.repeat_interleave(4, 3))
    distances = torch.cdist(images[0, :, ::4].flatten(1).T, dvae.encoder[1].weight.flatten(1) / 20)
    assert ids.flatten().tolist() == distances.argmin(1).tolist()


def test_hidden_tokens_tell_the_decoder_nothing():
    one, other = torch.randint(64, (2, 1, 8, 8))
    embedding, decoder, slots = quick_rival(slate).embedding, quick_rival(steve).decoder, torch.randn(1, 3, 48)
    for hide in (0.0, 1.0):
        assert embedding(one, hide).equal(embedding(other, hide)) == hide
        assert decoder(one, slots, hide).equal(decoder(other, slots, hide)) == hide


def test_gumbel_softmax_draws_tokens_as_often_as_the_softmax_says():
    chances = torch.tensor([0.6, 0.3, 0.1])
    logits = chances.log().expand(20_000, 3).clone().requires_grad_()
    warm, cold = (slate.gumbel_softmax(logits, temperature) for temperature in (1.0, 0.01))
    for draws in (warm, cold):
        assert draws.argmax(1).bincount() / 20_000 == approx(chances, abs=0.01)
    assert warm.amax(1).mean() < 0.8 and cold.amax(1).mean() > 0.99 and warm.requires_grad


@pytest.mark.parametrize("module, frames", [(steve, 2), (slate, 1)])
def test_the_temperature_follows_a_cosine_over_the_steps(module, frames):
    model, found = quick_rival(module, cooling=4, batch_size=2, frames=frames), []
    for _ in range(6):
        found.append(model.dvae.temperature().item())
        for _ in range(2):  # a batch in two parts
            model.train()(random_clip(frames))
        model.eval()(random_clip(frames))
    assert found == approx([1, 0.8682, 0.55, 0.2318, 0.1, 0.1], abs=1e-4)


@pytest.mark.parametrize("module, changes", [(slate, {}), (steve, {}), (steve, {"decoder": "perceiver"})])
def test_the_token_loss_against_predicting_one_token_at_a_time(module, changes):
    model, video, total = (
        quick_rival(module, patch=8, layers=2, hide=0, colour=False, **changes),
        random_clip(1)["video"],
        0,
    )
    out = model({"video": video})
    ids, slots = out["tokens"][0], out["slots"][0]
    for n, answer in enumerate(ids.flatten()):
        known = ids.flatten(1).clone()
        known[:, n:] = (known[:, n:] + 1) % 64  # this token and all later ones are wrong, which must not matter
        known = known.view_as(ids)
        logits = model.decoder(model.embedding(known) if module is slate else known, slots)[0, n]
        total -= (logits[answer].exp() / logits.exp().sum()).log() / 16
    redrawing = (out["reconstruction"] - (2 * video - 1)).square().mean()
    assert_close([out["losses"]["tokens"], out["loss"]], [total, total + redrawing])
    out["losses"]["tokens"].backward()
    assert all(p.grad is None for p in model.dvae.parameters())


@pytest.mark.parametrize("module", [steve, slate])
def test_frames_may_have_another_size_than_the_settings(module):
    assert quick_rival(module)(random_clip(1, 48, 24))["masks"].shape[3:] == (12, 6)


@pytest.mark.parametrize("decoder, moved", [("transformer", list(range(4, 16))), ("perceiver", [4])])
def test_which_predictions_a_token_reaches(decoder, moved):
    model, ids, slots = quick_rival(steve, patch=8, decoder=decoder), torch.zeros(1, 16).long(), torch.randn(1, 3, 48)
    other = ids.index_fill(1, torch.tensor(3), 1)
    change = (model.decoder(ids.view(1, 4, 4), slots) - model.decoder(other.view(1, 4, 4), slots)).abs().amax(2)[0]
    assert (change > 1e-6).nonzero()[:, 0].tolist() == moved


@pytest.mark.parametrize("ids", [[0], [0, 2, 5], range(7)])
def test_steve_ms_motion_loss_is_motoks(ids):
    motion = torch.tensor(ids)[torch.randint(len(ids), (1, 2, 32, 32))]
    out = quick_rival(steve, motion="gt", motion_weight=3)(random_clip() | {"motion": motion})
    moving = motok.segments(motion[0], 6)
    cost = motok.seg_loss(motok.softened(out["masks"][0].flatten(2)), moving)
    assert_close(out["losses"]["motion"], motok.matched_loss(cost, moving))
    assert_close(out["loss"], sum(out["losses"].values()) + 2 * out["losses"]["motion"])
