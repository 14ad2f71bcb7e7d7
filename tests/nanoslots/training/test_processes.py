"""Training in several processes."""

import socket
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import train
from nanoslots import checkpoint
from tests.helpers.commands import TINY
from tests.helpers.project import ROOT

# Runs train.py, and keeps what each process saw and learned.
SPY = """
import sys, torch
sys.path.insert(0, {root!r})
import data, train
from nanoslots.training.processes import RANK
models, seen, build, sample = [], [], train.make_model, data.Batches.__getitem__
train.make_model = lambda *x: models.append(build(*x)) or models[-1]
data.Batches.__getitem__ = lambda self, i: seen.append(sample(self, i)) or seen[-1]
train.main()
torch.save(([p.data for p in models[0].parameters()], seen), f"rank{{RANK}}.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo on the loopback device is set up for Linux here")
def test_two_processes(movi_tree, server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "spy.py").write_text(SPY.format(root=str(ROOT)))

    def torchrun(*flags):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = str(free.getsockname()[1])
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc_per_node",
            "2",
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            port,
        ]
        done = subprocess.run(
            [sys.executable, *launch, "spy.py", *flags], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("look at") == 1
        return [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)]

    flags = [*TINY, "--data", "movi_e", "--data_url", server.url, "--cache_dir", str(tmp_path / "cache")]
    flags += "--height 32 --width 32 --schedule exponential --optimizer adam --lr 1e-4".split()
    (first, seen_first), (second, seen_second) = torchrun(*flags, "--out", "two")
    assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(seen_first[0]["video"], seen_second[0]["video"])
    assert len(server.requests) == len(set(server.requests)) == 4

    # Resumed, two processes must still equal one that takes the same batches in two parts.
    (first, _), (second, _) = torchrun("--resume", "two", "--steps", "4")
    assert_close(first, second, rtol=0, atol=0)
    train.main([*flags, "--steps", "4", "--grad_accum", "2", "--out", str(tmp_path / "one")])
    one, two = (checkpoint.load(tmp_path / name)["log"] for name in ("one", "two"))
    assert [row["loss"] for row in one] == pytest.approx([row["loss"] for row in two], rel=1e-3)
    assert_close(first, [p.data for p in checkpoint.load_model(tmp_path / "one")[0].parameters()], atol=5e-5, rtol=0)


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
