"""Runs that differ only in their seed, as one row of means and spreads, in a format to paste into a report."""

import csv
import io
import re
from collections import defaultdict
from statistics import mean, stdev
from typing import Any

import cli
from plumbing.errors import InputError

FORMATS = "text", "markdown", "csv", "latex"
Saved = dict[str, Any]  # a checkpoint's content
# These say where and how a run was carried out, and not what it was.
INCIDENTAL = {"cache_dir", "data_url", *vars(cli.Run())} - {"init_from", "partial", "grad_accum", "precision"}


def last_scores(run: Saved, scores: list[str]) -> dict[str, float]:
    """A run that was stopped has trained on since its last scores, so the step is theirs."""
    scored = [row for row in run["log"] if row.keys() & set(scores)]
    return scored[-1] if scored else {"step": run["step"]}


def groups(runs: list[Saved], scores: list[str]) -> tuple[list[str], dict[tuple[str, ...], list[Saved]]]:
    """The settings that differ, and for each set of their values its runs. Unfinished runs stand apart, by "step"."""
    facts = [run["settings"] | {"step": last_scores(run, scores)["step"]} for run in runs]
    # Two models have different settings, which it would not help to list.
    names = {name: None for one in facts for name in one if name not in INCIDENTAL}
    differing = [name for name in names if len({str(one[name]) for one in facts if name in one}) > 1] or ["model"]
    grouped: dict[tuple[str, ...], list[Saved]] = defaultdict(list)
    for run, one in zip(runs, facts, strict=True):
        group = grouped[tuple(str(one.get(name, "")) for name in differing)]
        if any(other["settings"]["seed"] == one["seed"] for other in group):
            raise InputError(f"{one['out']} repeats another run with seed {one['seed']}, which would count twice")
        group.append(run)
    return differing, grouped


def table(runs: list[Saved], scores: list[str], form: str = "text") -> str:
    """Each group's settings, its number of seeds, and each score's mean and standard deviation over those."""
    differing, grouped = groups(runs, scores)
    columns = [f"{score}_{part}" for score in scores for part in ("mean", "std")] if form == "csv" else scores
    rows = [[quoted(name, form) for name in [*differing, "seeds", *columns]]]
    for values, group in grouped.items():
        cells = [*(quoted(value, form) for value in values), str(len(group))]
        for score in scores:
            found = [last_scores(run, scores).get(score) for run in group]
            known = [x for x in found if x is not None] if None not in found else []  # all seeds or none
            centre, spread = f"{mean(known):.2f}" if known else "", f"{stdev(known):.2f}" if known[1:] else ""
            sign = r" $\pm$ " if form == "latex" else " +- " if form == "text" else " &plusmn; "
            cells += [centre, spread] if form == "csv" else [centre + sign + spread if spread else centre]
        rows.append(cells)
    return laid_out(rows, form)


def quoted(text: str, form: str) -> str:
    """A setting may be a path of the user's. It must stay text in every format."""
    text = " ".join(text.splitlines())
    if form == "csv" and text.lstrip()[:1] in ("=", "+", "-", "@"):  # a spreadsheet would take it for a formula
        return f"'{text}"
    if form == "markdown":
        return re.sub(r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
    if form == "latex":
        text = re.sub(r"[\\&%$#{}~^<>|\[\]*]", lambda found: rf"\symbol{{{ord(found[0])}}}", text)
        return text.replace("_", r"\_")
    return text


def laid_out(rows: list[list[str]], form: str) -> str:
    if form == "csv":
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue().rstrip("\n")
    if form == "markdown":
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    if form == "latex":
        head, *body = (" & ".join(row) + r" \\" for row in rows)
        return "\n".join([rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", head, r"\hline", *body, r"\end{tabular}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
