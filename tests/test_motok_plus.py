"""The small rules of MoTok's additions."""

from dataclasses import asdict, replace

import pytest
import torch

import motok
from additions import motok_plus
from additions.motok_plus import FAR, Background, Centroids

SMALL = dict(slots=3, channels=8, blocks=1, memory=8, dim=16, token_dim=8, height=16, width=16)


def batch():
    return {"video": torch.rand(2, 2, 3, 16, 16), "motion": torch.randint(3, (2, 2, 16, 16))}


@pytest.mark.parametrize("data", ["movi_e", "shapes", "kitti"])
def test_the_paper_preset_has_nothing_of_ours(data):
    assert motok_plus.preset("paper", data) == motok_plus.Config(**asdict(motok.preset("paper", data)))


def test_on_shapes_the_network_is_the_papers():
    c = motok_plus.preset("quick", "shapes")
    assert not (c.colour or c.guide or c.centroids or c.background)


def test_the_motion_loss_rises_with_the_clips_seen_in_training_and_a_checkpoint_keeps_that():
    config = motok_plus.Config(**SMALL, ramp=0.5, steps=8, batch_size=2, motion_weight=2)
    model, weights = motok_plus.Model(config), []
    for _ in range(5):
        model.eval()(batch())
        out = model.train()(batch())
        rest = out["losses"]["vqvae"] + out["losses"]["redraw"] + 0.05 * out["losses"]["contrast"]
        weights.append(((out["loss"] - rest) / out["losses"]["motion"]).item())
    assert weights == pytest.approx([2 / 64, 2 / 8, 54 / 64, 2, 2], abs=1e-4)
    assert model.state_dict()["clips_seen"] == 10


def test_jitter_changes_a_clips_frames_alike_and_only_in_training():
    model, plain = (motok_plus.Model(motok_plus.Config(**SMALL, jitter=x)) for x in (0.3, 0))
    model.resnet = plain.resnet = torch.nn.Identity()
    video = torch.rand(1, 1, 3, 4, 4).expand(2, 2, -1, -1, -1)
    seen = model.encode(video)
    assert torch.equal(seen[0, 0], seen[0, 1]) and not torch.allclose(seen[0], seen[1], atol=0.01)
    assert torch.equal(model.eval().encode(video), plain.encode(video))


def test_fine_waves_make_neighbours_less_alike():
    config = motok_plus.Config(**SMALL | dict(height=64, width=64, dim=48))
    coarse, fine = (motok_plus.Model(replace(config, fine_waves=x)).decoder.queries.table for x in (False, True))
    assert fine.diff().square().mean() > 1.5 * coarse.diff().square().mean()


def test_seeds_go_only_where_they_may():
    x = torch.tensor([[[0.0], [1], [3], [50]]])
    assert Centroids(4).seeds(x, 2, among=1.0).ravel().tolist() == [3, 50]
    assert Centroids(4).seeds(x, 2, among=torch.tensor([[1.0, 1, 1, 0]])).ravel().tolist() == [3, 0]


def test_a_batch_without_motion_leaves_the_typical_score_alone():
    layer, features = Background(4), torch.randn(2, 9, 4)
    layer.loss(features, torch.zeros(2, 1, 9))
    assert layer.typical == 1
    layer.loss(features, torch.ones(2, 1, 9))
    assert layer.typical.item() == pytest.approx(0.98 + 0.02 * layer(features).mean().item(), abs=1e-4)


def test_the_ground_ends_at_a_third_of_the_typical_score():
    layer = Background(1).eval()
    layer.score.weight.data[:], layer.score.bias.data[:], layer.typical[...] = 1, 0, 0.6
    assert layer(torch.tensor(0.2).logit().view(1, 1, 1)).item() == pytest.approx(0.5)


def test_tidying_frees_the_smaller_of_two_slots_on_one_object():
    x = torch.tensor([[0.0]] * 30 + [[1.0]] * 10)[None]
    centres = Centroids(4).tidy(x, torch.tensor([[[9.0], [0.9], [0.0]]]), torch.ones(1, 1, 40))
    assert centres[0, 1] == FAR and centres[0, 2] < 0.3
