"""A command's dealings with its user: flags, paths, progress bars and warnings."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

Settings = dict[str, Any]  # every flag's value, by its name


class Parser(argparse.ArgumentParser):
    """argparse, with errors of one line."""

    def __init__(self, description: str | None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, allow_abbrev=False, formatter_class=layout)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def path(text: str | Path) -> Path:
    """A shell expands ~ only at the start of a word, and Python's callers not at all."""
    return Path(os.path.expanduser(text))


def fill(kind: Any, settings: Settings) -> Any:
    """A dataclass, from those of the settings that are its fields."""
    return kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings})


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """A progress bar that is wiped when it ends. Output that goes to a file gets none, but a notebook does."""
    is_hidden = False if "ipykernel" in sys.modules else None  # with None, tqdm looks for a terminal
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process's bar is enough
        is_hidden = True
    return tqdm(items, title, **{"leave": False, "disable": is_hidden} | options)


@lru_cache(maxsize=256)  # a file may be read several times, and its warning is given once
def warn(text: str) -> None:
    tqdm.write(f"warning: {text}", file=sys.stderr)
