"""A run's folder, from the first step to the last: its log, scores, pictures and checkpoints."""

import csv
import json
import math
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

import data
from nanoslots import cache, checkpoint, cli, errors, own_model, prepare, visualize
from nanoslots.cli import Settings
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError, Stopped, progress
from nanoslots.interface import Model, Output
from nanoslots.scoring import discovery, drawings, samples
from nanoslots.scoring.samples import Report
from nanoslots.training.machine import RANK, Machine

NO_SCORE = "there is no score, as this data has no masks"
NOT_DRAWN = 0.85  # a drawing error above this is hardly better than one flat colour
FILES = "config.json log.csv metrics.json curves.png masks.png masks.gif motion.png labels.png forming.gif".split()


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Hold a run's folder. The lock ends with the process, so a crash leaves the folder free."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".nanoslots.lock", timeout=0)
    try:
        with cache.writing(out):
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


def thumbnails(clips: list[data.Clip]) -> Tensor:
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


def remarks(scores: Report) -> list[str]:
    """What to say before a run's last scores. The rest is in metrics.json."""
    lines = []
    error = scores.get("drawing", {}).get("error", 0)
    if error > NOT_DRAWN:
        lines.append(f"warning: the slots do not draw the frame: their error is {error:.2f} times its mean colour's")
    if "protocol" not in scores:
        return lines
    facts = scores["protocol"]
    if "uses_labels" in facts:
        lines.append(f"this model uses labels: {facts['uses_labels']}")
    if facts["left_out"]:
        lines.append(f"left out: {facts['left_out'][0]}")
    if facts["left_out"][1:]:
        lines[-1] += f"; metrics.json names {len(facts['left_out']) - 1} more"
    if "mbo" not in scores:
        blocks = scores["block_pattern"]["mbo_class"]
        counted = f"{facts['samples']} samples ({facts['split']})"
        lines.append(f"class mBO {scores['mbo_class']:.1f} (blocks {blocks:.1f}), on {counted}")
    return lines


def restore(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Fused Adam ignores strides, and devices lay weights out differently. So each moment takes its weight's layout."""
    optimizer.load_state_dict(saved)
    for weight, state in optimizer.state.items():
        for name, moment in state.items():
            if moment.shape == weight.shape and name != "step":
                state[name] = torch.empty_like(weight).copy_(moment)


class Record:
    """Of several processes, only the first writes."""

    def __init__(self, settings: Settings, saved: checkpoint.Saved | None, machine: Machine) -> None:
        self.settings, self.saved, self.machine = settings, saved or {}, machine
        self.source, self.out = cli.fill(Source, settings), Path(settings["out"])
        self.val_source = self.source.for_scoring()
        self.step: int = self.saved.get("step", 0)
        self.log: list[dict[str, float]] = self.saved.get("log", [])
        # The pictures of forming.gif up to this step. Format 1 does not count them, and keeps all.
        self.filmed: int = self.saved.get("filmed", 999 if saved and saved["settings"].get("film") else 0)
        self.saved_step: int | None = None
        self.unread: list[Tensor] = []  # losses that are still on the device
        self.recent: list[list[float]] = []  # each step's losses since the last row of the log
        self.stop_signals: list[int] = []
        self.stack = ExitStack()
        self.board: Any = None

    def __enter__(self) -> "Record":
        if RANK > 0:
            return self
        s = self.settings
        with ExitStack() as stack:
            stack.enter_context(claim(self.out))
            if not (self.saved or s["overwrite"]) and (self.out / "checkpoint.pt").exists():
                raise FileExistsError(f"{self.out} holds a run already; add --resume or --overwrite, or change --out")
            new_files = FILES
            if self.saved:  # its files are its own, but for a film that it has never made
                has_filmed = self.filmed or self.saved["settings"].get("film")
                new_files = ["forming.gif"] if s["film"] and not has_filmed else []
            for name in new_files:
                if os.path.lexists(self.out / name) and not s["overwrite"]:
                    raise FileExistsError(f"{self.out} has a {name} of its own; change --out, or add --overwrite")
            if s["tensorboard"]:
                import tensorboard  # noqa: F401  # if it is missing, say so before any download
            if s["preset"] == "paper" and not self.saved:
                print(prepare.cost(self.source, s["steps"]), flush=True)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.stack:
            # A cluster's signal also ends the loader processes, which raises an error here, in mid-step.
            if isinstance(error, RuntimeError) and "DataLoader worker" in str(error) and self.stop_signals:
                self.save()
                raise self.stopped() from None
            if error and self.saved_step == 0 and not self.saved:  # nothing was learned, so leave nothing in the way
                self.clear("checkpoint.pt", *FILES)

    def clear(self, *patterns: str) -> None:
        for pattern in patterns:
            for file in self.out.glob(pattern):
                file.unlink()

    def find_samples(self, model: Model) -> None:
        """The validation samples: those to score, and those to show."""
        self.model = model
        shown = prepare.clips(self.val_source, "val", model)
        self.scored = samples.for_model(model, shown, self.val_source)
        self.shown = shown or prepare.clips(replace(self.source), "train", model)

    def check_data(self, batches: data.Batches) -> None:
        """A resumed run must have what it had."""
        model, self.batches = self.model, batches
        frames, looks = sum(len(clip.frames) for clip in batches.clips), thumbnails(batches.clips)
        self.facts: dict[str, Any] = {"frames": frames, "looks": looks, "encoder": checkpoint.encoder_checksum(model)}
        self.facts["split"] = samples.split_name(self.val_source)

        checkpoint.check_encoder(model, self.saved)
        before, cure = self.facts | self.saved, "restore the data, or use --init_from"
        if before["frames"] != frames:
            changed = f"it had {before['frames']} frames to train on and now has {frames}"
            raise InputError(f"{self.out} cannot go on: {changed}; {cure}")
        if before["looks"].shape != looks.shape or (before["looks"] - looks).abs().max() > 0.02:
            raise InputError(f"{self.out} cannot go on: these are not the frames that it trained on; {cure}")

    def start(self, optimizers: list[Any], scaler: Any, checkpoint_of: Callable[[int], checkpoint.Saved]) -> None:
        self.optimizers, self.scaler, self.checkpoint_of = optimizers, scaler, checkpoint_of
        if self.saved:
            *states, scaler_state = self.saved["optimizers"]
            for optimizer, state in zip(optimizers, states, strict=True):
                restore(optimizer, state)
            if scaler_state:  # one that was off has no state
                scaler.load_state_dict(scaler_state)
        if RANK == 0:
            learned = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
            counts = f"{len(self.batches.clips)} samples to train on, {len(self.scored)} to score"
            print(f"{learned:,} weights to learn, {counts}", flush=True)
            self.open_folder()
        # A signal is only noted, so that the step can end and be saved.
        self.stack.enter_context(errors.on_stop(lambda number, _: self.stop_signals.append(number)))
        bar = progress(None, "training", initial=self.step, total=self.settings["steps"], disable=RANK > 0 or None)
        self.bar = self.stack.enter_context(bar)
        self.clock = time.perf_counter()

    def open_folder(self) -> None:
        self.save()
        self.clear(".draft-*")  # of a run that was killed
        if self.settings["overwrite"]:  # only now, so that a mistyped flag costs the old run nothing
            self.clear(*FILES, "tensorboard/events.out.tfevents.*")
        self.write_json("config.json", self.settings)
        if self.scored:
            samples.announce(self.scored, self.val_source)
            with cache.atomic(self.out / "labels.png") as draft:
                visualize.labels(self.scored).save(draft)
        if "motion" in self.batches.names:
            visualize.motion(self.batches, self.out)
            if not any(data.read(clip, "motion").any() for clip in self.batches.clips):
                print("warning: there is no motion mask in any training clip, so the motion loss will be 0")
        if self.settings["tensorboard"]:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.stack.enter_context(SummaryWriter(self.out / "tensorboard", purge_step=self.step + 1))

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with cache.atomic(self.out / name) as draft:
            draft.write_text(json.dumps(content, indent=2))

    def keep_losses(self, outs: list[Output]) -> int:
        """Count a step, and return its number. To read its losses now would make the host wait for a GPU."""
        self.latest = outs[-1]
        for out in outs:
            terms = [out["loss"], *out["losses"].values()]
            self.unread.append(torch.stack([term.detach().float() for term in terms]))
        self.step += 1
        self.bar.update()
        return self.step

    def read_losses(self) -> None:
        if not self.unread:
            return
        by_step = torch.stack(self.unread).unflatten(0, (-1, self.settings["grad_accum"])).mean(1)  # (steps, terms)
        rows, self.unread = self.machine.mean(by_step).tolist(), []
        for step, (loss, *terms) in enumerate(rows, self.step - len(rows) + 1):
            if not math.isfinite(loss):
                named = zip(self.latest["losses"], terms, strict=True)
                culprits = ", ".join(name for name, x in named if not math.isfinite(x)) or "their sum"
                cure = "the last good checkpoint is kept; try a lower --lr"
                if step == 1:
                    cure = "no weight has changed yet, so look at that term's code and at the data"
                raise FloatingPointError(f"the loss is not finite at step {step}, in its term {culprits}; {cure}")
        self.recent += rows

    def told_to_stop(self) -> bool:
        return bool(self.machine.mean(torch.tensor(float(len(self.stop_signals)))))

    def stopped(self) -> Stopped:
        if RANK > 0:
            return Stopped()
        folder = subprocess.list2cmdline([self.out]) if os.name == "nt" else shlex.quote(str(self.out))
        return Stopped(f"stopped and saved at step {self.step}; go on with --resume {folder}")

    def write_row(self) -> None:
        self.read_losses()
        c = self.model.config
        columns = ["loss", *(f"loss_{name}" for name in self.latest["losses"])]
        row = dict(zip(columns, torch.tensor(self.recent).mean(0).tolist(), strict=True))
        row["lr"] = self.optimizers[0].param_groups[0]["lr"]
        row["samples_per_second"] = len(self.recent) * c.batch_size / (time.perf_counter() - self.clock)
        if RANK == 0:
            self.log.append({"step": self.step})
            self.extend_row(row | in_use(self.latest))
        self.bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
        self.recent, self.clock = [], time.perf_counter()

    def extend_row(self, values: dict[str, float]) -> None:
        self.log[-1] |= values
        with suppress(PermissionError):  # on Windows a spreadsheet locks its file; the next call writes all rows again
            self.write_log()
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, self.step)

    def write_log(self) -> None:
        with cache.atomic(self.out / "log.csv") as draft, draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in self.log for name in row)))
            writer.writeheader()
            for row in self.log:
                writer.writerow({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()})

    def film(self) -> None:
        """Most happens early, so the film's 30 pictures lie ever further apart."""
        if RANK == 0 and self.step in {math.ceil(self.settings["steps"] * (n / 30) ** 2) for n in range(1, 31)}:
            self.model.eval()
            self.filmed = visualize.forming(self.model, self.shown, self.out / "forming.gif", self.step, self.filmed)
            self.model.train()

    def save(self) -> None:
        self.read_losses()
        if RANK > 0:
            return
        content = self.checkpoint_of(self.step)
        if isinstance(self.model, own_model.Adapter):
            content["weights"] = checkpoint.weights(self.model)
        if not all(x.isfinite().all() for x in content["weights"].values()):
            raise FloatingPointError(f"the weights are not finite at step {self.step}; try a lower --lr")
        # All randomness is drawn from the seed and the step, so those two are the random state.
        content["log"] = self.log
        content["optimizers"] = [*(part.state_dict() for part in self.optimizers), self.scaler.state_dict()]
        checkpoint.save(self.out / "checkpoint.pt", content | self.facts | {"filmed": self.filmed})
        self.saved_step = self.step

    def report(self, plain: Report, is_last: bool) -> Report:
        """The full report, around any `plain` scores of train.py. It goes into the log's last row, and is drawn."""
        if self.scored:
            scores = discovery.report(self.model, self.scored, self.val_source, compare=is_last)
        else:
            few = [replace(clip, frames=clip.frames[:48]) for clip in self.shown[:8]]
            scores = {"note": NO_SCORE} | drawings.report(self.model, few)
        if "mbo" in plain and "fg_ari_with_objects" not in scores:  # else the protocol counts empty samples too
            scores |= {name: plain[name] for name in ("fg_ari", "mbo")}
            scores["block_pattern"] |= plain["block_pattern"]

        drawing = {f"drawing_{name}": x for name, x in scores.get("drawing", {}).items()}
        self.extend_row({name: x for name, x in scores.items() if isinstance(x, float)} | drawing)
        visualize.masks(self.model, self.shown, self.out, with_png=not plain)
        visualize.curves(self.log, self.out)
        self.clock = time.perf_counter()
        if is_last:
            self.save()  # its log now has the scores
            self.write_log()
            if self.settings["preset"] == "quick" and self.settings["module"] != "own_model":
                print("to go further, --preset gpu takes about an hour on a GPU")
            for line in remarks(scores):
                print(line)
        return scores
