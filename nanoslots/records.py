"""Compare runs. Plot their curves together, and print their last scores with the settings that differ.

python -m nanoslots.records runs/a runs/b --out compare.png
python -m nanoslots.records runs/a runs/b --format markdown     one row for all runs that differ only in their seed
"""

import csv
import io
import os
import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from nanoslots import after_training, cache, checkpoint, cli, models, visualize
from nanoslots.cli import Parser
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError, plain_errors

FORMATS = {"text": "plain", "markdown": "github", "csv": "", "latex": "latex_raw"}  # and tabulate's name for each
SCORES = "fg_ari", "mbo", "ari", "f1", "foreground_j", "blocks_fg_ari", "blocks_mbo"  # these two: the baseline
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r'\texttt{"}'}
LATEX |= {"'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
Runs = dict[str, checkpoint.Saved]  # by their names


def logged(folders: list[Path]) -> Runs:
    """The runs' checkpoints by name. A folder of --seeds stands for the runs in it."""
    runs = {}
    for folder in folders:
        seeds = [file.parent for file in sorted(folder.glob("seed*/checkpoint.pt"))]
        if not seeds or (folder / "checkpoint.pt").exists():
            seeds = [folder]
        for run in seeds:
            runs[str(run)] = checkpoint.load(run)
            if not runs[str(run)].get("log"):
                raise InputError(f"{run} has no log to compare: give the folder of a run that has trained")
    return runs


def last_scores(run: checkpoint.Saved) -> dict[str, float]:
    """A run that was stopped has trained on since its last scores, so the step is theirs."""
    scored = [row for row in run["log"] if row.keys() & set(SCORES)]
    return scored[-1] if scored else {"step": run["step"]}


def recipe(run: checkpoint.Saved) -> dict[str, Any]:
    """A run's settings, with the defaults of those that came after it. Unfinished runs differ in "step"."""
    defaults = vars(Source()) | {"partial": False}
    with suppress(InputError):  # its model's file may be gone
        config = models.module_of(run["settings"]).Config
        defaults |= {field.name: field.default for field in fields(config)} | after_training.offered(config)
    return run["settings"] | defaults | run["settings"] | {"step": last_scores(run)["step"]}  # in the run's order


def groups(runs: Runs, average: bool) -> tuple[list[str], dict[tuple[str, ...], Runs]]:
    """The settings that differ, and each row's values of them with its runs."""
    facts = {name: recipe(run) for name, run in runs.items()}
    unlisted = checkpoint.INCIDENTAL | {"module"} | ({"seed"} if average else set())
    differing = []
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


def compare(folders: Any, picture: str | Path | None = None, form: str = "text", average: bool = False) -> str:
    """The table, and the plot if there is a `picture`. Seeds are averaged if asked, or if a folder holds them."""
    if form not in FORMATS:
        raise InputError(f"form must be one of {', '.join(FORMATS)}, not {form}")
    folders = [cli.path(folder) for folder in ([folders] if isinstance(folders, str | Path) else folders)]
    runs = logged(folders)
    average = average or runs.keys() != set(map(str, folders))
    text = table(runs, form, average)
    if picture:
        _, rows = groups(runs, average)
        logs = {", ".join(row): [run["log"] for run in row.values()] for row in rows.values()}
        visualize.bands(logs, cli.path(picture))
    return text


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=cli.path, help="the folders of the runs")
    parser.add_argument("--out", type=cli.path, default=Path("compare.png"), help="the plot to write [compare.png]")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing plot; without this flag, the new plot gets a number, as in compare_2.png",
    )
    parser.add_argument("--format", choices=FORMATS, help="average over seeds, and print the table in this format")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, not {args.out.name}")
    picture, tries = args.out, 1
    while os.path.lexists(picture) and not args.overwrite:
        tries += 1
        picture = args.out.with_stem(f"{args.out.stem}_{tries}")
    with cache.atomic(picture, args.overwrite) as draft:
        print(compare(args.runs, draft, args.format or "text", average=bool(args.format)))
    print(f"look at {picture}", file=sys.stderr)  # so that the table alone can be sent to a file


if __name__ == "__main__":
    main()
