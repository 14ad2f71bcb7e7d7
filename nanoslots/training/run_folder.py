"""A run's folder: only one run holds it, and no file of the user's in it is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nanoslots import cache, checkpoint
from nanoslots.cli import Settings
from nanoslots.errors import InputError

FILES = "config.json log.csv metrics.json curves.png masks.png masks.gif motion.png labels.png forming.gif".split()


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Hold a run's folder. The lock ends with the process, so a crash leaves the folder free."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".nanoslots.lock", timeout=0)
    try:
        with cache.writing(out):
            lock.acquire()
    except Timeout:
        raise FileExistsError(f"another run is writing to {out}; choose another --out") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (out / ".nanoslots.lock").unlink(missing_ok=True)
            if is_new:
                out.rmdir()  # if nothing was written


def check_free(out: Path, settings: Settings, is_resumed: bool, filmed: int) -> None:
    """A new run needs all of its names. A resumed one owns them, but for a film that it has never made."""
    if settings["overwrite"]:
        return
    names = FILES
    if is_resumed:
        names = ["forming.gif"] if settings["film"] and not filmed else []
    elif (out / "checkpoint.pt").exists():
        raise FileExistsError(f"{out} holds a run already; add --resume or --overwrite, or change --out")
    for name in names:
        if os.path.lexists(out / name):
            raise FileExistsError(f"{out} has a {name} of its own; change --out, or add --overwrite to replace it")


def files_of_run(out: Path) -> list[Path]:
    """What an earlier run wrote here. Without a checkpoint of ours, files of those names are the user's."""
    try:
        checkpoint.load(out)
    except (FileNotFoundError, InputError):
        return []
    return [*(out / name for name in FILES), *out.glob("tensorboard/events.out.tfevents.*")]
