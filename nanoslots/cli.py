"""Small helpers for the package's commands. The flags of train.py, evaluate.py and predict.py are made by train.py."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any, NoReturn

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
