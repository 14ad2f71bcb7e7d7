"""A run's log: about a hundred rows of losses and scores, in log.csv and for TensorBoard."""

import csv
import math
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nanoslots import cache
from nanoslots.interface import Output
from nanoslots.training.processes import RANK, gathered


def in_use(out: Output) -> dict[str, float]:
    """Slots that win a position in a frame, and tokens in the batch. A collapse shows here first."""
    winners = out["masks"].detach().flatten(0, 1).argmax(1).cpu()
    counts = {"slots_in_use": sum(len(frame.unique()) for frame in winners) / len(winners)}
    if "tokens" in out:
        counts["tokens_in_use"] = len(out["tokens"].unique())
    return counts


class Log:
    def __init__(self, out: Path, rows: list[dict[str, float]]) -> None:
        self.out, self.rows = out, rows
        self.board: Any = None
        self.unread: list[tuple[int, dict[str, Tensor]]] = []  # steps, with losses that are still on the device
        self.recent: list[tuple[int, dict[str, float]]] = []  # those that were read since the last row
        self.clock = time.perf_counter()

    def keep(self, step: int, out: Output) -> None:
        """To read the losses now would make the host wait for a GPU."""
        terms = {"loss": out["loss"]} | {f"loss_{name}": x for name, x in out["losses"].items()}
        self.unread.append((step, {name: x.detach().float() for name, x in terms.items()}))

    def read(self) -> None:
        """Fetch the losses of all processes, and stop the run if one is not finite."""
        if not self.unread:
            return
        values = iter(torch.stack([x for _, terms in self.unread for x in terms.values()]).tolist())
        own = [(step, {name: next(values) for name in terms}) for step, terms in self.unread]
        self.unread = []
        for step, terms in sorted(chain(*gathered(own)), key=lambda one: one[0]):
            self.recent.append((step, terms))
            if not math.isfinite(terms["loss"]):
                names = [name[5:] for name, x in terms.items() if name != "loss" and not math.isfinite(x)]
                cure = "the last good checkpoint is kept; try a lower --lr"
                if step == 1:
                    cure = "no weight has changed yet, so check the data and the code of that term"
                where = ", ".join(names) or "'loss' (the total)"
                raise FloatingPointError(
                    f"the loss is not finite at step {step}: NaN or inf in the term {where}; {cure}"
                )

    def add_row(self, latest: Output, lr: float, batch_size: int) -> None:
        """Each term is the mean over the steps that had it."""
        self.read()
        steps = {step for step, _ in self.recent}
        names = dict.fromkeys(name for _, terms in self.recent for name in terms)
        row = {name: fmean(terms[name] for _, terms in self.recent if name in terms) for name in names}
        speed = len(steps) * batch_size / (time.perf_counter() - self.clock)
        self.rows.append({"step": max(steps)})
        self.recent = []
        if RANK == 0:
            self.extend_row(row | {"lr": lr, "samples_per_second": speed} | in_use(latest))

    def extend_row(self, values: dict[str, float]) -> None:
        self.rows[-1] |= values
        with suppress(PermissionError):  # on Windows a spreadsheet locks its file; the next call writes all rows again
            self.write()
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, self.rows[-1]["step"])
        self.clock = time.perf_counter()

    def write(self) -> None:
        with cache.atomic(self.out / "log.csv") as draft, draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in self.rows for name in row)))
            writer.writeheader()
            for row in self.rows:
                writer.writerow({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()})
