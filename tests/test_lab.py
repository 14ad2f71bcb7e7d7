"""lab/: the figure of --explain, the experiments, and the notebook's checks."""

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import predict
from additions import motok_plus
from nanoslots import checkpoint, toy, visualize
from nanoslots.lab import checks, experiments, explain
from nanoslots.prediction import inference

SHAPES = ROOT / "checkpoints/shapes.pt"
RGB = toy.make_shapes(10**6)["rgb"]


@pytest.fixture
def rows(monkeypatch):
    """A figure's panels, in place of the figure."""
    monkeypatch.setattr(explain, "sheet", lambda rows: list(rows.values()))
    monkeypatch.setattr(experiments, "sheet", explain.sheet)


def test_motoks_panels_come_from_the_parts_that_they_name(rows):
    found = predict.find(RGB[:3], SHAPES, "cpu")
    first, soft, each = found.explain(2)
    model, slots = found.origin[0], torch.from_numpy(found.slots[2:])
    blank = torch.zeros(1, 8, 16, 16)  # this decoder sees only the slots
    assert np.abs(first["all slots draw"] - visualize.pixels(model.draw(slots, blank)[0]).astype(int)).max() <= 1
    _, tokens = model.vqvae.quantizer(model.decoder(slots, blank))
    assert np.array_equal(first["the slots' tokens"], visualize.PALETTE[tokens[0]])
    assert not np.array_equal(first["the slots' tokens"], first["the true tokens"])

    ground, largest, *_ = soft
    inside = found.ids[2] == int(largest.split()[1])
    for a, b in (first["all slots draw"], first[f"all but {largest}"]), (each[largest], each[ground]):
        change = np.abs(a - b.astype(int)).mean(2)
        assert change[inside].mean() > 8 * change[~inside].mean()


def test_dinosaurs_last_round_is_its_masks(rows, run, encoder):
    folder = run("--model", "dinosaur", "--encoder", encoder, "--height", 64, "--width", 64, "--extra_iterations", 4)
    first, _, _, rounds = predict.find(RGB[0], folder, "cpu").explain()
    assert np.array_equal(rounds["round 7"], first["the slots' masks"])
    assert not np.array_equal(rounds["round 1"], rounds["round 7"])
    assert not np.array_equal(first["all slots reconstruct"], first["the ViT's features"])


@pytest.mark.parametrize(
    "flags", ["slot_attention", "motok --space flow", "savi", "common_fate --regroup", "dinosaur --decoder transformer"]
)
def test_explain_takes_any_model(flags, run, encoder, tmp_path):
    vit = ["--encoder", encoder, "--height", 64, "--width", 64] if flags.startswith(("common", "dino")) else []
    folder = run("--model", *flags.split(), *vit, *["--heads", 2] * ("dino" in flags))
    Image.fromarray(RGB[0, :40]).save(tmp_path / "x.png")
    predict.main([str(x) for x in (folder, tmp_path / "x.png", "--explain", "--out", tmp_path / "out")])
    assert np.std(Image.open(tmp_path / "out/x_explained.png")) > 20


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


def test_lesson_zero_draws_its_own_reconstruction(run):
    model, _ = checkpoint.load_model(run("--model", "slot_attention"))
    ((_, out),) = inference.run_frames(model, RGB[:1])
    torch.testing.assert_close(inference.drawing(model, out), (out["reconstruction"] / 2 + 0.5).clamp(0, 1))


def test_idle_slots_are_swapped_among_themselves():
    slots, masks = torch.arange(40.0).view(10, 1, 4, 1), torch.tensor([0.6, 0.3, 0.1, 0.0]).expand(10, 1, 4)
    swapped = motok_plus.swap_idle(slots, masks[..., None, None])
    assert torch.equal(swapped[:, :, :2], slots[:, :, :2]) and (swapped[:, :, 2:] % 4 >= 2).all()
    assert (swapped != slots).sum() > 10


MISTAKES = [
    (checks.compete, lambda x, v: (x.softmax(2), x.softmax(2) @ v), "over positions"),
    (checks.compete, lambda x, v: (x.softmax(0), x.softmax(0) @ v), "sum to 1"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v), "Make it a mean"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v / 5), "weighted by its mask"),
    (checks.compete, lambda x, v: x.softmax(1), "two tensors"),
    (checks.matched_loss, lambda cost: cost.amin(1).sum(), "no two"),
    (checks.matched_loss, lambda cost: cost.trace(), "no order"),
    (checks.matched_loss, lambda cost: cost[linear_sum_assignment(cost.detach())].mean(), "their sum"),
    (checks.matched_loss, lambda cost: cost.detach()[linear_sum_assignment(cost.detach())].sum(), "no gradient"),
    (checks.straight_through, lambda z_e, z_q: z_e, "must be z_q's"),
    (checks.straight_through, lambda z_e, z_q: z_q, "must reach z_e"),
    (checks.straight_through, lambda z_e, z_q: z_q + z_e - z_e.detach(), "no gradient from here"),
    (checks.broadcast, lambda z, p, f: (f(z[:, :, None] + p).sum(1), torch.ones(2, 3, 5)), "Alpha is no feature"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., -1].softmax(2)), "the axis"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., 0].softmax(1)), "last number"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., -1].softmax(1)), "now the sum"),
    (checks.feature_loss, lambda y, h: (y - h).square().sum(), "take the mean"),
    (checks.feature_loss, lambda y, h: (y - h).square().mean(), "the target gets a gradient"),
]


@pytest.mark.parametrize("check, mistake, hint", MISTAKES, ids=[hint for *_, hint in MISTAKES])
def test_each_usual_mistake_gets_its_hint(check, mistake, hint, capsys):
    assert not check(mistake) and hint in capsys.readouterr().out
