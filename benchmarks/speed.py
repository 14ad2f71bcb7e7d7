"""Times on this machine: see docs/speed.md.

python benchmarks/speed.py [decoders] [track] [busy] [--device cuda]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.utils.benchmark import Timer

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import motok
import predict
from nanoslots import checkpoint
from nanoslots.media import frames, video


def busy(args: argparse.Namespace) -> None:
    """A short run's steps a second, as it comes and on one thread, beside programs that each hold a core."""
    flags = "--model motok_plus --data shapes --steps 40 --eval_every 99 --val_samples 1 --overwrite".split()
    command = [sys.executable, str(ROOT / "train.py"), *flags]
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
    for kind in (motok.PerceiverDecoder, motok.TransformerDecoder):
        times = []
        for grid in grids:
            names = {"decoder": kind(64, 64, *grid).to(args.device), "masks": torch.empty(1, 45, *grid)}
            names["slots"] = torch.randn(1, 45, 64, device=args.device)
            timer = Timer("decoder(slots, masks).sum().backward()", globals=names, num_threads=torch.get_num_threads())
            times.append(timer.blocked_autorange(min_run_time=1).median)  # it warms up, and waits for a GPU
        print(kind.__name__, {h * w: f"{t * 1e3:.0f} ms" for (h, w), t in zip(grids, times, strict=True)})
        axes.loglog([h * w for h, w in grids], times, "o-", label=kind.__name__)
    axes.set(xlabel="positions N", ylabel="seconds a frame")
    axes.legend()
    figure.savefig(ROOT / "docs" / "images" / "decoders.png")


def tracking(args: argparse.Namespace) -> None:
    """All that predict.py does for a clip at 240p, with the loading of the model."""
    with tempfile.TemporaryDirectory() as folder:
        shown = (frame[:, :424] for frame in frames.read(ROOT / "docs" / "images" / "video.gif"))
        clip = list(shown) * 3
        with video.writer(Path(folder, "x.mp4"), 24) as append:
            for frame in clip:
                append(frame)
        start = time.perf_counter()
        predict.main(["checkpoints/video.pt", f"{folder}/x.mp4", "--out", folder, "--device", args.device])
        print(f"{len(clip) / (time.perf_counter() - start):.1f} frames a second, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    parts = {"decoders": decoders, "track": tracking, "busy": busy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help="default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
