"""Overlays, panels and GIFs."""

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

from nanoslots import checkpoint, prepare, visualize
from nanoslots.media import frames
from nanoslots.prediction import inference, writer
from nanoslots.training import pictures
from tests.helpers.project import ROOT
from tests.helpers.videos import RGB


@pytest.mark.parametrize("rate", [24, 29.97, 120])
def test_a_gif_lasts_as_long_as_its_clip(tmp_path, rate):
    visualize.write_gif(tmp_path / "x.gif", RGB[np.arange(60) % 12, :8, :8], rate)
    assert Image.open(tmp_path / "x.gif").n_frames / frames.frame_rate(tmp_path / "x.gif") == approx(
        60 / rate, abs=0.02
    )


def test_the_background_is_drawn_plain_and_objects_are_boxed():
    ids = np.zeros((30, 30), np.uint8)
    ids[5:20, 5:8], ids[17:20, 5:20] = 2, 2
    drawn = writer.draw(np.full((30, 30, 3), 100, np.uint8), ids, 640, background=True)
    assert drawn[25, 25].tolist() == [87] * 3 and drawn[5, 19].tolist() == visualize.PALETTE[2].tolist()


def test_a_predictions_overlay_shows_both_the_photo_and_the_masks():
    rgb = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    ids = np.uint8([1, 2]).repeat(100)[None].repeat(200, 0)
    drawn = writer.draw(rgb, ids, 640, background=False)
    for channel in range(3):
        assert np.corrcoef(drawn[:, :90, channel].ravel(), rgb[:, :90, channel].ravel())[0, 1] > 0.95
    for column, slot in (98, 1), (102, 2):  # each side of the outline has its own slot's colour
        tint = drawn[:, column].mean(0) - rgb[:, column, 1].mean() / 2
        assert tint == approx(visualize.PALETTE[slot] / 2, abs=2)


def test_similar_tokens_get_similar_colours_and_an_unused_one_changes_none():
    model, _ = checkpoint.load_model(ROOT / "checkpoints/shapes.pt")
    codebook = model.vqvae.quantizer.codebook.data
    codebook[0] = 100
    colours = torch.from_numpy(visualize.token_colours(model)[1:]).float()
    distances = torch.stack([torch.pdist(colours), torch.pdist(codebook[1:])])
    assert distances.corrcoef()[0, 1] > 0.5 and distances[0].mean() > 80


def test_streamed_gif_reads_back(tmp_path):
    flat = [np.full((8, 9, 3), colour, np.uint8) for colour in [(255, 0, 0), (0, 255, 0), (0, 0, 255)]]
    visualize.write_gif(tmp_path / "x.gif", iter(flat))
    assert np.array_equal(list(frames.read(tmp_path / "x.gif")), flat)


def test_each_panel_comes_from_the_part_that_it_names(monkeypatch):
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    monkeypatch.setattr(model, "draw", lambda slots, masks: torch.ones(1, 3, 64, 64))
    (clip,) = prepare.clips(prepare.Source(val_samples=1), "val", model)
    panels = pictures.panels(model, clip, 0, next(inference.run_clip(model, clip)))
    assert [title for title, picture in panels.items() if (picture == 255).all()] == ["what the slots draw"]
    assert "those tokens, decoded" in panels
