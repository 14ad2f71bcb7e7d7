"""What a run writes: its log, scores, pictures and checkpoints. Run this file to compare runs:

python records.py runs/a runs/b --out compare.png
python records.py runs/a runs/b --format markdown     one row for all runs that differ only in their seed
"""

import csv
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

import cache
import checkpoint
import cli
import data
import evaluate
import optimize
import prepare
import visualize
from optimize import RANK, Machine
from plumbing import marks, tables
from plumbing.errors import InputError, Stopped, plain_errors, progress
from plumbing.interface import Model, Output

Scores = evaluate.Report
DIVERGED = "the last good checkpoint is kept; try a lower --lr"
NO_SCORE = "there is no score, as this data has no masks"
NOT_DRAWN = 0.85  # a drawing error above this is hardly better than one flat colour
FILES = "config.json log.csv metrics.json curves.png masks.png masks.gif motion.png labels.png".split()


@contextmanager
def ctrl_c() -> Iterator[list[bool]]:
    """Note Ctrl-C and the like in the list instead of stopping, so that the step can end and be saved."""
    pressed: list[bool] = []
    stops = optimize.STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    stops = [stop for stop in stops if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN]  # nohup
    before = {stop: signal.signal(stop, lambda *_: pressed.append(True)) for stop in stops}
    try:
        yield pressed
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Hold a run's folder. The lock ends with the process, so a crash leaves the folder free."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".nanoslots.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"another run is writing to {out}; choose another --out") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (out / ".nanoslots.lock").unlink(missing_ok=True)
            if is_new:
                out.rmdir()  # if nothing was written


def holds_a_run(out: Path) -> bool:
    """Is there anything to lose? A checkpoint of step 0 is only random weights."""
    if not (out / "checkpoint.pt").exists():
        return any(os.path.lexists(out / name) for name in FILES)  # the user's own, then
    try:
        return bool(checkpoint.load(out)["step"])
    except ValueError:
        return True


def looks(clips: list[data.Clip]) -> Tensor:
    """Tiny pictures of up to 256 samples. Unlike a checksum, they outlast another decoder's rounding."""
    some = clips[:: math.ceil(len(clips) / 256)]
    return torch.cat([data.read(clip, "video", (2, 2), clip.frames[:1], None) for clip in some]).half()


def in_use(out: Output) -> dict[str, float]:
    """Slots that win a position in a frame, and tokens in the batch. A collapse shows here first."""
    winners = out["masks"].detach().flatten(0, 1).argmax(1).cpu()
    counts = {"slots_in_use": sum(len(frame.unique()) for frame in winners) / len(winners)}
    if "tokens" in out:
        counts["tokens_in_use"] = len(out["tokens"].unique())
    return counts


def write_log(log: list[dict[str, float]], path: Path, last: bool = False) -> None:
    columns = list(dict.fromkeys(name for row in log for name in row))
    # On Windows a spreadsheet locks the file that it shows. The next call writes every row again.
    with (
        nullcontext() if last else suppress(PermissionError),
        cache.atomic(path) as draft,
        draft.open("w", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()} for row in log)


def summary(scores: Scores) -> list[str]:
    """A run's last lines. The rest is in metrics.json."""
    lines = []
    if (error := scores.get("drawing", {}).get("error", 0)) > NOT_DRAWN:
        lines.append(f"warning: the slots do not draw the frame: their error is {error:.2f} times its mean colour's")
    if "protocol" not in scores:
        return [*lines, NO_SCORE]
    facts = scores["protocol"]
    if "uses_labels" in facts:
        lines.append(f"this model uses labels: {facts['uses_labels']}")
    if causes := facts["left_out"]:
        lines.append(f"left out: {causes[0]}" + f"; metrics.json names {len(causes) - 1} more" * (len(causes) > 1))
    titles = {"fg_ari": "FG-ARI", "mbo": "mBO"} if "mbo" in scores else {"mbo_class": "class mBO"}
    both = [
        f"{title} {scores[name]:.1f} (blocks {scores['block_pattern'][name]:.1f})" for name, title in titles.items()
    ]
    return [*lines, f"{', '.join(both)}, on {facts['samples']} samples"]


class Record:
    """A run's folder, from the first step to the last. Of several processes, only the first writes."""

    def __init__(self, settings: cli.Settings, saved: checkpoint.Saved | None, machine: Machine) -> None:
        self.settings, self.saved, self.machine = settings, saved, machine
        self.run, self.source = machine.run, cli.fill(prepare.Source, settings)
        self.out = Path(settings["out"])
        self.step: int = saved["step"] if saved else 0
        self.log: list[dict[str, float]] = saved["log"] if saved else []
        self.save_every = self.run.save_every or min(1000, math.ceil(settings["steps"] / 10))
        self.eval_every = self.run.eval_every or min(10_000, math.ceil(settings["steps"] / 4))
        self.unread: list[Tensor] = []  # losses that are still on the device
        self.recent: list[list[float]] = []  # each step's losses since the last row of the log
        self.pressed: list[bool] = []  # an entry for each signal to stop
        self.stack = ExitStack()
        self.board: Any = None

    def __enter__(self) -> "Record":
        if RANK > 0:
            return self
        with ExitStack() as stack:
            stack.enter_context(claim(self.out))
            if not (self.saved or self.run.overwrite) and holds_a_run(self.out):
                if (self.out / "checkpoint.pt").exists():
                    raise FileExistsError(
                        f"{self.out} holds a run already; add --resume or --overwrite, or change --out"
                    )
                name = next(name for name in FILES if os.path.lexists(self.out / name))
                raise FileExistsError(f"{self.out} has a {name} of its own; change --out, or add --overwrite")
            if self.run.film and not marks.is_free(self.out / "forming.gif"):
                raise FileExistsError(f"{self.out} has a forming.gif of its own; change --out")
            if self.run.tensorboard:
                import tensorboard  # noqa: F401  # if it is missing, say so before any download
            s, machine = self.settings, self.machine
            print(f"{s['model']} on {s['data']}, preset {s['preset']}, device {machine.device}, {machine.dtype}")
            if s["preset"] == "paper" and not self.saved:
                print(prepare.cost(self.source, s["steps"]), flush=True)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.stack:
            # A cluster's signal also ends the loader processes, which raises an error here, in mid-step.
            if isinstance(error, RuntimeError) and "DataLoader worker" in str(error) and self.pressed:
                if RANK == 0:
                    self.save()
                raise self.stopped() from None

    def prepare(self, model: Model, batches: data.Batches) -> None:
        """Get the validation samples, and check that a resumed run has what it had."""
        self.model, self.batches = model, batches
        shown = prepare.clips(self.source, "val", model)
        self.scored = evaluate.samples(model, shown, self.source)
        self.shown = shown or prepare.clips(self.source, "train", model)
        self.frames = sum(len(clip.frames) for clip in batches.clips)
        self.looks = looks(batches.clips)
        if self.saved:
            checkpoint.check_encoder(model, self.saved)
            if (before := self.saved.get("frames", self.frames)) != self.frames:
                changed = f"it had {before} frames to train on and now has {self.frames}"
                raise InputError(f"{self.out} cannot go on: {changed}; restore the data, or use --init_from")
            known = self.saved.get("looks", self.looks)
            if known.shape != self.looks.shape or (known - self.looks).abs().max() > 0.02:
                changed = "these are not the frames that it trained on"
                raise InputError(f"{self.out} cannot go on: {changed}; restore the data, or use --init_from")

    def start(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.stateful: list[Any] = [*optimizers, self.machine.scaler]
        for part, state in zip(self.stateful, self.saved["optimizers"] if self.saved else [], strict=False):
            if state:  # a scaler that was off has none
                part.load_state_dict(state)
        self.encoder = checkpoint.encoder_checksum(self.model)
        if RANK == 0:
            learned = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
            samples = f"{len(self.batches.clips)} samples to train on, {len(self.scored)} to score"
            print(f"{learned:,} weights to learn, {samples}", flush=True)
            self.open_folder()
        self.pressed = self.stack.enter_context(ctrl_c())
        bar = progress(None, "training", initial=self.step, total=self.settings["steps"], disable=RANK > 0 or None)
        self.bar = self.stack.enter_context(bar)
        self.clock = time.perf_counter()

    def open_folder(self) -> None:
        self.save()
        if self.run.overwrite:  # only now, so that a mistyped flag costs the old run nothing
            for name in FILES:
                (self.out / name).unlink(missing_ok=True)
            marks.remove(self.out / "forming.gif")
            for events in self.out.glob("tensorboard/events.out.tfevents.*"):
                events.unlink()
        with cache.atomic(self.out / "config.json") as draft:
            draft.write_text(json.dumps(self.settings, indent=2))
        if self.scored:
            evaluate.announce(self.scored, self.source, self.out / "labels.png")
        if "motion" in self.batches.names:
            visualize.motion(self.batches, self.out)
            if not any(data.read(clip, "motion").any() for clip in self.batches.clips):
                print("warning: there is no motion mask in any training clip, so the motion loss will be 0")
        if self.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.stack.enter_context(SummaryWriter(self.out / "tensorboard", purge_step=self.step + 1))

    def note(self, out: Output) -> None:
        """Keep the losses of a batch, or of a part of one. To read them now would make the host wait for a GPU."""
        self.latest = out
        terms = [out["loss"], *out["losses"].values()]
        self.unread.append(torch.stack([term.detach().float() for term in terms]))

    def read_losses(self) -> None:
        by_step = torch.stack(self.unread).unflatten(0, (-1, self.run.grad_accum)).mean(1)  # (steps, terms)
        rows, self.unread = self.machine.mean(by_step).tolist(), []
        for step, losses in enumerate(rows, self.step - len(rows) + 1):
            if not math.isfinite(losses[0]):
                raise FloatingPointError(f"the loss is not finite at step {step}; {DIVERGED}")
        self.recent += rows

    def end_step(self) -> None:
        self.step += 1
        self.bar.update()
        steps = self.settings["steps"]
        last = self.step == steps
        stopping = bool(self.machine.mean(torch.tensor(float(len(self.pressed)))))
        scoring = self.step % self.eval_every == 0 and not (last or stopping)
        logging = self.step % math.ceil(steps / 100) == 0 or scoring or last
        saving = self.step % self.save_every == 0 or scoring or last or stopping
        if logging or saving:
            self.read_losses()
        if RANK == 0 and logging:
            self.add_row()
        if RANK == 0 and saving:  # before scoring, which may be what runs out of memory
            self.save()
        # Most happens early, so the film's 30 pictures lie ever further apart.
        filming = self.step in {math.ceil(steps * (n / 30) ** 2) for n in range(1, 31)}
        if RANK == 0 and self.run.film and filming:
            self.model.eval()
            visualize.forming(self.model, self.shown, self.out / "forming.gif", self.step)
            self.model.train()
        if RANK == 0 and scoring:
            self.score(final=False)
        if logging:
            self.recent, self.clock = [], time.perf_counter()
        if stopping and not last:
            raise self.stopped()

    def stopped(self) -> Stopped:
        folder = subprocess.list2cmdline([self.out]) if os.name == "nt" else shlex.quote(str(self.out))
        return Stopped(f"stopped and saved at step {self.step}; go on with --resume {folder}" * (RANK == 0))

    def add_row(self) -> None:
        c = self.model.config
        columns = ["loss", *(f"loss_{name}" for name in self.latest["losses"])]
        means = torch.tensor(self.recent).mean(0).tolist()
        row = {"step": self.step} | dict(zip(columns, means, strict=True))
        row["lr"] = c.lr * optimize.rate(self.step - 1, c)
        row["samples_per_second"] = len(self.recent) * c.batch_size / (time.perf_counter() - self.clock)
        self.log.append({"step": self.step})
        self.extend_row(row | in_use(self.latest))
        self.bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)

    def extend_row(self, values: dict[str, float]) -> None:
        self.log[-1] |= values
        write_log(self.log, self.out / "log.csv")
        for name, value in values.items() if self.board else []:
            self.board.add_scalar(name, value, self.step)

    def save(self) -> None:
        weights = checkpoint.weights(self.model)
        if not all(x.isfinite().all() for x in weights.values()):
            raise FloatingPointError(f"the weights are not finite at step {self.step}; {DIVERGED}")
        # All randomness is drawn from the seed and the step, so those two are the random state.
        content = {"settings": self.settings, "step": self.step, "weights": weights, "log": self.log}
        content["optimizers"] = [part.state_dict() for part in self.stateful]
        content |= {"frames": self.frames, "looks": self.looks, "encoder": self.encoder}
        checkpoint.save(self.out / "checkpoint.pt", content)

    def score(self, final: bool) -> Scores:
        """Score into the log's last row, and draw. Only the final scores have baselines beside them."""
        self.model.eval()
        if self.scored:
            scores = evaluate.discovery(self.model, self.scored, self.source, compare=final)
        else:
            few = [replace(clip, frames=clip.frames[:48]) for clip in self.shown[:8]]
            scores = {"note": NO_SCORE} | evaluate.drawings(self.model, few)
        drawing = {f"drawing_{name}": x for name, x in scores.get("drawing", {}).items()}
        self.extend_row({name: x for name, x in scores.items() if isinstance(x, float)} | drawing)
        visualize.masks(self.model, self.shown, self.out)
        visualize.curves(self.log, self.out)
        self.model.train()
        if not final:
            row = self.log[-1]
            shown = [name for name in ("step", "loss", "fg_ari", "mbo", "drawing_error") if name in row]
            tqdm.write(", ".join(f"{name} {row[name]:.6g}" for name in shown))
        return scores

    def finish(self) -> Scores:
        self.bar.close()
        if RANK > 0:
            return {}
        scores = self.score(final=True)
        with cache.atomic(self.out / "metrics.json") as draft:
            draft.write_text(json.dumps(scores, indent=2))
        self.save()  # its log now has the scores
        write_log(self.log, self.out / "log.csv", last=True)
        print("\n".join(summary(scores)))
        print(f"look at {self.out / 'masks.png'}")
        return scores


# ---- Comparing runs ----------------------------------------------------------------------------


def logged(runs: list[Path]) -> dict[str, checkpoint.Saved]:
    """The runs' checkpoints by name. A folder of --seeds stands for the runs in it."""
    saved: dict[str, checkpoint.Saved] = {}
    for run in runs:
        seeds = [] if (run / "checkpoint.pt").exists() else sorted(run.glob("seed*/checkpoint.pt"))
        saved |= {str(one): checkpoint.load(one) for one in [file.parent for file in seeds] or [run]}
    for name, content in saved.items():
        if not content.get("log"):
            raise InputError(f"{name} has no log to compare: give the folder of a run that has trained")
    return saved


def scores_of(saved: dict[str, checkpoint.Saved]) -> list[str]:
    return [name for name in evaluate.SCORES if any(name in row for run in saved.values() for row in run["log"])]


def average(runs: list[Path], picture: Path | None = None, form: str = "text") -> str:
    """As `compare`, with one row and one curve for all runs that differ only in their seed."""
    saved = logged(runs)
    if picture:
        names, groups = tables.groups(list(saved.values()), scores_of(saved))
        titles = (", ".join(f"{n} {x}" for n, x in zip(names[:3], values, strict=False)) for values in groups)
        logs = ([run["log"] for run in group] for group in groups.values())
        visualize.bands({f"{row}: {x}": log for row, (x, log) in enumerate(zip(titles, logs, strict=True), 1)}, picture)
    return tables.table(list(saved.values()), scores_of(saved), form)


def compare(runs: list[Path], picture: Path) -> str:
    """Plot the runs' curves together. Returns a table of their last scores and of the settings that differ."""
    saved = logged(runs)
    visualize.compare({name: content["log"] for name, content in saved.items()}, picture)

    settings = [content["settings"] for content in saved.values()]
    shared = [name for name in settings[0] if name != "out" and all(name in other for other in settings)]
    differing = [name for name in shared if any(other[name] != settings[0][name] for other in settings)]
    scores = scores_of(saved)
    table = [["run", *differing, "step", *scores]]
    for name, content in saved.items():
        latest = tables.last_scores(content, scores)
        cells = [name, *(content["settings"][key] for key in differing), latest["step"]]
        table.append([str(cell) for cell in cells + [latest.get(score, "") for score in scores]])
    return tables.laid_out(table, "text")


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=cli.path, help="the folders of the runs")
    parser.add_argument("--out", type=cli.path, default=Path("compare.png"), help="the plot to write [compare.png]")
    parser.add_argument("--format", choices=tables.FORMATS, default=None, help="average over seeds, and print as this")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, not {args.out.name}")
    picture = marks.free_name(args.out)
    if args.format or list(logged(args.runs)) != [str(run) for run in dict.fromkeys(args.runs)]:  # or --seeds
        print(average(args.runs, picture, args.format or "text"))
        print(f"look at {picture}", file=sys.stderr)  # so that the table alone can be sent to a file
    else:
        print(compare(args.runs, picture))
        print(f"look at {picture}")


if __name__ == "__main__":
    main()
