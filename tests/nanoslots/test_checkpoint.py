"""Finding a checkpoint, and loading it into the same model or another."""

import pytest
import torch
from torch.testing import assert_close

import predict
import train
from nanoslots import after_training, checkpoint, interface
from tests.helpers.commands import fails, weights
from tests.helpers.own_module import BRIEF, CLIPS, Palette
from tests.helpers.pictures import write_clip
from tests.helpers.project import ROOT
from tests.helpers.videos import RGB


@pytest.mark.parametrize("slots", [2, 11])
def test_another_number_of_slots_keeps_the_learned_ones(slots):
    saved = checkpoint.load(ROOT / "tests/format1/toy.pt")["weights"]["first_slots"].float()
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt", slots=slots)
    assert len(model.first_slots) == slots and torch.equal(model.first_slots[:8], saved[:slots])


def test_a_checkpoint_from_before_a_setting_keeps_its_behaviour():
    model, settings = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    assert "background" not in settings and not interface.has_background(model)
    assert after_training.of(model) == after_training.Steps()
    assert interface.motion_source(model) == "flow" and interface.draws_frames(model)
    assert checkpoint.load_model(ROOT / "tests/format1/toy.pt", refine=64)[0].config.refine == 64


def test_init_from_takes_the_widths_along_and_may_drop_the_ramp(run):
    first = run("--model", "motok_plus", "--channels", 8, "--ramp", 0.5)
    second = run("--init_from", first, "--ramp", 0, name="second")
    assert checkpoint.load(second)["settings"]["channels"] == 8 and "clips_seen" not in weights(second)


def test_init_from_another_frame_size(run):
    first = run()
    second = run("--init_from", first, "--height", 32, "--width", 96, "--slots", 10, "--lr", 1e-9, name="second")
    assert_close(weights(second)["conv_gru.gates.weight"], weights(first)["conv_gru.gates.weight"])
    assert weights(second)["decoder.queries.table"].shape[2:] == (8, 24)
    assert "does not fit" in fails(run, "--init_from", first, "--dim", 16, "--out", first.parent / "third")


SHORT_LESSON = dict(model="slot_attention", steps=2, batch_size=2, train_samples=2, val_samples=1, device="cpu")


def test_partial_takes_what_fits_and_lists_the_rest(tmp_path, capsys):
    train.fit(**SHORT_LESSON, seed=5, out=tmp_path / "a")
    deeper = SHORT_LESSON | dict(doublings=3, init_from=tmp_path / "a", lr=1e-9, out=tmp_path / "b")
    with pytest.raises(ValueError, match="--partial"):
        train.fit(**deeper)
    train.fit(**deeper, partial=True)
    said = capsys.readouterr().out
    assert "decoder.7.weight" in said and "decoder.5.weight" in said and "encoder." not in said
    a, b = (checkpoint.load(tmp_path / name)["weights"] for name in "ab")
    torch.testing.assert_close(a["slot_attention.gru.weight_hh"], b["slot_attention.gru.weight_hh"])
    train.fit(resume=tmp_path / "b", steps=3)


def test_the_home_folder_and_the_shipped_checkpoints_are_found_from_anywhere(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    few = dict(steps=1, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    train.fit(**few, out="~/tilde", data="shapes", init_from="checkpoints/shapes.pt")
    assert checkpoint.load(home / "tilde")["step"] == 1 and predict.find(RGB[0], "~/tilde", "cpu").ids.shape == (
        1,
        64,
        64,
    )
    assert not list(tmp_path.iterdir())


SMALL = SHORT_LESSON | dict(steps=1, height=32, width=32)


@pytest.mark.parametrize(
    "first, then",
    [
        ({"model": "dinosaur"}, None),
        ({"model": "dinosaur"}, "dinosaur_plus"),
        ({"model": "dinosaur_plus", "vit_block": 1}, None),
        ({"model": "dinosaur_plus", "vit_block": 1}, "dinosaur_ablation"),
    ],
)
def test_init_from_takes_the_runs_own_model_and_features(tmp_path, encoder, first, then):
    train.fit(**SMALL | first, encoder=encoder, out=tmp_path / "a")
    train.fit(**SMALL | {"model": then}, init_from=tmp_path / "a", partial=True, out=tmp_path / "b")
    settings = checkpoint.load(tmp_path / "b")["settings"]
    assert (settings["model"], settings["encoder"]) == (then or first["model"], encoder)
    assert settings.get("vit_block", 0) == first.get("vit_block", 0)


@pytest.mark.parametrize("name, data", [("motok", "toy"), ("motok_plus", "folder")])
def test_the_shipped_motok_starts_a_run_on_other_data(tmp_path, monkeypatch, name, data):
    monkeypatch.chdir(tmp_path)
    flags = SMALL | dict(model=None, data=data, init_from=f"checkpoints/{name}.pt", lr=1e-9)
    if data == "folder":
        write_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", 0)
        flags["data_dir"] = "in"
    train.fit(**flags)
    shipped, trained = weights(f"checkpoints/{name}.pt"), weights(f"runs/{name}_{data}")
    assert_close(trained["slot_attention.gru.weight_hh"], shipped["slot_attention.gru.weight_hh"].float())
    train.fit(**flags | dict(steps=2), resume=True)  # the same command finds its folder again


def test_buffers_that_are_huge_or_infinite_are_trained_with_and_shared(tmp_path):
    module = Palette()
    module.register_buffer("causal", torch.full((3, 3), -torch.inf).triu(1))
    module.register_buffer("far", torch.tensor([0.0, -1e9]))
    train.fit(model=module, data=CLIPS, out=tmp_path, **BRIEF)
    checkpoint.main([str(tmp_path), str(tmp_path / "small.pt")])
    shared = weights(tmp_path / "small.pt")
    assert shared["colours"].dtype == torch.float16
    assert torch.equal(shared["causal"].float(), module.causal) and torch.equal(shared["far"].float(), module.far)
