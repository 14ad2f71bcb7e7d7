"""The steps after training work on any model."""

import json

import pytest
from torch.testing import assert_close

import evaluate
from nanoslots import checkpoint
from tests.helpers.commands import scores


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
