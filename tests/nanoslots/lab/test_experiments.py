"""The lab's experiments."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from additions import motok_plus
from nanoslots import checkpoint
from nanoslots.lab import experiments
from tests.helpers.own_module import VAL, Palette, squares
from tests.helpers.project import SHAPES


def test_the_probes_fit_is_ridge_regression():
    x, y, unseen = (np.random.default_rng(n).normal(3, 2, shape) for n, shape in enumerate([(30, 4), (30, 2), (5, 4)]))
    expected = make_pipeline(StandardScaler(), Ridge()).fit(x, y).predict(unseen)
    assert experiments.linear_fit(x, y, unseen) == pytest.approx(expected)


def test_trained_slots_know_more_than_untrained_ones():
    scores = experiments.probe(checkpoint.load_model(SHAPES)[0], clips=16)
    assert all(scores["trained"][name] > max(0.7, scores["untrained"][name] + 0.3) for name in ("colour", "position"))


def test_edits_and_occlusion(rows):
    model, _ = checkpoint.load_model(SHAPES)
    row, blends = experiments.edits(model)
    _, a, less, _, b, _, moved = (panel.astype(int) for panel in row.values())
    inside = np.abs(a - less).mean(2) > 40
    assert np.array_equal(blends["0%"], a) and np.abs(blends["100%"] - a)[inside].mean() > 20
    assert np.abs(moved - a)[inside].mean() < np.abs(b - a)[inside].mean() / 2
    frames, held = experiments.occlusion(model, clips=4)
    assert all(0 < (frames[t] == held[t]).all(2).mean() < 0.2 for t in frames)


def test_idle_slots_are_swapped_among_themselves():
    slots, masks = torch.arange(40.0).view(10, 1, 4, 1), torch.tensor([0.6, 0.3, 0.1, 0.0]).expand(10, 1, 4)
    swapped = motok_plus.swap_idle(slots, masks[..., None, None])
    assert torch.equal(swapped[:, :, :2], slots[:, :, :2]) and (swapped[:, :, 2:] % 4 >= 2).all()
    assert (swapped != slots).sum() > 10


def test_the_probe_and_the_edits_take_a_module():
    blind = Palette(lambda out: out | {"slots": torch.rand_like(out["slots"])})
    scores = experiments.probe(Palette(), kind=squares(16), untrained=blind)
    assert scores["trained"]["colour"] > 0.95 and scores["untrained"]["colour"] < 0.3
    assert experiments.edits(Palette(), kind=VAL).width > 500 and experiments.occlusion(Palette(), clips=2).width > 500
