"""Work that is shared out among processes. PyTorch's DataLoader starts them, and they end when we do."""

import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from data import progress

MANY = 1000  # fewer jobs do not repay the seconds that a process takes to start


def started(loader: DataLoader) -> Iterator[Any]:
    """A new process runs the main script again, and a script that calls train.fit would train in each.
    Our workers need nothing from it, so it is hidden while they start."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return iter(loader)
    finally:
        sys.modules["__main__"] = main


def on_every_core(function: Callable[[Any], Any], jobs: Any, title: str, in_this_process: bool = False) -> list[Any]:
    """[function(job) for job in jobs], with progress."""
    results: Iterator[Any] = map(function, jobs)
    if len(jobs) >= MANY and not in_this_process:
        # A loader gives each item to its `collate_fn`. With a generator of its own, it leaves our noise as it is.
        options: Any = dict(collate_fn=function, generator=torch.Generator(), multiprocessing_context="spawn")
        results = started(DataLoader(jobs, None, num_workers=min(os.cpu_count() or 1, 32), **options))
    return list(progress(results, title, total=len(jobs)))
