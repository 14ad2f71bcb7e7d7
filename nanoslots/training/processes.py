"""A run on several processes: one for each GPU under torchrun, and the workers that load its batches."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import data
from nanoslots import cli, workers
from nanoslots.cli import Settings

# torchrun starts one copy of train.py for each GPU, and tells each which it is.
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
LEADS = os.environ.get("LOCAL_RANK", "0") == "0"  # on its machine


def ignore_ctrl_c(worker: int) -> None:
    """A terminal signals the loader processes too. They must live on until the step is saved."""
    for stop in cli.STOP_SIGNALS:
        if stop != signal.SIGTERM:  # PyTorch ends its loaders with this one
            signal.signal(stop, signal.SIG_IGN)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """With the other processes. One on each machine downloads and converts, and the rest wait for `data_is_ready`."""
    if PROCESSES == 1:
        yield
        return
    nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("nccl" if nccl else "gloo", timeout=timedelta(days=1))  # it must outlast a download
    try:
        if not LEADS:
            dist.barrier()
        yield
    finally:
        # The model's wrapper must go first. If it outlives the group, freeing it can wait for ever on gloo's threads.
        traceback.clear_frames(sys.exc_info()[2])  # after an error, `train` still holds it
        gc.collect()
        dist.destroy_process_group()


def data_is_ready() -> None:
    if PROCESSES > 1 and LEADS:
        dist.barrier()


def gathered(x: Any) -> list[Any]:
    """The x of every process. Each must call this, so that all see the same and stop together."""
    everyone = [x] * PROCESSES
    if PROCESSES > 1:
        dist.all_gather_object(everyone, x)
    return everyone


def wrapped(model: Any, compiles: bool) -> Any:
    """The model inside DistributedDataParallel and torch.compile, if those are in use."""
    if PROCESSES > 1:  # a setting may leave some weights out of the loss
        model = DistributedDataParallel(model, find_unused_parameters=True)
    return torch.compile(model) if compiles else model


def load(batches: data.Batches, step: int, settings: Settings, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """This process's share of the batches from `step` on, on the device."""
    is_own = not isinstance(batches.clips, list) or isinstance(batches.clips[0].files["video"], np.ndarray)
    count = settings["workers"]
    if count is None:  # each worker may need a copy of a user's own samples
        count = 0 if device.type == "cpu" or is_own else min(8, os.cpu_count() or 1)
    cuda = device.type == "cuda"  # elsewhere a copy that does not block can read freed memory
    per_step = PROCESSES * settings["grad_accum"]
    loader = torch.utils.data.DataLoader(
        replace(batches, packed=True),
        batch_size=None,
        sampler=range(step * per_step + RANK, settings["steps"] * per_step, PROCESSES),
        num_workers=count,
        pin_memory=cuda,
        worker_init_fn=ignore_ctrl_c,
    )
    # It starts here and now, for it draws a random number. A user's Dataset may need the main script.
    started = workers.started(loader) if isinstance(batches.clips, list) else iter(loader)
    return ({n: data.unpack(n, x.to(device, non_blocking=cuda)) for n, x in b.items()} for b in started)
