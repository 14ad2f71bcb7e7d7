"""A run on several processes: one for each GPU under torchrun, and the workers that load its batches."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from types import ModuleType, TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import data
from nanoslots import errors
from nanoslots.cli import Settings
from nanoslots.interface import Model

# torchrun starts one copy of train.py for each GPU, and tells each which it is.
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))


def ignore_ctrl_c(worker: int) -> None:
    """A terminal signals the loader processes too. They must live on until the step is saved."""
    for stop in errors.STOP_SIGNALS:
        if stop != signal.SIGTERM:  # PyTorch ends its loaders with this one
            signal.signal(stop, signal.SIG_IGN)


class Machine:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.wrapped: Any = None
        self.leads = os.environ.get("LOCAL_RANK", "0") == "0"

    def __enter__(self) -> "Machine":
        if PROCESSES > 1:  # the wait must outlast the first process's download
            nccl = self.device.type == "cuda" and dist.is_nccl_available()
            dist.init_process_group("nccl" if nccl else "gloo", timeout=timedelta(days=1))
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if PROCESSES > 1:
            # The wrapper must go first. If it outlives the group, freeing it can wait for ever on gloo's threads.
            self.wrapped = None
            traceback.clear_frames(trace)  # after an error, `train` still holds it
            gc.collect()
            dist.destroy_process_group()

    def wait_for_the_data(self) -> None:
        """One process on each machine downloads and converts. The others wait here, then find it done."""
        if PROCESSES > 1 and not self.leads:
            dist.barrier()

    def data_is_ready(self) -> None:
        if PROCESSES > 1 and self.leads:
            dist.barrier()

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
        per_step = PROCESSES * self.settings["grad_accum"]
        loader = torch.utils.data.DataLoader(
            replace(batches, packed=True),
            batch_size=None,
            sampler=range(step * per_step + RANK, self.settings["steps"] * per_step, PROCESSES),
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

    def mean(self, x: Tensor) -> Tensor:
        """The mean of all processes' x. Each must call this, so that all see the same and stop together."""
        if PROCESSES > 1:
            x = x.to(self.device) / PROCESSES
            dist.all_reduce(x)
        return x
