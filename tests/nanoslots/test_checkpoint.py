"""Finding a checkpoint, and loading it into the same model or another."""

import pytest
import torch
from torch.testing import assert_close

import predict
import train
from nanoslots import checkpoint, interface
from tests.helpers.commands import fails, weights
from tests.helpers.project import ROOT
from tests.helpers.videos import RGB


@pytest.mark.parametrize("slots", [2, 11])
def test_another_number_of_slots_keeps_the_learned_ones(slots):
    saved = checkpoint.load(ROOT / "tests/format1/toy.pt")["weights"]["first_slots"].float()
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt", slots=slots)
    assert len(model.first_slots) == slots and torch.equal(model.first_slots[:8], saved[:slots])


def test_a_checkpoint_from_before_a_setting_keeps_its_behaviour():
    model, settings = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    assert "background" not in settings and after_training.of(model) == interface.Options(
        motion="flow", draws_frames=True
    )
    assert checkpoint.load_model(ROOT / "tests/format1/toy.pt", refine=64)[0].config.refine == 64


def test_init_from_takes_the_widths_along_and_may_drop_the_ramp(run):
    second = run("--init_from", run("--channels", 8), "--ramp", 0, name="second")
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
    assert "decoder.7.weight: new" in said and "decoder.5.weight: of another shape" in said and "encoder." not in said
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
