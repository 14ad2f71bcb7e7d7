"""DINOSAUR's equations against plain loops, and its ViT against other implementations."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import dinosaur
from tests.helpers.commands import fails
from tests.helpers.models import as_eq_2, small_dinosaur, vit_weights
from tests.helpers.project import ROOT, from_hub


@pytest.mark.parametrize("name", ["dinov2_small", "supervised_vitb16"])
@torch.no_grad()
def test_real_weights_equal_transformers(name):
    from transformers import AutoModel

    config = from_hub(dinosaur.ENCODERS[name], "preprocessor_config.json")
    with open(config) as file:
        config = json.load(file)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
    ours, photo = dinosaur.ViT(name), torch.rand(1, 3, 224, 224)
    theirs = AutoModel.from_pretrained(dinosaur.ENCODERS[name])((photo - mean) / std, output_hidden_states=True)
    assert_close(ours.norm(ours(photo)).flatten(1, 2), theirs.last_hidden_state[:, 1:], atol=1e-4, rtol=1e-4)
    assert_close(ours(photo, depth=9).flatten(1, 2), theirs.hidden_states[9][:, 1:], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["dino_vits8", "dino_vits16", "dino_vitb8", "dino_vitb16"])
@torch.no_grad()
def test_dino_layout_equals_a_random_timm_model(name, tmp_path, timm):
    theirs = timm.create_model(dinosaur.ENCODERS[name].removeprefix("timm/"), depth=2).eval()
    for p in theirs.parameters():
        p += torch.randn_like(p) * 0.02
    torch.save(theirs.state_dict(), tmp_path / "dino.pth")
    ours, photo = dinosaur.ViT(str(tmp_path / "dino.pth")), torch.rand(1, 3, 224, 224)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.forward_features((photo - mean) / std)[:, 1:]
    assert_close(ours.norm(ours(photo)).flatten(1, 2), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("key", ["cls_token", "blocks.1.mlp.fc2.bias", "norm.weight"])
def test_a_missing_tensor_is_an_error(tmp_path, run, key):
    save_file({k: v for k, v in vit_weights().items() if k != key}, tmp_path / "vit.safetensors")
    assert "lacks" in fails(run, "--model", "dinosaur", "--encoder", tmp_path / "vit.safetensors")
    assert "absent.pth" in fails(run, "--model", "dinosaur", "--encoder", tmp_path / "absent.pth")


@pytest.mark.parametrize("kind", ["ViT", "Dinov2"])
@torch.no_grad()
def test_the_encoder_may_be_a_folder_from_save_pretrained(kind, tmp_path):
    import transformers

    sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=1, image_size=32, patch_size=16)
    config = getattr(transformers, f"{kind}Config")(**sizes, intermediate_size=256, layer_norm_eps=1e-6)
    theirs = getattr(transformers, f"{kind}Model")(config).eval()
    for p in theirs.parameters():
        p += torch.randn_like(p) * 0.05
    theirs.save_pretrained(tmp_path)
    torch.save({}, tmp_path / "training_args.bin")  # a Trainer leaves this too
    ours, photo = dinosaur.ViT(str(tmp_path)), torch.rand(1, 3, 32, 32)
    expected = theirs((photo - ours.mean) / ours.std).last_hidden_state[:, 1:]
    assert_close(ours.norm(ours(photo)).flatten(1, 2), expected, atol=1e-4, rtol=1e-4)


def test_the_encoder_may_be_its_folder_in_the_hubs_cache(tmp_path):
    """Two revisions link to one file. An empty file notes that a third had none."""
    weights = vit_weights()
    for folder in "blobs", "snapshots/a", "snapshots/b", ".no_exist/c":
        (tmp_path / folder).mkdir(parents=True)
    save_file(weights, tmp_path / "blobs/0f")
    (tmp_path / ".no_exist/c/model.safetensors").touch()
    try:
        for revision in "ab":
            (tmp_path / f"snapshots/{revision}/model.safetensors").symlink_to(tmp_path / "blobs/0f")
    except OSError:
        pytest.skip("needs symbolic links")
    assert torch.equal(dinosaur.ViT(str(tmp_path)).cls_token, weights["cls_token"])


@pytest.mark.parametrize("numpy_module", [b"numpy.core.", b"numpy._core."])
def test_the_encoder_may_be_the_teacher_in_a_checkpoint_of_dinos_training(numpy_module, tmp_path):
    teacher, student = vit_weights(), vit_weights()
    head = {"head.mlp.0.weight": torch.ones(8, 64), "head.last_layer.weight_v": torch.ones(8, 8)}
    content = {
        "student": {f"module.backbone.{name}": x for name, x in student.items()},
        "teacher": {f"backbone.{name}": x for name, x in teacher.items()} | head,
        "optimizer": {"param_groups": [{"lr": np.linspace(0, 1, 5)[1]}]},
        "args": Namespace(arch="vit_small"),
    }
    file = tmp_path / "checkpoint.pth"
    torch.save(content, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core.", numpy_module))
    vit = dinosaur.ViT(str(file))
    assert torch.equal(vit.cls_token, teacher["cls_token"]) and not vit.supervised


@pytest.mark.parametrize(
    "name, said",
    [
        ("absent.pth", "no such file"),
        ("./absent", "no such file"),
        ("weights/dino/absent", "no such file"),
        ("~/absent", "no such file"),
        ("empty", "0 files of weights; give the one"),
        ("two", "2 files of weights; give the one"),
    ],
)
def test_a_path_without_one_file_of_weights_gets_one_line(name, said, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    for folder in "empty", "two":
        (tmp_path / folder).mkdir()
    for file in "ab":
        torch.save(vit_weights(), tmp_path / f"two/{file}.pth")
    assert said in fails(run, "--model", "dinosaur", "--encoder", name)


@pytest.mark.parametrize("changes", [{}, {"sample": 5}, {"decoder": "transformer"}])
def test_all_learns_but_the_encoder(encoder, changes):
    model = small_dinosaur(encoder, **changes).train()
    before = {name: p.clone() for name, p in model.named_parameters()}
    model({"video": torch.rand(2, 1, 3, 64, 64)})["loss"].backward()
    torch.optim.Adam(model.parameters()).step()
    assert all(torch.equal(p, before[name]) == name.startswith("frozen.") for name, p in model.named_parameters())


def test_slot_attention_equals_its_plain_form():
    module, slots, x = dinosaur.SlotAttention(8), torch.randn(3, 8), torch.randn(5, 8)
    fast = module(slots[None], x[None], 2)
    keys, values = module.key(module.norm(x)), module.value(module.norm(x))
    for _ in range(2):
        masks = (module.query(slots) @ keys.T / 8**0.5).softmax(0)
        slots = module.gru(masks / masks.sum(1, keepdim=True) @ values, slots)
        slots = slots + module.mlp(slots)
    assert_close(fast, (slots[None], masks[None]))


def test_with_the_head_start_a_round_is_close_to_a_step_of_k_means():
    layer, centres = dinosaur.SlotAttention(64), torch.randn(1, 4, 64)
    features = centres.repeat(1, 20, 1) + torch.randn(1, 80, 64) / 2
    guesses = centres + torch.randn(1, 4, 64)

    def likeness():
        return torch.cosine_similarity(layer(guesses, features, 1)[0], centres, dim=2).min()

    assert likeness() < 0.6
    layer.start_as_k_means()
    assert likeness() > 0.9 and layer(guesses, features, 5)[1][0].argmax(0).tolist() == [0, 1, 2, 3] * 20


def test_warm_rounds_count_as_rounds_but_pass_the_gradient_straight_through(encoder):
    model, features = small_dinosaur(encoder, warm_iterations=3, iterations=2).eval(), torch.randn(2, 2, 2, 64)
    warm = model.group(features)
    model.config = replace(model.config, warm_iterations=0, iterations=5)
    assert_close(warm, model.group(features))

    layer = model.slot_attention
    layer.warmed(layer.first_slots(1, 3), model.project(features[:1].flatten(1, 2)), 3).sum().backward()
    learning = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert learning == ["slot_attention.mean", "slot_attention.log_std"] and (layer.mean.grad == 3).all()


def test_eq_2_against_a_loop(encoder):
    config = dinosaur.Config(encoder, slots=4, dim=8, decoder="mlp", hidden=16, height=32, width=48)
    model, slots, attention = dinosaur.Model(config), torch.randn(2, 4, 8), torch.rand(2, 4, 2, 3)
    y, _, masks = model.decode(slots, torch.zeros(2, 2, 3, 64), attention)
    decoder = model.decoder
    for b, n in np.ndindex(2, 6):
        x = decoder.first(slots[b] + decoder.table[0, :, n // 3, n % 3]).relu()
        x = decoder.middle[1](decoder.middle[0](x).relu()).relu()
        m = decoder.alpha(x).softmax(0)
        assert_close((y[b, n], masks.flatten(2)[b, :, n]), ((decoder.feature(x) * m).sum(0), m[:, 0]))


@torch.no_grad()
@pytest.mark.parametrize("name", ["dino_vits16", "dino_vitb16", "supervised_vits16"])
def test_the_real_weights_equal_timms(name, timm):
    file = from_hub(dinosaur.ENCODERS[name])
    theirs = timm.create_model(dinosaur.ENCODERS[name].removeprefix("timm/"), checkpoint_path=file).eval()
    ours, photo = dinosaur.ViT(name), torch.rand(1, 3, 224, 224)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.forward_features((photo - mean) / std)[:, 1:]
    assert_close(ours.norm(ours(photo)).flatten(1, 2), expected, atol=1e-4, rtol=1e-4)


def test_a_transformers_mask_is_its_last_attention_to_that_slot():
    decoder, slots, target = dinosaur.PatchTransformer(8, 16, 16, 2, 1), torch.randn(1, 3, 8), torch.randn(1, 6, 16)
    asked, layer = [], decoder.blocks[-1].slots
    layer.register_forward_pre_hook(lambda _, inputs: asked.extend(inputs))
    _, masks = decoder(slots, target)
    (wq, wk, _), (bq, bk, _) = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    keys = decoder.embed_slots(slots)[0] @ wk.T + bk
    assert_close(masks[0], (keys @ (asked[0][0] @ wq.T + bq).T / 4).softmax(0))


def test_eq_1(encoder):
    model, h = small_dinosaur(encoder).eval(), torch.randn(2, 1, 4, 4, 64)
    out = model({"features": h})
    y, _ = as_eq_2(model.decoder, out["slots"][:, 0], dinosaur.BroadcastMLP.positions(model.decoder, 4, 4))
    assert_close(out["loss"], (y - h.flatten(1, 3)).square().mean())


@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_no_position_sees_itself_or_its_future(training):
    decoder = dinosaur.PatchTransformer(8, 16, 16, 2, 4).train(training)
    slots, target = torch.randn(1, 3, 8), torch.randn(1, 6, 16)
    for n in range(5):
        changed = target.clone()
        changed[:, n] += torch.randn(16)
        moved = (decoder(slots, changed)[0] - decoder(slots, target)[0]).abs().amax(2)[0] > 1e-6
        assert moved.tolist() == [False] * (n + 1) + [True] * (5 - n)


@torch.no_grad()
def test_evaluation_is_independent_of_the_batch(encoder):
    model, video = small_dinosaur(encoder, slots=11).eval(), torch.rand(3, 1, 3, 48, 96)
    masks = model({"video": video})["masks"]
    assert masks.shape == (3, 1, 11, 3, 6)
    assert_close(masks[2:], model({"video": video[2:]})["masks"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name, slots, patches", [("movi_c", 11, 28), ("movi_e", 24, 28), ("voc", 6, 14), ("coco", 7, 14)]
)
def test_a_step_of_each_paper_architecture(name, slots, patches, tmp_path):
    config = dinosaur.preset("paper", name)
    save_file(vit_weights(768, int(config.encoder.removeprefix("dino_vitb")), depth=1), tmp_path / "vit.safetensors")
    model = dinosaur.Model(replace(config, encoder=str(tmp_path / "vit.safetensors")))
    out = model({"video": torch.rand(1, 1, 3, 224, 224)})
    out["loss"].backward()
    assert out["masks"].shape == (1, 1, slots, patches, patches) and model.slot_attention.mean.grad.isfinite().all()


def test_a_sample_of_patches_is_held_against_its_own_features(encoder, monkeypatch):
    model, h, order = small_dinosaur(encoder, sample=3), torch.randn(2, 1, 4, 4, 64), torch.randperm(16)
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: order)
    out = model({"features": h})
    y, _ = as_eq_2(model.decoder, out["slots"][:, 0], dinosaur.BroadcastMLP.positions(model.decoder, 4, 4))
    assert_close(out["loss"], (y - h.flatten(1, 3))[:, order[:3]].square().mean())


@pytest.mark.parametrize("file", ["motok.py", "dinosaur.py"])
def test_a_new_decoder_name_builds_nothing_in_silence(student, run, encoder, file):
    student(("decoder: Literal[", 'decoder: Literal["new", '), file=file)
    assert "--decoder new" in fails(
        run, "--model", "mine", "--decoder", "new", *["--encoder", encoder] * ("dino" in file)
    )


def test_a_vit_whose_heads_may_have_another_width_is_refused(tmp_path):
    torch.save({"patch_embed.proj.weight": torch.zeros(1280, 3, 2, 2)}, tmp_path / "huge.pth")
    with pytest.raises(ValueError, match="heads may not be 64 wide"):
        dinosaur.ViT(str(tmp_path / "huge.pth"))


def test_paper_presets_are_table_14():
    """Every setting. `hidden` is the MLP decoder's width, and `heads` is for the Transformer decoder."""
    coco = dict(encoder="dino_vitb16", slots=7, dim=256, iterations=3, decoder="transformer", layers=4, hidden=2048)
    coco |= dict(heads=8, masks="decoder", height=224, width=224, frames=9, flip=True, crop=False, steps=500_000)
    coco |= dict(batch_size=64, optimizer="adam", lr=4e-4, warmup=10_000, schedule="exponential", half_life=100_000)
    coco |= dict(clip=1, sample=0, final_norm=False, head_start=False, warm_iterations=0, photo_count=0, max_epochs=0)
    movi = coco | dict(encoder="dino_vitb8", dim=128, decoder="mlp", hidden=1024, flip=False)
    assert vars(dinosaur.preset("paper", "coco")) == coco
    assert vars(dinosaur.preset("paper", "voc")) == coco | dict(slots=6, heads=4, crop=True, steps=250_000)
    assert vars(dinosaur.preset("paper", "movi_c")) == movi | dict(slots=11)
    assert vars(dinosaur.preset("paper", "movi_e")) == movi | dict(slots=24)


def test_final_norm_takes_the_features_after_the_vits_last_layer_norm(encoder):
    video = torch.rand(2, 1, 3, 64, 64)
    before, after = (small_dinosaur(encoder, final_norm=flag).encode(video) for flag in (False, True))
    weights = load_file(encoder)
    standard = (before - before.mean(-1, keepdim=True)) / (before.var(-1, correction=0, keepdim=True) + 1e-6).sqrt()
    assert_close(after, standard * weights["norm.weight"] + weights["norm.bias"], atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.1


def test_without_a_network_the_encoders_error_names_the_cure(tmp_path):
    """The hub's own client runs, against an address on this machine where nothing listens."""
    env = os.environ | {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, ROOT / "train.py", "--model", "dinosaur", "--out", tmp_path / "run"]
    (line,) = subprocess.run(command, env=env, capture_output=True, text=True).stderr.splitlines()
    assert "no trusted connection" in line and "give that file as --encoder" in line
