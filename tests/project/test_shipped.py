"""The checkpoints that come with the project."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import evaluate
import motok
import predict
from nanoslots import checkpoint, toy
from tests.helpers.project import ROOT, from_hub, needs_dinov2


@pytest.mark.parametrize(
    "name, margin", [("motok", 20), ("motok_plus", 35), ("dinosaur", 10), ("dinosaur_plus", 10), ("video", 10)]
)
def test_the_shipped_checkpoints_open_and_beat_the_block_pattern(name, margin, tmp_path):
    is_motok = name.startswith("motok")
    if not is_motok:
        needs_dinov2()
    make = toy.make_scenes if is_motok else toy.make_clip
    file, flags = ROOT / f"checkpoints/{name}.pt", ["--data", "npy", "--data_dir", tmp_path, "--json", tmp_path / "r"]
    for seed in range(1 if is_motok else 3):
        clip = make(10**6 + seed)
        if not is_motok:  # these two know real things, which stand out from their ground
            clip = {"rgb": np.where(clip["segment"] == 3, clip["rgb"], 235)[:1], "segment": clip["segment"][:1] == 3}
        (tmp_path / f"val/{seed}").mkdir(parents=True)
        for key, array in clip.items():
            np.save(tmp_path / f"val/{seed}" / key, array)
    evaluate.main([str(x) for x in (file, *flags, "--device", "cpu")])
    report = json.loads((tmp_path / "r").read_text())["discovery"]
    assert report["mbo"] > report["block_pattern"]["mbo"] + margin and file.stat().st_size < 2.1e6


def test_the_shipped_shapes_model_finds_and_draws_its_objects(tmp_path):
    evaluate.main(
        [str(ROOT / "checkpoints/shapes.pt"), "--val_samples", "6", "--json", str(tmp_path / "r"), "--device", "cpu"]
    )
    report = json.loads((tmp_path / "r").read_text())["discovery"]
    assert report["mbo"] > 80 and report["drawing"]["error"] < 0.35 and report["drawing"]["removal"] > 10


@pytest.mark.parametrize("name", ["motok", "shapes"])
def test_the_shipped_motoks_are_the_papers_class_with_no_refining(name):
    model, settings = checkpoint.load_model(ROOT / f"checkpoints/{name}.pt")
    assert type(model) is motok.MoTok and not settings["refine"]


def test_the_shipped_dinosaur_is_the_papers_class_and_loads_with_its_file_alone(tmp_path):
    needs_dinov2()
    shutil.copy(ROOT / "dinosaur.py", tmp_path)
    code = f"""
import torch, dinosaur
saved = torch.load({str(ROOT / "checkpoints/dinosaur.pt")!r})
model = dinosaur.Dinosaur(**{{name: x for name, x in saved["settings"].items() if hasattr(dinosaur.Config, name)}})
missing, unexpected = model.load_state_dict(saved["weights"], strict=False)
assert saved["settings"]["module"] == "dinosaur" and not unexpected and all("frozen." in name for name in missing)
"""
    subprocess.run([sys.executable, "-E", "-c", code], cwd=tmp_path, check=True)


def test_the_shipped_model_sees_nothing_in_an_empty_scene():
    from_hub("facebook/dinov2-small")
    sky = np.linspace([90, 140, 220], [200, 220, 240], 120).astype(np.uint8)[:, None].repeat(160, 1)
    assert predict.find(np.stack([sky] * 4), device="cpu").tracks == []


def test_the_shipped_model_waits_for_one_who_leaves(samples):
    from_hub("facebook/dinov2-small")
    ids = predict.find(samples.parent / "faults/leave_return.mp4", device="cpu").ids
    assert [np.unique(ids[t]).tolist() for t in (0, 10, 15, -1)] == [[0, 1], [0], [0, 2], [0, 1, 2]]


@pytest.mark.parametrize("name", ["dinosaur", "dinosaur_plus", "video"])
def test_the_shipped_models_know_what_they_have_seen(name):
    assert checkpoint.load(ROOT / f"checkpoints/{name}.pt")["settings"]["skip_seen"]
