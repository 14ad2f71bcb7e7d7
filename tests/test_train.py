"""The loop, its optimisers and flags, and what a student meets on extending it."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import data
import evaluate
import motok
import train
from nanoslots import checkpoint, cli, prepare
from nanoslots.scoring import discovery
from nanoslots.training.hooks import Hooks
from tests.helpers.commands import FEW, LESSON, fails, log, scores, settings_of, weights


@pytest.mark.parametrize("optimizer, precision", [("adam", "float32"), ("muon", "float32"), ("adam", "float16")])
def test_the_rate_and_the_clipped_gradient_reach_the_optimiser(tmp_path, optimizer, precision):
    rates, norms = [], []

    def watch(optimizer, args, kwargs):
        (group,) = optimizer.param_groups
        rates.append(group["lr"])
        norms.append(sum(p.grad.square().sum().item() for p in group["params"]))

    flags = dict(steps=4, lr=0.004, warmup=2, schedule="exponential", half_life=1, clip=0.001, precision=precision)
    with register_optimizer_step_pre_hook(watch):
        train.fit(**LESSON, **flags, optimizer=optimizer, out=tmp_path)
    expected = [0.002, 0.002, 0.001, 0.0005]
    assert rates == approx(expected if optimizer == "adam" else [r * k for r in expected for k in (1, 10)])
    assert np.reshape(norms, (4, -1)).sum(1) ** 0.5 == approx(0.001, rel=1e-3)


@pytest.mark.parametrize("parts", [1, 2])
def test_the_loop_equals_a_plain_one(tmp_path, parts):
    flags = dict(steps=3, optimizer="adam", warmup=0, schedule="cosine", clip=1e9, grad_accum=parts, seed=3)
    train.fit(**LESSON, **flags, out=tmp_path)
    saved = checkpoint.load(tmp_path)
    torch.manual_seed(3)
    model = train.make_model(saved["settings"])
    clips = prepare.clips(cli.fill(prepare.Source, saved["settings"]), "train", model)
    batches = data.make_batches(model, clips, 2 // parts, saved["settings"], None)
    adam, losses = torch.optim.Adam(model.parameters()), []
    for step in range(3):
        torch.manual_seed(3 * 10**7 + step)
        loss = sum(model(batches[step * parts + part])["loss"] for part in range(parts)) / parts
        adam.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * step / 3)) / 2
        adam.step()
        losses.append(loss.item())
    assert [row["loss"] for row in saved["log"]] == approx(losses, rel=1e-4)
    name = "slot_attention.log_std"
    # Adam's steps ignore the gradient's scale, but its averages show it.
    states = [optimizer["state"].values() for optimizer in (saved["optimizers"][0], adam.state_dict())]
    ours, plain = (torch.cat([state["exp_avg"].flatten() for state in each]) for each in states)
    assert (ours - plain).norm() < 0.05 * plain.norm()
    assert_close(saved["weights"][name], model.state_dict()[name], atol=2e-4, rtol=0)


def test_each_process_has_noise_of_its_own(monkeypatch, tmp_path):
    draws, sizes, forward = [], set(), train.MODELS["slot_attention"].Model.forward

    def spied(model, batch):
        if model.training:
            draws.append(torch.rand(()).item())
            sizes.add(len(batch["video"]))
        return forward(model, batch)

    monkeypatch.setattr(train.MODELS["slot_attention"].Model, "forward", spied)
    monkeypatch.setattr(Hooks, "processes", 2)
    for rank in 0, 1:
        monkeypatch.setattr(Hooks, "rank", rank)
        train.fit(**LESSON, steps=2, out=tmp_path / str(rank))
    assert len(set(draws)) == 4 and sizes == {1}


def test_muon_takes_nesterov_steps_and_decays():
    weight = torch.nn.Parameter(torch.randn(8, 12))
    muon, expected, momentum = train.Muon([weight], {"lr": 0.1, "decay": 0.5}), weight.detach().clone(), 0
    for _ in range(2):
        weight.grad = torch.randn(8, 12)
        momentum = 0.9 * momentum + 0.1 * weight.grad
        expected = 0.95 * expected - 0.1 * train.orthogonal(0.9 * momentum + 0.1 * weight.grad)
        muon.step()
    assert_close(weight.detach(), expected, atol=1e-4, rtol=0)


def test_scoring_leaves_training_as_it_was(tmp_path):
    for every in (1, 99):
        train.fit(**FEW | dict(eval_every=every), steps=2, height=16, width=16, out=tmp_path / str(every))
    assert_close(*(checkpoint.load(tmp_path / name)["weights"] for name in ("1", "99")), rtol=0, atol=0)


def test_the_slow_parts_get_a_lower_rate_and_no_decay():
    model = motok.MoTok(motok.preset("quick", "toy"), lr=0.001, slow_lr=0.25, weight_decay=0.5)
    fast, slow = train.make_optimizers(model)[1].param_groups
    assert [(group["lr"], group["decay"]) for group in (fast, slow)] == [(0.01, 0.5), (0.0025, 0)]
    assert any(weight is model.slot_attention.gru.weight_hh for weight in slow["params"])
    assert any(weight is model.resnet[0][0].weight for weight in fast["params"])


def test_fit_returns_the_scores_and_raises(tmp_path):
    with ThreadPoolExecutor(1) as other_thread:
        found = other_thread.submit(train.fit, **LESSON, steps=1, flip=False, out=tmp_path / "a").result()
    assert found == scores(tmp_path / "a") and checkpoint.load(tmp_path / "a")["settings"]["flip"] is False
    for wrong in [{"steps": 0}, {"stpes": 1}, {"model": "x"}, {"height": 30}, {"data_dir": tmp_path}]:
        with pytest.raises(ValueError, match=f"--{next(iter(wrong))}"):
            train.fit(**wrong, device="cpu", out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_students_additions_work(student, tmp_path):
    student(
        ("from dataclasses", "from __future__ import annotations\nfrom dataclasses"),
        ("    clip: float", "    aux_weight: float = 1.0  # of my term\n    clip: float"),
        ("self.needs =", "self.frozen, self.unused = nn.Linear(2, 2), nn.Linear(9, 9)\n        self.needs ="),
        ('{"pixels": loss}', '{"pixels": loss, "aux": c.aux_weight + 0 * loss}'),
    )  # fmt: skip
    train.fit(**LESSON | {"model": "mine"}, steps=1, aux_weight=0, optimizer="muon", out=tmp_path / "run")
    saved = checkpoint.load(tmp_path / "run")
    assert saved["log"][0]["loss_aux"] == 0 and "frozen.weight" in saved["weights"]


def test_a_students_error_keeps_its_traceback_and_leaves_the_folder_free(student, run):
    student(("        B, T, _, H, W =", "        int('mine')\n        B, T, _, H, W ="))
    with pytest.raises(ValueError, match="mine"):
        run("--model", "mine")
    assert checkpoint.load(run("--model", "slot_attention"))["step"] == 2


def test_the_checkpoint_is_saved_before_scoring(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "report", lambda *_, **__: bytearray(2**60))
    with pytest.raises(MemoryError):
        train.fit(**LESSON | dict(eval_every=2), steps=9, save_every=9, out=tmp_path)
    assert checkpoint.load(tmp_path)["step"] == 2


@pytest.mark.curves
def test_a_run_writes_every_output_and_its_scores_repeat(run, tmp_path):
    out = run()
    names = "checkpoint.pt config.json log.csv metrics.json curves.png masks.png masks.gif motion.png labels.png"
    names += " copy_of_motok_from_step_0.py"
    assert {path.name for path in out.iterdir()} == set(names.split())
    assert {
        "loss_motion",
        "lr",
        "samples_per_second",
        "slots_in_use",
        "tokens_in_use",
        "fg_ari",
        "drawing_error",
    } <= set(log(out)[-1])
    assert torch.load(out / "checkpoint.pt", weights_only=True)["settings"] == json.loads(
        (out / "config.json").read_text()
    )
    evaluate.main([str(out), "--device", "cpu", "--json", str(tmp_path / "again.json")])
    assert json.loads((tmp_path / "again.json").read_text())["discovery"] == scores(out)
    assert float(log(out)[-1]["mbo"]) == scores(out)["mbo"] and "fg_ari" in scores(out)["block_pattern"]


@pytest.mark.parametrize(
    "flags", ["--space flow_depth --motion gt", "--space vq_flow --motion all", "--model slot_attention"]
)
def test_other_spaces_sources_and_models_on_npy(run, npy_clips, flags):
    assert scores(run("--data", "npy", "--data_dir", npy_clips, *flags.split()))["protocol"]["mask_size"] == "48x64"


def test_the_baseline_at_the_papers_size():
    model = train.MODELS["slot_attention"].Model(train.MODELS["slot_attention"].preset("paper", "coco"))
    out = model({"video": torch.rand(1, 1, 3, 128, 128)})
    out["loss"].backward()
    assert model.encoder(torch.rand(1, 3, 128, 128)).shape == (1, 512, 16, 16) and out["masks"].shape == (
        1,
        1,
        11,
        128,
        128,
    )
    assert all(p.grad.any() for p in model.parameters())


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(run, tmp_path, monkeypatch):
    factors, real = iter([1, 1, float("nan")]), motok.Quantizer.contrast
    monkeypatch.setattr(motok.Quantizer, "contrast", lambda *x: real(*x) * next(factors))
    assert "not finite at step 3" in fails(run, "--steps", 5, "--eval_every", 9)
    assert checkpoint.load(tmp_path / "run")["step"] == 2 and all(
        x.isfinite().all() for x in weights(tmp_path / "run").values()
    )


@pytest.mark.parametrize(
    "flags", ["--steps 0", "--lr nan", "--slots -1", "--decoder mlp", "--model dinosaur --space vq", "--data x"]
)
def test_bad_flags_get_one_line(flags):
    assert "see --help" in fails(train.main, flags.split())


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--height 30", "multiples of 4"),
        ("--device gpu", "not available"),
        ("--grad_accum 3", "does not divide"),
        ("--resume", "no checkpoint"),
        ("--motion files", "estimated.npy is missing"),
        ("--data npy", "needs --data_dir"),
        ("--data npy --data_dir nowhere", "nowhere does not exist"),
        ("--data kitti", "cvlibs.net"),
    ],
)
def test_impossible_settings_get_one_line(run, flags, cause):
    assert cause in fails(run, *flags.split())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("model", train.MODELS)
def test_half_precision_agrees_with_full(run, encoder, resnet50, model, precision):
    flags = ["--model", model, "--height", 32, "--width", 32, "--steps", 1, "--val_samples", 1]
    if model.startswith(("dinosaur", "common_fate")):
        flags += ["--encoder", resnet50 if model == "dinosaur_resnet" else encoder]
    if model == "motok_plus":
        flags += ["--no-centroids"]
    losses, dtypes = [], set()

    def watch(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad:
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        for name in ("float32", precision):
            assert getattr(torch, name) not in dtypes
            losses.append(float(log(run(*flags, "--precision", name, name=name))[0]["loss"]))
            assert getattr(torch, name) in dtypes
    assert losses[1] == approx(losses[0], rel=0.05)


def test_compile_agrees_with_eager(run, encoder, monkeypatch):
    """The graph is traced and run as it stands; to turn it into C++ would take a minute."""
    traced, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", partial(real, backend=lambda graph, _: traced.append(graph) or graph.forward))
    flags = "--model", "dinosaur", "--encoder", encoder, "--height", 32, "--width", 32, "--iterations", 1, "--sample", 0
    compiled, eager = (log(run(*flags, flag, name=flag)) for flag in ("--compile", "--no-compile"))
    assert traced and [float(row["loss"]) for row in compiled] == approx(
        [float(row["loss"]) for row in eager], rel=1e-3
    )


def test_schedules():
    config = SimpleNamespace(steps=1000, warmup=10, half_life=100, schedule="exponential")
    assert [train.lr_factor(step, config) for step in (0, 100, 200)] == [0.1, 0.5, 0.25]
    config.schedule = "linear"
    assert [train.lr_factor(step, config) for step in (500, 800)] == approx([1, 0.5])
    config.schedule = "cosine"
    assert train.lr_factor(500, config) == approx(0.5)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_agrees_with_the_svd(shape):
    gradient = torch.randn(shape)
    u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
    update = train.orthogonal(gradient) / max(1, shape[0] / shape[1]) ** 0.5
    assert_close(u.T @ update @ vh.T, torch.eye(8), atol=0.35, rtol=0)


@pytest.mark.parametrize("batch_size, told, threads", [(8, False, 2), (64, False, 3), (8, True, 3)])
def test_a_small_step_leaves_a_core_free_and_gives_it_back(batch_size, told, threads, monkeypatch):
    if not told:
        monkeypatch.delenv("OMP_NUM_THREADS")
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    settings = settings_of(f"--batch_size={batch_size}")
    with train.at_full_speed(train.make_model(settings), torch.device("cpu"), torch.float32):
        assert [3, *counts][-1] == threads
    assert [3, *counts][-1] == 3


@pytest.mark.parametrize("version", ["2.6.0", "2.7.1"])
def test_float16_on_an_older_apple_torch_gets_one_line(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(ValueError, match="torch 2.8"):
        train.autocast_type("float16", torch.device("mps"))


@pytest.mark.parametrize("model", train.MODELS)
def test_help_explains_every_flag(model, capsys):
    with pytest.raises(SystemExit):
        train.main(["--model", model, "--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) > 30 and all(len(entry.split("\n\n")[0].split()) > 3 for entry in entries[1:])


def test_a_term_that_is_nan_from_the_start_is_named(run, monkeypatch, tmp_path):
    monkeypatch.setattr(motok.Quantizer, "contrast", lambda _: torch.zeros(0).mean())
    message = fails(run)
    assert "term contrast" in message and "--lr" not in message and not (tmp_path / "run").exists()


def test_in_a_students_own_loop_the_optimisers_move_every_matrix():
    model = motok.MoTok(motok.preset("quick", "toy"), height=16, width=16)
    optimizers = train.make_optimizers(model)
    before = [weight.detach().clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    for optimizer in optimizers:
        optimizer.step()
    assert len(optimizers) == 2 and not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
@pytest.mark.parametrize("dtype, tf32", [(torch.float32, False), (torch.bfloat16, True)])
def test_tf32_follows_the_precision_and_is_restored(before, dtype, tf32, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(before)
    cudnn = torch.backends.cudnn
    model = SimpleNamespace(
        to=lambda *_, **__: None, state_dict=dict, config=motok.Config(), temporal=True
    )  # it needs no card
    with pytest.raises(KeyboardInterrupt), train.at_full_speed(model, torch.device("cuda"), dtype):
        during = torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark, cudnn.enabled
        raise KeyboardInterrupt
    assert during == (tf32, tf32, True, True)
    assert (torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark) == (before, True, False)
