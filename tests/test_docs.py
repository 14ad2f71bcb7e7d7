"""The docs' snippets, commands and links, the notebook, and the promises about copying and installing."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, TINY, from_hub, picture, scores
from test_own_files import write_video

import evaluate
import predict
import train
from nanoslots import checkpoint, prepare, toy
from nanoslots.training import flags as flags_module

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
SCRIPTS = {"train": train, "evaluate": evaluate, "predict": predict}


def needs_dinov2():
    from_hub("facebook/dinov2-small")


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=lambda code: code[-30:])
def test_snippets_run(code, monkeypatch, tmp_path):
    """They run in a folder with a photo and a clip, and any training is cut to a step."""
    if "predict.find" in code or "ViT(" in code:
        needs_dinov2()
    picture(tmp_path / "photo.jpg", 28, 28)
    write_video(tmp_path / "clip.mp4", toy.make_clip(0)["rgb"][:2])
    brief, fit = dict(steps=1, train_samples=2, val_samples=1), train.fit
    monkeypatch.setattr(train, "fit", lambda **flags: fit(**flags | brief | dict(batch_size=2)))
    monkeypatch.setitem(prepare.DATASETS, "mine", None)  # a snippet fills it in, and the test's end removes it
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("script, flags", sorted(set(re.findall(r"\b(train|evaluate|predict)\.py( [^`\n#]*)", "\n".join(
    re.findall(r"(?:python|torchrun) [^`\n#]*", TEXT))))))  # fmt: skip
def test_commands_parse(script, flags, monkeypatch, tmp_path):
    class Parsed(Exception):
        pass

    def stop(*_, **__):
        raise Parsed

    saved = checkpoint.load(ROOT / "checkpoints/motok.pt") | {"optimizers": []}
    monkeypatch.setattr(train, "train", stop)
    monkeypatch.setattr(flags_module, "check_resume", stop)
    for name in "score_run", "score_predictions":
        monkeypatch.setattr(evaluate, name, stop)
    monkeypatch.setattr(checkpoint, "load_model", stop)
    monkeypatch.setattr(checkpoint, "load", lambda _: saved)
    with pytest.raises(Parsed):
        SCRIPTS[script].main([word for word in shlex.split(flags) if word != "--help"])


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], anchor


@pytest.mark.parametrize("model", train.MODELS)
def test_help_explains_every_flag(model, capsys):
    with pytest.raises(SystemExit):
        train.main(["--model", model, "--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) > 30 and all(len(entry.split("\n\n")[0].split()) > 3 for entry in entries[1:])


def copy_project(to):
    for folder in ("checkpoints", "additions", "baselines", "nanoslots"):
        shutil.copytree(ROOT / folder, to / folder)
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(file, to)


LABS = {"tutorial": (3, "motok.matched_loss is over_frames"), "dinosaur": (2, "decodes and measures")}


@pytest.mark.parametrize("lab", LABS)
def test_a_lab_installs_the_project_and_runs_with_its_solutions(lab, tmp_path):
    if lab == "dinosaur":
        needs_dinov2()
    exercises, in_use = LABS[lab]
    cells = json.loads((ROOT / f"docs/{lab}.ipynb").read_text("utf-8"))["cells"]
    script = []  # each solution stands after its exercise's check, which is then run again
    for cell in cells:
        text = "".join(cell["source"])
        if cell["cell_type"] == "code":
            script.append(text)
        elif "<summary>Solution" in text:
            script += [text.split("```")[1].removeprefix("python"), script[-1]]
    script.append(f"assert 'site' in Path(train.__file__).parts and {in_use}")
    copy_project(tmp_path / "nanoslots")  # as after `git clone` on Colab
    (tmp_path / "notebook.py").write_text("\n".join(script), "utf-8")
    pip = {"PIP_TARGET": str(tmp_path / "site"), "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    settings = os.environ | pip | {"PYTHONPATH": str(tmp_path / "site"), "NANOSLOTS_STEPS": "2"}
    said = subprocess.check_output([sys.executable, "notebook.py"], cwd=tmp_path, env=settings, text=True)
    assert re.findall("not yet|right!", said) == ["not yet", "right!"] * exercises


@pytest.mark.parametrize(
    "name, row, figure", [("tie_slots", "Tied", "compare"), ("future_slots", "predicted", "future")]
)
def test_a_project_ends_in_a_table_and_a_figure(name, row, figure, tmp_path, monkeypatch, capsys):
    script = ROOT / f"docs/projects/{name}.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2"])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(rf"^\| {row}.*\| \d+\.\d", capsys.readouterr().out, re.MULTILINE)
    assert list(tmp_path.glob(f"runs/*/{figure}.png")) and len(script.read_text("utf-8").splitlines()) < 100


@pytest.mark.parametrize("model", [name for name in train.MODELS if not name.endswith("_plus")])
def test_a_model_file_runs_alone(model, tmp_path):
    """The three that are built from the papers' pieces run in a clone."""
    if model.startswith(("dinosaur", "common_fate")):
        from_hub("timm/resnet50.a1_in1k" if model == "dinosaur_resnet" else "facebook/dinov2-small")
    command, folder = ["-m", train.MODELS[model].__name__], ROOT
    if model not in ("common_fate", "dinosaur_resnet", "dinosaur_ablation"):
        file = next(file for file in (ROOT / f"{model}.py", ROOT / f"baselines/{model}.py") if file.exists())
        command, folder = ["-I", shutil.copy(file, tmp_path)], tmp_path
    assert b"masks (2, " in subprocess.check_output([sys.executable, *command], cwd=folder)


@pytest.mark.parametrize("name, margin", [("motok", 35), ("dinosaur", 10), ("video", 10)])
def test_the_shipped_checkpoints_open_and_beat_the_block_pattern(name, margin, tmp_path):
    if name != "motok":
        needs_dinov2()
    make = toy.make_scenes if name == "motok" else toy.make_clip
    file, flags = ROOT / f"checkpoints/{name}.pt", ["--data", "npy", "--data_dir", tmp_path, "--json", tmp_path / "r"]
    for seed in range(1 if name == "motok" else 3):
        clip = make(10**6 + seed)
        if name != "motok":  # these two know real things, which stand out from their ground
            clip = {"rgb": np.where(clip["segment"] == 3, clip["rgb"], 235)[:1], "segment": clip["segment"][:1] == 3}
        (tmp_path / f"val/{seed}").mkdir(parents=True)
        for key, array in clip.items():
            np.save(tmp_path / f"val/{seed}" / key, array)
    evaluate.main([str(x) for x in (file, *flags)])
    report = json.loads((tmp_path / "r").read_text())["discovery"]
    assert report["mbo"] > report["block_pattern"]["mbo"] + margin and file.stat().st_size < 2.1e6


def test_the_shipped_shapes_model_finds_and_draws_its_objects(tmp_path):
    evaluate.main([str(ROOT / "checkpoints/shapes.pt"), "--val_samples", "6", "--json", str(tmp_path / "r")])
    report = json.loads((tmp_path / "r").read_text())["discovery"]
    assert report["mbo"] > 85 and report["drawing"]["error"] < 0.35 and report["drawing"]["removal"] > 10


USER = """
import importlib, multiprocessing, pkgutil
import nanoslots
from nanoslots import predict, train
import metrics, data

if __name__ == "__main__":
    for module in pkgutil.walk_packages(nanoslots.__path__, "nanoslots."):
        importlib.import_module(module.name)
    assert metrics.MINE and data.MINE
    multiprocessing.set_start_method("spawn")  # as on macOS and Windows: a loader imports everything anew
    train.fit(steps=1, batch_size=2, train_samples=2, val_samples=1, workers=1, device="cpu", out="fitted")
    assert predict.find("fitted/masks.png", "checkpoints/motok.pt").ids.any()
"""


def test_installed_from_a_wheel_beside_a_users_own_modules(tmp_path):
    copy_project(tmp_path / "source")
    (tmp_path / "source/my_notes.py").touch()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "source"], check=True)  # it builds a wheel
    assert not (tmp_path / "site/data.py").exists() and (tmp_path / "site/nanoslots/checkpoints/video.pt").exists()
    shipped = {file.name for file in (tmp_path / "site/nanoslots").glob("*.py")}
    assert shipped.isdisjoint({"my_notes.py", "setup.py"}) and {"toy.py", "motok.py", "data.py"} <= shipped
    for name, text in {"data": "MINE = True", "metrics": "MINE = True", "user": USER}.items():
        (tmp_path / f"{name}.py").write_text(text)
    paths = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(tmp_path / "site")])}
    subprocess.run([sys.executable, "user.py"], cwd=tmp_path, env=paths, check=True)
    (command,) = (tmp_path / "site").glob("*/nanoslots-train*")
    subprocess.run([command, *TINY, "--train_samples", "2", "--val_samples", "1"], cwd=tmp_path, env=paths, check=True)
    assert scores(tmp_path / "runs/motok_toy")["protocol"]["samples"] == 1
