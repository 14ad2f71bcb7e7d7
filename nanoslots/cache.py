"""Files that are made once and kept, and the one check that finds out whether they are stale.

Clips, motion masks and features all come from code that a student may edit. No list of that code could be
complete. So before a run uses a cached folder, it makes a few of its own samples again, and compares.
"""

import glob
import hashlib
import os
import random
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout

import data
from nanoslots import ROOT

Job = tuple[list[Any], Callable[[], Iterable[np.ndarray]]]  # a file's inputs, and a function that yields its frames
# After any edit to the project, many samples are made again. Otherwise a few do, for code that is replaced in memory.
FEW, MANY = 2, 20
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("*/*.py"), *Path(__file__).parent.glob("*/*.py")]
STAMP = f".checked_{zlib.crc32(b''.join(file.read_bytes() for file in sorted(SOURCES))):08x}"
OUR_LOCKS: dict[Path, Any] = {}  # for each cache that this process uses

# ---- Stale files -------------------------------------------------------------------------------


def checked(
    cache_dir: Path,
    kind: str,
    names: list[str],
    is_same: Callable[[int, Path], bool],
    source: Any = None,
    made_by: str = "",
    earlier: Path | None = None,
) -> list[Path]:
    """A path for each of these names. The files that exist there are up to date, and the caller makes the others.

    `is_same(n, path)` makes sample n again, and compares it with the file. If it differs, and the settings that
    are summed up in `made_by` do not explain that, the code was edited: the whole folder is removed.
    So is a folder that was made from another cached folder, its `source`, when that has gone.
    `earlier` is where earlier releases kept such files. They are moved here, and checked like any others.
    """
    may_remove, chosen = is_only_user(cache_dir), None
    if earlier and (found := [earlier / name for name in names if (earlier / name).exists()]):
        folder = new_folder(cache_dir / kind, made_by, source)
        for file in found:
            file.rename(folder / file.name)
        (folder / STAMP).unlink()
    folders = [note.parent for note in sorted(cache_dir.glob(f"{kind}/*/about.txt"))]
    contents = {folder: set(glob.glob("*", root_dir=folder)) for folder in folders}
    for folder in sorted(folders, key=lambda folder: -len(contents[folder].intersection(names))):  # the fullest first
        then_by, _, then_from = (folder / "about.txt").read_text("utf-8").partition("\n")
        shared = [n for n, name in enumerate(names) if name in contents[folder]]
        some = random.Random().sample(shared, min(len(shared), FEW if (folder / STAMP).exists() else MANY))
        if shared and all(is_same(n, folder / names[n]) for n in some):
            if len(some) >= min(MANY, len(contents[folder]) - 1):  # a run on two samples cannot vouch for all
                (folder / STAMP).touch()
            chosen = chosen or folder
            is_needed = folder == chosen or not contents[folder] <= contents[chosen]  # two runs may have begun at once
        else:
            has_lost_source = Path(then_from).is_relative_to(cache_dir) and not Path(then_from).exists()
            is_needed = not (has_lost_source or (shared and then_by == made_by))
        if may_remove and not is_needed:
            (folder / "about.txt").unlink()  # first, so that no run takes what is left
            shutil.rmtree(folder, ignore_errors=True)
    if not names:
        return []
    chosen = chosen or new_folder(cache_dir / kind, made_by, source)
    return [chosen / name for name in names]


def new_folder(parent: Path, made_by: str, source: Any) -> Path:
    folder = parent / uuid4().hex[:12]
    with data.atomic(folder / "about.txt") as draft:
        draft.write_text(f"{made_by}\n{source if isinstance(source, Path) else ''}", "utf-8")
    (folder / STAMP).touch()
    return folder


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


def checked_stacks(cache_dir: Path, kind: str, jobs: list[Job], earlier: Path | None = None) -> list[Path]:
    """`checked` for .npy files of frames. Of a file, the first 12 frames that are not empty are compared."""

    def is_same(n: int, path: Path) -> bool:
        pairs = zip_longest(jobs[n][1](), data.as_array(path))
        not_empty = (pair for pair in pairs if any(x is None or x.any() for x in pair))
        return all(np.array_equal(np.nan_to_num(now), np.nan_to_num(then)) for now, then in islice(not_empty, 12))

    names = [f"{key(*inputs)}.npy" for inputs, _ in jobs]
    return checked(cache_dir, kind, names, is_same, source=jobs and jobs[0][0][0], earlier=earlier)


def filled(path: Path, job: Job) -> Path:
    if not path.exists():
        data.save_frames(path, job[1]())
    return path


def stacked(folder: Path, inputs: list[Any], maps: Iterable[np.ndarray]) -> Path:
    """Store label maps as a .npy file, unchecked. Pass a generator: it runs only if the file is missing."""
    return filled(folder / f"{key(*inputs)}.npy", (inputs, lambda: maps))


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
