"""Runs as the rows of a table, in a format to paste into a report."""

import csv
import io
import re
from collections import defaultdict
from typing import Any

import numpy as np
from tabulate import tabulate

from nanoslots import checkpoint
from nanoslots.errors import InputError
from nanoslots.training import flags

FORMATS = {"text": "plain", "markdown": "github", "csv": "", "latex": "latex_raw"}  # and tabulate's name for each
SCORES = "fg_ari", "mbo", "ari", "f1", "foreground_j"
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r'\texttt{"}'}
LATEX |= {"'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
Runs = dict[str, checkpoint.Saved]  # by their names


def last_scores(run: checkpoint.Saved) -> dict[str, float]:
    """A run that was stopped has trained on since its last scores, so the step is theirs."""
    scored = [row for row in run["log"] if row.keys() & set(SCORES)]
    return scored[-1] if scored else {"step": run["step"]}


def groups(runs: Runs, average: bool) -> tuple[list[str], dict[tuple[str, ...], Runs]]:
    """The settings that differ, and each row's values of them with its runs. Unfinished runs differ in "step"."""
    facts = {name: run["settings"] | {"step": last_scores(run)["step"]} for name, run in runs.items()}
    unlisted = flags.INCIDENTAL | {"module"} | ({"seed"} if average else set())
    differing = []
    for setting in dict.fromkeys(setting for one in facts.values() for setting in one if setting not in unlisted):
        # A setting that only one model has says nothing. One that only some runs of a model have does.
        models = {one["model"] for one in facts.values() if setting in one}
        if len({str(one.get(setting, "")) for one in facts.values() if one["model"] in models}) > 1:
            differing.append(setting)

    rows: dict[tuple[str, ...], Runs] = defaultdict(dict)
    for name, one in facts.items():
        values = tuple(str(one.get(setting, "")) for setting in differing)
        if not average:
            values += (name,)
        elif one.get("module") == "own_model":  # no setting tells two such modules apart, but their folders do
            values += (re.sub(r"seed\d+$", "", name),)
        row = rows[values]
        if any(other["settings"]["seed"] == one["seed"] for other in row.values()):
            raise InputError(f"{name} repeats another run with seed {one['seed']}, which would count twice")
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
        splits = sorted({run.get("split", "not recorded") for run in row.values()})
        lines.append([*line, quoted("; ".join(splits), form), quoted(", ".join(row), form)])
    if form != "csv":
        return tabulate(lines, "firstrow", FORMATS[form], disable_numparse=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().rstrip("\n")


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
