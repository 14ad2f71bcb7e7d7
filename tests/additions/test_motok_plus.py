"""What we add to MoTok."""

import math
import sys
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

import motok
import train
from additions import motok_plus
from additions.motok_plus import FAR, Background, Centroids
from tests.helpers.models import SMALL_MOTOK_PLUS, assert_frame_by_frame_equals_the_whole_clip, motok_batch, plain_motok


def test_dice_by_hand():
    masks, segments = torch.full((1, 2, 4), 0.5), torch.tensor([[[1.0, 1, 0, 0]]])
    assert motok.motion_cost(masks, segments, dice=2)[0, 0, 0].item() == approx(math.log(2) + 2 * (1 - 2 / 5))


def test_centroids_seed_one_slot_in_each_cluster():
    labels = torch.tensor([0] * 20 + [1, 1, 2, 2, 3])
    features = (torch.randn(4, 8) * 5)[labels] + torch.randn(25, 8) * 0.01
    x, pull = motok_plus.Centroids(8)(features[None], torch.zeros(25, 2), None, 4)
    owners = pull[0].argmax(0)
    assert torch.equal(owners[:, None] == owners, labels[:, None] == labels)


def test_the_background_is_found_though_nine_in_ten_objects_never_move():
    background, is_object = motok_plus.Background(2), torch.arange(400) < 100
    features, moving = F.one_hot(is_object.long())[None].float(), (torch.arange(400) < 10).float()[None, None]
    optimizer = torch.optim.Adam(background.parameters(), 0.1)
    for _ in range(250):
        optimizer.zero_grad()
        background.loss(features, moving).backward()
        optimizer.step()
    assert torch.equal(background.eval()(features)[0, 0] > 0.5, is_object)


def test_tidy_frees_a_twin_and_starts_a_slot_on_a_new_object():
    x = torch.tensor([0.0] * 5 + [5, 5, 5, 5.5] + [12, 12])[None, :, None].expand(-1, -1, 16) / 4
    centres, foreground = x[:, [0, 5, 8]], (x[:, None, :, 0] > 0).float()
    without_new = motok_plus.Centroids(8).tidy(x[:, :9], centres, foreground[..., :9])
    assert without_new[0, 2, 0] == motok_plus.FAR and without_new[0, 1, 0] == approx(1.27, abs=0.03)
    assert motok_plus.Centroids(8).tidy(x, without_new, foreground)[0, 2, 0] == 3


def test_compile_breaks_the_graph_only_at_the_matching():
    model = motok_plus.Model(replace(motok_plus.preset("quick", "movi_e"), height=16, width=24, slots=3, context=1))
    breaks = torch._dynamo.explain(model)(motok_batch(B=2, T=1)).break_reasons
    assert breaks and all("disable" in why.reason and "match" in why.reason for why in breaks)


def test_no_gradient_flows_from_the_centres_back_through_the_masks():
    model = motok_plus.Model(SMALL_MOTOK_PLUS)
    state = {"features": torch.randn(1, 24, SMALL_MOTOK_PLUS.dim), "frame": torch.rand(1, 3, 16, 24)}
    _, masks, centres = model.read(torch.randn(1, 4, SMALL_MOTOK_PLUS.dim), state).values()
    centres.sum().backward()
    assert masks.requires_grad and all(p.grad is None for p in model.slot_attention.parameters())
    assert any(p.grad is not None for p in model.centroids.parameters())


@pytest.mark.parametrize("decoder, space", [("perceiver", "vq"), ("cnn", "flow_depth"), ("transformer", "vq_flow")])
def test_with_no_addition_the_model_is_the_papers_to_the_last_bit(decoder, space):
    sizes = dict(slots=4, channels=8, memory=8, dim=16, token_dim=8, height=16, width=24, decoder=decoder, space=space)
    x, found = motok_batch(), []
    for make in (
        lambda: motok.MoTok(**sizes),
        lambda: motok_plus.Model(motok_plus.Config(**sizes)),
    ):
        torch.manual_seed(0)
        out = (model := make())(x)
        out["loss"].backward()
        del out["state"]
        found.append((out, {name: p.grad for name, p in model.named_parameters()}))
    outputs, (papers, ours) = zip(*found, strict=True)
    assert_close(*outputs, rtol=0, atol=0)
    assert papers.keys() == ours.keys()
    for name, gradient in papers.items():  # Model slices its masks, so on some CPUs the backward pass rounds otherwise
        assert (ours[name] - gradient).norm() <= 1e-5 * gradient.norm() + 1e-8, name


def test_old_optimisers_find_the_weights_in_their_order():
    names = [
        name.split(".")[0] for name, _ in motok_plus.Model(motok_plus.preset("quick", "movi_e")).named_parameters()
    ]
    order = (
        "first_slots resnet conv_gru project position mlp slot_attention predictor centroids decoder vqvae background"
    )
    assert list(dict.fromkeys(names)) == order.split()


def test_a_slot_is_told_the_colour_and_place_of_what_it_holds():
    frame, masks, slots = torch.zeros(1, 3, 8, 12), torch.zeros(1, 2, 6), torch.randn(1, 2, 8)
    frame[0, 0, :4, 8:], masks[0, 0, 2], masks[0, 1, 3:] = 1, 0.5, 1  # red at the top right; the black bottom row
    told = motok_plus.with_colour(slots, masks, frame)
    assert_close(told[0, :, :5], 8 * torch.tensor([[1.0, -1, -1, -1, 1], [-1, -1, -1, 1, 0]]))
    assert torch.equal(told[..., 5:], slots[..., 5:])


@pytest.mark.parametrize("link, taught", [(False, [1, 0, 0, 1]), (True, [1, 1, 0, 0])])
def test_a_linked_segment_stays_with_the_slot_that_was_there_a_frame_ago(link, taught):
    shares = torch.tensor([[0.01, 0.99], [0.55, 0.45], [0.99, 0.01], [0.45, 0.55]])  # of two slots, in four frames
    masks = torch.zeros(1, 4, 2, 1, 100)
    masks[..., :50] = shares[..., None, None]
    moving = (torch.arange(100) < 50).float().expand(4, 1, -1)
    out = {"masks": masks.requires_grad_(), "early_masks": []}
    plain_motok(link=link).motion_losses(out, moving)["motion"].backward()
    assert masks.grad[0].flatten(2).any(2).int().argmax(1).tolist() == taught


def test_the_guided_decoder_asks_the_slot_that_attended_and_teaches_no_mask():
    decoder, slots = motok_plus.GuidedDecoder(16, 5, 2, 3), torch.randn(1, 3, 16)
    owners = torch.tensor([[0, 1, 2], [2, 2, 0]])
    masks = F.one_hot(owners).movedim(2, 0)[None].float().requires_grad_()
    drawn = decoder(slots, masks)
    values = decoder.key_value(decoder.mix(slots))[0, :, 16:]
    shades = 1 + decoder.shade(decoder.queries.table[0].movedim(0, 2))
    assert_close(drawn[0].movedim(0, 2), decoder.head(values[owners] * shades), atol=1e-4, rtol=0)
    drawn.sum().backward()
    assert masks.grad is None


@pytest.mark.parametrize("space", ["vq", "rgb", "flow", "depth"])
@torch.no_grad()
def test_draw_goes_through_the_slots_alone_and_takes_any_number(space):
    model = motok_plus.Model(replace(SMALL_MOTOK_PLUS, space=space, guide=False)).eval()
    slots, masks = torch.randn(2, 3, SMALL_MOTOK_PLUS.dim), torch.rand(2, 3, 4, 6)
    drawn = model.draw(slots, masks)
    assert drawn.shape == (2, 3, 16, 24) and 0 <= drawn.min() <= drawn.max() <= 1
    assert torch.equal(drawn, model.draw(slots, masks.flip(3)))
    assert not torch.equal(drawn, model.draw(slots[:, 1:], masks[:, 1:]))


@pytest.mark.parametrize("forget", [False, True])
@torch.no_grad()
def test_the_memory_carries_the_past_unless_it_is_cleared(forget):
    model, video, features = (
        motok_plus.Model(replace(SMALL_MOTOK_PLUS, forget=forget)).eval(),
        motok_batch(B=1, T=3)["video"],
        [],
    )
    for frames in ([0, 2], [1, 2]):  # one frame, after two pasts
        features.append(model.track(video[:, frames])["features"][:, 1])
    assert torch.equal(*features) == forget


def test_shading_is_the_covariance_of_colour_and_place():
    frame, masks, slots = torch.rand(1, 3, 8, 12), torch.rand(1, 1, 6), torch.randn(1, 1, 24)
    told = motok_plus.with_shading(slots, masks, frame)[0, 0]
    colours, grid = F.avg_pool2d(frame * 2 - 1, 4)[0].flatten(1), motok.coordinates(2, 3).T
    covariance = torch.cov(torch.cat([colours, grid]), correction=0, aweights=masks[0, 0])
    assert_close(told[5:20].view(3, 5)[:, :2], 40 * covariance[:3, 3:])
    assert torch.equal(told[:5], motok_plus.with_colour(slots, masks, frame)[0, 0, :5])


def test_the_head_start_reaches_the_vqvae_and_the_perceiver_only():
    models = []
    for on in (False, True):
        torch.manual_seed(0)
        models.append(motok_plus.Model(replace(SMALL_MOTOK_PLUS, guide=False, head_start=on)).state_dict())
    changed = [name.split(".")[0] for name, x in models[0].items() if not torch.equal(x, models[1][name])]
    assert changed == ["decoder", *["vqvae"] * 4]


@pytest.mark.parametrize("guide", [False, True])
def test_slots_and_added_losses_get_their_own_frame(guide):
    model = motok_plus.Model(replace(SMALL_MOTOK_PLUS, guide=guide, background=True)).eval()
    out = model(x := motok_batch())
    slots, masks = out["slots"], out["masks"]
    assert_close(slots[:, 2], motok_plus.with_colour(slots[:, 2], masks[:, 2].flatten(2), x["video"][:, 2]))
    each = [model.background.loss(out["features"][:, t], motok.segments(x["motion"][:, t], 9)) for t in range(3)]
    assert_close(out["losses"]["background"], sum(each) / 3)


def test_the_early_reads_add_the_mean_loss_of_models_that_read_less_often():
    clips = motok_batch()
    first = {name: x[:, :1] for name, x in clips.items()}

    def loss(batch, **settings):
        return plain_motok(dice=0.3, **settings).eval()(batch)["losses"]["motion"]

    early = (loss(first, first_reads=1) + loss(first, first_reads=2)) / 2
    assert_close(loss(clips, first_reads=3, every_read=True), loss(clips, first_reads=3) + early)


def test_no_read_gives_a_segment_to_the_background():
    model = motok_plus.Model(replace(SMALL_MOTOK_PLUS, background=True, every_read=True))
    masks = torch.rand(1, 1, 4, 24).repeat(2, 1, 1, 1).requires_grad_()  # the last read, and an early one
    out = {
        "masks": masks[:1, :, :, None],
        "early_masks": [masks[1]],
        "features": torch.rand(1, 1, 24, SMALL_MOTOK_PLUS.dim),
    }
    model.motion_losses(out, (masks[0, :, :1] > 0.5).float())["motion"].backward()  # it fits slot 0 best
    assert masks.grad.any(3).sum((1, 2)).tolist() == [1, 1] and not masks.grad[:, :, 0].any()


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


def test_the_cluster_loss_against_a_loop():
    x, moving = torch.randn(1, 6, 16) / 4, torch.tensor([[[1.0, 1, 0, 0, 0, 0], [0] * 6, [0, 0, 0, 1, 1, 1]]])
    foreground, expected = torch.rand(1, 1, 6), 0
    for mask in moving[0, ::2]:
        near = foreground[0, 0] * (-(x[0] - x[0, mask > 0].mean(0)).square().sum(1) / 2).exp()
        expected += 1 - 2 * near @ mask / (near @ near + mask @ mask)
    assert_close(motok_plus.Centroids(8).loss(x, moving, foreground), expected, atol=1e-3, rtol=0)


def test_the_paper_preset_adds_nothing_to_the_papers_own():
    for kind in "movi_e", "tri_pd", "kitti":
        assert motok_plus.preset("paper", kind) == motok_plus.Config(**asdict(motok.preset("paper", kind)))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("centroids", [False, True])
def test_frame_by_frame_equals_the_whole_clip(centroids, background):
    model = motok_plus.Model(replace(SMALL_MOTOK_PLUS, space="flow", centroids=centroids, background=background)).eval()
    assert_frame_by_frame_equals_the_whole_clip(model)


@pytest.mark.parametrize("decoder", ["linear", "perceiver"])
def test_every_parameter_gets_a_gradient_and_the_matching_is_solved_once(decoder, monkeypatch):
    calls, match = [], motok.match
    monkeypatch.setattr(motok, "match", lambda *x, **named: calls.append(1) or match(*x, **named))
    model = motok_plus.Model(replace(SMALL_MOTOK_PLUS, decoder=decoder, link=True, every_read=True))
    model(motok_batch())["loss"].backward()
    assert len(calls) == 1 and all(p.grad is not None and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("flag", ["resume", "init_from"])
def test_a_ramp_that_has_ended_stays_ended_in_a_longer_run(flag, monkeypatch, tmp_path):
    flags = dict(model="motok_plus", ramp=0.15, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    train.fit(**flags, steps=2, out=tmp_path / "short")
    own = motok_plus.Model.loss_weights
    monkeypatch.setattr(motok_plus.Model, "loss_weights", lambda self: sys.exit(own(self)))
    with pytest.raises(SystemExit) as stop:
        out = tmp_path / ("short" if flag == "resume" else "long")
        train.fit(**flags | {"steps": 900, flag: tmp_path / "short"}, out=out)
    assert stop.value.code["motion"] == pytest.approx(8)
