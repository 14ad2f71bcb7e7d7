"""A student's own module in train.fit."""

import csv
import io
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evaluate
import metrics
import motok
import train
from additions import motok_plus
from data import InputError
from dinosaur import Dinosaur
from nanoslots import checkpoint, records
from tests.helpers.commands import fails
from tests.helpers.own_module import BRIEF, CLIPS, MASKS, VAL, Palette


@pytest.mark.curves
def test_a_module_is_trained_in_place_scored_by_its_masks_and_loaded_again(tmp_path):
    model, before = Palette(), Palette().colours
    scores = train.fit(model=model, data=(CLIPS, MASKS), val=VAL, out=tmp_path, **BRIEF | dict(steps=4, lr=0.1))
    assert not torch.equal(model.colours, before) and not model.training
    assert {name for batch in model.seen for name in batch} == {"video"}  # no label
    pred = model({"video": VAL[0].contiguous()})["masks"].argmax(2)
    assert scores["mbo"] == pytest.approx(100 * np.mean(list(map(metrics.mbo, pred, VAL[1]))), abs=0.01)
    assert scores["mbo"] > 95 > 50 > scores["block_pattern"]["mbo"] and scores["protocol"]["slots"] == 3
    assert {"log.csv", "masks.png", "masks.gif", "metrics.json"} <= {file.name for file in tmp_path.iterdir()}

    again = Palette()
    again.load_state_dict(torch.load(tmp_path / "checkpoint.pt", weights_only=True)["weights"])
    assert_close(again.state_dict(), model.state_dict())
    assert "load_state_dict" in fails(evaluate.main, [str(tmp_path), "--device", "cpu"])


def test_a_resumed_module_ends_like_an_unbroken_one(tmp_path):
    flags = dict(data=CLIPS, batch_size=2, lr=0.1, schedule="exponential", device="cpu")
    whole, resumed = Palette(), Palette()
    train.fit(model=whole, steps=6, out=tmp_path / "a", **flags)
    train.fit(model=Palette(), steps=3, out=tmp_path / "b", **flags)
    train.fit(model=resumed, data=CLIPS, steps=6, out=tmp_path / "b", resume=True)
    assert torch.equal(resumed.colours, whole.colours)
    with pytest.raises(InputError, match="change in the frames to train on"):
        train.fit(model=Palette(), data=1 - CLIPS, steps=9, out=tmp_path / "b", resume=True)


def test_seeds_of_two_modules_and_of_motok_are_three_rows(tmp_path):
    flags = BRIEF | dict(data=CLIPS, motion=MASKS, val=VAL, seeds=[0, 1])
    for name, model in {"a": Palette, "b": lambda: Palette(), "c": "motok"}.items():
        train.fit(model=model, out=tmp_path / name, **flags)
    rows = csv.DictReader(io.StringIO(records.compare([tmp_path / name for name in "abc"], form="csv")))
    assert [(row["model"], row["seeds"]) for row in rows] == [("Palette", "2"), ("Palette", "2"), ("motok", "2")]
    a, b = (checkpoint.load(tmp_path / f"a/seed{n}")["weights"]["unused.bias"] for n in (0, 1))
    assert not torch.equal(a, b)
    assert "train.fit or evaluate.slots" in fails(evaluate.main, [str(tmp_path / "c/seed0"), "--device", "cpu"])


WRONG = {
    "floats in 0..1": dict(data=CLIPS * 255),
    "from -1": dict(data=CLIPS * 2 - 1),
    "black all over": dict(data=CLIPS.round().long()),
    r"\(T, 3, H, W\)": dict(data=CLIPS[:, :, :2]),
    "finite": dict(data=CLIPS / 0),
    "N > 0": dict(data=CLIPS[:0]),
    "its keys are": dict(data=[{"image": CLIPS[0]}]),
    "labels as 'truth'": dict(val=[{"video": CLIPS[0], "masks": MASKS[0]}]),
    "each of the 8 samples": dict(val=(CLIPS, MASKS[:3])),
    "T = 3": dict(val=(CLIPS, F.one_hot(MASKS).movedim(4, 2))),
    "does not fit": dict(val=(CLIPS, MASKS.mT)),
    "whole numbers": dict(val=(CLIPS, MASKS / 2)),
    "data of your own": dict(data="toy", motion=MASKS),
    "gave a tuple": dict(model=Palette(lambda out: (out["loss"], out["masks"]))),
    "gave the keys": dict(model=Palette(lambda out: {"masks": out["masks"]})),
    "one number": dict(model=Palette(lambda out: out | {"loss": out["masks"]})),
    "has a gradient": dict(model=Palette(lambda out: out | {"loss": out["loss"].detach()})),
    "sum to 1": dict(model=Palette(lambda out: {"loss": out["loss"], "masks": out["masks"].movedim(2, 4)})),
    "B = 2 and T = 3": dict(model=Palette(lambda out: out | {"masks": out["masks"].argmax(2)})),
    "looks for 'image'": dict(model=Palette(lambda out: out["image"])),
    "a function that makes": dict(seeds=[0, 1]),
    "built with": dict(slots=4),
    "must be a name": dict(model=3),
}


@pytest.mark.parametrize("said", WRONG)
def test_a_mistake_gets_one_sentence(said, tmp_path):
    with pytest.raises(InputError, match=said):
        train.fit(**BRIEF | dict(model=Palette(), data=CLIPS, out=tmp_path / "run") | WRONG[said])
    assert not (tmp_path / "run/checkpoint.pt").exists()


@pytest.mark.parametrize("how", ["passed", "in the samples", "found"])
def test_motion_masks_reach_the_module(how, tmp_path):
    noisy = (CLIPS + 0.05 * torch.rand(24, 32)).clamp(max=1)
    flags = {
        "passed": dict(data=noisy, motion=MASKS),
        "in the samples": dict(data=[{"video": x, "motion": y} for x, y in zip(noisy, MASKS, strict=True)]),
        "found": dict(data=noisy, motion="flow"),
    }
    model = Palette()
    train.fit(model=model, val=VAL, out=tmp_path, **BRIEF | flags[how])
    batch = model.seen[1]
    moving, squares = batch["motion"][:, 0] > 0, batch["video"][:, 0].amax(1) > 0.9
    assert (moving & squares).sum() / (moving | squares).sum() > (0.85 if how == "found" else 0.999)


@pytest.mark.parametrize("given", [dict(data=CLIPS, motion=MASKS), dict(data=CLIPS[:, 0]), dict(data="shapes")])
@pytest.mark.parametrize("name", ["MoTok", "Dinosaur", "dinosaur"])
def test_the_papers_classes_take_any_data(name, given, encoder, tmp_path):
    make = {
        "MoTok": lambda: motok.MoTok(slots=3, channels=8, blocks=1, memory=8, dim=16, height=32, width=32, lr=0.01),
        "Dinosaur": lambda: Dinosaur(encoder=encoder, slots=3, dim=16, layers=1, height=32, width=32, lr=0.01),
    }
    flags = dict(model=name, encoder=encoder, height=32, width=32)
    if name in make:
        flags = dict(model=make[name]())
    else:
        given = {"data": given["data"]}
    scores = train.fit(**BRIEF | flags | given, train_samples=2, val=VAL, out=tmp_path)
    assert scores["protocol"]["split"] == "the samples given as val" and scores["protocol"]["objects"] >= 8
    if name in make:
        saved = checkpoint.load(tmp_path)
        make[name]().load_state_dict(saved["weights"])
        assert (saved["settings"]["lr"], saved["settings"]["warmup"]) == (0.01, 40)  # not the paper's thousands


@pytest.mark.parametrize("whole", [True, False])
def test_seeds_may_not_share_weights_that_learn(tmp_path, whole):
    shared = Palette()

    def make():
        model = shared if whole else Palette()
        model.unused = shared.unused
        return model

    with pytest.raises(InputError, match="each seed needs new weights"):
        train.fit(model=make, data=CLIPS, seeds=[0, 1], out=tmp_path, **BRIEF)
    if not whole:
        shared.unused.requires_grad_(False)
        assert len(train.fit(model=make, data=CLIPS, seeds=[0, 1], out=tmp_path, **BRIEF)) == 2


def configured(config):
    model = Palette()
    model.config = config
    return model


def frozen_dataclass(**settings):
    return make_dataclass("Settings", settings, frozen=True, slots=True)(**settings)


@pytest.mark.parametrize("kind", [frozen_dataclass, SimpleNamespace, dict])
def test_a_modules_config_is_followed_and_left_as_it_is(tmp_path, kind):
    settings = dict(width=128, steps=7, lr=0.03, batch_size=3, optimizer="sgd", warmup=None)
    model = configured(kind(**settings))
    before = repr(model.config)
    train.fit(model=model, data=CLIPS, steps=2, optimizer="adam", device="cpu", out=tmp_path)
    used = checkpoint.load(tmp_path)["settings"]
    assert [used[name] for name in settings] == [32, 2, 0.03, 3, "adam", 40]
    assert repr(model.config) == before and model.seen[1]["video"].shape == (3, 3, 3, 24, 32)
    assert evaluate.slots(model, VAL).slots.shape == (4, 3, 3, 3)


@pytest.mark.parametrize("name, value", dict(steps=3, optimizer="sgd", clip="ViT-B/32", warmup=0.1, crop=224).items())
def test_a_setting_that_may_mean_something_else_is_asked_for(tmp_path, name, value):
    with pytest.raises(InputError, match=f"config.{name} .* give fit its own {name}="):
        train.fit(model=configured(frozen_dataclass(**{name: value})), data=CLIPS, device="cpu", out=tmp_path)


def test_the_ramp_follows_the_run_and_not_its_config(tmp_path):
    def trained(steps):
        sizes = dict(slots=3, channels=8, blocks=1, memory=8, dim=16, height=32, width=32)
        torch.manual_seed(0)
        model = motok_plus.Model(motok_plus.Config(**sizes, ramp=0.5, steps=steps, batch_size=2, lr=0.01))
        train.fit(model=model, data=CLIPS, motion=MASKS, out=tmp_path / str(steps), **BRIEF | dict(steps=3))
        assert model.config.steps == steps
        return model.state_dict()

    assert_close(trained(9000), trained(3), rtol=0, atol=0)


def test_fit_says_which_of_a_papers_settings_it_has_changed(tmp_path, capsys):
    model = motok.MoTok(lr=5e-4, slots=3, channels=8, blocks=1, memory=8, dim=16, token_dim=8, height=16, width=16)
    train.fit(model=model, data=CLIPS, motion="none", out=tmp_path, **BRIEF)
    assert "lr=0.001" in capsys.readouterr().out and checkpoint.load(tmp_path)["settings"]["lr"] == 0.001
