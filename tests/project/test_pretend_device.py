"""Every model keeps its tensors on one device, and a step waits for that device at most once."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers.project import IN_CLONE, ROOT


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="it rests on private parts of torch 2.13")
def test_every_model_on_a_pretend_accelerator(tmp_path, encoder, resnet50):
    command = [sys.executable, ROOT / "tests/helpers/on_pretend_device.py", tmp_path, encoder, resnet50]
    subprocess.run(command, env=os.environ | IN_CLONE, check=True)
