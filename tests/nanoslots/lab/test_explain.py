"""The figure of --explain."""

import numpy as np
import pytest
import torch
from PIL import Image

import predict
from nanoslots import toy, visualize
from nanoslots.lab import explain
from tests.helpers.project import SHAPES

SHAPES_RGB = toy.make_shapes(10**6)["rgb"]


def test_motoks_panels_come_from_the_parts_that_they_name(rows):
    found = predict.find(SHAPES_RGB[:3], SHAPES, "cpu")
    first, soft, each = found.explain(2)
    model, slots = found.origin[0], torch.from_numpy(found.slots[2:])
    blank = torch.zeros(1, 8, 16, 16)  # this decoder sees only the slots
    assert np.abs(first["all slots draw"] - visualize.pixels(model.draw(slots, blank)[0]).astype(int)).max() <= 1
    _, tokens = model.vqvae.quantizer(model.decoder(slots, blank))
    assert np.array_equal(first["the slots' tokens"], visualize.token_colours(model)[tokens[0]])
    assert not np.array_equal(first["the slots' tokens"], first["the true tokens"])

    ground, largest, *_ = soft
    inside = found.ids[2] == int(largest.split()[1])
    for a, b in (first["all slots draw"], first[f"all but {largest}"]), (each[largest], each[ground]):
        change = np.abs(a - b.astype(int)).mean(2)
        assert change[inside].mean() > 8 * change[~inside].mean()


def test_dinosaurs_last_round_is_its_masks(rows, run, encoder):
    folder = run("--model", "dinosaur", "--encoder", encoder, "--height", 64, "--width", 64, "--extra_iterations", 4)
    first, _, _, rounds = predict.find(SHAPES_RGB[0], folder, "cpu").explain()
    assert np.array_equal(rounds["round 10"], first["the slots' masks"]) and len(rounds) == 8
    assert not np.array_equal(rounds["round 1"], rounds["round 7"])
    assert not np.array_equal(first["all slots reconstruct"], first["the ViT's features"])


OWN_PANEL = {
    "slot_attention": "all slots draw",
    "motok --space flow": "the slots' masks",  # it paints no picture
    "savi": "the slots' masks",
    "common_fate --regroup": "the embedding",
    "dinosaur --decoder transformer": "all slots reconstruct",
}


@pytest.mark.parametrize("flags", OWN_PANEL)
def test_explain_takes_any_model(flags, run, encoder, tmp_path, monkeypatch):
    vit = ["--encoder", encoder, "--height", 64, "--width", 64] if flags.startswith(("common", "dino")) else []
    folder = run("--model", *flags.split(), *vit, *["--heads", 2] * ("dino" in flags))
    Image.fromarray(SHAPES_RGB[0, :40]).save(tmp_path / "x.png")
    drawn, sheet = [], explain.sheet
    monkeypatch.setattr(explain, "sheet", lambda rows: drawn.append(rows) or sheet(rows))
    predict.main([str(x) for x in (folder, tmp_path / "x.png", "--explain", "--out", tmp_path / "out", "--device=cpu")])

    (rows,) = drawn
    first, soft, *_ = rows.values()
    shrunk = Image.fromarray(first["input"]).resize(SHAPES_RGB[0, :40].shape[1::-1])
    assert np.abs(np.array(shrunk, int) - SHAPES_RGB[0, :40]).mean() < 3
    assert not np.array_equal(first["the slots' masks"], first["input"]) and OWN_PANEL[flags] in first
    assert soft and all(panel.any() for panel in soft.values())
    # Titles alone would make a figure that is not blank, but a grey one.
    figure = np.array(Image.open(tmp_path / "out/x_explained.png"))
    assert np.array_equal(figure, sheet(rows)) and (np.ptp(figure, axis=2) > 10).mean() > 0.03
