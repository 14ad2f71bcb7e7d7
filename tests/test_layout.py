"""Imports run one way, the paper's half of a model file stands alone, and moved names stay reachable."""

import ast
import inspect
from graphlib import TopologicalSorter

import pytest
import torch
from conftest import ROOT

import metrics
import train
from nanoslots import checkpoint, cli, errors, interface, prepare
from nanoslots.scoring import discovery
from nanoslots.scoring.tally import Tally
from nanoslots.training import flags

FILES = [*ROOT.glob("*.py"), *ROOT.glob("baselines/*.py"), *ROOT.glob("lab/*.py"), *ROOT.glob("plumbing/*.py")]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}


def imports(module):
    """The project's modules that this one imports anywhere, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


def reached(module):
    return {name for other in imports(module) for name in {other} | reached(other)}


def test_there_is_no_circle():
    order = list(TopologicalSorter({module: imports(module) for module in MODULES}).static_order())
    assert order.index("data") < order.index("prepare") < order.index("train")


def test_models_and_metrics_stand_alone_and_data_knows_no_checkpoint_or_flag():
    assert not any(map(imports, ["motok", "dinosaur", "slot_attention", "metrics"]))
    assert reached("common_fate") == {"motok", "dinosaur"}
    assert {"footage", "toy", "data"} <= reached("prepare")
    assert not (reached("prepare") | reached("features")) & {"cli", "checkpoint", "plumbing.flags", "motok"}


def test_moved_names_are_still_found():
    assert (cli.plain_errors, cli.read_flags) == (errors.plain_errors, flags.read_flags)
    assert (checkpoint.Options, Tally) == (interface.Options, Tally)
    assert not hasattr(cli, "no_such_name")


@pytest.mark.parametrize("name", ["motok", "dinosaur"])
def test_the_paper_and_the_loop_train_when_pasted(name, encoder):
    paper, line, _ = MODULES[name].read_text("utf-8").partition("= the paper ends here =")
    pasted = {"__name__": __name__}
    exec(paper, pasted)
    exec("from collections.abc import Iterable, Iterator\nfrom contextlib import nullcontext", pasted)
    exec(inspect.getsource(train.descend), pasted)
    sizes = dict(slots=3, dim=16, height=16, width=16)
    model = pasted["MoTok"](channels=8, **sizes) if name == "motok" else pasted["Dinosaur"](encoder, **sizes)
    batches = iter([{"video": torch.rand(2, 1, 3, 1, 1).expand(-1, -1, -1, 16, 16)}] * 20)
    steps = pasted["descend"](model, batches, [torch.optim.Adam(model.parameters(), 2e-3)], [1.0] * 20)
    losses = [out["loss"].item() for (out,) in steps]
    assert line and "Config" not in pasted and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["fg_ari", "mbo", "ari", "f1", "purity"])
def test_the_reported_scores_are_those_of_metrics(name, monkeypatch):
    monkeypatch.setattr(metrics, name, lambda *_: 0.1234)
    model, _ = checkpoint.load_model(ROOT / "checkpoints/motok.pt")
    source = prepare.Source(val_samples=1)
    report = discovery.report(model, prepare.clips(source, "val", model), source, compare=False)
    assert report[name.replace("purity", "token_purity")] == 12.34
