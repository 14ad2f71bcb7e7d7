"""A table of runs: the settings in which they differ, and their last scores, averaged over seeds."""

import ast
import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from data import InputError
from nanoslots import after_training, cache, models
from nanoslots.datasets.source import Source

FORMATS = {"text": "plain", "markdown": "github", "csv": "", "latex": "latex_raw"}  # and tabulate's name for each
SCORES = "fg_ari", "mbo", "ari", "f1", "foreground_j", "blocks_fg_ari", "blocks_mbo"  # these two: the baseline
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r'\texttt{"}'}
LATEX |= {"'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
Runs = dict[str, models.Saved]  # by their names


def logged(folders: list[Path], read_checkpoint: Callable) -> Runs:
    """The runs' checkpoints by name. A folder of --seeds stands for the runs in it."""
    runs = {}
    for folder in folders:
        seeds = [file.parent for file in sorted(folder.glob("seed*/checkpoint.pt"))]
        if not seeds or (folder / "checkpoint.pt").exists():
            seeds = [folder]
        for run in seeds:
            runs[str(run)] = saved = read_checkpoint(run)
            if not saved.get("log"):
                raise InputError(f"{run} has no log to compare: give the folder of a run that has trained")
            place = run if run.is_dir() else run.parent
            saved["code"] = code_of(place)
            with suppress(OSError, ValueError, KeyError):  # an earlier release kept this only in metrics.json
                saved.setdefault("sample", json.loads((place / "metrics.json").read_bytes())["protocol"]["sample"])
    return runs


def code_of(run: Path) -> str:
    """A checksum of the run's copies of its model's code. Comments, docstrings and the layout do not change it."""
    codes = set()
    for file in run.glob("copy_of_*.py"):
        with suppress(SyntaxError):
            tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                    del node.body[0]
            codes.add(ast.unparse(tree))
    return cache.key(sorted(codes))[:8] if codes else "not recorded"


def last_scores(run: models.Saved) -> dict[str, float]:
    """A run that was stopped has trained on since its last scores, so the step is theirs."""
    scored = [row for row in run["log"] if row.keys() & set(SCORES)]
    return scored[-1] if scored else {"step": run["step"]}


def recipe(run: models.Saved) -> dict[str, Any]:
    """A run's settings, with the defaults of those that came after it. Unfinished runs differ in "step"."""
    defaults = vars(Source()) | {"partial": False}
    with suppress(InputError):  # its model's file may be gone
        config = models.module_of(run["settings"]).Config
        defaults |= {field.name: field.default for field in fields(config)} | after_training.offered(config)
    more = {"step": last_scores(run)["step"], "code": run.get("code")}
    return run["settings"] | defaults | run["settings"] | more  # in the run's order


def groups(runs: Runs, average: bool) -> tuple[list[str], dict[tuple[str, ...], Runs]]:
    """The settings that differ, and each row's values of them with its runs."""
    facts = {name: recipe(run) for name, run in runs.items()}
    unlisted = models.INCIDENTAL | {"module"} | ({"seed"} if average else set())
    differing = []
    if len({(one["model"], one["code"]) for one in facts.values()}) == len({one["model"] for one in facts.values()}):
        unlisted.add("code")  # each model has its own code, and none was edited
    for setting in dict.fromkeys(setting for one in facts.values() for setting in one if setting not in unlisted):
        # A setting that only one model has says nothing. One that only some runs of a model have does.
        having = {one["model"] for one in facts.values() if setting in one}
        if len({one.get(setting) or None for one in facts.values() if one["model"] in having}) > 1:
            differing.append(setting)

    rows: dict[tuple[str, ...], Runs] = defaultdict(dict)
    for name, one in facts.items():
        values = tuple(str(one.get(setting, "")) for setting in differing)
        if not average:
            values += (name,)
        elif one.get("module") == "own_model":  # no setting tells two such modules apart, but these do
            values += (re.sub(r"seed\d+$", "", name), runs[name].get("network", ""))
        if one.get("data") == "npy" and not one["data_dir"] and "looks" in runs[name]:  # nor two sets of tensors
            values += (cache.key(runs[name]["looks"].numpy()),)
        row = rows[values]
        if any(other["settings"]["seed"] == one["seed"] for other in row.values()):
            raise InputError(
                f"{name} repeats another run, so seed {one['seed']} would count twice; leave one of them out"
            )
        row[name] = runs[name]
    return differing, rows


def table(runs: Runs, form: str = "text", average: bool = True) -> str:
    """Each row's settings, the mean and standard deviation of each score, and which runs and samples those are of."""
    differing, rows = groups(runs, average)
    scores = [name for name in SCORES if any(name in last_scores(run) for run in runs.values())]
    columns = [f"{score}_{part}" for score in scores for part in ("mean", "std")] if form == "csv" else scores
    lines = [[quoted(name, form) for name in [*differing, "seeds", *columns, "scored on", "runs"]]]
    for values, row in rows.items():
        line = [quoted(value, form) for value in values[: len(differing)]] + [str(len(row))]
        for score in scores:
            line += cells([last_scores(run).get(score) for run in row.values()], form)
        splits = sorted(set(map(scored_on, row.values())))
        lines.append([*line, quoted("; ".join(splits), form), quoted(", ".join(row), form)])
    if form != "csv":
        return tabulate(lines, "firstrow", FORMATS[form], disable_numparse=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().rstrip("\n")


def scored_on(run: models.Saved) -> str:
    """A score of whole clips is harder to get than one of single frames, so the table says which it is."""
    split = run.get("split", "not recorded")
    return f"{split}, each {run['sample']}" if "sample" in run else split


def cells(values: list[Any], form: str) -> list[str]:
    """A score is given if all seeds have it. A CSV has a second cell for its spread."""
    mean = spread = ""
    if None not in values:
        mean = f"{np.mean(values):.2f}"
        if len(values) > 1:
            spread = f"{np.std(values, ddof=1):.2f}"
    if form == "csv":
        return [mean, spread]
    sign = {"text": " +- ", "markdown": " &plusmn; ", "latex": r" $\pm$ "}[form]
    return [mean + sign + spread if spread else mean]


def quoted(text: str, form: str) -> str:
    """A setting may be a path of the user's. It must stay text in every format."""
    text = " ".join(text.splitlines())
    if form == "csv" and text.lstrip()[:1] in ("=", "+", "-", "@"):  # a spreadsheet would take it for a formula
        return f"'{text}"
    if form == "markdown":
        return re.sub(r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
    if form == "latex":
        return text.translate(str.maketrans(LATEX)).replace("--", "-{}-").replace("--", "-{}-")  # no dashes
    return text
