"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --data shapes                      and on built-in 3D shapes, which its slots redraw
    python train.py --model motok --data movi_e
    python train.py --model dinosaur --data coco
    torchrun --nproc_per_node 4 train.py --data movi_e

The flags below and their [defaults] follow --model, --data and --preset, so give those with --help.
"""

# One step goes through three files. data.py makes a batch. The model's file turns it into a loss,
# and that is where to add a term of your own. `descend`, below, turns the loss into better weights.

import nanoslots  # noqa: F401  # before torch, which reads a setting of its threads once

# isort: split
import argparse
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
import slot_attention
from additions import common_fate, dinosaur_plus, motok_plus
from baselines import dinosaur_ablation, dinosaur_resnet, savi, slate, steve
from nanoslots import checkpoint, cli, interface, optimize, own_model, prepare, records
from nanoslots.cli import Parser, Settings
from nanoslots.datasets import features, paste
from nanoslots.datasets.source import Source
from nanoslots.errors import plain_errors
from nanoslots.interface import Model
from nanoslots.scoring.samples import Report
from nanoslots.training import flags, own
from nanoslots.training.machine import RANK, Machine
from nanoslots.training.record import Record

# To add a model, write a file with Config, preset and Model like slot_attention.py, and give it a line here.
MODELS: dict[str, Any] = {
    "motok": motok_plus,  # motok.py, with whichever of our additions the preset turns on
    "dinosaur": dinosaur_plus,  # the same for dinosaur.py
    "slot_attention": slot_attention,
    "common_fate": common_fate,
    "savi": savi,
    "steve": steve,
    "slate": slate,
    "dinosaur_resnet": dinosaur_resnet,
    "dinosaur_ablation": dinosaur_ablation,
}

# ---- The flags ---------------------------------------------------------------------------------


def make_parser(models: Iterable[str] = MODELS, exits: bool = True) -> Parser:
    """The flags of every run. To these are added one for each line of the model's Config, and those of the data."""
    parser = Parser(__doc__, exits, add_help=False, usage="%(prog)s [flags]")
    count, whole, switch = cli.number(int), cli.number(int, zero=True), argparse.BooleanOptionalAction

    add = parser.add_argument_group("what to train").add_argument
    add("--model", choices=list(models), default="motok", help="[motok]")
    add("--data", choices=prepare.DATASETS, default="toy", help="npy and folder are your own, in --data_dir [toy]")
    presets = "minutes on a CPU, an hour on a GPU, or the paper's [quick]"
    add("--preset", choices=["quick", "gpu", "paper"], default="quick", help=presets)
    add("--seed", type=whole, default=0, help="decides the initial weights, the samples' order and all noise [0]")
    add("--seeds", type=whole, nargs="+", metavar="N", help="train once for each seed, into the folders OUT/seedN")
    add("--resume", nargs="?", const="", metavar="RUN", help="go on with the run in --out, or with RUN")
    add("--init_from", metavar="RUN", help="start from this run's weights; frame size and slots may differ")
    add("--partial", action=switch, default=False, help="with --init_from: take the weights that fit, list the rest")

    add = parser.add_argument_group("what to write").add_argument
    add("--out", help="the run's folder [runs/MODEL_DATA]")
    add("--overwrite", action=switch, default=False, help="replace the run that is in --out")
    add("--save_every", type=count, metavar="N", help="steps between checkpoints [a tenth of the run, at most 1000]")
    add("--eval_every", type=count, metavar="N", help="steps between scores [a quarter of the run, at most 10000]")
    add("--film", action=switch, default=False, help="also write forming.gif, of the masks as they form in training")
    add("--tensorboard", action=switch, default=False, help="also write the log for TensorBoard; needs its extra")

    add = parser.add_argument_group("the hardware").add_argument
    add("--device", default="auto", help="cpu, cuda or mps [the best there is]")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="[16 bits on CUDA]")
    add("--grad_accum", type=count, default=1, metavar="N", help="split each batch into N micro-batches, to fit [1]")
    add("--workers", type=whole, metavar="N", help="processes that load data [0 on a CPU, else up to 8]")
    add("--compile", action=switch, default=False, help="torch.compile: minutes to start, then faster steps")
    return parser


# ---- The model and the data --------------------------------------------------------------------


def make_model(settings: Settings, saved: checkpoint.Saved | None, make: own.Maker | None) -> Model:
    """The model with random weights, or with those of an earlier run."""
    torch.manual_seed(settings["seed"])
    if make is None:
        model = checkpoint.build(settings)  # Model(Config(...)), of the file that MODELS names
    else:  # a module of your own, from `fit`
        model = own_model.to_train(make(), cli.fill(own_model.Config, settings))
    if saved is not None:
        checkpoint.restore(model, saved["weights"])
    elif settings["init_from"]:
        earlier = checkpoint.load(settings["init_from"])
        checkpoint.restore(model, earlier["weights"], partial=settings["partial"])
    return model


def make_batches(model: Model, source: Source, batch_size: int, seed: int) -> data.Batches:
    """The training set. Its batches hold what the model `needs` and no more, so no label can leak in."""
    c = model.config
    size = c.height, c.width
    options = interface.options(model)
    names = model.needs

    # The first time, this downloads the data, converts it, and finds its motion masks.
    clips = prepare.clips(source, "train", model)

    # A video model takes a few frames in a row. An image model takes frames one by one, as photos.
    frames = c.frames
    if not model.temporal:
        clips = data.as_photos(clips, c.frames)
        frames = 1
    if options.paste:  # common_fate trains on pictures that are made from the clips
        clips = paste.pictures(model, clips, source.photos, source.cache)
        frames = 1

    # A frozen encoder gives a frame the same features in every epoch, and is most of the work.
    # So they are computed once, and the batches hold them in place of the pixels.
    if isinstance(model, interface.Pretrained) and not options.crop:
        if features.attach(model, clips, size, c.flip, source.cache):
            names = ["features", *(name for name in names if name != "video" or options.reads_pixels)]
    clips = [data.thinned(clip, options.vit_every) for clip in clips]

    return data.Batches(clips, names, size, batch_size, frames, c.flip, options.crop, seed)


# ---- The loop ----------------------------------------------------------------------------------


def descend(
    model: Any,
    batches: Iterator[dict[str, Tensor]],
    optimizers: list[torch.optim.Optimizer],
    schedule: Iterable[float],
    clip: float = 1.0,
    parts: int = 1,
    dtype: torch.dtype = torch.float32,
    scaler: torch.amp.GradScaler | None = None,
) -> Iterator[list[dict[str, Any]]]:
    """Gradient descent, with one step for each number in `schedule`: that step's share of the peak learning rate.

    After each step it yields the model's output for each part of the batch, so write `for outs in descend(...)`.
    """
    device = next(model.parameters()).device.type
    # Small gradients round to 0 in float16. There the scaler multiplies the loss; elsewhere it does nothing.
    scaler = scaler or torch.amp.GradScaler(device, enabled=dtype == torch.float16)

    for share in schedule:
        # A batch that does not fit in memory comes in parts, the micro-batches (--grad_accum). Usually there is one.
        outs = []
        for part in range(parts):
            batch = next(batches)

            # On several GPUs, DistributedDataParallel averages their gradients. Once, in the last part, is enough.
            waits = part < parts - 1 and hasattr(model, "no_sync")
            with model.no_sync() if waits else nullcontext():
                # The forward pass. The model finds its slots, and says how badly they explain the
                # batch. No label is in that number: the target is the input itself, or its motion.
                with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                    out = model(batch)

                # The backward pass. For each weight it works out how the loss would change if that
                # weight grew a little, and adds this gradient to weight.grad.
                loss = scaler.scale(out["loss"] / parts)
                loss.backward()
            outs.append(out)

        # Clipping. When two slots swap objects the gradient can be huge, and one such step would
        # undo hundreds. A gradient whose norm is over `clip` is shortened; its direction stays.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        overflowed = scaler.is_enabled() and not norm.isfinite()  # then the scaler lowers its factor

        for optimizer in optimizers:
            # The learning rate. It rises from 0, since large steps while the masks are still random
            # let one slot take everything. Later it falls, so that the weights can settle.
            for group in optimizer.param_groups:
                peak = group.setdefault("peak", group["lr"])
                group["lr"] = share * peak

            # The update. Each weight takes a small step against its gradient, which lowers the loss.
            # Then the gradients are cleared, or the next backward pass would add to them.
            if not overflowed:
                optimizer.step()
            optimizer.zero_grad()
        scaler.update()
        yield outs


# ---- A whole run: the steps, the scores and the checkpoint --------------------------------------


def train(settings: Settings, saved: checkpoint.Saved | None = None, make: own.Maker | None = None) -> Report:
    """Train with these settings, from the start or from a checkpoint, and return the final scores."""
    steps, parts = settings["steps"], settings["grad_accum"]
    log_every = math.ceil(steps / 100)
    save_every = settings["save_every"] or min(1000, math.ceil(steps / 10))
    eval_every = settings["eval_every"] or min(10_000, math.ceil(steps / 4))

    # The machine picks the device and loads batches onto it. The record is the run's folder.
    with Machine(settings) as machine, Record(settings, saved, machine) as record:
        with machine.rank_zero_first():  # of several processes, one prepares the data while the others wait
            model = make_model(settings, saved, make)
            machine.place(model)
            batches = make_batches(model, record.source, machine.micro_batch_size, settings["seed"])
            record.prepare(model, batches)

        # An optimiser turns gradients into steps. Adam scales each weight's step by the size of its
        # recent gradients. Under --optimizer muon the matrices get a second one, of their own.
        optimizers = optimize.optimizers(model)
        record.start(optimizers)  # a resumed run goes on from the record's step
        schedule = [optimize.lr_share(step, model.config) for step in range(record.step, steps)]
        machine.wrap(model)
        loader = machine.load(batches, record.step)

        # Noise, such as the first slots, is drawn from the step's number. So a run that is stopped
        # and resumed ends with the very same weights as one that is not.
        machine.seed(record.step)
        clip, dtype = model.config.clip, machine.dtype
        for outs in descend(machine.wrapped, loader, optimizers, schedule, clip, parts, dtype, machine.scaler):
            step = record.keep_losses(outs)
            is_last, is_stopped = step == steps, record.told_to_stop()  # by Ctrl-C, for one
            is_scored = step % eval_every == 0 and not (is_last or is_stopped)
            if step % log_every == 0 or is_scored or is_last:
                record.write_row()
            if settings["film"]:
                record.film()
            if step % save_every == 0 or is_scored or is_last or is_stopped:
                record.save()  # before scoring, which may be what runs out of memory
            if is_scored:
                record.score()  # on the validation samples, with masks.png and curves.png
            if is_stopped and not is_last:
                raise record.stopped()
            machine.seed(step)
        return record.finish()


def train_all(runs: list[flags.Run], make: own.Maker | None = None) -> Report:
    """One run; or under --seeds one after another, and then the mean and spread of their scores."""
    scores = {f"seed{settings['seed']}": train(settings, saved, make) for settings, saved in runs}
    if len(runs) > 1 and RANK == 0:
        print(records.compare([Path(settings["out"]) for settings, _ in runs], average=True))
    return scores


def fit(**keywords: Any) -> Report:
    """Train from Python, with every flag as a keyword. Returns what metrics.json holds.

        scores = fit(model="motok", steps=600, out="runs/a")
        scores = fit(model=my_module, data=clips, val=(videos, masks), out="runs/b")

    A module turns a batch into "loss" and "masks", and is trained in place; see docs/projects.md. With seeds=[0, 1, 2],
    give a function that makes it. Each run's scores then come under "seed0" and so on.
    """
    keywords, models, make = own.as_flags(keywords, MODELS)
    runs = flags.read(partial(make_parser, models, exits=False), models, cli.as_flags(keywords))
    return train_all(runs, make) if keywords.get("seeds") else train(*runs[0], make)


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    train_all(flags.read(make_parser, MODELS, argv))


if __name__ == "__main__":
    main()
