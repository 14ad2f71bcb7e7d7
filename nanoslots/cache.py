"""Files that are made once and kept, and the one check that finds out whether they are stale.

Clips, motion masks and features all come from code that a student may edit. No list of that code could be
complete. So before a run uses a cached folder, it makes a few of its own samples again, and compares.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout

import data

Job = tuple[list[Any], Callable[[], Iterable[np.ndarray]]]  # a file's inputs, and a function that yields its frames
CHECK_SECONDS = 0.5  # at least two samples are made again, and then more until this time is over
OUR_LOCKS: dict[Path, Any] = {}  # for each cache that this process uses

# ---- Stale files -------------------------------------------------------------------------------


def checked(
    cache_dir: Path,
    kind: str,
    names: list[str],
    is_same: Callable[[int, Path], bool],
    source: Any = None,
    made_by: str = "",
) -> list[Path]:
    """A path for each of these names. The files that exist there are up to date, and the caller makes the others.

    `is_same(n, path)` makes sample n again, and compares it with the file. If it differs, and the settings that
    are summed up in `made_by` do not explain that, the code was edited: the whole folder is removed.
    So is a folder that was made from another cached folder, its `source`, when that has gone.
    """
    may_remove, chosen = is_only_user(cache_dir), None
    for note in sorted(cache_dir.glob(f"{kind}/*/about.txt"), key=lambda note: note.parent.name):
        folder, (then_by, then_from) = note.parent, note.read_text("utf-8").split("\n", 1)
        there = set(os.listdir(folder))
        shared = [n for n, name in enumerate(names) if name in there]
        is_outdated = Path(then_from).is_relative_to(cache_dir) and not Path(then_from).exists()
        if shared and not chosen and all(is_same(n, folder / names[n]) for n in a_few(shared)):
            chosen = folder
        elif may_remove and (is_outdated or (shared and then_by == made_by)):
            note.unlink()  # first, so that no run takes what is left
            shutil.rmtree(folder, ignore_errors=True)
    if names and not chosen:
        chosen = cache_dir / kind / f"{time.time_ns()}_{uuid4().hex[:4]}"
        with data.atomic(chosen / "about.txt") as draft:
            draft.write_text(f"{made_by}\n{source if isinstance(source, Path) else ''}", "utf-8")
    return [Path(chosen or "", name) for name in names]


def a_few(numbers: list[int]) -> Iterator[int]:
    end = time.monotonic() + CHECK_SECONDS
    for count, n in enumerate(np.random.default_rng(0).permutation(numbers)):
        if count >= 2 and time.monotonic() > end:
            return
        yield n


def is_only_user(cache_dir: Path) -> bool:
    """Another process may still train on a folder that is stale for us. So each holds a lock while it lives."""
    if cache_dir not in OUR_LOCKS:
        (cache_dir / ".users").mkdir(parents=True, exist_ok=True)
        OUR_LOCKS[cache_dir] = FileLock(cache_dir / ".users" / uuid4().hex, thread_local=False).acquire().lock
    others = [file for file in cache_dir.glob(".users/*") if file.name != Path(OUR_LOCKS[cache_dir].lock_file).name]
    gone = [file for file in others if not is_held(file)]
    for file in gone:
        file.unlink(missing_ok=True)
    return gone == others


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


def checked_stacks(cache_dir: Path, kind: str, jobs: list[Job]) -> list[Path]:
    """`checked` for .npy files of frames. The first 12 frames of a file are compared."""

    def is_same(n: int, path: Path) -> bool:
        return all(map(np.array_equal, islice(jobs[n][1](), 12), data.as_array(path)))

    names = [f"{key(*inputs)}.npy" for inputs, _ in jobs]
    return checked(cache_dir, kind, names, is_same, source=jobs and jobs[0][0][0])


def filled(path: Path, job: Job) -> Path:
    if not path.exists():
        data.save_frames(path, job[1]())
    return path


# ---- Names, drafts and disk space --------------------------------------------------------------


def key(*inputs: object) -> str:
    """A name for what is made from these files, arrays and settings. If any changes, so does the name."""
    facts = []
    for x in inputs:
        if isinstance(x, Path):
            stat = x.stat()
            x = os.path.abspath(x), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        elif isinstance(x, np.ndarray):
            x = x.shape, x.dtype.str, hashlib.sha256(x.tobytes()).hexdigest()
        facts.append(x)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@contextmanager
def new_file(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """`data.atomic`, for a file that must not replace another."""
    with data.atomic(path) as draft:
        yield draft
        if not overwrite:
            path.touch(exist_ok=False)  # of two commands that try this at once, the system lets one succeed


def free_space(folder: Path) -> int:
    """Free bytes on the disk where this folder is, or will be."""
    return shutil.disk_usage(next(path for path in [folder, *folder.absolute().parents] if path.exists())).free


def reserve(folder: Path, size: float, what: str) -> None:
    """Say what is about to be written, and refuse if it cannot fit."""
    plan = f"{what}: about {size / 1e9:.2f} GB into {folder}, where {free_space(folder) / 1e9:.1f} GB are free"
    if size > free_space(folder):
        raise OSError(f"not enough disk space for {plan}; free some space, or use another disk")
    print(plan)
