"""The steps after training work on any model."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evaluate
from baselines import dinosaur_resnet
from nanoslots import after_training, checkpoint
from tests.helpers.commands import scores
from tests.helpers.models import small_dinosaur_plus


def test_smoothing_mends_a_speck_and_keeps_the_outline():
    truth = (torch.arange(8) >= 3).long().expand(8, 8)
    speckled = truth.clone()
    speckled[4, 6] = 0
    masks = after_training.smoothed(
        F.one_hot(speckled).flatten(0, 1).T[None].float(), F.one_hot(truth)[None].float(), 8
    )
    assert torch.equal(masks[0].argmax(0), truth.flatten())
    assert_close(masks.sum(1), torch.ones(1, 64))


def test_among_like_patches_smoothing_reaches_the_near_ones_most():
    masks = torch.eye(15)[None, :1]  # all in the first corner of a 3 x 5 grid
    spread = after_training.smoothed(masks, torch.ones(1, 3, 5, 4), 1).view(3, 5)
    assert (spread.diff(dim=0) < 0).all() and (spread.diff(dim=1) < 0).all()


def test_extra_iterations_leave_the_model_as_it_trains(encoder):
    model, calls = small_dinosaur_plus(encoder, iterations=2, extra_iterations=5), []
    model.slot_attention.gru.register_forward_hook(lambda *_: calls.append(1))
    batch = {"features": torch.randn(1, 1, 4, 4, 64)}
    after_training.run_photo(model.eval(), {"features": batch["features"][0]})
    assert len(calls) == 7
    with pytest.raises(RuntimeError):
        after_training.run_photo(model, {"features": torch.randn(1, 4, 4, 3)})
    model.train()(batch)
    assert len(calls) == 7 + 2


def test_a_resnets_masks_can_only_be_refined():
    """They need not lie on the grid of the features, so smoothing would do nothing."""
    assert after_training.offered(dinosaur_resnet.Config) == {"refine": 0}


@pytest.mark.parametrize("flags", ["--zoom 2", "--smooth 3", "--extra_iterations 3", "--refine 64"])
def test_plain_dinosaur_gets_the_steps_after_training_as_dinosaur_plus_does(flags, run, encoder, tmp_path):
    shared = "--encoder", encoder, "--height", 64, "--width", 64, "--no-final_norm", "--slots", 4
    plain = run("--model", "dinosaur", *shared)
    plus = run("--model", "dinosaur_plus", *shared, "--input_mlp", "--extra_iterations", 0, name="plus")
    reports = []
    for folder in plain, plus:
        evaluate.main([str(folder), *flags.split(), "--device", "cpu", "--json", str(folder / "after.json")])
        reports.append(json.loads((folder / "after.json").read_text())["discovery"])
    assert reports[0] == reports[1] and reports[0]["ari"] != scores(plain)["ari"]
    name, value = flags[2:].split()
    assert reports[0]["protocol"][name] == int(value) != scores(plain)["protocol"][name]


@pytest.mark.parametrize("model", ["motok", "slot_attention", "savi"])
def test_refine_works_on_any_model_and_changes_no_weight(model, run):
    plain, refined = (run("--model", model, "--refine", side, name=str(side)) for side in (0, 64))
    assert_close(checkpoint.load(plain)["weights"], checkpoint.load(refined)["weights"], rtol=0, atol=0)
    assert scores(refined)["protocol"]["refine"] == 64 and scores(refined)["mbo"] != scores(plain)["mbo"]
