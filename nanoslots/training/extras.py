"""All that the package adds to a run of train.py. train.py imports nothing else of it."""

import io
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
from data import Clip
from nanoslots import after_training, cache, checkpoint, cli, own_model, prepare, records, signals, toy, visualize
from nanoslots.cli import Settings
from nanoslots.datasets import movi
from nanoslots.datasets.own_samples import OwnSource
from nanoslots.datasets.source import Source
from nanoslots.errors import plain_errors
from nanoslots.interface import Model, Output
from nanoslots.models import MODELS, module_of  # noqa: F401  # MODELS is for train.py
from nanoslots.prediction import features
from nanoslots.scoring import discovery, drawings, samples
from nanoslots.scoring.samples import Report
from nanoslots.training import flags, paste, pictures, processes, resuming, run_folder
from nanoslots.training.log import Log
from nanoslots.training.processes import PROCESSES, RANK

DATASETS = prepare.DATASETS


@plain_errors()
def main(train: Any, argv: list[str] | None) -> None:
    """`train` is the module train.py, here and below."""
    run(train, sys.argv[1:] if argv is None else argv, own={}, exits=True)


def fit(train: Any, keywords: Settings) -> Report:
    keywords, own = flags.without_objects(keywords)
    scores = run(train, train.as_flags(keywords), own, exits=False)
    return scores if "seeds" in keywords else scores.popitem()[1]


def run(train: Any, argv: list[str], own: dict[str, Any], exits: bool) -> dict[str, Report]:
    """Train once; or under --seeds once for each, and then print their mean and spread."""
    table = dict(train.MODELS)
    if "model" in own:
        table[own["model"].name] = own["model"]
    runs, scores = flags.read(train, table, argv, exits), {}
    for settings, saved in runs:
        module = module_of(settings, table)
        with Extras(settings, saved, own) as extras:
            scores[f"seed{settings['seed']}"] = train.train(settings, {settings["model"]: module}, extras)
    if len(runs) > 1 and RANK == 0:
        print(records.compare([settings["out"] for settings, _ in runs], average=True))
    return scores


class Extras(ExitStack):
    """The package's part in one run. `train` calls these methods in the order in which they stand.

    `own` has the user's own "model", "data" and "val", if any. Of several processes, only the first writes.
    """

    def __init__(self, settings: Settings, saved: checkpoint.Saved, own: dict[str, Any]) -> None:
        super().__init__()
        self.settings, self.saved, self.out = settings, saved, Path(settings["out"])
        self.source = cli.fill(Source, settings)
        if "data" in own:
            self.source = cli.fill(OwnSource, settings | {"samples": own["data"], "split": "train"})
        self.val_source = self.source.for_scoring(OwnSource("npy", samples=own["val"]) if "val" in own else None)
        self.step, self.log = saved.get("step", 0), Log(self.out, saved.get("log", []))
        self.stop_signals: list[int] = []

        # What checkpoints keep besides. Format 1 does not count the pictures of forming.gif, and keeps all.
        self.facts: checkpoint.Saved = {"filmed": 999 if saved and saved["settings"].get("film") else 0}
        if "model" in own and not saved:
            self.facts["network"] = own["model"].fingerprint
        self.facts |= {name: saved[name] for name in ("filmed", "network") if name in saved}

    def begin(self, device: torch.device) -> tuple[int, int]:
        """Join the other processes, and claim the run's folder. Returns this process's rank, and their number."""
        self.device = device
        self.enter_context(processes.joined(device))
        if RANK > 0:
            self.enter_context(redirect_stdout(io.StringIO()))
        else:
            self.enter_context(run_folder.claim(self.out))
            run_folder.check_free(self.out, self.settings, bool(self.saved), self.facts["filmed"])
        if self.settings["tensorboard"]:
            import tensorboard  # noqa: F401  # if it is missing, say so before any download
        if self.settings["preset"] == "paper" and not self.saved:
            print(prepare.cost(self.source, self.settings["steps"]), flush=True)
        return RANK, PROCESSES

    def restore(self, model: Model) -> None:
        self.model = model
        after_training.give(model, self.settings)
        if self.saved:
            checkpoint.check_encoder(model, self.saved)
            checkpoint.restore(model, self.saved)
        elif self.settings["init_from"]:
            checkpoint.restore(model, checkpoint.load(self.settings["init_from"]), self.settings["partial"])

    def find_clips(self, model: Model) -> tuple[Any, list[Clip]]:
        """The first time, this downloads the data, converts it, and finds its motion masks."""
        clips = prepare.clips(self.source, "train", model)
        val_clips = prepare.clips(self.val_source, "val", model)
        self.val_source.part += samples.overlap(clips, val_clips, self.val_source)
        self.scored = samples.for_model(model, val_clips, self.val_source)
        self.shown = val_clips or list(islice(clips, 8))
        if self.settings.get("paste"):  # common_fate trains on pictures that are made from the clips
            clips = paste.pictures(model, list(clips), self.source.photos, self.source.cache)
        return clips, self.scored

    def store_features(self, model: Model, clips: list[Clip], names: list[str], size: data.Size) -> None:
        features.attach(model, clips, names, size, self.source.cache)

    def start(
        self, batches: data.Batches, optimizers: list[Any], scaler: Any, checkpoint_of: Callable
    ) -> tuple[int, Any, Iterator[dict[str, Tensor]]]:
        """Returns the step to go on from, the model to train, and this process's batches from that step on."""
        s, self.optimizers, self.scaler, self.checkpoint_of = self.settings, optimizers, scaler, checkpoint_of
        if isinstance(batches.clips, list):
            batches.clips = [data.thinned(clip, s.get("vit_every", 1)) for clip in batches.clips]
        if s.get("paste"):
            batches.frames = 1
        self.facts |= resuming.facts_of(batches.clips, self.scored, s)
        self.facts |= {"encoder": checkpoint.encoder_checksum(self.model), "split": self.val_source.part}
        if self.saved:
            resuming.check(self.facts, self.saved, s)
            *states, scaler_state = self.saved["optimizers"]
            for optimizer, state in zip(optimizers, states, strict=True):
                resuming.restore_optimizer(optimizer, state)
            if scaler_state:  # one that was off has no state
                scaler.load_state_dict(scaler_state)
        processes.data_is_ready()

        learned = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        print(f"{learned:,} weights to learn, {len(batches.clips)} samples to train on, {len(self.scored)} to score")
        if RANK == 0:
            self.open_folder(batches)
        # A signal is only noted, so that the step can end and be saved.
        self.enter_context(signals.on_stop(lambda number, _: self.stop_signals.append(number)))
        self.bar = self.enter_context(cli.progress(None, "training", initial=self.step, total=s["steps"]))
        self.log.clock = time.perf_counter()
        wrapped = processes.wrapped(self.model, s["compile"])
        return self.step, wrapped, processes.load(batches, self.step, s, self.device)

    def open_folder(self, batches: data.Batches) -> None:
        earlier = run_folder.files_of_run(self.out) if self.settings["overwrite"] else []
        self.save()
        for file in earlier:  # only now, so that a mistyped flag costs the old run nothing
            file.unlink(missing_ok=True)
        self.there_before = set(self.out.iterdir()) - {self.out / "checkpoint.pt"}
        self.push(self.after_error)
        cache.sweep(self.out)
        with cache.atomic(self.out / "config.json") as draft:
            draft.write_text(json.dumps(self.settings, indent=2))
        if self.scored:
            samples.announce(self.scored, self.val_source, self.model.config.slots)
            visualize.labels(self.scored, self.out / "labels.png")
        if "motion" in batches.names:
            pictures.motion(batches, self.out)
        if self.settings["tensorboard"]:
            from torch.utils.tensorboard import SummaryWriter

            self.log.board = self.enter_context(SummaryWriter(self.out / "tensorboard", purge_step=self.step + 1))

    def after_step(self, outs: list[Output], is_scored: bool) -> None:
        s, steps = self.settings, self.settings["steps"]
        self.step += 1
        self.bar.update()
        for out in outs:
            self.log.keep(self.step, out)
        is_stopped = any(processes.gathered(self.stop_signals)) and self.step < steps  # by Ctrl-C, for one
        if self.step % math.ceil(steps / 100) == 0 or (is_scored and not is_stopped):
            self.log.add_row(outs[-1], self.optimizers[0].param_groups[0]["lr"], s["batch_size"])
            self.bar.set_postfix(loss=f"{self.log.rows[-1].get('loss', 0):.3f}", refresh=False)
        if s["film"] and RANK == 0:
            film, kept = self.out / "forming.gif", self.facts["filmed"]
            self.facts["filmed"] = pictures.forming(self.model, self.shown, film, self.step, steps, kept)
        if self.step % (s["save_every"] or min(1000, math.ceil(steps / 10))) == 0 or is_scored or is_stopped:
            self.save()  # before scoring, which may be what runs out of memory
        if is_stopped:
            raise self.stopped()
        if self.step == steps:
            self.bar.close()
        elif is_scored:
            self.bar.clear()  # train.py is about to print

    @property
    def is_plain(self) -> bool:
        """Is this run scored just as `score` in train.py does it? Then the report has those scores."""
        source, clips = self.val_source, self.scored
        is_paper = self.settings["module"] in ("motok", "dinosaur")
        is_npy = source.data in ("npy", *toy.KINDS, *movi.NAMES) and source.protocol == "own"
        are_short = bool(clips) and all(len(clip.frames) <= 48 and "truth" in clip.files for clip in clips)
        return is_paper and after_training.of(self.model) == after_training.Steps() and is_npy and are_short

    def report(self, plain: Report, is_last: bool) -> Report:
        """The full report, around any `plain` scores of train.py. It goes into the log's last row, and is drawn."""
        if self.scored:
            scores = discovery.report(self.model, self.scored, self.val_source, compare=is_last)
        else:
            few = [replace(clip, frames=clip.frames[:48]) for clip in self.shown[:8]]
            scores = {"note": samples.why_no_score(self.val_source)} | drawings.report(self.model, few)
        if "mbo" in plain and "fg_ari_with_objects" not in scores:  # else the protocol counts empty samples too
            scores |= {name: plain[name] for name in ("fg_ari", "mbo")}
            scores["block_pattern"] |= plain["block_pattern"]

        pictures.masks(self.model, self.shown, self.out, with_png=not plain)
        row = {name: x for name, x in scores.items() if isinstance(x, float)}
        row |= {f"drawing_{name}": x for name, x in scores.get("drawing", {}).items()}
        row |= {f"blocks_{name}": x for name, x in scores.get("block_pattern", {}).items() if name in ("fg_ari", "mbo")}
        self.log.extend_row(row)
        visualize.curves(self.log.rows, self.out)
        if is_last:
            self.save()  # its log now has the scores
            self.log.write()
            for line in discovery.remarks(scores, self.settings):
                print(line)
        return scores

    def save(self) -> None:
        self.log.read()
        if RANK > 0:
            return
        if not all(weight.isfinite().all() for weight in self.model.parameters() if weight.requires_grad):
            raise FloatingPointError(f"the weights are not finite at step {self.step}; try a lower --lr")
        # All randomness is drawn from the seed and the step, so those two are the random state.
        content = self.checkpoint_of(self.step) | self.facts | {"log": self.log.rows}
        if isinstance(self.model, own_model.Adapter):  # a user's module is kept whole, under its own names
            content["weights"] = dict(self.model.own_module.state_dict())
        content["optimizers"] = [*(part.state_dict() for part in self.optimizers), self.scaler.state_dict()]
        checkpoint.save(self.out / "checkpoint.pt", content)
        self.saved_step = self.step

    def stopped(self) -> signals.Stopped:
        if RANK > 0:
            return signals.Stopped()
        folder = subprocess.list2cmdline([self.out]) if os.name == "nt" else shlex.quote(str(self.out))
        return signals.Stopped(f"stopped and saved at step {self.step}; continue with --resume {folder}")

    def after_error(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A cluster's signal also ends the loader processes, which raises an error here, in mid-step.
        if isinstance(error, RuntimeError) and "DataLoader worker" in str(error) and self.stop_signals:
            self.save()
            raise self.stopped() from None
        if error and self.saved_step == 0 and not self.saved:  # nothing was learned, so leave nothing in the way
            for file in {self.out / name for name in ["checkpoint.pt", *run_folder.FILES]} - self.there_before:
                file.unlink(missing_ok=True)
