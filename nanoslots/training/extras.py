"""The other side of the seam in train.py: all that the package adds to a run. train.py imports nothing else of it."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
import slot_attention
from additions import common_fate, dinosaur_plus, motok_plus
from baselines import dinosaur_ablation, dinosaur_resnet, savi, slate, steve
from data import Clip
from nanoslots import checkpoint, interface, prepare, records, toy
from nanoslots.cli import Settings
from nanoslots.datasets import features, movi, paste
from nanoslots.errors import plain_errors  # noqa: F401  # for train.py
from nanoslots.interface import Model, Output
from nanoslots.prediction import after_training
from nanoslots.scoring.samples import Report
from nanoslots.training import flags
from nanoslots.training.machine import PROCESSES, RANK, Machine
from nanoslots.training.own import own_model_and_data  # noqa: F401  # for train.py
from nanoslots.training.record import Record

DATASETS = prepare.DATASETS
MODELS = {
    "motok_plus": motok_plus,
    "dinosaur_plus": dinosaur_plus,
    "slot_attention": slot_attention,
    "common_fate": common_fate,
    "savi": savi,
    "steve": steve,
    "slate": slate,
    "dinosaur_resnet": dinosaur_resnet,
    "dinosaur_ablation": dinosaur_ablation,
}


def run(make_parser: Callable, read_flags: Callable, train: Callable, models: dict[str, Any], argv: Any) -> Report:
    """Call train.py's `train` once; or under --seeds once for each, and then print their mean and spread."""
    runs = flags.read(make_parser, read_flags, models, argv)
    scores = {}
    for settings, saved in runs:
        module = flags.module_for(settings, models)
        with Extras(settings, saved) as extras:
            scores[f"seed{settings['seed']}"] = last = train(settings, {settings["model"]: module}, extras)
    if len(runs) > 1 and RANK == 0:
        print(records.compare([Path(settings["out"]) for settings, _ in runs], average=True))
    return scores if "--seeds" in (argv or []) else last


class Extras(ExitStack):
    """The package's part in one run. `train` calls these methods in the order in which they stand."""

    def __init__(self, settings: Settings, saved: checkpoint.Saved | None) -> None:
        super().__init__()
        self.settings, self.saved = settings, saved

    def begin(self, device: torch.device) -> tuple[int, int]:
        """Join the other processes, and claim the run's folder. Returns this process's rank, and their number."""
        self.machine = self.enter_context(Machine(self.settings, device))
        self.record = self.enter_context(Record(self.settings, self.saved, self.machine))
        if RANK > 0:
            self.enter_context(redirect_stdout(io.StringIO()))
        self.machine.wait_for_the_data()
        return RANK, PROCESSES

    def restore(self, model: Model) -> None:
        after_training.give(model, self.settings)
        if self.saved:
            checkpoint.restore(model, self.saved)
        elif self.settings["init_from"]:
            checkpoint.restore(model, checkpoint.load(self.settings["init_from"]), self.settings["partial"])

    def find_clips(self, model: Model) -> tuple[list[Clip], list[Clip]]:
        """The first time, this downloads the data, converts it, and finds its motion masks."""
        source = self.record.source
        clips = prepare.clips(source, "train", model)
        if interface.options(model).paste:  # common_fate trains on pictures that are made from the clips
            clips = paste.pictures(model, clips, source.photos, source.cache)
        self.record.find_samples(model)
        return clips, self.record.scored

    def store_features(self, model: Model, clips: list[Clip], names: list[str], size: data.Size) -> None:
        features.attach(model, clips, names, size, self.record.source.cache)

    def start(
        self, batches: data.Batches, optimizers: list[Any], scaler: Any, checkpoint_of: Callable
    ) -> tuple[int, Any, Iterator[dict[str, Tensor]]]:
        """Returns the step to go on from, the model to train, and this process's batches from that step on."""
        record, options = self.record, interface.options(self.record.model)
        batches = replace(batches, clips=[data.thinned(clip, options.vit_every) for clip in batches.clips])
        if options.paste:
            batches.frames = 1
        if options.reads_pixels and "video" not in batches.names:
            batches.names = [*batches.names, "video"]
        record.check_data(batches)
        self.machine.data_is_ready()

        record.start(optimizers, scaler, checkpoint_of)
        self.machine.wrap(record.model)
        return record.step, self.machine.wrapped, self.machine.load(batches, record.step)

    def after_step(self, outs: list[Output], is_scored: bool) -> None:
        record, steps = self.record, self.settings["steps"]
        save_every = self.settings["save_every"] or min(1000, math.ceil(steps / 10))
        step = record.keep_losses(outs)
        is_stopped = record.told_to_stop() and step < steps  # by Ctrl-C, for one
        if step % math.ceil(steps / 100) == 0 or (is_scored and not is_stopped):
            record.write_row()
        if self.settings["film"]:
            record.film()
        if step % save_every == 0 or is_scored or is_stopped:
            record.save()  # before scoring, which may be what runs out of memory
        if is_stopped:
            raise record.stopped()
        if step == steps:
            record.bar.close()
        elif is_scored:
            record.bar.clear()  # train.py is about to print

    @property
    def is_plain(self) -> bool:
        """Is this run scored just as `score` in train.py does it? Then the report has those scores."""
        source, clips = self.record.val_source, self.record.scored
        is_paper = self.settings["module"] in ("motok", "dinosaur")
        steps = after_training.Steps(**vars(self.record.model)["after_training"])
        is_npy = source.data in ("npy", *toy.KINDS, *movi.NAMES) and source.protocol == "own"
        are_short = bool(clips) and all(len(clip.frames) <= 48 and "truth" in clip.files for clip in clips)
        return is_paper and steps == after_training.Steps() and is_npy and are_short

    def report(self, plain: Report, is_last: bool) -> Report:
        return self.record.report(plain, is_last)
