"""The rivals' equations against plain loops, their papers' sizes, and what they share with every model."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import as_eq_2, fails, from_hub, picture, scores, vit_weights
from pytest import approx
from safetensors.torch import load_file, save_file
from scipy import ndimage, stats
from torch.testing import assert_close

import dinosaur
import motok
import predict
import slot_attention
import train
from additions import motok_plus
from baselines import dinosaur_resnet, savi, slate, steve
from nanoslots import checkpoint


def quick(module, **changes):
    return module.Model(replace(module.preset("quick", "toy"), height=32, width=32, **changes))


def clip(frames=2, height=32, width=32):
    shapes = {"video": 3, "flow": 2, "depth": 1}
    batch = {name: torch.rand(1, frames, channels, height, width) for name, channels in shapes.items()}
    return batch | {"motion": torch.randint(3, (1, frames, height, width))}


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(output))
    return seen


# ---- What they share ----


@pytest.mark.parametrize(
    "kind", [savi.Corrector, steve.SlotAttention, slate.SlotAttention, slot_attention.SlotAttention]
)
def test_slot_attention_against_a_loop(kind):
    layer, first, features = kind(8, 2), torch.randn(3, 8), torch.randn(5, 8) * 3
    keys, values = layer.key_value(features).split(8, 1)
    slots = first
    for _ in range(2):
        wishes = torch.tensor([[math.exp(q @ k / 8**0.5) for k in keys.detach()] for q in layer.query(slots).detach()])
        shares = wishes / wishes.sum(0)
        read = torch.stack([sum(a * v for a, v in zip(row, values, strict=True)) / row.sum() for row in shares])
        slots = layer.gru(read, slots)
        slots = slots + layer.mlp(slots)
    found = layer(first[None], features[None])
    assert_close(found, (slots[None], shares[None]))


@pytest.mark.parametrize("module", [steve, slate, dinosaur_resnet])
def test_with_a_head_start_untrained_slots_keep_their_clusters(module, resnet50):
    changes, rounds = ({"encoder": resnet50}, [3]) if module is dinosaur_resnet else ({}, [])
    layer, centres = quick(module, dim=32, iterations=3, **changes).slot_attention, torch.randn(1, 4, 32)
    features = centres.repeat(1, 5, 1) + torch.randn(1, 20, 32) / 4
    _, masks = layer(centres + torch.randn(1, 4, 32) / 2, features, *rounds)
    assert masks[0].argmax(0).tolist() == [0, 1, 2, 3] * 5


@pytest.mark.parametrize("module", [savi, steve])
def test_frame_by_frame_equals_the_whole_clip_and_needs_only_frames(module):
    model, batch, state = quick(module).eval(), clip(3), None
    whole = model(batch)["masks"]
    for t in range(3):
        out = model({"video": batch["video"][:, t : t + 1]}, state)
        state = out["state"]
        assert_close(out["masks"][:, 0], whole[:, t])
    assert not torch.allclose(model({"video": batch["video"][:, 2:]})["masks"], out["masks"], atol=1e-5)


@pytest.mark.parametrize("module", [savi, steve])
def test_the_memory_is_motoks_conv_gru(module):
    encoder, gru, video = module.Encoder(8, 1, 6, 8).eval(), motok.ConvGRU(16, 6), torch.rand(1, 2, 3, 16, 16)
    gru.load_state_dict({name: encoder.state_dict()[name] for name in gru.state_dict()})
    memory = torch.zeros(1, 6, 4, 4)
    for frame in video.unbind(1):
        memory = gru(encoder.resnet(2 * frame - 1), memory)
    assert_close(encoder(video, None)[1], memory)


@pytest.mark.parametrize(
    "flags",
    ["savi --space flow_depth", "steve --motion flow --decoder perceiver", "slate", "dinosaur_resnet --scratch"],
)
def test_it_trains_resumes_exactly_and_predicts(run, encoder, flags):
    flags = [*f"--model {flags} --height 32 --width 32 --schedule exponential".split()]
    flags += ["--encoder", encoder] if "--scratch" in flags else []
    whole, parts = run(*flags, name="whole"), run(*flags, "--steps", 1, name="parts")
    run("--resume", parts, name="parts")
    assert_close(checkpoint.load(parts)["weights"], checkpoint.load(whole)["weights"], rtol=0, atol=0)
    assert scores(whole)["protocol"]["mask_source"] == ("decoder" if "savi" in flags else "attention")
    assert predict.find(torch.randint(256, (40, 60, 3)).byte().numpy(), whole).ids.shape == (1, 40, 60)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("savi --height 40", "multiples of 16"),
        ("savi --layers 2 --strided 2", "--strided"),
        ("savi --strided 1", "--kernel 3"),
        ("savi --channels 4", "--channels"),
        ("steve --heads 5", "--heads"),
        ("slate --dropout 1", "--dropout"),
        ("steve --hide 2", "--hide"),
    ],
)
def test_impossible_settings_get_one_line(run, flags, cause):
    assert cause in fails(run, "--model", *flags.split())


# ---- SAVi ----


def test_savis_loss_against_a_loop():
    model, batch = quick(savi, space="flow_depth", slots=3, cell=2, guide=False), clip(1)
    batch["flow"] = batch["flow"] * 3 - 1.5  # a fiftieth of the diagonal is 0.9 pixels, so some is too fast
    painted = outputs_of(model.decoder.paint)
    out, total = model(batch), 0
    for y, x in product(range(16), repeat=2):
        target = 0
        for row, column in product((2 * y, 2 * y + 1), (2 * x, 2 * x + 1)):
            flow, depth = batch["flow"][0, 0, :, row, column], batch["depth"][0, 0, :, row, column]
            target += torch.cat([flow / max(flow.norm(), 32 * 2**0.5 / 50), (1 + depth).log()]) / 4
        colours, alphas = painted[0][:, :3, y, x], painted[0][:, 3, y, x].exp()
        assert_close(out["masks"][0, 0, :, y, x], alphas / alphas.sum())
        total += (alphas @ colours / alphas.sum() - target).square().mean() / 256
    assert_close(out["loss"], total)


def test_guided_slots_paint_where_they_attend_and_answer_for_their_own_errors():
    model, batch, read = quick(savi, slots=3), clip(1), []
    attend, painted = model.corrector.forward, outputs_of(model.decoder.paint)
    model.corrector.forward = lambda *inputs: read.append(attend(*inputs)) or read[-1]
    out, target = model(batch), F.avg_pool2d(savi.as_target("flow", batch["flow"])[0], 4)
    wishes = painted[0][:, 2].exp() * read[-1][1].view(3, 8, 8)
    assert_close(out["masks"][0, 0], wishes / wishes.sum(0), atol=1e-4, rtol=0)
    errors = [(out["masks"][0, 0, k] * (painted[0][k, :2] - target).square()).mean() for k in range(3)]
    assert_close(out["loss"], sum(errors))


def test_each_slot_measures_the_speed_of_what_it_holds():
    y, x = torch.meshgrid(torch.arange(32.0), torch.arange(64.0), indexing="ij")

    def spots(*centres):
        return sum((-((y - cy) ** 2 + (x - cx) ** 2) / 50).exp() for cy, cx in centres).expand(1, 3, -1, -1)

    left = (torch.arange(16) < 8).repeat(8).float()
    before, after = spots((16, 16), (16, 48)), spots((17, 16), (16, 47.5))
    slots = savi.with_flow(torch.ones(1, 2, 3), torch.stack([left, 1 - left])[None], before, after)[0]
    pixels = 2 * (slots[:, :2] / 4).atanh() / 1.5
    assert_close(pixels, torch.tensor([[1, 0], [0, -0.5]]), atol=0.1, rtol=0)
    assert slots[:, 2].tolist() == [1, 1]


def test_true_boxes_against_scipy():
    ids = torch.zeros(1, 20, 40).long()
    ids[0, 2:9, 30:], ids[0, 0, 3], ids[0, 15, 7], ids[0, 19] = 1, 3, 3, 255
    expected = torch.zeros(5, 4)
    for i, box in enumerate(ndimage.find_objects(ids[0].numpy(), max_label=4), 1):
        if box:
            expected[i] = torch.tensor([box[0].start / 20, box[1].start / 40, box[0].stop / 20, box[1].stop / 40])
    assert_close(savi.true_boxes(ids, 5)[0], expected)


def test_boxes_take_the_first_frames_labels_and_say_so(run, capsys, tmp_path):
    model, batch = quick(savi, boxes=True).eval(), clip(2)
    truth = torch.zeros(1, 2, 32, 32).long()
    masks = model(batch | {"truth": truth})["masks"]
    for t, same in (1, True), (0, False):
        truth[0, t, 3:9, 3:9] = 1
        assert model(batch | {"truth": truth})["masks"].equal(masks) == same
    assert "truth" not in quick(savi).needs

    out = run("--model", "savi", "--boxes")
    assert "uses labels" in capsys.readouterr().out and "uses_labels" in scores(out)["protocol"]
    picture(tmp_path / "a.png")
    assert "--boxes" in fails(predict.main, [str(x) for x in (out, tmp_path / "a.png", "--out", tmp_path / "found")])
    picture(tmp_path / "photos/b.png")
    unlabelled = ["--data", "folder", "--data_dir", tmp_path / "photos", "--space", "rgb", "--out", tmp_path / "b"]
    assert "--boxes" in fails(run, "--model", "savi", "--boxes", *unlabelled)


# ---- STEVE and SLATE ----


@pytest.mark.parametrize("module", [steve, slate])
def test_with_colour_is_motoks(module):
    slots, masks, frame = torch.randn(2, 3, 8), torch.rand(2, 3, 4, 6), torch.rand(2, 3, 16, 24)
    assert_close(
        module.with_colour(slots, masks, 2 * frame - 1), motok_plus.with_colour(slots, masks.flatten(2), frame)
    )


@pytest.mark.parametrize("module", [steve, slate])
def test_a_palette_token_is_the_nearest_colour_even_in_training(module):
    dvae, images = quick(module).dvae.train(), (torch.rand(1, 3, 8, 8) * 2 - 1).repeat_interleave(4, 2)
    ids, _ = dvae(images.repeat_interleave(4, 3))
    distances = torch.cdist(images[0, :, ::4].flatten(1).T, dvae.encoder[1].weight.flatten(1) / 20)
    assert ids.flatten().tolist() == distances.argmin(1).tolist()


def test_hidden_tokens_tell_the_decoder_nothing():
    one, other = torch.randint(64, (2, 1, 8, 8))
    embedding, decoder, slots = quick(slate).embedding, quick(steve).decoder, torch.randn(1, 3, 48)
    for hide in (0.0, 1.0):
        assert embedding(one, hide).equal(embedding(other, hide)) == hide
        assert decoder(one, slots, hide).equal(decoder(other, slots, hide)) == hide


@pytest.mark.parametrize("module", [steve, slate])
def test_gumbel_softmax_draws_tokens_as_often_as_the_softmax_says(module):
    chances = torch.tensor([0.6, 0.3, 0.1])
    logits = chances.log().expand(20_000, 3).clone().requires_grad_()
    warm, cold = (module.gumbel_softmax(logits, temperature) for temperature in (1.0, 0.01))
    for draws in (warm, cold):
        assert draws.argmax(1).bincount() / 20_000 == approx(chances, abs=0.01)
    assert warm.amax(1).mean() < 0.8 and cold.amax(1).mean() > 0.99 and warm.requires_grad


@pytest.mark.parametrize("module, frames", [(steve, 2), (slate, 1)])
def test_the_temperature_follows_a_cosine_over_the_steps(module, frames):
    model, found = quick(module, cooling=4, batch_size=2, frames=frames), []
    for _ in range(6):
        found.append(model.dvae.temperature().item())
        for _ in range(2):  # a batch in two parts
            model.train()(clip(frames))
        model.eval()(clip(frames))
    assert found == approx([1, 0.8682, 0.55, 0.2318, 0.1, 0.1], abs=1e-4)


@pytest.mark.parametrize("module, changes", [(slate, {}), (steve, {}), (steve, {"decoder": "perceiver"})])
def test_the_token_loss_against_predicting_one_token_at_a_time(module, changes):
    model, video, total = quick(module, patch=8, layers=2, hide=0, colour=False, **changes), clip(1)["video"], 0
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
    assert quick(module)(clip(1, 48, 24))["masks"].shape[3:] == (12, 6)


@pytest.mark.parametrize("decoder, moved", [("transformer", list(range(4, 16))), ("perceiver", [4])])
def test_which_predictions_a_token_reaches(decoder, moved):
    model, ids, slots = quick(steve, patch=8, decoder=decoder), torch.zeros(1, 16).long(), torch.randn(1, 3, 48)
    other = ids.index_fill(1, torch.tensor(3), 1)
    change = (model.decoder(ids.view(1, 4, 4), slots) - model.decoder(other.view(1, 4, 4), slots)).abs().amax(2)[0]
    assert (change > 1e-6).nonzero()[:, 0].tolist() == moved


@pytest.mark.parametrize("ids", [[0], [0, 2, 5], range(7)])
def test_steve_ms_motion_loss_is_motoks(ids):
    masks = torch.randn(2, 4, 16).softmax(1)
    motion = torch.tensor(ids)[torch.randint(len(ids), (2, 16, 16))]
    assert_close(
        steve.motion_loss(masks, motion), motok_plus.motion_loss(masks, motok.segments(motion, int(motion.max())))
    )
    out = quick(steve, motion="gt", motion_weight=3)(clip())
    assert_close(out["loss"], sum(out["losses"].values()) + 2 * out["losses"]["motion"])


# ---- DINOSAUR with a ResNet ----


def test_resnet50s_features_equal_timms(timm):
    theirs = timm.create_model("resnet50.a1_in1k").eval()
    theirs.load_state_dict(load_file(from_hub(dinosaur_resnet.RESNET50)))
    model, photo = quick(dinosaur_resnet).train(), torch.rand(1, 3, 96, 64)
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
    model = quick(dinosaur_resnet, scratch=True, encoder=encoder, sample=0, spotlight=False).eval()
    video, features = clip(1)["video"], torch.randn(1, 1, 2, 2, 64)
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
    assert_close(dinosaur_resnet.draw_near(decoder, slots, positions, 0 * bias), (y, masks))
    assert_close(dinosaur_resnet.draw_near(decoder, slots, positions, bias)[1], (masks.log() + bias).softmax(1))


@pytest.mark.parametrize("name, teacher", [("quick", "dinov2_small"), ("paper", "dino_vitb16")])
def test_scratch_has_a_vit_to_redraw(name, teacher):
    assert replace(dinosaur_resnet.preset(name, "coco"), scratch=True).encoder == teacher


# ---- The papers' sizes ----


@pytest.mark.parametrize("module", [savi, steve, slate, dinosaur_resnet])
def test_paper_has_no_addition_and_an_older_checkpoint_gets_none(module):
    names = "head_start centre measure guide forget boxes colour palette hide waves spotlight".split()
    for config in (module.Config(), *(module.preset("paper", data) for data in ("shapes", "movi_e", "coco"))):
        assert not any(getattr(config, name, False) for name in names)


@pytest.mark.parametrize(
    "module, changes, masks",
    [
        (savi, {"space": "flow_depth"}, (24, 128, 128)),
        (steve, {}, (24, 32, 32)),
        (steve, {"motion": "flow", "decoder": "perceiver"}, (24, 32, 32)),
        (slate, {}, (24, 32, 32)),
        (dinosaur_resnet, {}, (7, 14, 14)),
        (dinosaur_resnet, {"scratch": True}, (7, 14, 14)),
    ],
)
def test_a_step_of_the_paper_preset_moves_every_weight(module, changes, masks, resnet50, tmp_path):
    config = module.preset("paper", "coco" if module is dinosaur_resnet else "movi_e")
    if module is dinosaur_resnet:
        save_file(vit_weights(768, depth=1), vit := tmp_path / "vit.safetensors")
        changes = changes | {"encoder": str(vit) if changes else resnet50}
    model = module.Model(replace(config, **changes)).train()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    out = model({name: x for name, x in clip(1, config.height, config.width).items() if name in model.needs})
    out["loss"].backward()
    train.make_optimizers(model)[0].step()
    assert out["masks"].shape[2:] == masks
    still = [name for name, x in model.state_dict().items() if x.equal(before[name])]
    assert still == [name for name in before if name.startswith("frozen.")]


def test_paper_presets_are_their_papers_tables():
    def facts(config, names):
        return [getattr(config, name) for name in names.split()]

    shared = "slots channels blocks memory dim frames steps batch_size optimizer lr warmup schedule half_life clip"
    for module, data in product([savi, steve], ["movi_c", "movi_e", "tri_pd", "kitti"]):  # MoTok, Appendix D.2
        assert facts(module.preset("paper", data), shared) == facts(motok_plus.preset("paper", data), shared)
    assert facts(savi.preset("paper", "movi_e"), "space hidden layers kernel cell strided") == ["flow", 64, 6, 5, 16, 4]
    c = steve.preset("paper", "movi_e")  # the defaults of its authors' code
    assert facts(c, "motion tokens patch hidden layers heads dropout cooling") == [
        "none",
        4096,
        4,
        192,
        8,
        4,
        0.1,
        30_000,
    ]

    for data, row in {"movi_c": [11, 4], "movi_e": [24, 4], "coco": [7, 8]}.items():  # DINOSAUR, Table 16
        c = slate.preset("paper", data)
        assert facts(c, "slots heads") == row and (c.height // c.patch) * (c.width // c.patch) == 1024
        assert facts(c, "steps batch_size warmup lr half_life clip") == [200_000, 64, 30_000, 3e-4, 250_000, 1]
        assert facts(c, "dropout tokens cooling layers dim iterations") == [0.1, 4096, 30_000, 8, 192, 7]

    shared = "slots dim iterations layers hidden height steps batch_size optimizer lr warmup half_life clip masks"
    c = dinosaur_resnet.preset("paper", "coco")  # DINOSAUR, Appendix C.1
    assert facts(c, shared) == facts(train.MODELS["dinosaur"].preset("paper", "coco"), shared)
    assert sum(p.numel() for p in dinosaur_resnet.resnet34(c.channels, c.blocks, c.stride).parameters()) == 21_284_672
