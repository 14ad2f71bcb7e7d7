"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --model motok --data movi_e
    python train.py --model dinosaur --data coco
    torchrun --nproc_per_node 4 train.py --data movi_e

The flags below and their [defaults] follow --model, --data and --preset, so give those with --help.
"""

import csv
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import cache
import checkpoint
import cli
import data
import evaluate
import features
import optimize
import prepare
import visualize

# torchrun starts one copy of this script for each GPU, and tells each which it is.
RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DIVERGED = "the last good checkpoint is kept; try a lower --lr"
NO_SCORE = "there is no score, as this data has no masks"

# ---- Settings: the flags, over a preset or over the run to resume -------------------------------


@dataclass
class Run:
    """How to run. What to train is in each model's Config, and on what in prepare.Source."""

    out: str | None = None  # the run's folder; default: runs/MODEL_DATA
    init_from: str | None = None  # start from this run's weights; frame size and slots may differ
    seed: int = 0  # decides the first weights, the order of the samples and all noise
    save_every: int | None = None  # steps between checkpoints; default: a tenth of the run, at most 1000
    eval_every: int | None = None  # steps between scores; default: a quarter of the run, at most 10000
    device: str = "auto"  # cpu, cuda or mps; auto takes the best there is
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: 16 bits on CUDA
    grad_accum: int = 1  # split each batch into this many parts, to fit it in memory
    workers: int | None = None  # processes that load data; default: 0 on a CPU, else up to 8
    compile: bool = False  # torch.compile: minutes to start, then faster steps


# On --resume these may be given anew, as files move. Any other change would make it a different run.
MAY_CHANGE = {"steps", "data_dir", "data_url", "cache_dir", "encoder", *vars(Run())} - {"seed", "init_from"}


def parse(argv: list[str] | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Every setting, and the checkpoint to resume if there is one."""
    # Four flags decide which other flags there are, and their defaults. They are read first.
    first = cli.Parser(None, add_help=False)
    what = first.add_argument_group("what to train")
    what.add_argument("--model", choices=checkpoint.MODELS, help="[motok]")
    what.add_argument("--data", choices=prepare.DATA, help="npy and folder are your own, in --data_dir [toy]")
    what.add_argument("--preset", choices=["quick", "paper"], help="[paper on CUDA with a paper's data, else quick]")
    what.add_argument("--resume", nargs="?", const="", metavar="RUN", help="go on with the run in --out, or with RUN")
    peek = cli.Parser(None, add_help=False, parents=[first])
    peek.add_argument("--out")
    peek.add_argument("--device")
    chosen = {"model": "motok", "data": "toy", "device": "auto"} | vars(peek.parse_known_args(argv)[0])
    out = chosen.get("resume") or chosen.get("out") or f"runs/{chosen['model']}_{chosen['data']}"

    saved = checkpoint.load(out) if "resume" in chosen else None
    if saved:
        if "optimizers" not in saved or (Path(out).is_file() and Path(out).name != "checkpoint.pt"):
            raise ValueError(f"{out} is not a run's own whole checkpoint; use --init_from")
        settings = saved["settings"]
        out = str(Path(out).parent) if Path(out).is_file() else out
    else:
        large = chosen["data"] in prepare.PAPER_DATA and cli.pick_device(chosen["device"]).type == "cuda"
        name = chosen.get("preset", "paper" if large else "quick")
        slices = prepare.SLICES.get(chosen["data"], (None, None)) if name == "quick" else (None, None)
        source = prepare.Source(chosen["data"], train_samples=slices[0], val_samples=slices[1])
        config = checkpoint.MODELS[chosen["model"]].preset(name, chosen["data"])
        settings = {"model": chosen["model"], "preset": name} | asdict(source) | asdict(Run()) | asdict(config)

    parser = cli.Parser(__doc__, parents=[first], usage="%(prog)s [flags]")
    parser.add_settings("data", cli.fill(prepare.Source, settings), lambda name: name != "data")
    parser.add_settings("the model and its training", cli.fill(checkpoint.MODELS[settings["model"]].Config, settings))
    parser.add_settings("the run", cli.fill(Run, settings))
    given = {name: value for name, value in vars(parser.parse_args(argv)).items() if name != "resume"}
    for name in given.keys() & {"data_dir", "cache_dir", "init_from", "encoder"}:  # so the run opens from anywhere
        if name != "encoder" or Path(given[name]).is_file():
            given[name] = str(Path(given[name]).expanduser().absolute())
    for name, value in given.items():
        if saved and name not in MAY_CHANGE and value != settings[name]:
            raise ValueError(f"{out} was started with --{name} {settings[name]}; for another, use a new --out")
    if saved and Path(given.get("out", out)).resolve() != Path(out).resolve():
        raise ValueError(f"--resume goes on in {out}; leave out --out, or use --init_from")
    if not saved and any((Path(out) / name).exists() for name in ("checkpoint.pt", "config.json")):
        raise FileExistsError(f"{out} holds a run already; add --resume, or choose another --out")
    return settings | given | {"out": out}, saved


# ---- Small helpers ------------------------------------------------------------------------------


@contextmanager
def one_first() -> Iterator[None]:
    """One process on each machine downloads and converts. The others wait, then find it done."""
    leads = os.environ.get("LOCAL_RANK", "0") == "0"
    if PROCESSES > 1 and not leads:
        dist.barrier()
    yield
    if PROCESSES > 1 and leads:
        dist.barrier()


@contextmanager
def ctrl_c() -> Iterator[list[bool]]:
    """Note Ctrl-C in the list instead of stopping, so that the step can end and be saved."""
    pressed: list[bool] = []
    before = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def ignore_ctrl_c(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    """Older cards only emulate bfloat16, slowly. They get float16, and its loss scaling."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)


def in_use(out: dict[str, Any]) -> dict[str, float]:
    """Slots that win a position in a frame, and tokens in the batch. A collapse shows here first."""
    winners = out["masks"].detach().flatten(0, 1).argmax(1).cpu()
    counts = {"slots_in_use": sum(len(frame.unique()) for frame in winners) / len(winners)}
    return counts | ({"tokens_in_use": len(out["tokens"].unique())} if "tokens" in out else {})


def write_log(log: list[dict[str, float]], path: Path) -> None:
    # On Windows a spreadsheet locks the file that it shows. The next call writes every row again.
    with suppress(PermissionError), path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in log for name in row)))
        writer.writeheader()
        writer.writerows({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()} for row in log)


# ---- Training -----------------------------------------------------------------------------------


def train(settings: dict[str, Any], saved: dict[str, Any] | None = None) -> None:
    run, source, out = cli.fill(Run, settings), cli.fill(prepare.Source, settings), Path(settings["out"])
    device = cli.pick_device(run.device)
    dtype = autocast_type(run.precision, device)
    parts = PROCESSES * run.grad_accum
    if settings["batch_size"] % parts:
        raise ValueError(f"--batch_size {settings['batch_size']} does not divide by processes x --grad_accum = {parts}")
    if PROCESSES > 1:  # the wait must outlast the first process's download
        nccl = device.type == "cuda" and dist.is_nccl_available()
        dist.init_process_group("nccl" if nccl else "gloo", timeout=timedelta(days=1))
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # attention near 0 would otherwise take a CPU's slow path
    if RANK == 0:
        print(f"{settings['model']} on {source.data}, preset {settings['preset']}, device {device}, {dtype}")

    # -- The model and the data
    with one_first():
        torch.manual_seed(run.seed)
        model = checkpoint.build(settings)
        if saved or run.init_from:
            checkpoint.restore(model, (saved or checkpoint.load(run.init_from))["weights"])
        model.to(device, memory_format=torch.channels_last)
        c = model.config
        size, crop, names = (c.height, c.width), getattr(c, "crop", False), model.needs
        clips, shown = prepare.clips(source, "train", model), prepare.clips(source, "val", model)
        scored, shown = evaluate.samples(model, shown, source), shown or clips
        if not model.temporal:
            clips = data.as_photos(clips, c.frames)
        # A frozen encoder gives the same features every time, unless the crop changes.
        if hasattr(model, "frozen") and not crop and features.attach(model, clips, size, c.flip, source.cache):
            names = ["features"]
    frames = c.frames if model.temporal else 1
    batches = data.Batches(clips, names, size, c.batch_size // parts, frames, c.flip, crop, run.seed)

    # -- The optimiser, and what a run writes
    optimizers = optimize.optimizers(model, c)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    stateful: list[Any] = [*optimizers, scaler]
    step, log = (saved["step"], saved["log"]) if saved else (0, [])
    for part, state in zip(stateful, saved["optimizers"] if saved else [], strict=False):
        if state:  # a scaler that was off has none
            part.load_state_dict(state)

    def save() -> None:
        weights, states = checkpoint.weights(model), [part.state_dict() for part in stateful]
        if not all(x.isfinite().all() for x in weights.values()):
            raise FloatingPointError(f"the weights are not finite at step {step}; {DIVERGED}")
        # All randomness is drawn from the seed and the step, so those two are the random state.
        content = {"settings": settings, "step": step, "weights": weights, "optimizers": states, "log": log}
        checkpoint.save(out / "checkpoint.pt", content)

    def report(final: bool) -> None:
        """Score into the log's last row, and draw. At the end, also write metrics.json, with the baselines."""
        model.eval()
        scores = evaluate.discovery(model, scored, source, compare=final) if scored else {"note": NO_SCORE}
        log[-1] |= {name: x for name, x in scores.items() if isinstance(x, float)}
        visualize.masks(model, shown, out)
        visualize.curves(log, out)
        if final:
            (out / "metrics.json").write_text(json.dumps(scores, indent=2))
            evaluate.show("model", scores)
        else:
            tqdm.write(", ".join(f"{k} {log[-1][k]:.6g}" for k in ("step", "loss", "fg_ari", "mbo") if k in log[-1]))

    if RANK == 0:
        learned = sum(p.numel() for p in model.parameters() if p.requires_grad)
        print(f"{learned:,} weights to learn, {len(clips)} samples to train on, {len(scored)} to score")
        save()
        with cache.atomic(out / "config.json") as draft:
            draft.write_text(json.dumps(settings, indent=2))
        if "motion" in names:
            visualize.motion(batches, out)

    # -- The loop
    workers = run.workers if run.workers is not None else 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)
    mine = range(step * parts + RANK, c.steps * parts, PROCESSES)  # the numbers of this process's batches
    loader = iter(torch.utils.data.DataLoader(
        batches, None, sampler=mine, num_workers=workers, pin_memory=device.type == "cuda", worker_init_fn=ignore_ctrl_c
    ))  # fmt: skip
    shared: Any = DistributedDataParallel(model) if PROCESSES > 1 else model  # it averages the gradients
    forward = torch.compile(shared) if run.compile else shared
    save_every = run.save_every or min(1000, math.ceil(c.steps / 10))
    eval_every = run.eval_every or min(10_000, math.ceil(c.steps / 4))
    recent, clock = [], time.perf_counter()

    with ctrl_c() as pressed, tqdm(desc="training", initial=step, total=c.steps, disable=RANK > 0) as bar:
        while step < c.steps:
            model.train()
            torch.manual_seed((run.seed * 10**7 + step) * PROCESSES + RANK)
            terms = torch.zeros((), device=device)
            for i in range(run.grad_accum):
                batch = {name: x.to(device, non_blocking=True) for name, x in next(loader).items()}
                with shared.no_sync() if PROCESSES > 1 and i + 1 < run.grad_accum else nullcontext():
                    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                        result = forward(batch)
                    scaler.scale(result["loss"] / run.grad_accum).backward()
                terms = terms + torch.stack([result["loss"], *result["losses"].values()]).detach() / parts

            # All processes see the same losses and the same Ctrl-C, and so stop together.
            terms = torch.cat([terms, terms.new_full([1], len(pressed))])
            if PROCESSES > 1:
                dist.all_reduce(terms)
            *losses, interrupted = terms.tolist()
            if not math.isfinite(losses[0]):
                raise FloatingPointError(f"the loss is not finite at step {step + 1}; {DIVERGED}")

            for optimizer in optimizers:
                scaler.unscale_(optimizer)
                (group,) = optimizer.param_groups
                group["lr"] = group["peak"] * optimize.rate(step, c)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), c.clip)
            if not scaler.is_enabled() or norm.isfinite():  # after an overflow, the scaler lowers its scale
                for optimizer in optimizers:
                    scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
            step += 1
            bar.update()

            # -- Now and then: log, score, draw, save
            recent.append(losses)
            last = step == c.steps
            scoring = step % eval_every == 0 or last
            if RANK == 0 and (step % math.ceil(c.steps / 100) == 0 or scoring):
                columns = ["loss", *(f"loss_{name}" for name in result["losses"])]
                row = {"step": step} | dict(zip(columns, torch.tensor(recent).mean(0).tolist(), strict=True))
                speed = len(recent) * c.batch_size / (time.perf_counter() - clock)
                row |= {"lr": c.lr * optimize.rate(step - 1, c), "samples_per_second": speed} | in_use(result)
                log.append(row)
                bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
                if scoring and not last:
                    report(final=False)
                write_log(log, out / "log.csv")
                recent, clock = [], time.perf_counter()
            if RANK == 0 and (step % save_every == 0 or last or interrupted):
                save()
            if interrupted and not last:
                sys.exit(f"\nstopped and saved at step {step}; go on with --resume {out}" if RANK == 0 else 0)

    if PROCESSES > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(final=True)
        write_log(log, out / "log.csv")
        save()
        print(f"look at {out / 'masks.png'}")


@cli.plain_errors()
def main(argv: list[str] | None = None) -> None:
    train(*parse(argv))


if __name__ == "__main__":
    main()
