"""The docs' snippets, commands and links, the notebook, and the promises about copying and installing."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TINY, scores
from huggingface_hub import hf_hub_download

import checkpoint
import cli
import evaluate
import predict
import train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
SCRIPTS = {"train": train, "evaluate": evaluate, "predict": predict}


def needs_dinov2():
    try:
        hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs to download DINOv2: {type(error).__name__}")


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=lambda code: code[-30:])
def test_snippets_run(code):
    exec(code, {})


@pytest.mark.parametrize("script, flags", sorted(set(re.findall(r"\b(train|evaluate|predict)\.py( [^`\n#]*)", "\n".join(
    re.findall(r"(?:python|torchrun) [^`\n#]*", TEXT))))))  # fmt: skip
def test_commands_parse(script, flags, monkeypatch, tmp_path):
    class Parsed(Exception):
        pass

    def parse_and_stop(parser, argv):
        real(parser, argv)
        raise Parsed

    real, saved = cli.Parser.parse_args, checkpoint.load(ROOT / "checkpoints/motok.pt") | {"optimizers": []}
    monkeypatch.setattr(cli.Parser, "parse_args", parse_and_stop)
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


@pytest.mark.parametrize("model", checkpoint.MODELS)
def test_help_explains_every_flag(model, capsys):
    with pytest.raises(SystemExit):
        train.main(["--model", model, "--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) > 30 and all(len(entry.split("\n\n")[0].split()) > 3 for entry in entries[1:])


def test_the_notebook_runs(monkeypatch, capsys):
    monkeypatch.setenv("NANOSLOTS_STEPS", "2")
    monkeypatch.chdir(ROOT / "docs")
    names = {}
    for cell in json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert "blocks: FG-ARI" in capsys.readouterr().out


@pytest.mark.parametrize("model", checkpoint.MODELS)
def test_a_model_file_runs_alone(model, tmp_path):
    if model == "dinosaur":
        needs_dinov2()
    shutil.copy(ROOT / f"{model}.py", tmp_path)
    assert b"masks (2, " in subprocess.check_output([sys.executable, f"{model}.py"], cwd=tmp_path)


@pytest.mark.parametrize("model, least", [("motok", 55), ("dinosaur", 20)])
def test_the_shipped_checkpoints_open_and_find_objects(model, least, tmp_path):
    if model == "dinosaur":
        needs_dinov2()
    file = ROOT / f"checkpoints/{model}.pt"
    evaluate.main([str(file), "--data", "toy", "--val_samples", "6", "--json", str(tmp_path / "r.json")])
    assert json.loads((tmp_path / "r.json").read_text())["discovery"]["mbo"] > least and file.stat().st_size < 2.1e6


def test_installed_from_a_wheel_beside_another_data_py(tmp_path):
    (tmp_path / "source").mkdir()
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(file, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "source"], check=True)  # it builds a wheel
    assert not (tmp_path / "site/data.py").exists()
    (tmp_path / "data.py").write_text("raise SystemExit('the wrong data.py')")
    (command,) = (tmp_path / "site").glob("*/nanoslots-train*")
    paths = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(tmp_path / "site")])}
    subprocess.run([command, *TINY, "--train_samples", "2", "--val_samples", "1"], cwd=tmp_path, env=paths, check=True)
    assert scores(tmp_path / "runs/motok_toy")["protocol"]["samples"] == 1
