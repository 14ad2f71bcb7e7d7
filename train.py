"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --data npy --data_dir DIR          MoTok on your own clips; data.py describes their layout
    python train.py --model dinosaur --data folder --data_dir PHOTOS
    python train.py --resume runs/motok_toy            continue a run that was stopped

These commands need only five files: this one, motok.py, dinosaur.py, data.py and metrics.py.
The whole project adds more models and data sets, and training on several GPUs:

    python train.py --model motok --data movi_e
    torchrun --nproc_per_node 4 train.py --model dinosaur --data coco

The flags below and their [defaults] depend on --model, --data and --preset, so give those together with --help.
"""

# The file starts with `train`, which shows a whole run, and `descend`, which makes the steps.
# The later sections have the details: optimisers, checkpoints, hardware and flags. Read them when you need them.
# In the whole project, the last lines of the file let the package `nanoslots` add to it.

from __future__ import annotations

import os

# PyTorch's threads wait for each other after every operation. We tell them to sleep while they wait, because training
# is then much faster beside other programs. PyTorch reads this setting only once, when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import argparse
import csv
import dataclasses
import inspect
import io
import json
import math
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor

import data
import dinosaur
import metrics
import motok
from data import InputError

Settings = dict[str, Any]  # every flag's value, by its name
Checkpoint = dict[str, Any]  # what checkpoint.pt holds
Scores = dict[str, Any]  # what metrics.json holds

# To add a model, write a file with Config, preset and Model like dinosaur.py, and list it here.
MODELS: dict[str, Any] = {
    "motok": motok,
    "dinosaur": dinosaur,
}
DATASETS: Any = ["toy", "npy", "folder"]

# ---- A whole run -------------------------------------------------------------------------------


def train(settings: Settings, resumed: Checkpoint, hooks: Hooks, models: dict[str, Any] = MODELS) -> Scores:
    """Train with these settings, and return the final scores. `resumed` is the checkpoint to go on from, or {}.

    `hooks` holds the functions that load the data and score the model. With the five files alone, those are
    `data.prepare` and `metrics.evaluate`. In the whole project, the package passes versions that do more.
    """
    out, seed = Path(settings["out"]), settings["seed"]
    micro_batches = settings["grad_accum"]
    batch_size, rest = divmod(settings["batch_size"], hooks.processes * micro_batches)
    if rest:
        raise InputError("--batch_size does not divide by --grad_accum times the number of processes")
    device = pick_device(settings["device"])
    dtype = autocast_type(settings["precision"], device)
    print(f"{settings['model']} on {settings['data']}, preset {settings['preset']}, device {device}, {dtype}")

    # The model.
    torch.manual_seed(seed)
    model = make_model(settings, models).train()
    if resumed:
        check_encoder(model, resumed)
        restore(model, resumed)
    elif settings["init_from"]:
        restore(model, read_checkpoint(settings["init_from"]), settings["partial"])

    must_be_free = not (resumed or settings["overwrite"])
    with claim(out, must_be_free) as scratch, at_full_speed(model, device, dtype):
        # The optimisers. `run` keeps them together with the step and the log, and saves all of that.
        run = Run(settings, model, make_optimizers(model), device, dtype)

        # The data.
        batches, val_clips = hooks.prepare(model, settings, batch_size, scratch)
        run.facts |= hooks.summary(batches)  # such as thumbnails, so that --resume notices a change of the data
        if resumed:
            run.resume(resumed)
        else:
            settings["steps"] = model.config.steps = data.limited_steps(batches, settings)
        learner, loader = hooks.model_and_loader(run, batches)

        # The steps. Each time round the loop, `descend` has made one step.
        steps = settings["steps"]
        eval_every = settings["eval_every"] or min(10_000, math.ceil(steps / 4))
        save_every = settings["save_every"] or min(1000, math.ceil(steps / 10))
        log_every = math.ceil(steps / 100)
        schedule = [lr_factor(step, model.config) for step in range(run.step, steps)]
        clip = model.config.clip
        descent = descend(learner, loader, run.optimizers, schedule, clip, micro_batches, dtype, run.scaler)
        seed_noise(seed, run.step, hooks)
        run.clock = time.perf_counter()  # for the speed in the log
        for outs in data.progress(descent, "steps", steps, first=run.step, note=loss_of):
            run.count_step(outs)
            is_scored = run.step % eval_every == 0 or run.step == steps
            is_saved = run.step % save_every == 0 or is_scored
            is_logged = run.step % log_every == 0 or is_saved or run.step == 1
            if is_logged:
                run.add_row()
            if run.step == 1:  # the first step has worked, so it is now safe to replace an older run
                run.save_first_checkpoint()
            if run.step == run.first_step + 1:  # also after --resume, as you may have edited the model
                run.write_code_and_motion(batches)
            hooks.after_step(run, outs)
            if is_logged:
                run.write_log()
            if is_saved:
                run.save()  # before scoring, which may run out of memory
            if is_scored and run.step < steps:
                report(run, val_clips, hooks)
            seed_noise(seed, run.step, hooks)  # for the next step

        # The final scores.
        scores = report(run, val_clips, hooks)
        run.save()  # its log now has the scores
        run.write("metrics.json", json.dumps(scores, indent=2).encode())
    print(f"look at {out / 'masks.png'}")
    return scores


def loss_of(outs: list[dict[str, Any]]) -> str:
    return f", loss {outs[-1]['loss'].item():.4g}"


def seed_noise(seed: int, step: int, hooks: Hooks) -> None:
    """Make random numbers, such as DINOSAUR's first slots, depend only on the seed, the step and the process.

    On a CPU, a run that is stopped and resumed then ends with exactly the same weights as an uninterrupted run.
    """
    number = (seed * 10**7 + step) * hooks.processes + hooks.rank
    torch.manual_seed(number % 2**64)


def report(run: Run, clips: list[data.Clip], hooks: Hooks) -> Scores:
    """Score the model, write masks.png, and log and print the scores."""
    is_last = run.step == run.settings["steps"]
    run.model.eval()
    scores, picture = hooks.evaluate(run.model, clips)
    run.model.train(not is_last)
    run.write("masks.png", picture)

    # The scores go into the log's last row. The checkpoint also keeps what was scored, for tables of several runs.
    blocks, protocol = scores.get("block_pattern", {}), scores.get("protocol", {})
    run.log[-1] |= {name: x for name, x in scores.items() if isinstance(x, float)}
    run.log[-1] |= {f"blocks_{name}": blocks[name] for name in ("fg_ari", "mbo") if name in blocks}
    run.facts |= {name: protocol[name] for name in ("split", "sample") if name in protocol}
    hooks.after_scores(run, scores)
    run.write_log()

    if "mbo" in scores:
        fg_ari = f"FG-ARI {scores['fg_ari']:.1f} (blocks {blocks['fg_ari']:.1f})"
        mbo = f"mBO {scores['mbo']:.1f} (blocks {blocks['mbo']:.1f})"
        when = "" if is_last else f"at step {run.step}: "
        print(f"{when}{fg_ari}, {mbo}, on {protocol['samples']} samples ({protocol['split']})", flush=True)
    elif "note" in scores and is_last:
        print(scores["note"])
    return scores


# ---- The loop ----------------------------------------------------------------------------------


def descend(
    model: Any,
    batches: Iterator[dict[str, Tensor]],
    optimizers: list[torch.optim.Optimizer],
    schedule: Iterable[float],
    clip: float = 1.0,
    micro_batches: int = 1,
    dtype: torch.dtype = torch.float32,
    scaler: torch.amp.GradScaler | None = None,
) -> Iterator[list[dict[str, Any]]]:
    """Gradient descent, with one step for each number in `schedule`. That number multiplies the peak learning rate.

    After each step it yields the model's output for each micro-batch, so write `for outs in descend(...)`.
    """
    device = next(model.parameters()).device.type
    # Small gradients round to 0 in float16, so the scaler multiplies the loss by a large factor.
    # With other number types, the scaler does nothing.
    scaler = scaler or torch.amp.GradScaler(device, enabled=dtype == torch.float16)

    for factor in schedule:
        # A batch that does not fit in memory comes as several micro-batches (--grad_accum). Usually there is one.
        outs = []
        for number in range(1, micro_batches + 1):
            batch = next(batches)

            # On several GPUs, DistributedDataParallel averages the gradients of all GPUs.
            # It is enough to do that once, after the last micro-batch.
            waits = number < micro_batches and hasattr(model, "no_sync")
            with model.no_sync() if waits else nullcontext():
                # The forward pass. The model finds its slots, and says how badly they explain the
                # batch. That loss needs no labels: the target is the input itself, or its motion.
                with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                    out = model(batch)

                # The backward pass. For each weight it works out how the loss would change if that
                # weight grew a little, and adds this gradient to weight.grad.
                loss = scaler.scale(out["loss"] / micro_batches)
                loss.backward()
            outs.append(out)

        # Clipping. When two slots swap objects the gradient can be huge, and one such step would
        # undo hundreds. A gradient whose norm is over `clip` is shortened; its direction stays.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        # If a float16 gradient overflowed, we skip the update, and the scaler lowers its factor.
        overflowed = scaler.is_enabled() and not norm.isfinite()

        for optimizer in optimizers:
            # The learning rate. It rises from 0, since large steps while the masks are still random
            # let one slot take everything. Later it falls, so that the weights can settle.
            for group in optimizer.param_groups:
                peak = group.setdefault("peak", group["lr"])
                group["lr"] = factor * peak

            # The update. Each weight takes a small step against its gradient, which lowers the loss.
            # Then the gradients are cleared, or the next backward pass would add to them.
            if not overflowed:
                optimizer.step()
            optimizer.zero_grad()
        scaler.update()
        yield outs


# ---- The optimisers ----------------------------------------------------------------------------


def lr_factor(step: int, config: Any) -> float:
    """The learning rate at a step, divided by the peak learning rate. It is a linear warm-up times a decay."""
    done = step / config.steps
    warmup = min(1, (step + 1) / max(config.warmup, 1))
    decay = {
        "exponential": 0.5 ** (step / config.half_life),  # used by MoTok and DINOSAUR
        "cosine": (1 + math.cos(math.pi * done)) / 2,  # used by DINOSAUR's Slot Attention baseline
        "linear": min(1, (1 - done) / 0.4),  # constant, then down to 0 over the last 40%; best for short runs
    }
    return float(warmup * decay[config.schedule])


def orthogonal(x: Tensor) -> Tensor:
    """Keep the singular vectors of x, and bring all singular values near 1. This is a Newton-Schulz iteration.

    If x has more rows than columns, the result is also multiplied by sqrt(rows / columns).
    """
    if len(x) > x.shape[1]:
        return orthogonal(x.T).T * (len(x) / x.shape[1]) ** 0.5
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)  # (a + b G + c G G) x
    return x


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made orthogonal (Jordan et al. 2024). It is in neither paper.

    A gradient is dominated by a few directions. Muon steps equally far in all directions, so the weak
    directions are learned sooner. We do not use PyTorch's own Muon: it does not accept the weights of
    convolutions, and it computes in bfloat16, which is slow on a CPU.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:  # a layer that the loss does not use
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 0.1)
                ahead = weight.grad.lerp(momentum, 0.9)  # Nesterov momentum looks one step ahead
                update = orthogonal(ahead.flatten(1)).reshape(weight.shape)
                if group.get("decay"):
                    weight.mul_(1 - group["lr"] * group["decay"])
                weight.sub_(update, alpha=group["lr"])


def make_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    """An optimiser turns gradients into steps. Adam scales each weight's step by the size of its recent gradients.

    With --optimizer muon, the layers' weight matrices use Muon instead. Each optimiser is created with its
    peak learning rate, and `descend` applies the schedule.
    """
    c = model.config
    learned = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    # In `own_rates`, a model may list parts that always use Adam. Each part has a factor on the learning rate.
    parts = []
    for prefix, factor in getattr(model, "own_rates", {}).items():
        names = [name for name in learned if name.startswith(prefix)]
        parts.append({"params": [learned.pop(name) for name in names], "lr": factor * c.lr})
    if c.optimizer == "adam":
        return [torch.optim.Adam([{"params": list(learned.values())}, *parts], c.lr, fused=True)]

    # A model may also list `slow_parts`. Their matrices use Muon's learning rate times --slow_lr, and no weight decay.
    # Biases, norms, codebooks and very thin matrices stay with Adam.
    slow_parts = getattr(model, "slow_parts", ())
    matrices, slow, rest = [], [], []
    for name, weight in learned.items():
        if "weight" not in name or weight.ndim < 2 or min(len(weight), weight[0].numel()) < 8:
            rest.append(weight)
        elif name.startswith(slow_parts):
            slow.append(weight)
        else:
            matrices.append(weight)
    adam = torch.optim.Adam([{"params": rest}, *parts], c.lr, betas=(0.9, 0.95), fused=True)
    muon = Muon([{"params": matrices}], {"lr": 10 * c.lr, "decay": getattr(c, "weight_decay", 0.0)})
    if slow:
        muon.add_param_group({"params": slow, "lr": 10 * c.lr * c.slow_lr, "decay": 0.0})
    return [adam, muon]


# ---- The log and the run's folder --------------------------------------------------------------


# What a run writes beside its checkpoint.
FILES = ["log.csv", "metrics.json", "masks.png", "motion.png", "copy_of_*_from_step_*.py"]


def files_of_run(out: Path) -> list[Path]:
    return [file for name in FILES for file in out.glob(name)]


@contextmanager
def claim(out: Path, must_be_free: bool) -> Iterator[Path]:
    """Keep other runs out of this folder, and give this run a temporary folder too. A crash also ends the lock."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".nanoslots.lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another run is writing to {out}; choose another --out") from None
    try:
        with lock, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if must_be_free and (out / "checkpoint.pt").exists():
                raise FileExistsError(f"{out} holds a run already; add --resume or --overwrite, or change --out")
            if must_be_free and (taken := files_of_run(out)):
                raise FileExistsError(f"{out} has a {taken[0].name} of its own; change --out, or add --overwrite")
            data.sweep(out)
            yield Path(scratch)
    finally:
        with suppress(OSError):
            (out / ".nanoslots.lock").unlink(missing_ok=True)
            if is_new:
                out.rmdir()  # this works only if the run wrote nothing


class Run:
    """A run's state (its optimisers, step and log), and the methods that write its files."""

    def __init__(self, settings: Settings, model: Any, optimizers: list, device: torch.device, dtype: Any) -> None:
        self.settings, self.model, self.optimizers, self.device = settings, model, optimizers, device
        self.out = Path(settings["out"])
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.step = self.first_step = 0
        self.log: list[dict[str, float]] = []  # the rows of log.csv
        self.losses: list[dict[str, Any]] = []  # the losses of each batch since the last row
        self.clock = 0.0  # the time at which we wrote the last row
        self.facts: dict[str, Any] = {"encoder": encoder_checksum(model)}  # what else the checkpoint keeps
        # A model may hold -inf on purpose, as in a mask for attention. `save` checks only the other tensors.
        self.finite_at_start = {name for name, x in model.state_dict().items() if x.isfinite().all()}
        file = Path(inspect.getfile(type(model)))
        self.code = {file.stem: file.read_bytes()}  # we read it now, as you may edit the file during the run

    def count_step(self, outs: list[dict[str, Any]]) -> None:
        """Keep this step's losses. They stay on the device, as reading them now would make us wait for a GPU."""
        self.step += 1
        for out in outs:
            terms = {"loss": out["loss"]} | {f"loss_{name}": x for name, x in out["losses"].items()}
            self.losses.append({"step": self.step} | {name: x.detach() for name, x in terms.items()})

    def add_row(self) -> None:
        """Log the mean of each loss since the last row. Stop the run if a loss is NaN or infinite."""
        for terms in self.losses:
            if not math.isfinite(terms["loss"]):
                bad = [name.removeprefix("loss_") for name, x in terms.items() if not math.isfinite(x)]
                cure = "try a lower --lr" if terms["step"] > 1 else "check the data and the code of that term"
                raise FloatingPointError(f"the loss is not finite at step {terms['step']} (term {bad[-1]}); {cure}")
        names = dict.fromkeys(name for terms in self.losses for name in terms)
        row = {name: fmean(float(terms[name]) for terms in self.losses if name in terms) for name in names}
        samples = (self.step - self.losses[0]["step"] + 1) * self.settings["batch_size"]
        speed = samples / (time.perf_counter() - self.clock)
        lr = self.optimizers[0].param_groups[0]["lr"]
        self.log.append(row | {"step": self.step, "lr": lr, "samples_per_second": speed})
        self.losses = []

    def write_log(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in self.log for name in row)))
        writer.writeheader()
        for row in self.log:
            writer.writerow({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()})
        self.write("log.csv", text.getvalue().encode())
        self.clock = time.perf_counter()

    def write(self, name: str, content: Any) -> None:
        """Write bytes or a picture into the run's folder."""
        with data.atomic(self.out / name, skip_if_locked=True) as draft:
            if isinstance(content, bytes):
                draft.write_bytes(content)
            else:
                Image.fromarray(content).save(draft)

    def save_first_checkpoint(self) -> None:
        """Save, and then delete the files of any older run in this folder."""
        has_older_run = any(self.out.glob("copy_of_*_from_step_*.py"))
        with suppress(InputError, FileNotFoundError):  # earlier releases kept no copy of the code
            has_older_run = bool(read_checkpoint(self.out))
        older_files = files_of_run(self.out) if has_older_run else []  # else files with these names are the user's
        self.save()
        for file in older_files:
            with suppress(PermissionError):
                file.unlink()

    def write_code_and_motion(self, batches: data.Batches) -> None:
        """Keep a copy of the model's code, so that you can see later which edits it had. And write motion.png."""
        copies = [file.read_bytes() for file in self.out.glob("copy_of_*.py")]
        for stem, text in self.code.items():
            if text not in copies:
                self.write(f"copy_of_{stem}_from_step_{self.first_step}.py", text)
        if "motion" in batches.names:
            samples = [dataclasses.replace(batches, names=["video", "motion"]).sample(n) for n in range(12)]
            self.write("motion.png", metrics.motion_picture(samples, metrics.panel_size(self.model)))

    def save(self) -> None:
        """Write checkpoint.pt. The seed and the step decide all random numbers, so no random state is saved."""
        weights = dict(self.model.state_dict())
        if self.facts["encoder"] and hasattr(self.model, "frozen"):  # it is large, and can be downloaded again
            weights = {name: x for name, x in weights.items() if not name.startswith("frozen.")}
        if not all(weights[name].isfinite().all() for name in weights.keys() & self.finite_at_start):
            raise FloatingPointError(f"the weights are not finite at step {self.step}; try a lower --lr")
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        states.append(self.scaler.state_dict())  # the scaler's state is the last in that list
        content = {"settings": self.settings, "step": self.step, "weights": weights, "optimizers": states}
        write_checkpoint(self.out / "checkpoint.pt", self.facts | content | {"log": self.log})

    def resume(self, saved: Checkpoint) -> None:
        """Check that the data has not changed. Then take over the checkpoint's step, log and optimisers."""
        for name, what in data.FACTS.items():
            if name in saved and name in self.facts and not data.are_close(saved[name], self.facts[name]):
                cure = "restore it, or start a new run with --init_from"
                raise InputError(f"{self.out} cannot be resumed: there is a change in {what}; {cure}")
        self.step = self.first_step = saved["step"]
        self.log = saved["log"]
        self.facts = saved | self.facts  # keep the checkpoint's other entries; `save` replaces the weights
        *states, scaler_state = saved["optimizers"]
        if scaler_state:  # a scaler that was off has no state
            self.scaler.load_state_dict(scaler_state)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            restore_optimizer(optimizer, state)


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load an optimiser's state. Its averages must have the weights' memory layout, which depends on the device."""
    optimizer.load_state_dict(saved)
    for weight, state in optimizer.state.items():
        for name in state.keys() - {"step"}:
            state[name] = torch.empty_like(weight).copy_(state[name].reshape(weight.shape))


# ---- Checkpoints -------------------------------------------------------------------------------

FORMAT = 3


def load(run: str | Path, device: Any = "cpu", models: dict[str, Any] = MODELS, **changes: Any) -> Any:
    """The trained model of a run's folder or of a checkpoint file. `changes` overrides its Config, as in slots=5."""
    saved = read_checkpoint(run)
    model = make_model(saved["settings"], models, **changes)
    check_encoder(model, saved)
    restore(model, saved)
    return model.to(device).eval()


def make_model(settings: Settings, models: dict[str, Any] = MODELS, **changes: Any) -> Any:
    """The model with random weights."""
    file = model_file(settings, models)
    return file.Model(dataclasses.replace(config_of(file, settings), **changes))


def config_of(file: Any, settings: Settings) -> Any:
    """The model's Config with these settings. If you have added a field, an older run gets its default."""
    names = [field.name for field in dataclasses.fields(file.Config) if field.name in settings]
    return file.Config(**{name: settings[name] for name in names})


def model_file(settings: Settings, models: dict[str, Any]) -> Any:
    file, module = models.get(settings["model"]), settings.get("module", "a file of the whole project")
    if not file or file.__name__.removeprefix("nanoslots.") != module:
        raise InputError(f"this run's model is in {module}, which MODELS does not list; open it in the whole project")
    return file


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    buffer = io.BytesIO()
    torch.save(content | {"format": FORMAT}, buffer)
    with data.atomic(path) as draft, draft.open("wb") as file:
        file.write(buffer.getbuffer())  # unlike torch.save, this says so if the disk is full
        file.flush()
        os.fsync(file.fileno())  # it must be on the disk before it replaces the last checkpoint


def read_checkpoint(run: str | Path) -> Checkpoint:
    path = Path(run).expanduser()
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        saved: Checkpoint = torch.load(path, "cpu", weights_only=True)
        is_newer = saved["format"] > FORMAT
    except Exception:  # a damaged file can fail in many ways
        raise InputError(f"{path} is damaged, or is not a nanoslots checkpoint") from None
    if is_newer:
        raise InputError(f"{path} needs a newer nanoslots: it has format {saved['format']}")
    return saved


def restore(model: Any, saved: Checkpoint, partial: bool = False) -> None:
    """Load the weights, also into a model with other sizes. With `partial`, load those that fit, and list the rest."""
    own = model.state_dict()
    weights = {name: adapted(name, saved, own[name].shape, model.config) for name in saved["weights"] if name in own}
    fitting = {name: weight for name, weight in weights.items() if weight.shape == own[name].shape}
    others = (own.keys() | saved["weights"].keys()) - fitting.keys()
    misfits = sorted(name for name in others if not name.startswith(("frozen.", "clips_seen")))  # those may be absent
    if misfits and not (partial and fitting):
        cure = f"use --model {saved['settings']['model']} with the same widths, or --init_from with --partial"
        raise InputError(f"the checkpoint does not fit this model at the weight {misfits[0]}; {cure}")
    if misfits:
        print("not loaded:", *misfits)
    model.load_state_dict(fitting, strict=False)


def adapted(name: str, saved: Checkpoint, shape: torch.Size, config: Any) -> Tensor:
    """A saved weight, for a model with another frame size, number of slots, or number of steps."""
    weight: Tensor = saved["weights"][name]
    if name.endswith(".table") and weight.shape != shape:  # a learned code for each position
        return F.interpolate(weight.float(), shape[2:], mode="bilinear")
    if name == "first_slots" and weight.shape != shape:  # keep the learned slots, and add random ones
        more = torch.randn(shape[0], weight.shape[1], generator=torch.Generator().manual_seed(0))
        return torch.cat([weight, more])[: shape[0]]
    if name == "clips_seen":
        # The weight of motok_plus's motion loss rises with this count, over a share of the run. A longer run would
        # lower that weight again, so we raise the count.
        share = min(weight.item() / clips_in_ramp(saved["settings"]), 1)
        return weight.clamp(min=math.ceil(share * clips_in_ramp(vars(config)) - 1e-6))
    return weight[..., None, None] if weight.shape + (1, 1) == shape else weight  # a Linear as a 1x1 convolution


def clips_in_ramp(settings: Settings) -> float:
    return (settings.get("ramp") or 1) * settings["steps"] * settings["batch_size"]


def encoder_checksum(model: Any) -> int:
    """A checkpoint leaves out a frozen encoder, and keeps this number in its place. It is 0 if there is none."""
    if not hasattr(model, "frozen_encoder"):
        return 0
    checksum = 0
    for weight in model.frozen_encoder().parameters():
        if not weight.requires_grad:
            checksum = zlib.crc32(weight.half().cpu().numpy().tobytes(), checksum)
    return checksum


def check_encoder(model: Any, saved: Checkpoint) -> None:
    if "encoder" in saved and saved["encoder"] != encoder_checksum(model):
        raise InputError("--encoder has other weights than those this model was trained with; give the original ones")


# ---- The hardware ------------------------------------------------------------------------------


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cpu"
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available() and "RANK" not in os.environ:  # torchrun cannot share an Apple GPU
            name = "mps"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    """The number type for the forward pass. Older GPUs only emulate bfloat16, slowly, so "auto" gives them float16."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if precision == "float16" and device.type == "mps" and torch.__version__ < "2.8":
        raise InputError("--precision float16 on an Apple GPU needs torch 2.8 or later, for its loss scaling")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)


@contextmanager
def at_full_speed(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Move the model to the device, and set PyTorch up for fast steps. PyTorch's settings are restored at the end."""
    # Convolutions are fastest when a pixel's channels are next to each other in memory (channels_last).
    # But on Apple GPUs, that layout gives BatchNorm wrong gradients (pytorch/pytorch#175189).
    has_3d_convolutions = any(x.ndim == 5 for x in model.state_dict().values())  # they have no such layout
    keeps_layout = device.type == "mps" or has_3d_convolutions
    model.to(device, memory_format=torch.preserve_format if keeps_layout else torch.channels_last)
    with ExitStack() as undo:
        if device.type == "cuda":  # TF32 is faster than float32, but has only 10 bits of precision
            cudnn, tf32 = torch.backends.cudnn, dtype != torch.float32
            unchanged = {"enabled": cudnn.enabled, "deterministic": cudnn.deterministic}
            undo.enter_context(cudnn.flags(benchmark=True, allow_tf32=tf32, **unchanged))
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        undo.callback(torch.set_flush_denormal, False)
        # Round tiny numbers to 0. A CPU is very slow on them, and attention weights are often that tiny.
        torch.set_flush_denormal(True)

        # A small training step consists of thousands of tiny operations. After each operation, all threads wait for
        # the slowest thread. A thread is slow if it shares its core with another program. So we leave one core
        # free, which costs little time when the step is small.
        c, threads = model.config, torch.get_num_threads()
        pixels = c.batch_size * c.height * c.width * (c.frames if model.temporal else 1)
        if pixels < 150_000 and not hasattr(model, "frozen_encoder") and "OMP_NUM_THREADS" not in os.environ:
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, threads - 1))
        yield


# ---- The flags ---------------------------------------------------------------------------------


@dataclasses.dataclass
class Flags:
    """The settings of every run. Each line is a flag, with its comment as help. A model's Config adds its own."""

    data_dir: str | None = None  # the folder that holds the data, or that it is downloaded to
    train_samples: int | None = None  # train on only the first N clips or photos
    val_samples: int | None = None  # score on only the first N validation clips or photos
    seed: int = 0  # decides the initial weights, the samples' order and all noise
    init_from: str | None = None  # start from this run's weights; frame size and slots may differ
    partial: bool = False  # with --init_from: load only the weights that fit this model, and list the others
    out: str | None = None  # the run's folder [runs/MODEL_DATA]
    overwrite: bool = False  # replace the run that is in --out
    eval_every: int | None = None  # steps between evaluations [a quarter of the run, at most 10000]
    save_every: int | None = None  # steps between checkpoints [a tenth of the run, at most 1000]
    device: str = "auto"  # cpu, cuda or mps; auto picks the best one available
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is 16 bits on CUDA
    grad_accum: int = 1  # split each batch into this many micro-batches, so that it fits in memory


# On --resume you may give these anew. Any other change would make it a different run.
MAY_CHANGE = set("steps data_dir val_samples encoder out eval_every save_every device precision grad_accum".split())
# These settings say how to train, and not which layers there are.
RECIPE = """slots height width frames flip motion photo_count max_epochs
steps batch_size optimizer lr warmup schedule half_life clip""".split()
# These settings must be above 0.
SIZES = """slots channels blocks memory dim tokens token_dim iterations first_reads frame_gap layers hidden heads
stages doublings height width frames steps batch_size lr half_life clip zoom vit_every stride
train_samples val_samples eval_every save_every grad_accum""".split()
# These settings must be 0 or more. So must the loss weights, whose names end in "_weight".
AMOUNTS = "commitment dice ramp slow_lr weight_decay decay locality dropout hide tuning start end".split()


def make_parser(models: dict[str, Any]) -> Parser:
    parser = Parser(__doc__, add_help=False, usage="%(prog)s [flags]")
    add = parser.add_argument_group("what to train", argument_default=argparse.SUPPRESS).add_argument
    add("--model", choices=list(models), help="the model to train [motok]")
    add("--data", choices=DATASETS, help="toy is built in; npy and folder are your files, in --data_dir [toy]")
    presets = "quick takes minutes on a CPU, gpu takes an hour on a GPU, and paper has the paper's settings [quick]"
    add("--preset", choices=["quick", "gpu", "paper"], help=presets)
    add("--resume", nargs="?", const="", metavar="RUN", help="continue the run in RUN, or by default the run in --out")
    parser.add_settings("the run", Flags())
    return parser


def read_flags(argv: list[str], models: dict[str, Any], add_flags: Callable) -> tuple[Settings, Checkpoint]:
    """The run's settings, and with --resume its checkpoint. We read the command line twice."""
    # The first reading finds the model, the data and the preset, since they decide which other flags there are.
    parser = make_parser(models)
    first = vars(parser.parse_known_args(argv)[0])
    init_settings = read_checkpoint(first["init_from"])["settings"] if "init_from" in first else {}
    model = init_settings["model"] if init_settings.get("model") in models else "motok"
    chosen = {"model": model, "data": "toy", "preset": "quick"} | first
    default_out = f"runs/{chosen['model']}_{chosen['data']}"
    out = Path(first.get("resume") or first.get("out") or default_out).expanduser()
    if out.name == "checkpoint.pt":
        out = out.parent

    # The defaults come from the checkpoint if we resume a run, and else from the preset.
    resumed: Checkpoint = {}
    if "resume" in first:
        resumed = read_checkpoint(out)
        chosen = resumed["settings"]
        file = model_file(chosen, models)
        config = config_of(file, chosen)
    else:
        file = models[chosen["model"]]
        config = file.preset(chosen["preset"], chosen["data"])
    settings = {name: chosen[name] for name in ("model", "data", "preset")}
    settings["module"] = file.__name__.removeprefix("nanoslots.")  # so that a checkpoint can find the model's file
    settings |= vars(Flags()) | dataclasses.asdict(config)
    # --init_from needs the same layers. So we copy that run's settings, except those in RECIPE.
    if not resumed and family(init_settings) == family(settings):
        network = [field for field in dataclasses.fields(config) if field.name not in RECIPE]
        settings |= {field.name: init_settings.get(field.name, field.default) for field in network}

    # The second reading knows all flags. Paths become absolute, so that the run opens from any folder.
    parser.add_settings("the model and its training", config)
    parser.add_argument("-h", "--help", action="help", help="show this")
    settings |= add_flags(parser, chosen, config)
    given = vars(parser.parse_args(argv))
    given.pop("resume", None)
    for name in given.keys() & {"data_dir", "init_from", "encoder"}:
        path = Path(given[name]).expanduser()
        if path.exists() or name == "data_dir":
            given[name] = str(path.absolute())
    if resumed:
        check_resume(out, resumed, settings, given)
        settings |= resumed["settings"] | {"overwrite": False}
    elif given.get("partial") and not init_settings:
        raise InputError("--partial needs --init_from")
    if "steps" in given and "max_epochs" in settings:  # the user's own number of steps is not lowered
        settings["max_epochs"] = 0
    return settings | given | {"out": str(out)}, resumed


def family(settings: Settings) -> str:
    """A paper's model and its variants in the whole project, such as additions.motok_plus, share their settings."""
    return re.sub(r"^\w+\.|_(plus|ablation)$", "", settings.get("module", ""))


def check_resume(out: Path, saved: Checkpoint, defaults: Settings, given: Settings) -> None:
    if out.is_file() or "optimizers" not in saved:
        raise InputError(f"{out} is not a run's own whole checkpoint; give --resume a run's folder, or use --init_from")
    if "out" in given and Path(given["out"]).expanduser().resolve() != out.resolve():
        raise InputError(f"--resume always writes to {out}; leave out --out, or start a new run with --init_from")
    if given.get("overwrite"):
        raise InputError("--resume continues a run, but --overwrite replaces it; give only one of them")
    if given.get("steps", saved["step"]) < saved["step"]:
        raise InputError(f"{out} is at step {saved['step']} already, which is past --steps {given['steps']}")
    for name in sorted(saved["settings"].keys() - defaults.keys()):
        if saved["settings"][name]:
            data.warn(f"--{name} does not exist here, so the run in {out} continues without it")
    settings = defaults | saved["settings"]
    for name in sorted(given.keys() - MAY_CHANGE - {"overwrite"}):
        if given[name] != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; to change it, use a new --out")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises its errors, and can make flags from a dataclass."""

    def __init__(self, description: str | None, **options: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, allow_abbrev=False, formatter_class=layout, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")

    def add_settings(self, title: str, settings: Any, only: Iterable[str] = (), defaults: bool = True) -> None:
        """Add a flag for each field of a dataclass instance. Parsing returns only the flags that the user gave."""
        comments: dict[str, str] = {}  # the help texts, from lines like "name: type = default  # comment"
        for kind in reversed(type(settings).__mro__):
            with suppress(OSError, TypeError):  # a class from a notebook's cell has no source to read
                comments |= re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(kind), re.MULTILINE)

        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        kinds = get_type_hints(type(settings))
        for name in only or dataclasses.asdict(settings):
            default, text = getattr(settings, name), comments.get(name, "")
            if defaults and default is not None:
                text += f" [{default}]"
            group.add_argument(f"--{name}", help=text.replace("%", "%%"), **flag_options(name, kinds[name], default))


def flag_options(name: str, kind: Any, default: Any) -> dict[str, Any]:
    """The options that tell argparse how to read a setting of this type."""
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]  # int, from `int | None`
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is str:
        return {}
    if kind not in (int, float):
        raise InputError(f"--{name} cannot be a flag: make the setting an int, float, bool, str or Literal, not {kind}")

    is_count = kind is int and (default or 0) >= 0

    def number(text: str) -> Any:
        value = kind(text)
        if not math.isfinite(value):
            raise argparse.ArgumentTypeError(f"must be finite, not {text}")
        if name in SIZES and value <= 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        if value < 0 and (is_count or name in AMOUNTS or name.endswith("_weight")):
            raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its message
    return {"type": number, "metavar": "N"}


def as_flags(keywords: dict[str, Any]) -> list[str]:
    """Turn steps=5, flip=False into --steps=5 --no-flip, so that keywords get the same checks as the command line."""
    flags = []
    for name, value in keywords.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is False:
            flags.append(f"--no-{name}")
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


# ---- Starting and stopping ---------------------------------------------------------------------


def fit(**keywords: Any) -> Scores:
    """Train from Python, with every flag as a keyword. Returns what metrics.json holds.

        scores = fit(model="motok", steps=600, out="runs/a")

    In the whole project, `model` may be a module of your own, and `data` and `val` may be tensors.
    """
    return start([], keywords)


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        start(sys.argv[1:] if argv is None else argv, {})


def start(argv: list[str], keywords: Settings) -> Scores:
    """In the whole project, the last lines of this file put another `start` here. It also ends in `train`."""
    settings, resumed = read_flags(argv + as_flags(keywords), MODELS, add_flags=lambda *_: {})
    return train(settings, resumed, Hooks())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with one line. A bug keeps its traceback, as does any error under `python -X dev`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # a console may lack some letters
    try:
        yield
    except KeyboardInterrupt as stop:
        sys.exit(str(stop) or 130)
    except Exception as error:
        message = one_line(error)
        if sys.flags.dev_mode or not message:
            raise
        sys.exit(f"error: {message}")


def one_line(error: Exception) -> str | None:
    """What to tell the user, or None if the error is a bug."""
    if isinstance(error, MemoryError) or re.search("(out of|allocate|enough) memory|ALLOC_FAILED", str(error)):
        return "out of memory: in training, raise --grad_accum; in scoring, lower any --refine or --zoom"
    # A model's file does not import InputError. It raises a ValueError that starts with the name of the bad flag.
    names_a_flag = isinstance(error, ValueError) and str(error).startswith("--")
    if names_a_flag or isinstance(error, InputError | OSError | FloatingPointError):
        last_line = str(error).strip().rpartition("\n")[2]  # a loader process puts its traceback above the message
        return re.sub(r"^[\w.]+Error: ", "", last_line)
    return None


# ---- Where the whole project adds to this file -------------------------------------------------


class Hooks:
    """The parts of a run that the package adds to. It passes its own hooks to `train`, with the same names."""

    rank, processes = 0, 1  # on several GPUs, there is one process for each
    prepare = staticmethod(data.prepare)  # the package has more data sets, and a cache
    summary = staticmethod(data.summary)
    evaluate = staticmethod(metrics.evaluate)  # the package has more scores
    after_step = after_scores = staticmethod(lambda *_: None)  # the package draws more pictures

    def model_and_loader(self, run: Run, batches: data.Batches) -> tuple[Any, Iterator[dict[str, Tensor]]]:
        """The model to train, and its batches from this step on. The package spreads both over several GPUs."""

        def loader() -> Iterator[dict[str, Tensor]]:
            for number in count(run.step * run.settings["grad_accum"]):
                yield {name: x.to(run.device) for name, x in batches[number].items()}

        return run.model, loader()


# After installation, this file is inside the package. In a git clone, it is next to the package.
if __package__ == "nanoslots" or Path(__file__).with_name("nanoslots").joinpath("training").is_dir():
    from nanoslots.training import command

    MODELS |= command.MODELS
    DATASETS = command.DATASETS
    FILES += command.FILES
    MAY_CHANGE |= command.MAY_CHANGE
    read_checkpoint = command.with_old_formats(read_checkpoint)
    start = command.Command(MODELS, as_flags, read_flags, read_checkpoint, train)  # with --seeds and other hooks

if __name__ == "__main__":
    main()
