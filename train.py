"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --data shapes                      and on built-in 3D shapes, which its slots redraw
    python train.py --model motok --data movi_e
    python train.py --model dinosaur --data coco
    torchrun --nproc_per_node 4 train.py --data movi_e

The flags below and their [defaults] follow --model, --data and --preset, so give those with --help.
"""

# One step goes through three files. data.py makes a batch. The model's file turns it into a loss,
# and that is where to add a term of your own: whatever it puts in out["losses"] is logged and
# plotted. `descend`, below, turns the loss into better weights. It needs nothing but PyTorch, so it
# can be pasted anywhere. Around it, two helpers keep the rest out of the way:
#
#     machine   (optimize.py)   picks the device and its precision, and loads the batches onto it
#     record    (records.py)    the run's folder: the log, scores, pictures, checkpoints, Ctrl-C

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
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
from cli import Run, Settings
from optimize import Machine
from plumbing import interface, moved, paste
from plumbing.errors import plain_errors
from plumbing.flags import each_seed, read_flags
from plumbing.interface import Model
from records import Record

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
    """Gradient descent, with one step for each number in `schedule`: that step's share of the peak rate.

    After each step it yields the model's output for each part of the batch, so write `for outs in descend(...)`.
    """
    device = next(model.parameters()).device.type
    # Small gradients round to 0 in float16. There the scaler multiplies the loss; elsewhere it does nothing.
    scaler = scaler or torch.amp.GradScaler(device, enabled=dtype == torch.float16)

    for share in schedule:
        # A batch that does not fit in memory comes in parts (--grad_accum). Usually there is one.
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
        # undo hundreds. A gradient longer than `clip` is shortened; its direction stays.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        length = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        overflowed = scaler.is_enabled() and not length.isfinite()  # then the scaler lowers its factor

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


def learn(
    model: Model, batches: Iterator[dict[str, Tensor]], optimizers: list[Optimizer], machine: Machine, record: Record
) -> None:
    """`descend`, with a record kept. A resumed run starts from the record's step."""
    c = model.config
    schedule = (optimize.rate(step, c) for step in range(record.step, c.steps))
    parts = machine.run.grad_accum

    # Noise, such as the first slots, is drawn from the step's number. So a run that is stopped
    # and resumed ends with the very same weights as one that is not.
    machine.seed(record.step)
    # machine.call is the model, inside DistributedDataParallel and torch.compile if those are in use.
    for outs in descend(machine.call, batches, optimizers, schedule, c.clip, parts, machine.dtype, machine.scaler):
        for out in outs:
            record.note(out)
        record.end_step()  # now and then: a row of the log, scores on unseen clips, a checkpoint
        machine.share_cores()
        machine.seed(record.step)


# ---- What the loop needs: a model, and batches -------------------------------------------------


def make_model(settings: Settings, saved: checkpoint.Saved | None) -> Model:
    """The model with random weights, or with those of an earlier run."""
    torch.manual_seed(settings["seed"])
    model = checkpoint.build(settings)  # motok.Model(motok.Config(...)), or another file's
    if saved is not None:
        checkpoint.restore(model, saved["weights"])
    elif settings["init_from"]:
        earlier = checkpoint.load(settings["init_from"])
        checkpoint.restore(model, earlier["weights"], partial=settings.get("partial", False))
    return model


def make_batches(model: Model, source: prepare.Source, batch_size: int, seed: int) -> data.Batches:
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


def train_seeds(runs: dict[int, list[str]], exits: bool = True) -> records.Scores:
    """One run after another, for --seeds, and then the mean and spread of their scores."""
    scores, folders = {}, []
    for seed, flags in runs.items():
        settings, saved = read_flags(flags, exits=exits)
        scores[f"seed{seed}"] = train(settings, saved)
        folders.append(cli.path(settings["out"]))
    if optimize.RANK == 0:
        print(records.average(folders))
    return scores


def fit(**flags: Any) -> records.Scores:
    """Train from Python, with every flag as a keyword. Returns what metrics.json holds.

    scores = fit(model="motok", steps=600, out="runs/a")
    print(scores["fg_ari"], scores["block_pattern"]["fg_ari"])

    With seeds=[0, 1, 2], it returns that for each run, under "seed0" and so on.
    """
    seeds = [str(seed) for seed in flags.pop("seeds", None) or []]
    argv = [*cli.as_flags(flags), *["--seeds"] * bool(seeds), *seeds]
    if runs := each_seed(argv, exits=False):
        return train_seeds(runs, exits=False)
    settings, saved = read_flags(argv, exits=False)
    return train(settings, saved)


def parse(argv: list[str] | None) -> tuple[Settings, checkpoint.Saved | None]:
    """Every setting, from the flags over a preset, and the checkpoint to resume if there is one."""
    return read_flags(argv, __doc__)


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    if runs := each_seed(argv):
        train_seeds(runs)
    else:
        settings, saved = parse(argv)
        train(settings, saved)


__getattr__ = moved(
    __name__,
    {
        "plumbing.flags": "MAY_CHANGE",
        "optimize": "RANK PROCESSES one_first autocast_type ignore_ctrl_c",
        "records": "DIVERGED NO_SCORE ctrl_c in_use write_log",
    },
)

if __name__ == "__main__":
    main()
