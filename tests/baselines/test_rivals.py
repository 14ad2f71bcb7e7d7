"""What the rivals share with every model, and their papers' sizes."""

import math
from dataclasses import asdict, replace
from itertools import groupby, product

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import motok
import predict
import slot_attention
import train
from additions import motok_plus
from baselines import dinosaur_resnet, savi, slate, steve
from nanoslots import checkpoint
from tests.helpers.commands import fails, scores
from tests.helpers.models import quick_rival, random_clip, vit_weights


def test_slot_attention_against_a_loop():
    layer, first, features = slot_attention.SlotAttention(8, 2), torch.randn(3, 8), torch.randn(5, 8) * 3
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
    changes = {"encoder": resnet50} if module is dinosaur_resnet else {}
    model, centres = quick_rival(module, dim=32, iterations=3, **changes), torch.randn(1, 4, 32)
    features = centres.repeat(1, 5, 1) + torch.randn(1, 20, 32) / 4
    slots = centres + torch.randn(1, 4, 32) / 2
    if module is steve:
        for _ in range(3):
            slots, masks = model.corrector(slots, features)
    else:
        _, masks = model.slot_attention(slots, features)
    assert masks[0].argmax(0).tolist() == [0, 1, 2, 3] * 5


@pytest.mark.parametrize("module", [savi, steve])
def test_frame_by_frame_equals_the_whole_clip_and_needs_only_frames(module):
    model, batch, state = quick_rival(module).eval(), random_clip(3), None
    whole = model(batch)["masks"]
    for t in range(3):
        out = model({"video": batch["video"][:, t : t + 1]}, state)
        state = out["state"]
        assert_close(out["masks"][:, 0], whole[:, t])
    assert not torch.allclose(model({"video": batch["video"][:, 2:]})["masks"], out["masks"], atol=1e-5)


def test_the_memory_is_motoks_conv_gru():
    encoder, gru, video = savi.Encoder(8, 1, 6, 8).eval(), motok.ConvGRU(16, 6), torch.rand(1, 2, 3, 16, 16)
    gru.load_state_dict(encoder.conv_gru.state_dict())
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
    assert predict.find(torch.randint(256, (40, 60, 3)).byte().numpy(), whole, device="cpu").ids.shape == (1, 40, 60)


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
        ("dinosaur_resnet --layers 1", "--layers"),
    ],
)
def test_impossible_settings_get_one_line(run, flags, cause):
    assert cause in fails(run, "--model", *flags.split())


ADDITIONS = {
    savi: ["head_start", "centre", "measure", "guide", "forget", "boxes"],
    steve: ["head_start", "centre", "colour", "palette", "hide"],
    slate: ["head_start", "centre", "colour", "palette", "hide"],
    dinosaur_resnet: ["head_start", "final_norm", "sample", "waves", "spotlight"],
}


@pytest.mark.parametrize("module", ADDITIONS)
def test_paper_has_no_addition_and_an_older_checkpoint_gets_none(module, run, resnet50, tmp_path):
    def in_use(config):
        return [name for name in ADDITIONS[module] if getattr(config, name)]

    assert not any(in_use(module.preset("paper", data)) for data in ("shapes", "movi_e", "coco"))
    assert in_use(module.preset("quick", "toy"))  # so a setting that a checkpoint lacks must not come from its preset

    off = [f"--{name}=0" if name in ("hide", "sample") else f"--no-{name}" for name in ADDITIONS[module]]
    encoder = ["--encoder", resnet50] if module is dinosaur_resnet else []
    folder = run("--model", module.__name__.removeprefix("baselines."), "--height", 32, "--width", 32, *encoder, *off)
    saved = checkpoint.load(folder)
    older = {name: x for name, x in saved["settings"].items() if name not in [*ADDITIONS[module], "module"]}
    torch.save(saved | {"format": 1, "settings": older}, tmp_path / "older.pt")
    assert not in_use(checkpoint.load_model(tmp_path / "older.pt")[0].config)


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
    out = model({name: x for name, x in random_clip(1, config.height, config.width).items() if name in model.needs})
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
    resnet = slot_attention.resnet34(c.channels, c.stages, c.stride, c.blocks)
    assert sum(p.numel() for p in resnet.parameters()) == 21_284_672


# The parts of each rival before they shared their layers, in the order in which saved optimisers know them.
ENCODER = "first_slots encoder.resnet encoder.gates encoder.candidate encoder.project"
EARLIER_PARTS = {
    savi: f"{ENCODER} encoder.mlp predictor corrector decoder",
    steve: f"{ENCODER} encoder.position encoder.mlp predictor slot_attention dvae decoder.table decoder.dictionary "
    "decoder.prompt decoder.blocks decoder.head",
    slate: "dvae embedding.table embedding.dictionary mlp slot_attention decoder",
}


@pytest.mark.parametrize("module", EARLIER_PARTS)
def test_a_rivals_earlier_weights_find_their_places_and_keep_their_order(module, tmp_path):
    parts = EARLIER_PARTS[module].split()
    earlier_names = {".conv_gru.": ".", ".places.": "."}
    if module is steve:
        earlier_names |= {"corrector.": "slot_attention.", "project.2.code": "position"}

    def earlier(name):
        for new, old in earlier_names.items():
            name = name.replace(new, old)
        return name

    model = quick_rival(module)
    order = [next(filter(earlier(name).startswith, parts)) for name, _ in model.named_parameters()]
    assert [part for part, _ in groupby(order)] == parts

    weights = {earlier(name): x for name, x in model.state_dict().items()}
    if module is steve:  # this layer was a Linear
        weights["encoder.project.0.weight"] = weights["encoder.project.0.weight"].flatten(1)
    settings = asdict(model.config) | {"model": module.__name__.split(".")[-1], "module": module.__name__}
    train.write_checkpoint(tmp_path / "earlier.pt", {"settings": settings, "weights": weights})
    assert_close(checkpoint.load_model(tmp_path / "earlier.pt")[0].state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("module", [savi, steve])
def test_on_an_apple_gpu_batch_norm_never_gets_channels_last(module, monkeypatch):
    """No such GPU is here. So every tensor says that it is on one, and the frames come as data.py reads them."""
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    model, layouts = quick_rival(module), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    model(random_clip() | {"video": torch.rand(1, 2, 32, 32, 3).movedim(4, 2)})
    assert layouts and all(layouts)
