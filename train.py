"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --model motok --data movi_e
    python train.py --model dinosaur --data coco
    torchrun --nproc_per_node 4 train.py --data movi_e

The flags below and their [defaults] follow --model, --data and --preset, so give those with --help.
"""

# One step goes through three files. data.py makes a batch. The model's file turns it into a loss,
# and that is where to add a term of your own: whatever it puts in out["losses"] is logged and
# plotted. This file turns the loss into better weights. Two helpers keep the rest out of the way:
#
#     machine   (optimize.py)   the device, 16-bit arithmetic, a batch in parts, several GPUs
#     record    (records.py)    the run's folder: the log, scores, pictures, checkpoints, Ctrl-C

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import checkpoint
import cli
import data
import features
import optimize
import prepare
import records
from checkpoint import Model
from cli import Run, Settings
from optimize import Machine
from records import Record

# ---- The loop ----------------------------------------------------------------------------------


def learn(
    model: Model, batches: Iterator[dict[str, Tensor]], optimizers: list[Optimizer], machine: Machine, record: Record
) -> None:
    """Gradient descent. To copy it, call the model, loss.backward() and optimizer.step() in place of `machine`."""
    c = model.config
    for step in range(record.step, c.steps):  # a resumed run does not start from 0
        # Noise, such as the first slots, is drawn from the step's number. So a run that is stopped
        # and resumed ends with the very same weights as one that is not.
        machine.seed(step)

        # A batch that does not fit in memory comes in parts (--grad_accum). Usually there is one.
        for batch in machine.parts(batches):
            # The forward pass. The model finds its slots, and says how badly they explain the
            # batch. No label is in that number: the target is the input itself, or its motion.
            out = machine.forward(batch)
            loss = out["loss"]

            # The backward pass. For each weight it works out how the loss would change if that
            # weight grew a little, and adds this gradient to weight.grad.
            machine.backward(loss)
            record.note(out)

        # Clipping. When two slots swap objects the gradient can be huge, and one such step would
        # undo hundreds. A gradient longer than c.clip is shortened; its direction stays.
        machine.unscale(optimizers)  # in float16 the gradients were enlarged, so as not to round to 0
        torch.nn.utils.clip_grad_norm_(model.parameters(), c.clip)

        # The learning rate. It rises from 0, since large steps while the masks are still random
        # let one slot take everything. Later it falls, so that the weights can settle.
        share = optimize.rate(step, c)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = share * group["peak"]

        # The update. Each weight takes a small step against its gradient, which lowers the loss.
        # Then the gradients are cleared, or the next backward pass would add to them.
        machine.update(optimizers)
        model.zero_grad()

        # Now and then: a row of the log, scores on clips that it has not trained on, a checkpoint.
        record.end_step()


# ---- What the loop needs: a model, and batches -------------------------------------------------


def make_model(settings: Settings, saved: checkpoint.Saved | None) -> Model:
    """The model with random weights, or with those of an earlier run."""
    torch.manual_seed(settings["seed"])
    model = checkpoint.build(settings)  # motok.Model(motok.Config(...)), or another file's
    if saved is None and settings["init_from"]:
        saved = checkpoint.load(settings["init_from"])
    if saved is not None:
        checkpoint.restore(model, saved["weights"])
    return model


def make_batches(model: Model, source: prepare.Source, batch_size: int, seed: int) -> data.Batches:
    """The training set. Its batches hold what the model `needs` and no more, so no label can leak in."""
    c = model.config
    size = c.height, c.width
    options = checkpoint.options(model)
    names = model.needs

    # The first time, this downloads the data, converts it, and finds its motion masks.
    clips = prepare.clips(source, "train", model)

    # A video model takes a few frames in a row. An image model takes frames one by one, as photos.
    frames = c.frames
    if not model.temporal:
        clips = data.as_photos(clips, c.frames)
        frames = 1

    # A frozen encoder gives a frame the same features in every epoch, and is most of the work.
    # So they are computed once, and the batches hold them in place of the pixels.
    if isinstance(model, checkpoint.Pretrained) and not options.crop:
        if features.attach(model, clips, size, c.flip, source.cache):
            names = ["features", *(name for name in names if name != "video" or getattr(model, "reads_pixels", False))]
    clips = [data.thinned(clip, options.vit_every) for clip in clips]

    return data.Batches(clips, names, size, batch_size, frames, c.flip, options.crop, seed)


# ---- A whole run -------------------------------------------------------------------------------


def train(settings: Settings, saved: checkpoint.Saved | None = None) -> records.Scores:
    """Train with these settings, from the start or from a checkpoint, and return the final scores."""
    run = cli.fill(Run, settings)
    source = cli.fill(prepare.Source, settings)

    with Machine(run, settings["batch_size"]) as machine, Record(settings, saved, machine) as record:
        with optimize.one_first():  # of several processes, one prepares the data while the others wait
            model = make_model(settings, saved)
            machine.take(model)
            batches = make_batches(model, source, machine.part_size, run.seed)
            record.prepare(model, batches)

        # An optimiser turns gradients into steps. Adam scales each weight's step by the size of its
        # recent gradients. Under --optimizer muon the matrices get a second one, of their own.
        optimizers = optimize.optimizers(model, model.config)

        record.start(optimizers)
        loader = machine.load(batches, record.step, model.config.steps)
        learn(model, loader, optimizers, machine, record)
        return record.finish()


def fit(**flags: Any) -> records.Scores:
    """Train from Python, with every flag as a keyword. Returns what metrics.json holds.

    scores = fit(model="motok", steps=600, out="runs/a")
    print(scores["fg_ari"], scores["block_pattern"]["fg_ari"])
    """
    settings, saved = cli.read_flags(cli.as_flags(flags), exits=False)
    return train(settings, saved)


def parse(argv: list[str] | None) -> tuple[Settings, checkpoint.Saved | None]:
    """Every setting, from the flags over a preset, and the checkpoint to resume if there is one."""
    return cli.read_flags(argv, __doc__)


@cli.plain_errors()
def main(argv: list[str] | None = None) -> None:
    settings, saved = parse(argv)
    train(settings, saved)


# The helpers' names that programs also import from here.
MAY_CHANGE, DIVERGED, NO_SCORE = cli.MAY_CHANGE, records.DIVERGED, records.NO_SCORE
RANK, PROCESSES, one_first = optimize.RANK, optimize.PROCESSES, optimize.one_first
autocast_type, ignore_ctrl_c = optimize.autocast_type, optimize.ignore_ctrl_c
ctrl_c, in_use, write_log = records.ctrl_c, records.in_use, records.write_log

if __name__ == "__main__":
    main()
