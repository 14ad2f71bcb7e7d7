"""Scoring what slots draw."""

from types import SimpleNamespace

import numpy as np
import torch
from pytest import approx

import data
from nanoslots.scoring import drawings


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
