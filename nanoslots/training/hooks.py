"""What the package adds to one run of train.py. `train.Hooks` shows where each method is called."""

import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import data
import metrics
from data import Clip
from nanoslots import after_training, cli, interface, models, prepare, visualize
from nanoslots.cli import Settings
from nanoslots.datasets.own_samples import OwnSource
from nanoslots.datasets.source import Source
from nanoslots.interface import Model, Output
from nanoslots.prediction import features
from nanoslots.scoring import discovery, drawings, samples
from nanoslots.scoring.samples import Report
from nanoslots.training import paste, pictures, processes, resuming

Run = Any  # train.Run


class Hooks(ExitStack):
    """`own` has the user's own "model", "data" and "val", if any. `resumed` is a checkpoint, or {}."""

    rank, processes = processes.RANK, processes.PROCESSES

    def __init__(self, settings: Settings, resumed: models.Saved, own: dict[str, Any]) -> None:
        super().__init__()
        self.settings, self.resumed = settings, resumed
        self.source = cli.fill(Source, settings)
        if "data" in own:
            self.source = cli.fill(OwnSource, settings | {"samples": own["data"], "split": "train"})
        self.val_source = self.source.for_scoring(OwnSource("npy", samples=own["val"]) if "val" in own else None)
        self.stop_signals: list[int] = []
        self.board: Any = None
        self.on_board: set[tuple[float, str]] = set()  # the steps and names that TensorBoard has

        # What checkpoints keep besides. Format 1 does not count the pictures of forming.gif, and keeps all.
        self.facts: models.Saved = {"filmed": 999 if resumed and resumed["settings"].get("film") else 0}
        if resumed:
            self.facts["first_format"] = resumed["format"]
        elif "model" in own:
            self.facts["network"] = own["model"].fingerprint
        self.facts |= {name: resumed[name] for name in ("filmed", "network", "first_format") if name in resumed}

        if settings["tensorboard"]:
            import tensorboard  # noqa: F401  # if it is missing, say so before any download
        if self.rank > 0:  # every process runs the same lines, but only the first one's files and output are kept
            self.settings = settings | {"out": self.enter_context(tempfile.TemporaryDirectory())}
            self.enter_context(redirect_stdout(io.StringIO()))

    def prepare(self, model: Model, settings: Settings, batch_size: int, _: Path) -> tuple[data.Batches, list[Clip]]:
        """The first time, this downloads the data, converts it, and finds its motion masks and features."""
        cache_dir = self.source.cache
        self.code = models.source_files(model)
        after_training.give(model, settings)
        if settings["preset"] == "paper" and not self.resumed:
            print(prepare.cost(self.source, settings["steps"]), flush=True)
        self.enter_context(processes.joined(interface.device_of(model)))

        clips = prepare.clips(self.source, "train", model)
        val_clips = prepare.clips(self.val_source, "val", model)
        self.val_source.part += samples.overlap(clips, val_clips, self.val_source)
        self.scored = samples.for_model(model, val_clips, self.val_source)
        self.shown = self.scored or [replace(clip, frames=clip.frames[:48]) for clip in islice(val_clips or clips, 8)]
        if self.scored:
            samples.announce(self.scored, self.val_source, model.config.slots)

        if settings.get("paste"):  # common_fate trains on single pictures that are made from the clips
            clips = paste.pictures(model, list(clips), self.source.photos, cache_dir)
        if isinstance(clips, list):
            clips = [after_training.thinned(clip, model) for clip in clips]
        if self.resumed and settings.get("crop") and not all(clip.is_photo for clip in clips):
            vars(model.config)["crop"] = False  # an earlier release took this flag for clips, and did nothing
        places = partial(features.places, model, (model.config.height, model.config.width), cache_dir)
        batches = data.make_batches(model, clips, batch_size, settings, places)
        if settings.get("paste"):
            batches.frames = 1
        processes.data_is_ready()
        return batches, self.shown

    def summary(self, batches: data.Batches) -> models.Saved:
        then = self.resumed.get("settings", {})
        if any(x != then.get(name, x) for name, x in self.settings.items() if name.startswith("mask_")):
            for name in "val_looks", "val_masks":  # the masks are read anew on purpose
                self.resumed.pop(name, None)
        facts = data.summary(batches) | resuming.facts_of(batches.clips, self.scored, self.settings)
        return facts | self.facts | {"split": self.val_source.part}

    def model_and_loader(self, run: Run, batches: data.Batches) -> tuple[Any, Any]:
        """The model on several GPUs, and its batches from worker processes. From here on, Ctrl-C waits for the step."""
        self.run, run.code = run, self.code
        if run.settings["film"] and self.resumed and not (run.facts["filmed"] or self.resumed["settings"].get("film")):
            if (run.out / "forming.gif").exists():
                raise FileExistsError(f"{run.out} has a forming.gif of its own; move it away, or leave out --film")
        self.enter_context(cli.on_stop(lambda number, _: self.stop_signals.append(number)))
        self.push(self.after_error)
        wrapped = processes.wrapped(run.model, run.settings["compile"])
        return wrapped, processes.load(batches, run.step, run.settings, run.device)

    def after_error(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A cluster's signal also ends the loader processes, which raises an error here, in the middle of a step.
        if "DataLoader worker" in str(error) and self.stop_signals and self.run.step:
            self.stop(self.run)

    def after_step(self, run: Run, outs: list[Output]) -> None:
        steps = run.settings["steps"]
        if run.step == run.first_step + 1:
            self.write_first_files(run)
        if not run.losses:  # the log has just got a row
            rows = processes.gathered(run.log[-1])
            losses = {name: fmean(row[name] for row in rows if name in row) for name in rows[0] if "loss" in name}
            run.log[-1] |= losses | in_use(outs[-1])
            self.show_row(run)
        if run.settings["film"] and self.rank == 0:
            film, kept = run.out / "forming.gif", run.facts["filmed"]
            run.facts["filmed"] = pictures.forming(run.model, self.shown, film, run.step, steps, kept)
        if any(processes.gathered(self.stop_signals)) and run.step < steps:
            self.stop(run)

    def write_first_files(self, run: Run) -> None:
        run.write("config.json", json.dumps(run.settings, indent=2).encode())
        if self.scored:
            run.write("labels.png", visualize.labels(self.scored))
        if run.settings["tensorboard"]:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.enter_context(SummaryWriter(run.out / "tensorboard", purge_step=run.step))

    def show_row(self, run: Run) -> None:
        row = run.log[-1]
        for name in row.keys() - {"step"}:
            if self.board and (row["step"], name) not in self.on_board:
                self.board.add_scalar(name, row[name], row["step"])
                self.on_board.add((row["step"], name))

    def stop(self, run: Run) -> None:
        if run.losses:
            run.add_row()
        run.save()
        run.write_log()
        if self.rank > 0:
            sys.exit()
        folder = subprocess.list2cmdline([run.out]) if os.name == "nt" else shlex.quote(str(run.out))
        raise KeyboardInterrupt(f"stopped and saved at step {run.step}; continue with --resume {folder}") from None

    def evaluate(self, model: Model, clips: list[Clip]) -> tuple[Report, np.ndarray]:
        if self.rank > 0:
            return {}, np.zeros((1, 1, 3), np.uint8)
        is_last = self.run.step == self.settings["steps"]
        album = pictures.Album(model, with_gif=is_last)
        if self.scored:
            scores = discovery.report(model, clips, self.val_source, is_last, album.watch)
        else:
            scores = {"note": samples.why_no_score(self.val_source)} | drawings.report(model, clips, album.watch)
        album.write_gif(self.run.out / "masks.gif")
        return scores, metrics.stack(album.stills)

    def after_scores(self, run: Run, scores: Report) -> None:
        run.log[-1] |= {f"drawing_{name}": x for name, x in scores.get("drawing", {}).items()}
        self.show_row(run)
        visualize.curves(run.log, run.out)
        if run.step == run.settings["steps"]:
            for line in discovery.remarks(scores, run.settings):
                print(line)


def in_use(out: Output) -> dict[str, float]:
    """Slots that win a position in a frame, and tokens in the batch. A collapse shows here first."""
    winners = out["masks"].detach().flatten(0, 1).argmax(1).cpu()
    counts = {"slots_in_use": fmean(len(frame.unique()) for frame in winners)}
    if "tokens" in out:
        counts["tokens_in_use"] = len(out["tokens"].unique())
    return counts
