"""The project's own files, and the pretrained weights that some tests need."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import LocalEntryNotFoundError

ROOT = Path(__file__).parents[2]


def from_hub(repository, file="model.safetensors"):
    """A file of the hub. The test is skipped if there is no way to the hub, and fails on any other error."""
    try:
        return hf_hub_download(repository, file)
    except LocalEntryNotFoundError:
        pytest.skip(f"needs a network, to download {repository}")


def needs_dinov2():
    from_hub("facebook/dinov2-small")


def copy_project(to):
    for folder in ("checkpoints", "additions", "baselines", "nanoslots"):
        shutil.copytree(ROOT / folder, to / folder)
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(file, to)


SHAPES = ROOT / "checkpoints/shapes.pt"
IN_CLONE = {"PYTHONPATH": str(ROOT)}
SHIPPED = ROOT / "tests/format1/toy.pt"
