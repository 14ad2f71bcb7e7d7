"""What students have: an accelerator, a system that spawns its processes, and other programs running."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, TINY
from torch.testing import assert_close

import train
from nanoslots import checkpoint
from nanoslots.training import flags, record

IN_CLONE = {"PYTHONPATH": str(ROOT)}


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="it rests on private parts of torch 2.13")
def test_every_model_on_a_pretend_accelerator(tmp_path, encoder, resnet50):
    command = [sys.executable, ROOT / "tests/on_pretend_device.py", tmp_path, encoder, resnet50]
    subprocess.run(command, env=os.environ | IN_CLONE, check=True)


def test_the_docs_example_runs_as_a_bare_script_under_spawn(tmp_path):
    code = re.search(r"```python\n(import train.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)[1]
    code = code.replace("steps=600", "steps=1, workers=1, train_samples=2, val_samples=1")
    (tmp_path / "mine.py").write_text(
        f"import multiprocessing\nmultiprocessing.set_start_method('spawn', True)\n{code}"
    )
    said = subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path, env=os.environ | IN_CLONE, text=True)
    assert said.count("motok on toy") == 1 and "FG-ARI" in said


@pytest.mark.parametrize("script", ["train", "evaluate", "predict"])
def test_threads_are_told_how_to_wait_before_torch_is_imported(script):
    watch = "lambda event, x: event == 'import' and x[0] == 'torch' and sys.exit(print(os.getenv('OMP_WAIT_POLICY')))"
    unset = {name: x for name, x in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", f"import os, sys; sys.addaudithook({watch}); import {script}"]
    assert subprocess.check_output(command, cwd=ROOT, env=unset, text=True).strip() == "PASSIVE"


@pytest.mark.parametrize("batch_size, told, threads", [(8, False, 2), (64, False, 3), (8, True, 3)])
def test_a_small_step_leaves_a_core_free_and_gives_it_back(batch_size, told, threads, monkeypatch):
    if not told:
        monkeypatch.delenv("OMP_NUM_THREADS")
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    ((settings, _),) = flags.read(
        train.make_parser, train.read_flags, train.MODELS, [f"--batch_size={batch_size}", "--device=cpu"]
    )
    with train.at_full_speed(train.make_model(settings), torch.device("cpu")):
        assert [3, *counts][-1] == threads
    assert counts[-1] == 3


def test_quick_is_the_default_on_a_gpu_too(monkeypatch):
    monkeypatch.setattr(train, "pick_device", lambda _: torch.device("cuda"))
    ((settings, _),) = flags.read(train.make_parser, train.read_flags, train.MODELS, ["--data", "movi_e"])
    assert (settings["preset"], settings["train_samples"]) == ("quick", 190)


def test_saved_moments_take_their_weights_layout():
    def after_two_steps(layout):
        torch.manual_seed(0)
        layer, x, saved = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5), None
        for now in torch.contiguous_format, layout:
            layer.zero_grad()
            adam = torch.optim.Adam(layer.to(memory_format=now).parameters(), 0.1, fused=True)
            if saved:
                record.restore(adam, saved)
            layer(x).square().sum().backward()
            adam.step()
            saved = adam.state_dict()
        return layer.weight

    assert_close(after_two_steps(torch.channels_last), after_two_steps(torch.contiguous_format))


@pytest.mark.parametrize("version", ["2.6.0", "2.7.1"])
def test_float16_on_an_older_apple_torch_gets_one_line(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(ValueError, match="torch 2.8"):
        train.autocast_type("float16", torch.device("mps"))


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux")
def test_unused_blocks_do_not_stop_several_processes(tmp_path, encoder):
    given = (
        "--model dinosaur_ablation --vit tuned --vit_block 1 --height 32 --width 32 --train_samples 2 --val_samples 1"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        command.append(f"--master_port={free.getsockname()[1]}")
    subprocess.run(
        [*command, ROOT / "train.py", *given.split(), *TINY, "--encoder", encoder, "--out", tmp_path], check=True
    )
    assert checkpoint.load(tmp_path)["step"] == 2
