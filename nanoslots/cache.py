"""Files that are made once and kept: never half written, and never stale."""

import errno
import glob
import hashlib
import inspect
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

import numpy as np
from filelock import FileLock


class WriteError(OSError):
    """A write has failed, and the message names the file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in a failed write, and not its draft. NumPy and Pillow report a full disk as a short write."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or free_space(path.parent) < 2**20:
            raise WriteError(f"the disk is full: cannot write {path}") from None
        if error.errno == errno.EFBIG or re.search(r"\.(draft-|nanoslots)", str(error.filename)):
            raise WriteError(f"cannot write {path}: {error.strerror}") from None
        raise


def sweep(folder: Path, depth: int = 0) -> None:
    """Remove the drafts of runs that were killed, down to so many folders deep. Nobody holds their lock."""
    for level in range(depth + 1):
        # Path.glob would raise an error if another run finished its draft just then. glob.glob passes over it.
        for name in glob.glob("*/" * level + ".draft-" + "[0-9a-f]" * 32 + "/files", root_dir=folder):
            files = folder / name
            with suppress(OSError):
                FileLock(files.with_name("lock"), timeout=0).acquire().lock.release()
                shutil.rmtree(files.parent)


sweep_once = lru_cache(sweep)  # a folder may get many thousands of files


@contextmanager
def drafts(folder: Path) -> Iterator[Path]:
    """A hidden place in this folder, for files that are not yet whole."""
    hidden = folder / f".draft-{uuid4().hex}"
    hidden.mkdir(parents=True)
    sweep_once(folder)
    try:
        with FileLock(hidden / "lock"):
            (hidden / "files").mkdir()
            yield hidden / "files"
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Write a file or folder as a draft, and move it into place only once it is whole."""
    with writing(path), drafts(path.parent) as hidden:
        draft = hidden / path.name
        yield draft
        if not overwrite:
            path.touch(exist_ok=False)  # of two commands that try this at once, the system lets one succeed
        try:
            draft.replace(path)
        except OSError:
            if not (path.is_dir() and draft.is_dir()):  # else another run has made the same folder meanwhile
                raise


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


@lru_cache
def code_key(*functions: Callable) -> str:
    """A name for what these functions make. If a student edits one, the name changes."""
    return key(*map(inspect.getsource, functions))[:8]


def stacked(folder: Path, inputs: Iterable[object], frames: Iterable[np.ndarray]) -> Path:
    """The .npy file of these frames. Pass a generator: it runs only if the file is not there yet."""
    path = folder / f"{key(*inputs)}.npy"
    if not path.exists():
        write_frames(path, frames)
    return path


def write_frames(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Write a .npy file one frame at a time, as a clip may not fit in memory."""
    with atomic(path) as draft, draft.open("wb") as file:
        for count, frame in enumerate(frames, 1):
            # NumPy leaves room in the header for the first axis to grow.
            header = {"descr": frame.dtype.str, "fortran_order": False, "shape": (count, *frame.shape)}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(frame.tobytes())


def free_space(folder: Path) -> int:
    """Free bytes on the disk where this folder is, or will be."""
    return shutil.disk_usage(next(path for path in [folder, *folder.absolute().parents] if path.exists())).free


def reserve(folder: Path, size: float, what: str) -> None:
    """Say what is about to be written, and refuse if it cannot fit."""
    plan = f"{what}: about {size / 1e9:.2f} GB into {folder}, where {free_space(folder) / 1e9:.1f} GB are free"
    if size > free_space(folder):
        raise OSError(f"not enough disk space for {plan}; free some space, or use another disk")
    print(plan)
