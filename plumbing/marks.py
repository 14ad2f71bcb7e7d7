"""The one rule for a user's folders: we replace or delete only what bears our mark, once the new result is whole.

The mark is a comment in the file. A run's folder is marked by its checkpoint instead; see records.holds_a_run.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import cache

MARK = "made by nanoslots"


def is_ours(path: Path) -> bool:
    """A file with the mark, or a folder of nothing but such PNGs. Hidden files count, and a link is never ours."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            entries = list(path.iterdir())
            return bool(entries) and all(p.suffix == ".png" and p.is_file() and is_ours(p) for p in entries)
        if path.is_file() and not path.is_symlink():
            return MARK.encode() in ends(path)
    return False


def ends(path: Path) -> bytes:
    """Every format that we write has its comment near one end."""
    with path.open("rb") as file:
        head = file.read(2**16)
        file.seek(max(0, path.stat().st_size - 2**16))
        return head + file.read()


def is_free(path: Path) -> bool:
    return not os.path.lexists(path) or is_ours(path)


def free_name(path: Path) -> Path:
    """x.png, or else x_2.png and so on."""
    names = (path if n == 1 else path.with_stem(f"{path.stem}_{n}") for n in count(1))
    return next(filter(is_free, names))


def remove(path: Path) -> None:
    if is_ours(path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`cache.atomic`, for a place that may be the user's."""
    with cache.atomic(path) as draft:
        yield draft
        if not is_free(path):
            raise FileExistsError(f"{path} is in the way, and nanoslots did not write it")
        if path.is_dir():  # a file is replaced in one step, but a folder cannot be
            remove(path)
