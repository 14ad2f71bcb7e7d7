"""The foreground, its losses, and slots that come and go."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import motok
import train
from additions import common_fate
from nanoslots import checkpoint, toy
from nanoslots.prediction import objects
from tests.helpers.commands import FEW
from tests.helpers.models import small_common_fate


def clusters(*sizes):
    """The embeddings of 400 patches, of which the last are ground, with their foreground and ids."""
    ids = torch.cat([torch.full([size], i) for i, size in enumerate([*sizes, 400 - sum(sizes)])])
    return (3 * F.one_hot(ids, 16) + 0.15 * torch.randn(400, 16))[None], (ids < len(sizes)).float()[None, None], ids


def held(centres):
    return [None if centre[0] == common_fate.FAR else int(centre.argmax()) for centre in centres[0]]


def test_a_frame_gets_a_slot_for_each_of_its_objects():
    x, foreground, ids = clusters(30, 200, 8, 1)  # the last is a speck
    assert held(common_fate.regroup(x, foreground, 5)) == [1, 0, 2, None, None]
    assert held(common_fate.regroup(x, foreground * (ids != 1), 5)) == [0, 2, None, None, None]
    assert held(common_fate.regroup(x, 0 * foreground, 5)) == [None] * 5


def test_a_gpu_which_never_leaves_the_loop_early_finds_the_same_centres(monkeypatch):
    """The clusters are loose, so that one more round of k-means would move their centres."""
    scenes = [clusters(*sizes)[:2] for sizes in [(30, 200, 8), (90,), ()]]
    x, foreground = (torch.cat(parts) for parts in zip(*scenes, strict=True))
    x = x + 0.1 * torch.randn_like(x)
    rounds, settle = [], common_fate.settle
    monkeypatch.setattr(common_fate, "settle", lambda *inputs: rounds.append(1) or settle(*inputs))
    early = common_fate.regroup(x, foreground, 12)
    assert len(rounds) < 12

    rounds.clear()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert torch.equal(common_fate.regroup(x, foreground, 12), early) and len(rounds) == 12 + 2


def test_of_two_slots_on_one_object_the_smaller_gives_way():
    x = torch.zeros(1, 400, 16)
    x[0, 300:, 0] = 1.7  # at the end of the first slot's reach, but too near for an object of its own
    centres = common_fate.regroup(x, torch.ones(1, 1, 400), 3)
    assert (centres[0, :, 0] < 1).tolist() == [True, False, False] and (centres[0, 1:] == common_fate.FAR).all()


@pytest.mark.parametrize("paste, odds", [(0, 1 / 4), (9, 1 / 8)])
def test_pasted_masks_need_no_allowance_for_missed_objects(paste, odds, encoder):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, paste=paste))
    model.foreground.linear.bias.data[:] = -np.log(4)
    foreground = model.find_clusters(torch.randn(1, 4, 4, 128))[2]
    assert foreground.detach().numpy() == pytest.approx(2 * odds / (1 + odds))


def test_the_cluster_loss_wants_each_segment_tight_and_apart():
    x, _, ids = clusters(30, 30)
    moving = F.one_hot(ids, 4).T[None].float() * torch.tensor([1, 1, 0, 0])[:, None]
    joined, split = x.clone(), x.clone()
    joined[0, 30:60], split[0, :15, 5] = x[0, :30], 5
    right, *wrong = (common_fate.cluster_loss(y, moving) for y in (x, joined, split))
    assert right < 0.01 and min(wrong) > 0.2 and common_fate.cluster_loss(x, 0 * moving) == 0


def test_only_a_photo_gets_the_bias(encoder):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, photo_bias=20, refine=0)).eval()
    model.foreground.linear.weight.data.normal_(std=0.3)
    photo, clip = (list(objects.track(model, toy.make_clip(0)["rgb"][:frames])) for frames in (1, 4))
    assert (photo[0][1]["masks"] > 0).mean() > (clip[0][1]["masks"] > 0).mean() + 0.1
    model.foreground.linear.bias.data[:] = -15  # an empty photo stays empty
    assert not next(objects.track(model, toy.make_clip(0)["rgb"][:1]))[1]["masks"].any()


def test_the_foreground_loss_by_hand():
    layer = common_fate.Foreground(1)
    layer.linear.weight.data[:], layer.linear.bias.data[:] = 2, 0
    x, p = torch.tensor([[[1.0], [0.5]]]), torch.tensor([2.0, 1]).sigmoid()
    assert_close(layer.loss(x, torch.tensor([[1.0, 0]]), 0.1), (-2 * p[0].log() - (1 - p[1]).log()) / 2 + 0.4)
    assert_close(layer(x)[0], p / p[0])
    assert layer(-x).max() < 0.6  # a frame of ground is not stretched to 1


def test_all_learns_but_the_encoder_and_masks_sum_to_one(encoder):
    model = small_common_fate(encoder, block=1)
    out = model({"video": torch.rand(2, 2, 3, 64, 64), "motion": torch.randint(3, (2, 2, 64, 64))})
    out["loss"].backward()
    assert all((p.grad is None) == name.startswith("frozen.") for name, p in model.named_parameters())
    assert len(model.frozen.blocks) == 1
    assert_close(out["masks"].sum(2), torch.ones(2, 2, 4, 4))


def test_only_its_own_loss_moves_the_foreground(encoder):
    model = small_common_fate(encoder)
    losses = model({"video": torch.rand(2, 2, 3, 64, 64), "motion": torch.randint(3, (2, 2, 64, 64))})["losses"]
    sum(term for name, term in losses.items() if name != "foreground").backward()
    assert all(p.grad is None for p in model.foreground.parameters())


def test_motion_teaches_the_objects_slots_and_patches_are_redrawn_in_their_places(encoder, monkeypatch):
    model, order = small_common_fate(encoder, sample=3, slots=3), torch.randperm(16)
    x, ids = torch.randn(2, 1, 4, 4, 64), torch.randint(3, (2, 1, 4, 4))
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: order)
    out = model({"features": x, "motion": ids.repeat_interleave(16, 2).repeat_interleave(16, 3)})
    moving = F.one_hot(ids.flatten(1))[..., 1:].mT.float()
    cost = motok.motion_cost(out["masks"][:, 0, 1:].flatten(2), moving, dice=0.3)
    assert_close(out["losses"]["motion"], motok.matched_loss(cost, moving))
    redrawn, _ = model.decoder.eval()(out["slots"][:, 0], x[:, 0])
    assert_close(out["losses"]["features"], (redrawn - x.flatten(1, 3))[:, order[:3]].square().mean())


def test_the_slots_centres_are_carried_to_the_next_frame(encoder):
    model, x = small_common_fate(encoder), torch.randn(1, 4, 4, 64)
    _, (slots, centres) = model.track_fixed_slots(x, None)
    masks = [model.track_fixed_slots(x, (slots, carried))[0] for carried in (centres, centres.flip(1))]
    assert not torch.allclose(*masks)


def test_training_skips_the_frames_that_inference_skips(encoder, tmp_path):
    train.fit(
        **FEW, model="common_fate", encoder=encoder, height=32, width=32, vit_every=4, paste=0, steps=1, out=tmp_path
    )
    assert checkpoint.load(tmp_path)["frames"] == 6 * len([0, 4, 8])
