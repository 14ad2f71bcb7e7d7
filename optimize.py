"""How weights are updated: the learning rate over time, the optimisers, and the hardware that runs them."""

import gc
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import cli
import data
from plumbing.errors import InputError
from plumbing.interface import Model, Options, Output, Recipe

# torchrun starts one copy of train.py for each GPU, and tells each which it is.
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))

# ---- The learning rate and the optimisers ------------------------------------------------------


def rate(step: int, config: Recipe) -> float:
    """The share of the peak learning rate at a step: a linear warm-up, times a decay."""
    done = step / config.steps
    decay = {
        "exponential": 0.5 ** (step / config.half_life),  # both papers
        "cosine": (1 + math.cos(math.pi * done)) / 2,  # their Slot Attention baseline
        "linear": min(1, (1 - done) / 0.4),  # level, then down to 0 over the last 40%: best for short runs
    }
    return float(min(1, (step + 1) / max(config.warmup, 1)) * decay[config.schedule])


def orthogonal(x: Tensor) -> Tensor:
    """The matrix with x's singular vectors and all singular values near 1, by a Newton-Schulz iteration."""
    if len(x) > x.shape[1]:
        return orthogonal(x.T).T * (len(x) / x.shape[1]) ** 0.5
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)  # (a + b G + c G G) x
    return x


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made orthogonal (Jordan et al. 2024). In neither paper.

    A gradient is dominated by a few directions. Muon steps equally far in all of them, so the rare
    ones are learned sooner. PyTorch's own takes no convolutions, and its bfloat16 is slow on a CPU.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:  # a layer that the loss does not use
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 0.1)
            update = orthogonal(weight.grad.lerp(momentum, 0.9).flatten(1))
            if decay := group.get("decay"):
                weight.mul_(1 - group["lr"] * decay)
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def optimizers(model: Model, config: Recipe) -> list[torch.optim.Optimizer]:
    """Adam; or Muon for the layers' matrices and Adam for the rest. A group's "peak" is its top rate."""
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}
    apart = []  # a model may give a part, such as an encoder that it tunes, a share of the rate and always Adam
    for prefix, share in getattr(model, "own_rates", {}).items():
        part = [learned.pop(name) for name in list(learned) if name.startswith(prefix)]
        apart.append({"params": part, "peak": share * config.lr})
    if config.optimizer == "adam":
        return [torch.optim.Adam([{"params": list(learned.values()), "peak": config.lr}, *apart], fused=True)]
    decay = getattr(config, "weight_decay", Options.weight_decay)
    matrices, rest = [], []
    for name, p in learned.items():
        if "weight" in name and p.ndim > 1 and min(len(p), p[0].numel()) >= 8:
            matrices.append(p)
        else:
            rest.append(p)
    return [
        torch.optim.Adam([{"params": rest, "peak": config.lr}, *apart], betas=(0.9, 0.95), fused=True),
        Muon([{"params": matrices}], {"peak": 10 * config.lr, "lr": 0.0, "decay": decay}),
    ]


# ---- The hardware ------------------------------------------------------------------------------


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    """Older cards only emulate bfloat16, slowly. They get float16, and its loss scaling."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if precision == "float16" and device.type == "mps" and torch.__version__ < "2.7":
        raise InputError("--precision float16 on an Apple GPU needs a torch above 2.6, for its loss scaling")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)


@contextmanager
def one_first() -> Iterator[None]:
    """One process on each machine downloads and converts. The others wait, then find it done."""
    leads = os.environ.get("LOCAL_RANK", "0") == "0"
    if PROCESSES > 1 and not leads:
        dist.barrier()
    yield
    if PROCESSES > 1 and leads:
        dist.barrier()


# Ctrl-C, a cluster's time limit, and a closed terminal, which Windows has no signal for.
STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def ignore_ctrl_c(worker: int) -> None:
    """A terminal signals the loader processes too. They must live on until the step is saved."""
    for stop in STOP_SIGNALS:
        if stop != signal.SIGTERM:  # PyTorch ends its loaders with this one
            signal.signal(stop, signal.SIG_IGN)


def pace(threads: int) -> int:
    """Switch to so many threads, and count the small operations that they finish in a fiftieth of a second."""
    torch.set_num_threads(threads)
    x, done, end = torch.zeros(2**18), 0, time.perf_counter() + 0.02
    while time.perf_counter() < end:
        x.sigmoid_()
        done += 1
    return done


def fit_threads(most: int) -> None:
    """Threads wait for each other after every operation. If another program has taken the core of
    one, all stand idle, and half as many would be several times as fast."""
    now = torch.get_num_threads()
    fewer, more = max(now // 2, 1), min(2 * now, most)
    if fewer < now and all(pace(fewer) > 2 * pace(now) for _ in range(2)):  # once could be a hiccup
        now = fewer
    elif more > now and all(pace(more) > 1.2 * pace(now) for _ in range(3)):
        now = more
    torch.set_num_threads(now)


class Machine:
    """The device, its precision, and this process's share of the batches."""

    def __init__(self, run: cli.Run, batch_size: int) -> None:
        self.run = run
        self.shared: Any = None  # the model, wrapped to average the processes' gradients
        self.call: Any = None  # and that, compiled if asked for
        self.device = cli.pick_device(run.device)
        self.dtype = autocast_type(run.precision, self.device)
        # Small gradients round to 0 in float16. The scaler multiplies the loss, and divides them again.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.part_count = PROCESSES * run.grad_accum
        if batch_size % self.part_count:
            parts = f"processes x --grad_accum = {self.part_count}"
            raise InputError(f"--batch_size {batch_size} does not divide by {parts}")
        self.part_size = batch_size // self.part_count
        self.most_threads = torch.get_num_threads()
        self.threads_fitted_at = time.perf_counter()

    def __enter__(self) -> "Machine":
        if PROCESSES > 1:  # the wait must outlast the first process's download
            nccl = self.device.type == "cuda" and dist.is_nccl_available()
            dist.init_process_group("nccl" if nccl else "gloo", timeout=timedelta(days=1))
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32
            torch.backends.cudnn.benchmark = True
        torch.set_flush_denormal(True)  # attention near 0 would otherwise take a CPU's slow path
        return self

    def __exit__(self, *error: object) -> None:
        torch.set_flush_denormal(False)
        torch.set_num_threads(self.most_threads)
        if PROCESSES > 1:
            # The wrapper must go first. If it outlives the group, freeing it can wait for ever on gloo's threads.
            self.shared = self.call = None
            gc.collect()
            dist.destroy_process_group()

    def take(self, model: Model) -> None:
        """Move the model to the device, ready to train."""
        # Convolutions are fastest with a pixel's channels side by side in memory. But on Apple's
        # GPUs, BatchNorm's gradients are then wrong (pytorch/pytorch#175189).
        layout = torch.contiguous_format if self.device.type == "mps" else torch.channels_last
        model.to(self.device, memory_format=layout)
        model.train()
        self.model = model

    def load(self, batches: data.Batches, step: int, steps: int) -> Iterator[dict[str, Tensor]]:
        """This process's share of the batches from `step` on, on the device."""
        self.shared = DistributedDataParallel(self.model) if PROCESSES > 1 else self.model
        self.call = torch.compile(self.shared) if self.run.compile else self.shared
        workers = self.run.workers
        if workers is None:
            workers = 0 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)
        cuda = self.device.type == "cuda"  # elsewhere a copy that does not block can read freed memory
        loader = torch.utils.data.DataLoader(
            replace(batches, packed=True),
            batch_size=None,
            sampler=range(step * self.part_count + RANK, steps * self.part_count, PROCESSES),
            num_workers=workers,
            pin_memory=cuda,
            worker_init_fn=ignore_ctrl_c,
        )
        # The loader is started here and now, for it draws a random number when it starts.
        return ({name: data.unpack(name, x.to(self.device, non_blocking=cuda)) for name, x in batch.items()}
                for batch in iter(loader))  # fmt: skip

    def seed(self, step: int) -> None:
        torch.manual_seed((self.run.seed * 10**7 + step) * PROCESSES + RANK)

    def share_cores(self) -> None:
        """Every five seconds, fit the threads to the free cores, under --share_cores."""
        if self.device.type != "cpu" or not self.run.share_cores:
            return
        if time.perf_counter() > self.threads_fitted_at + 5:
            fit_threads(self.most_threads)
            self.threads_fitted_at = time.perf_counter()

    def mean(self, x: Tensor) -> Tensor:
        """The mean of all processes' x. Each must call this, so that all see the same and stop together."""
        if PROCESSES > 1:
            x = x.to(self.device) / PROCESSES
            dist.all_reduce(x)
        return x

    # The pieces of a step, for programs with a loop of their own. train.py has them written out.

    def parts(self, batches: Iterator[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """The parts of one batch. Processes share their gradients in the last one only."""
        for part in range(self.run.grad_accum):
            last = part + 1 == self.run.grad_accum
            with self.shared.no_sync() if PROCESSES > 1 and not last else nullcontext():
                yield next(batches)

    def forward(self, batch: dict[str, Tensor]) -> Output:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.call(batch)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss / self.run.grad_accum).backward()

    def unscale(self, optimizers: list[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)

    def update(self, optimizers: list[torch.optim.Optimizer]) -> None:
        overflow = False
        if self.scaler.is_enabled():  # then the step is skipped, and the scaler lowers its scale
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            overflow = not torch.nn.utils.get_total_norm(gradients).isfinite()
        for optimizer in [] if overflow else optimizers:
            optimizer.step()
        self.scaler.update()
        self.share_cores()
