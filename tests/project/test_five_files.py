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
from PIL import Image
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import dinosaur
import evaluate
import motok
import train
from additions import dinosaur_plus, motok_plus
from nanoslots import checkpoint, prepare, toy
from nanoslots.training import pictures
from tests.helpers.commands import scores
from tests.helpers.project import ROOT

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


def methods(module):
    for kind in dict.fromkeys(filter(inspect.isclass, vars(module).values())):
        if issubclass(kind, torch.nn.Module) and kind.__module__ == module.__name__:
            for name in vars(kind):
                if inspect.isfunction(getattr(kind, name)) and not name.startswith("__annotate"):
                    yield pytest.param(module, kind, name, id=f"{module.__name__}.{kind.__name__}.{name}")


def edit_weights(module):
    for weight in module.parameters():
        weight.data = edited(weight.data)
    for layer in module.modules():  # pretrained weights replace the first ones, but not this
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = 10.0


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

    monkeypatch.setattr(pictures, "masks", lambda *_, **__: None)  # the GIF takes most of so short a run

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


def facts(config, names):
    return [getattr(config, name) for name in names.split()]


def test_paper_presets_are_their_papers_tables():
    names = "lr warmup schedule half_life optimizer motion_weight contrast_weight decoder space dim memory token_dim"
    for name, steps in {"movi_e": 76_000, "tri_pd": 58_000, "kitti": 19_000}.items():  # MoTok, Appendix D
        c = motok_plus.preset("paper", name)
        assert facts(c, names) == [5e-4, 3000, "exponential", 50_000, "adam", 1, 0.05, "perceiver", "vq", 64, 128, 64]
        assert c.steps == steps and c.motion in ("flow", "files")
        assert not any(facts(c, "background context refine forget weight_decay"))

    names = "encoder slots dim decoder steps crop flip"
    table_14 = {
        "movi_c": ["dino_vitb8", 11, 128, "mlp", 500_000, False, False],
        "movi_e": ["dino_vitb8", 24, 128, "mlp", 500_000, False, False],
        "voc": ["dino_vitb16", 6, 256, "transformer", 250_000, True, True],
        "coco": ["dino_vitb16", 7, 256, "transformer", 500_000, False, True],
    }
    for name, row in table_14.items():
        c = dinosaur_plus.preset("paper", name)
        assert facts(c, names) == row and facts(c, "masks refine final_norm") == ["decoder", 0, False]
        shared = facts(c, "lr warmup schedule half_life optimizer batch_size clip iterations layers height")
        assert shared == [4e-4, 10_000, "exponential", 100_000, "adam", 64, 1, 3, 4, 224]
    assert dinosaur_plus.preset("paper", "movi_e").hidden == 1024
    assert [dinosaur_plus.preset("paper", name).heads for name in ("voc", "coco")] == [4, 8]

    c = train.MODELS["slot_attention"].preset("paper", "coco")  # DINOSAUR, Table 15
    row = facts(c, "lr warmup schedule steps batch_size clip dim iterations height optimizer")
    assert row == [2e-4, 2500, "cosine", 500_000, 64, 1, 256, 3, 128, "adam"]
