"""Scoring what slots draw."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

import data
import motok
import train
from nanoslots.scoring import discovery, drawings


def test_drawing_scores_by_hand():
    frame = np.array([[[0.0, 1]], [[1, 1]], [[0, 0]]])
    assert drawings.drawing_errors(0 * frame, frame) == approx((3 / 6, 0.5 / 6))
    assert drawings.removal(frame, 0 * frame, np.array([[False, True]])) == approx((2 / 3, 1 / 3))


def test_removal_leaves_out_the_slot_of_the_largest_object(tmp_path):
    ids = np.uint8([0, 0, 1, 2, 2, 2, 0, 0]).repeat(4).reshape(1, 8, 4)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "rgb.npy", (np.uint8([0, 102, 255])[ids])[..., None].repeat(3, 3))
    masks = torch.from_numpy(ids == np.array([2, 0, 1])[:, None, None]).float()
    out = {"slots": torch.tensor([[0.8], [0.0], [0.4]]), "masks": masks, "coarse": masks}

    def draw(slots, masks):  # each slot paints its number on its mask, and a twentieth of it everywhere
        return torch.einsum("bkd,bkhw->bdhw", slots, masks + 0.05).expand(-1, 3, -1, -1)

    scorer = drawings.Drawings(SimpleNamespace(needs=["video"], draw=draw))
    scorer.add(data.Clip({"video": tmp_path / "rgb.npy", "truth": tmp_path / "ids.npy"}), 0, out)
    error = (5 * 0.06**2 + 3 * 0.14**2) / 8 / np.var([0, 0, 0.4, 1, 1, 1, 0, 0])
    assert scorer.report()["drawing"] == approx({"error": error, "worst_frame": error, "removal": 21}, abs=1e-3)


def test_a_floor_without_its_object_does_not_beat_the_rows():
    floor = np.arange(4.0).reshape(1, 4, 1).repeat(4, 2)
    depth = floor.copy()
    depth[0, 3, :2] -= 1
    assert drawings.field_errors(floor, depth) == approx((2 / 16, 1 / 16))


@pytest.mark.parametrize("space", ["flow", "depth", "flow_depth", "vq_flow"])
def test_a_run_says_that_it_did_not_learn_its_target(space, tmp_path, capsys):
    flags = dict(steps=1, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    scores = train.fit(space=space, out=tmp_path, **flags)
    assert scores["drawing"]["error"] > 1 and f"did not learn --space {space}" in capsys.readouterr().out
    learned = {"drawing": {"error": 0.5}}
    assert not discovery.remarks(learned, {"preset": "gpu", "data": "toy", "space": space})


def test_slots_that_paint_the_true_depth_have_no_error():
    clip = data.Clip({"video": np.zeros((1, 4, 4, 3), np.uint8), "depth": np.random.default_rng(0).random((1, 4, 4))})
    model = motok.MoTok(space="depth", motion="none", channels=8, blocks=1)
    model.paint = lambda *_: torch.from_numpy(np.log(1 + clip.files["depth"]))[None]
    scorer = drawings.Drawings(model)
    scorer.add(clip, 0, {"slots": torch.zeros(2, 4), "coarse": torch.zeros(2, 1, 1)})
    assert scorer.report()["drawing"]["error"] == 0
