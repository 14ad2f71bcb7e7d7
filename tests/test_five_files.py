"""The five files train alone as they do in the whole project, and a paper's name means the code that is read."""

import copy
import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, scores
from PIL import Image
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import data
import dinosaur
import evaluate
import motok
import train
from nanoslots import checkpoint, prepare, toy, visualize

FEW = (
    "--steps 3 --warmup 0 --batch_size 2 --train_samples 11 --val_samples 2 --height 32 --width 32 --device cpu".split()
)
# Runs train.py as if none of these packages were installed.
WITHOUT_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["nanoslots", "natsort", "tabulate", "google_crc32c", "cv2", "av"]))
if "dinosaur" not in sys.argv:
    sys.modules.update(dict.fromkeys(["huggingface_hub", "safetensors", "tqdm"]))
runpy.run_path("train.py", run_name="__main__")
"""


@pytest.fixture
def alone(tmp_path):
    """Run train.py with these flags, in a folder that has only the five files."""
    (folder := tmp_path / "alone").mkdir()
    for name in "motok", "dinosaur", "data", "metrics", "train":
        shutil.copy(ROOT / f"{name}.py", folder)

    def start(*flags):
        command = [sys.executable, "-c", WITHOUT_PACKAGES, *FEW, "--out", "run", *map(str, flags)]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    return start


@pytest.mark.parametrize("model, kind", [("motok", "toy"), ("motok", "npy"), ("dinosaur", "toy")])
def test_alone_they_end_with_the_weights_and_scores_of_the_whole_project(model, kind, alone, encoder, tmp_path):
    flags = ["--model", model, "--data", kind]
    if kind == "npy":
        toy.main(["shapes", str(tmp_path / "clips"), "--train", "11", "--val", "2"])
        flags += ["--data_dir", str(tmp_path / "clips")]
    if model == "dinosaur":
        flags += ["--encoder", encoder, "--flip", "--cache_dir", str(tmp_path / "cache")]
    done = alone(*flags[:-2] if model == "dinosaur" else flags)
    assert (done.returncode, done.stderr) == (0, "") and "(blocks " in done.stdout
    train.main([*FEW, *flags, "--out", str(tmp_path / "whole")])

    run = tmp_path / "alone/run"
    assert {file.name for file in run.iterdir()} == {"checkpoint.pt", "metrics.json", "masks.png"}
    assert_close(checkpoint.load(run)["weights"], checkpoint.load(tmp_path / "whole")["weights"], rtol=0, atol=0)
    assert Image.open(run / "masks.png").size == Image.open(tmp_path / "whole/masks.png").size

    # evaluate.py opens that checkpoint, and scores with other code.
    evaluate.main([str(run), "--device", "cpu", "--json", str(tmp_path / "again.json")])
    for other in scores(tmp_path / "whole"), json.loads((tmp_path / "again.json").read_text())["discovery"]:
        for name in "fg_ari", "mbo":
            assert scores(run)[name] == pytest.approx(other[name], abs=0.2)
            assert scores(run)["block_pattern"][name] == other["block_pattern"][name]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--data movi_e", "invalid choice"),
        ("--data npy", "go together"),
        ("--data npy --data_dir nowhere", "nothing to train on"),
        ("--data npy --data_dir floats", "save it as uint8"),
        ("--motion parallax", "needs the whole project"),
        ("--height 30", "multiples of 4"),
        ("--data npy --data_dir negative --motion none", "must hold ids"),
        ("--out floats", "holds a run already"),
    ],
)
def test_alone_bad_input_gets_one_line(flags, cause, alone, tmp_path):
    (clip := tmp_path / "alone/floats/train/0").mkdir(parents=True)
    np.save(clip / "rgb.npy", np.zeros((2, 8, 8, 3)))
    (tmp_path / "alone/floats/masks.png").touch()
    for split in "train", "val":
        (clip := tmp_path / f"alone/negative/{split}/0").mkdir(parents=True)
        np.save(clip / "rgb.npy", np.zeros((2, 8, 8, 3), np.uint8))
        np.save(clip / "segment.npy", np.full((2, 8, 8), -1))
    done = alone(*flags.split())
    assert done.returncode and cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_the_whole_project_reports_the_scores_and_picture_of_train_py(monkeypatch, run):
    blank = Image.new("RGB", (7, 7))
    monkeypatch.setattr(train, "picture", lambda *_: blank)
    monkeypatch.setattr(train, "score", lambda *_: {"fg_ari": 12.0, "mbo": 34.0, "block_pattern": {}})
    out = run()
    assert (scores(out)["fg_ari"], scores(out)["mbo"], Image.open(out / "masks.png").size) == (12, 34, (7, 7))


def test_plane_finds_the_toy_blobs_that_move():
    found = wanted = both = 0
    for seed in range(8):
        clip = data.make_clip(seed)
        ours, true = data.off_plane_objects(clip["forward_flow"][5]) > 0, clip["moving"][5, ..., 0] > 0
        found, wanted, both = found + ours.sum(), wanted + true.sum(), both + (ours & true).sum()
    assert both > 0.97 * found and both > 0.95 * wanted


# ---- A name means one model


@pytest.mark.parametrize("name, paper", [("motok", motok.MoTok), ("dinosaur", dinosaur.Dinosaur)])
def test_a_papers_name_builds_its_class_under_every_preset(name, paper):
    module = train.MODELS[name]
    assert module.Model is paper
    for kind in prepare.DATASETS:
        assert {type(module.preset(preset, kind)) for preset in ("quick", "gpu", "paper")} == {module.Config}


@pytest.mark.parametrize("module", [motok, dinosaur])
def test_the_paper_preset_has_none_of_our_aids(module):
    lines = inspect.getsource(module.Config).partition("# Ours")[2].partition("def ")[0].splitlines()[1:]
    aids = [line.split(":")[0].strip() for line in lines if line.strip()]
    for kind in prepare.DATASETS:
        for aid in aids:
            assert getattr(module.preset("paper", kind), aid) == getattr(module.Config(), aid)
            assert getattr(module.preset("quick", kind), aid) != getattr(module.Config(), aid)
    assert aids


@pytest.mark.parametrize("kind", ["toy", "shapes", "scenes", "movi_e"])
@pytest.mark.parametrize("preset", ["quick", "gpu"])
def test_on_video_motok_trains_its_memory_and_moves_its_tokens(kind, preset):
    model = motok.MoTok(motok.preset(preset, kind), height=16, width=16)
    shape = 2, model.config.frames
    out = model({"video": torch.rand(*shape, 3, 16, 16), "motion": torch.randint(3, (*shape, 16, 16))})
    (pull,) = torch.autograd.grad(out["losses"]["redraw"], model.vqvae.quantizer.codebook, retain_graph=True)
    (memory,) = torch.autograd.grad(out["losses"]["motion"], model.conv_gru.candidate.weight)
    assert pull.any() and memory[:, -model.config.memory :].any()


@pytest.mark.parametrize(
    "flags, model", [("--centroids", "motok"), ("--no-guide", "motok"), ("--model dinosaur --top_k=3", "dinosaur")]
)
def test_a_plus_flag_under_a_papers_name_gets_a_line_that_names_its_model(flags, model, capsys):
    with pytest.raises(SystemExit):
        train.main(flags.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--model {model}_plus" in line


def methods(module):
    for kind in dict.fromkeys(filter(inspect.isclass, vars(module).values())):
        if issubclass(kind, torch.nn.Module) and kind.__module__ == module.__name__:
            for name in vars(kind):
                if inspect.isfunction(getattr(kind, name)) and not name.startswith("__annotate"):
                    yield pytest.param(module, kind, name, id=f"{module.__name__}.{kind.__name__}.{name}")


def edited(x):
    """A little different, whatever it is. What lay in 0..1 still does."""
    if isinstance(x, torch.nn.Module):
        x = copy.deepcopy(x)
        edit_weights(x)
    elif isinstance(x, float):
        x = 0.8 * x
    elif torch.is_tensor(x) and x.is_floating_point():
        x = 0.8 * x + 0.2 * x.cos()
    return x


def edit_weights(module):
    for weight in module.parameters():
        weight.data = edited(weight.data)
    for layer in module.modules():  # pretrained weights replace the first ones, but not this
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = 10.0


OTHER_FLAGS = {  # for the classes that `quick` does not use
    motok.ViT: dict(backbone="vit"),
    motok.LinearDecoder: dict(decoder="linear"),
    motok.TransformerDecoder: dict(decoder="transformer"),
    dinosaur.DecoderBlock: dict(preset="paper", layers=1),
    dinosaur.PatchTransformer: dict(preset="paper", layers=1),
}
UNEDITED = {}


@pytest.mark.parametrize("module, kind, name", [*methods(motok), *methods(dinosaur)])
def test_an_edit_to_any_method_of_a_paper_shows_in_the_next_run(module, kind, name, encoder, monkeypatch, tmp_path):
    """Both runs share a cache, so stale features would hide an edit to the ViT."""
    flags = dict(model=module.__name__, steps=1, warmup=0, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    flags |= dict(height=32, width=32, dim=16, **OTHER_FLAGS.get(kind, {}))
    if module is dinosaur:
        flags |= dict(encoder=encoder, frames=1)

    monkeypatch.setattr(visualize, "masks", lambda *_, **__: None)  # the GIF takes most of so short a run

    def outcome(folder):
        found = train.fit(**flags, out=tmp_path / folder)
        saved = checkpoint.load(tmp_path / folder)
        return found.get("drawing"), saved["encoder"], [x.tolist() for x in saved["weights"].values()]

    if str(flags) not in UNEDITED:
        UNEDITED[str(flags)] = outcome("before")
        assert outcome("again") == UNEDITED[str(flags)]
    method = getattr(kind, name)

    def planted(*arguments, **keywords):
        result = method(*arguments, **keywords)
        if result is None:  # such a method sets weights
            edit_weights(arguments[0])
        return tree_map(edited, result)

    is_static = isinstance(vars(kind)[name], staticmethod)
    monkeypatch.setattr(kind, name, staticmethod(planted) if is_static else planted)
    assert outcome("after") != UNEDITED[str(flags)]


# ---- Steps after training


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
