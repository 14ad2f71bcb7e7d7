"""The hardware of a run: the device, its precision, and this process's share of the batches."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import data
from nanoslots import cli, errors, interface
from nanoslots.cli import Settings
from nanoslots.errors import InputError
from nanoslots.interface import Model

# torchrun starts one copy of train.py for each GPU, and tells each which it is.
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    """Older cards only emulate bfloat16, slowly. They get float16, and its loss scaling."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if precision == "float16" and device.type == "mps" and torch.__version__ < "2.8":
        raise InputError("--precision float16 on an Apple GPU needs torch 2.8 or later, for its loss scaling")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)


def ignore_ctrl_c(worker: int) -> None:
    """A terminal signals the loader processes too. They must live on until the step is saved."""
    for stop in errors.STOP_SIGNALS:
        if stop != signal.SIGTERM:  # PyTorch ends its loaders with this one
            signal.signal(stop, signal.SIG_IGN)


class Machine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.wrapped: Any = None
        self.threads = torch.get_num_threads()
        self.device = cli.pick_device(settings["device"])
        self.dtype = autocast_type(settings["precision"], self.device)
        # Small gradients round to 0 in float16. The scaler multiplies the loss, and divides them again.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.micro_batches = PROCESSES * settings["grad_accum"]
        self.micro_batch_size, rest = divmod(settings["batch_size"], self.micro_batches)
        if rest:
            parts = f"processes x --grad_accum = {self.micro_batches}"
            raise InputError(f"--batch_size {settings['batch_size']} does not divide by {parts}")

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
        torch.set_num_threads(self.threads)
        if PROCESSES > 1:
            # The wrapper must go first. If it outlives the group, freeing it can wait for ever on gloo's threads.
            self.wrapped = None
            gc.collect()
            dist.destroy_process_group()

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """One process on each machine downloads and converts. The others wait, then find it done."""
        leads = os.environ.get("LOCAL_RANK", "0") == "0"
        if PROCESSES > 1 and not leads:
            dist.barrier()
        yield
        if PROCESSES > 1 and leads:
            dist.barrier()

    def place(self, model: Model) -> None:
        """Move the model to the device, ready to train."""
        # Convolutions are fastest with a pixel's channels side by side in memory. But on Apple's
        # GPUs, BatchNorm's gradients are then wrong (pytorch/pytorch#175189).
        is_safe = self.device.type != "mps" and interface.options(model).channels_last
        layout = torch.channels_last if is_safe else torch.preserve_format
        model.to(self.device, memory_format=layout)  # type: ignore[call-overload]
        model.train()

        # A small step is thousands of tiny operations. After each, the threads wait for the one that shares its
        # core with another program. So one core is left free, which costs such a step little.
        c = model.config
        pixels = c.batch_size * c.height * c.width * (c.frames if model.temporal else 1)
        if pixels < 150_000 and not isinstance(model, interface.Pretrained) and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, self.threads - 1))

    def wrap(self, model: Model) -> None:
        """`wrapped` is the model inside DistributedDataParallel and torch.compile, if those are in use."""
        self.wrapped = model
        if PROCESSES > 1:  # a setting may leave some weights out of the loss
            self.wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        if self.settings["compile"]:
            self.wrapped = torch.compile(self.wrapped)

    def load(self, batches: data.Batches, step: int) -> Iterator[dict[str, Tensor]]:
        """This process's share of the batches from `step` on, on the device."""
        workers = self.settings["workers"]
        if workers is None:
            workers = 0 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)
        cuda = self.device.type == "cuda"  # elsewhere a copy that does not block can read freed memory
        loader = torch.utils.data.DataLoader(
            replace(batches, packed=True),
            batch_size=None,
            sampler=range(step * self.micro_batches + RANK, self.settings["steps"] * self.micro_batches, PROCESSES),
            num_workers=workers,
            pin_memory=cuda,
            worker_init_fn=ignore_ctrl_c,
        )
        # On macOS and Windows a new process runs the main script again, and a script that calls train.fit would
        # train in each. The loaders need nothing from it, so it is hidden while they start.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            started = iter(loader)  # here and now, for it draws a random number
        finally:
            sys.modules["__main__"] = main
        return ({n: data.unpack(n, x.to(self.device, non_blocking=cuda)) for n, x in b.items()} for b in started)

    def seed(self, step: int) -> None:
        torch.manual_seed((self.settings["seed"] * 10**7 + step) * PROCESSES + RANK)

    def mean(self, x: Tensor) -> Tensor:
        """The mean of all processes' x. Each must call this, so that all see the same and stop together."""
        if PROCESSES > 1:
            x = x.to(self.device) / PROCESSES
            dist.all_reduce(x)
        return x
