"""Step time and peak memory on this machine: the tables and the plot of docs/speed.md.

    python benchmarks/speed.py [steps] [decoders] [predict] [track] [busy] [--device cuda]

Steps run on random input. The ViTs have their real sizes but random weights, which are as fast.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import dinosaur
import motok
import predict
import train
from nanoslots import checkpoint, toy, visualize
from nanoslots.media import footage, video

VITS = {"dinov2_small": (384, 14), "dino_vitb8": (768, 8), "dino_vitb16": (768, 16)}  # width, patch
STEPS: list[tuple[str, str, str, dict[str, Any]]] = [
    *[("motok", "quick", "toy", {"decoder": d}) for d in ("linear", "cnn", "transformer", "perceiver")],
    ("motok", "quick", "movi_e", {}),
    *[
        ("motok", "paper", "movi_e", {"decoder": d, "batch_size": 2})
        for d in ("linear", "cnn", "transformer", "perceiver")
    ],
    ("dinosaur_plus", "quick", "coco", {}),
    ("dinosaur_plus", "quick", "coco", {"decoder": "transformer", "layers": 1, "batch_size": 4}),
    ("dinosaur", "paper", "movi_e", {"batch_size": 1}),
    ("dinosaur", "paper", "coco", {"batch_size": 2}),
    ("slot_attention", "quick", "toy", {}),
    ("slot_attention", "paper", "coco", {"batch_size": 1}),
]


def seconds(action: Callable[[], Any], budget: float = 1.5) -> float:
    """The median time of three runs or more, after one to warm up."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < budget:
        start = time.perf_counter()
        action()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[(len(times) - 1) // 2]


def peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")  # only Linux has the peak of this process apart from its parent's
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e6 if status.exists() else float("nan")


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run in a fresh process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def random_vit(name: str) -> tuple[Path, dict[str, Tensor]]:
    dim, patch = VITS[name]
    weights = {"cls_token": torch.zeros(1, 1, dim), "positions": torch.randn(1, 1 + (224 // patch) ** 2, dim)}
    layers = {"patchify": torch.nn.Conv2d(3, dim, patch), "norm": torch.nn.LayerNorm(dim)}
    block = dinosaur.Block(dim, 1e-6, False)
    for prefix, layer in (layers | {f"blocks.{i}": block for i in range(12)}).items():
        weights |= layer.state_dict(prefix=f"{prefix}.")
    return Path(name), weights


def stepper(name: str, preset: str, dataset: str, changes: dict[str, Any], device: str) -> tuple[Any, Any, Any]:
    """A model, a batch as training would get it, and a function that takes one whole step on a batch."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    dinosaur.read_weights = random_vit
    c = replace(train.MODELS[name].preset(preset, dataset), **changes)
    model = train.MODELS[name].Model(c).to(device, memory_format=torch.channels_last)
    shape = c.batch_size, c.frames if model.temporal else 1, c.height, c.width
    batch = {"video": torch.rand(*shape, 3, device=device).movedim(4, 2)}
    if model.temporal:
        batch["motion"] = torch.randint(5, shape, device=device)
    if name.startswith("dinosaur"):
        batch["features"] = model.encode(batch["video"])
    optimizers, dtype = train.make_optimizers(model), train.autocast_type("auto", torch.device(device))

    def step(batch: dict[str, Tensor]) -> None:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), c.clip)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    return model, batch, step


def one_step(*arguments: Any) -> tuple[int, float, float, float]:
    model, batch, step = stepper(*arguments)
    taken, peak = seconds(lambda: step(batch)), peak_gb()
    with FlopCounterMode(display=False) as counter:
        step(batch)
    return model.config.batch_size, taken, peak, counter.get_total_flops()


def steps(args: argparse.Namespace) -> None:
    x = torch.randn(2048, 2048, device=args.device, dtype=train.autocast_type("auto", torch.device(args.device)))
    rate = 2 * 2048**3 / seconds(lambda: x @ x)
    print(f"Matrix product: {rate / 1e9:.0f} GFLOP/s on {args.device}, {torch.get_num_threads()} threads\n")
    print("| Model | Preset | Changes | Batch | ms a step | Peak GB | Share of that rate |\n" + "|---" * 7 + "|")
    for name, preset, dataset, changes in STEPS:
        size, taken, peak, flops = alone(one_step, name, preset, dataset, changes, args.device)
        flags = ", ".join(f"{k} {v}" for k, v in changes.items() if k != "batch_size")
        figures = f"{size} | {taken * 1e3:.0f} | {peak:.1f} | {flops / taken / rate:.0%}"
        print(f"| {name} | {preset}, {dataset} | {flags} | {figures} |")


def busy(args: argparse.Namespace) -> None:
    """A short run's steps a second, as it comes and on one thread, beside programs that each hold a core."""
    command = [
        sys.executable,
        str(ROOT / "train.py"),
        *"--model motok_plus --data shapes --steps 40 --eval_every 99 --val_samples 1 --overwrite".split(),
    ]
    for others in 0, 1, 2:
        spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(others)]
        try:
            for title, threads in {"default": {}, "one thread": {"OMP_NUM_THREADS": "1"}}.items():
                with tempfile.TemporaryDirectory() as out:
                    subprocess.run([*command, "--out", out], env=os.environ | threads, check=True, capture_output=True)
                    seconds = [8 / row["samples_per_second"] for row in checkpoint.load(out)["log"][5:]]
                print(f"beside {others} busy programs, {title}: {len(seconds) / sum(seconds):.1f} steps a second")
        finally:
            for spinner in spinners:
                spinner.kill()


def decoders(args: argparse.Namespace) -> None:
    """One frame with 45 slots, forward and backward, up to TRI-PD's 120 x 242 positions."""
    figure, grids = Figure(figsize=(5, 3.4), layout="constrained"), [(15, 30), (30, 60), (60, 121), (120, 242)]
    axes = figure.subplots()

    def timed(kind: Any, grid: tuple[int, int]) -> float:
        decoder = kind(64, 64, *grid).to(args.device)
        slots, masks = torch.randn(1, 45, 64, device=args.device), torch.empty(1, 45, *grid)
        return seconds(lambda: decoder(slots, masks).sum().backward(), budget=0.3)

    for kind in (motok.PerceiverDecoder, motok.TransformerDecoder):
        times = [timed(kind, grid) for grid in grids]
        print(kind.__name__, {h * w: f"{t * 1e3:.0f} ms" for (h, w), t in zip(grids, times, strict=True)})
        axes.loglog([h * w for h, w in grids], times, "o-", label=kind.__name__)
    axes.set(xlabel="positions N", ylabel="seconds a frame")
    axes.legend()
    figure.savefig(ROOT / "docs" / "images" / "decoders.png")


def predict_gif(frames: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        clip = toy.make_clip(0)["rgb"].repeat(6, 1).repeat(6, 2)
        visualize.write_gif(Path(folder) / "x.gif", (clip[t % len(clip)] for t in range(frames)))
        predict.main([str(ROOT / "checkpoints" / "motok.pt"), f"{folder}/x.gif", "--out", folder, "--device", "cpu"])
    return peak_gb()


def predicting(args: argparse.Namespace) -> None:
    print("predict.py, peak GB by frames of 384x384:", {n: round(alone(predict_gif, n), 3) for n in (60, 600)})


def tracking(args: argparse.Namespace) -> None:
    """All that predict.py does for a clip at 240p, with the loading of the model."""
    with tempfile.TemporaryDirectory() as folder:
        shown = (frame[:, :424] for frame in footage.frames(ROOT / "docs" / "images" / "video.gif"))
        frames = list(shown) * 3
        with video.writer(Path(folder, "x.mp4"), 24) as append:
            for frame in frames:
                append(frame)
        start = time.perf_counter()
        predict.main(["checkpoints/video.pt", f"{folder}/x.mp4", "--out", folder, "--device", args.device])
        print(f"{len(frames) / (time.perf_counter() - start):.1f} frames a second, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    parts = {"steps": steps, "decoders": decoders, "predict": predicting, "track": tracking, "busy": busy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help="default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
