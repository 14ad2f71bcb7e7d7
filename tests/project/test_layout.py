"""Imports run one way, single files stand alone, and the code that is read is the code that trains."""

import ast
import inspect
import shutil
import subprocess
import sys
import textwrap
from functools import cache
from graphlib import TopologicalSorter

import pytest
import torch

import dinosaur
import metrics
import motok
import train
from nanoslots import checkpoint, prepare
from nanoslots.scoring import discovery
from tests.helpers.project import ROOT, from_hub

FILES = [
    *ROOT.glob("*.py"),
    *(x for name in ("additions", "baselines", "nanoslots") for x in (ROOT / name).rglob("*.py")),
]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in FILES}


def imports(module):
    """The project's modules that this one imports anywhere, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


@cache
def reached(module):
    return {name for other in imports(module) for name in {other} | reached(other)}


def test_there_is_no_circle():
    order = list(TopologicalSorter({module: imports(module) for module in MODULES}).static_order())
    assert order.index("data") < order.index("nanoslots.prepare") < order.index("train")


LAYERS = [  # a part of the package imports only from its own line and from those above it
    "cache cli workers interface wheel",
    "media",
    "motion visualize",
    "datasets",
    "prepare",
    "after_training own_model models",
    "prediction",
    "scoring",
    "lab",
    "training",
    "checkpoint records toy",  # these are commands, and call train.py as evaluate.py does
]


def test_imports_between_the_packages_folders_run_one_way():
    levels = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}
    inside = {module: levels[module.split(".")[1]] for module in MODULES if module.startswith("nanoslots.")}
    upwards = [
        (module, other) for module in inside for other in imports(module) if inside.get(other, 0) > inside[module]
    ]
    assert not upwards
    assert not any(imports(module) & {"evaluate", "predict"} for module in inside)
    assert {inside[module] for module in inside if "train" in imports(module)} == {len(LAYERS) - 1}


def test_the_top_has_eight_scripts_and_data_knows_no_model():
    alone = ["motok", "dinosaur", "slot_attention", "data", "metrics"]
    assert {file.stem for file in ROOT.glob("*.py")} == {*alone, "train", "evaluate", "predict"}
    assert not any(imports(name) for name in alone if name != "metrics") and imports("metrics") == {"data"}  # for hints
    assert not reached("nanoslots.prepare") & {"nanoslots.checkpoint", "motok", "dinosaur"}


@pytest.mark.parametrize("name, said", [("data", "video (4, 2, 3, 32, 32)"), ("metrics", "FG-ARI 0.32")])
def test_data_and_metrics_run_when_copied_alone(name, said, tmp_path):
    shutil.copy(MODULES[name], tmp_path)
    assert said in subprocess.check_output([sys.executable, "-I", f"{name}.py"], cwd=tmp_path, text=True)


@pytest.mark.parametrize("preset", ["quick", "gpu", "paper"])
@pytest.mark.parametrize(
    "name, kind", [("motok", "toy"), ("motok", "shapes"), ("motok", "scenes"), ("dinosaur", "toy")]
)
def test_a_term_planted_in_the_papers_forward_changes_the_weights(name, kind, preset, encoder, monkeypatch, tmp_path):
    flags = dict(model=name, data=kind, preset=preset, steps=2, warmup=0, batch_size=2, height=32, width=32, frames=1)
    flags |= dict(train_samples=1, val_samples=1, device="cpu", eval_every=9)
    flags |= dict(encoder=encoder, hidden=16) if name == "dinosaur" else dict(channels=8)
    monkeypatch.setattr(train, "report", lambda *_, **__: {})
    train.fit(**flags, out=tmp_path / "plain")

    paper = motok.MoTok if name == "motok" else dinosaur.Dinosaur
    source = textwrap.dedent(inspect.getsource(paper.forward))
    line = "    weights = self.loss_weights()" if name == "motok" else "    return out |"
    term = "    losses['mine'] = 100 * out['slots'].square().mean()\n"
    exec(source.replace(line, term + line), planted := dict(vars(inspect.getmodule(paper))))
    monkeypatch.setattr(paper, "forward", planted["forward"])
    train.fit(**flags, out=tmp_path / "planted")
    plain, changed = (checkpoint.load(tmp_path / run) for run in ("plain", "planted"))
    key = "slot_attention.gru.weight_hh"
    assert changed["log"][0]["loss_mine"] > 0 and not torch.equal(plain["weights"][key], changed["weights"][key])


@pytest.mark.parametrize("name", ["motok", "dinosaur"])
def test_the_paper_and_the_loop_train_when_pasted(name, encoder):
    pasted = {"__name__": __name__}
    exec(MODULES[name].read_text("utf-8"), pasted)
    exec("from collections.abc import Iterable, Iterator\nfrom contextlib import nullcontext", pasted)
    exec(inspect.getsource(train.descend), pasted)
    sizes = dict(slots=3, dim=16, height=16, width=16)
    model = pasted["MoTok"](channels=8, **sizes) if name == "motok" else pasted["Dinosaur"](encoder=encoder, **sizes)
    batches = iter([{"video": torch.rand(2, 1, 3, 1, 1).expand(-1, -1, -1, 16, 16)}] * 20)
    steps = pasted["descend"](model, batches, [torch.optim.Adam(model.parameters(), 2e-3)], [1.0] * 20)
    losses = [out["loss"].item() for (out,) in steps]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["fg_ari", "mbo", "ari", "f1", "purity"])
def test_the_reported_scores_are_those_of_metrics(name, monkeypatch):
    monkeypatch.setattr(metrics, name, lambda *_: 0.1234)
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    source = prepare.Source(val_samples=1)
    report = discovery.report(model, prepare.clips(source, "val", model), source, compare=False)
    assert report[name.replace("purity", "token_purity")] == 12.34


@pytest.mark.parametrize("model", ["motok", "dinosaur", "slot_attention"])
def test_a_lessons_file_runs_alone(model, tmp_path):
    if model == "dinosaur":
        from_hub("facebook/dinov2-small")
    file = shutil.copy(MODULES[model], tmp_path)
    assert b"masks (2, " in subprocess.check_output([sys.executable, "-I", file], cwd=tmp_path)
