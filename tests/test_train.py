import csv
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, fails, scores
from pytest import approx
from torch.testing import assert_close

import data
import evaluate
import motok
import train
from nanoslots import checkpoint, prepare, toy, visualize
from nanoslots.scoring import drawings

FEW = ["--train_samples", "6", "--val_samples", "1"]


def log(folder):
    with (folder / "log.csv").open() as file:
        return list(csv.DictReader(file))


def weights(folder):
    return checkpoint.load(folder)["weights"]


@pytest.fixture
def npy(tmp_path):
    for seed, split in enumerate(["train", "train", "val"]):
        (folder := tmp_path / "npy" / split / f"video-{seed}").mkdir(parents=True)
        for name, array in toy.make_clip(seed).items():
            np.save(folder / name, array[:4, :48].astype(float if array.dtype.kind == "f" else np.uint8))
    (tmp_path / "npy/train/.DS_Store").touch()
    return tmp_path / "npy"


@pytest.mark.curves
def test_a_run_writes_every_output_and_its_scores_repeat(run, tmp_path):
    out = run()
    names = "checkpoint.pt config.json log.csv metrics.json curves.png masks.png masks.gif motion.png labels.png"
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
def test_other_spaces_sources_and_models_on_npy(run, npy, flags):
    assert scores(run("--data", "npy", "--data_dir", npy, *flags.split()))["protocol"]["mask_size"] == "48x64"


def test_lesson_zero_blends_its_slots_paintings():
    lesson = train.MODELS["slot_attention"]
    model, video, painted = lesson.Model(lesson.preset("quick", "toy")), torch.rand(1, 1, 3, 32, 32), []
    model.decoder.register_forward_hook(lambda *x: painted.append(x[2]))
    out = model({"video": video})
    rgb, alpha = painted[0][:, :3], painted[0][:, 3:].exp()
    blend = (rgb * alpha).sum(0) / alpha.sum(0)
    assert_close(
        (out["loss"], out["masks"][0, 0]), ((blend - (2 * video - 1)).square().mean(), alpha[:, 0] / alpha.sum(0))
    )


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


@pytest.mark.parametrize("source", ["flow", "none"])
def test_labels_do_not_leak(run, npy, source):
    flags = "--data", "npy", "--data_dir", npy, "--motion", source, "--mask_exact"
    before = weights(run(*flags))
    for path in [*npy.rglob("segment.npy"), *npy.rglob("moving.npy")]:
        np.save(path, np.random.default_rng(0).integers(5, size=np.load(path).shape))
    assert_close(weights(run(*flags, name="scrambled")), before, rtol=0, atol=0)


def test_flow_follows_resizing_and_mirroring(tmp_path):
    np.save(tmp_path / "flow.npy", np.broadcast_to([1.0, 4.0], (2, 16, 16, 2)))
    clip = data.Clip({"video": tmp_path / "flow.npy", "flow": tmp_path / "flow.npy"}, range(2))
    flow = data.Batches([clip], ["flow"], (32, 8), 8, frames=3, flip=True)[0]["flow"]
    assert flow.shape == (8, 3, 2, 32, 8) and flow[:, 0, :, 0, 0].unique(dim=0).tolist() == [[2, -2], [2, 2]]


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_and_resume_ends_with_the_same_weights(run, tmp_path, monkeypatch, how):
    if not hasattr(signal, how):
        pytest.skip(f"this system has no {how}")
    if signal.getsignal(getattr(signal, how)) == signal.SIG_IGN and how != "SIGINT":
        pytest.skip(f"this process ignores {how}, as under nohup, and so would the run")
    flags = "--steps", 5, "--eval_every", 99, "--save_every", 99, "--height", 16, "--width", 16
    whole, steps, real = run(*flags, name="whole"), iter(range(99)), motok.segments

    def signalled(*arguments):
        if next(steps) == 2:
            signal.raise_signal(getattr(signal, how))
        return real(*arguments)

    monkeypatch.setattr(motok, "segments", signalled)
    with pytest.raises(SystemExit, match="saved at step 3"):
        run(*flags, name="cut")
    assert len(log(tmp_path / "cut")) == 3
    train.main(["--resume", "--out", str(tmp_path / "cut")])
    assert_close(weights(tmp_path / "cut"), weights(whole), rtol=0, atol=0)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    flags = [*TINY, *FEW, *"--model slot_attention --steps 30 --eval_every 99 --save_every 3".split()]
    train.main([*flags, "--out", str(tmp_path / "whole")])
    threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, ROOT / "train.py", *flags, "--out", tmp_path / "cut"], env=threads
    ) as process:
        while process.poll() is None and not ((tmp_path / "cut/log.csv").exists() and len(log(tmp_path / "cut")) > 4):
            time.sleep(0.01)
        process.kill()
    assert 0 < checkpoint.load(tmp_path / "cut")["step"] < 30
    train.main(["--resume", str(tmp_path / "cut")])
    assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [row["step"] for row in log(tmp_path / "cut")] == [row["step"] for row in log(tmp_path / "whole")]


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(run, tmp_path, monkeypatch):
    factors, real = iter([1, 1, float("nan")]), motok.Quantizer.contrast
    monkeypatch.setattr(motok.Quantizer, "contrast", lambda *x: real(*x) * next(factors))
    assert "not finite at step 3" in fails(run, "--steps", 5, "--eval_every", 9)
    assert checkpoint.load(tmp_path / "run")["step"] == 2 and all(
        x.isfinite().all() for x in weights(tmp_path / "run").values()
    )


def test_a_run_is_not_overwritten_or_changed_by_accident(run):
    out = run()
    before = (out / "checkpoint.pt").read_bytes()
    assert "--resume" in fails(run)
    assert "--slots 8" in fails(run, "--resume", "--slots", 3)
    assert (out / "checkpoint.pt").read_bytes() == before
    train.main(["--resume", str(out), "--steps", "3"])
    assert checkpoint.load(out)["step"] == 3
    (out / "checkpoint.pt").write_bytes(before[:1000])
    assert "damaged" in fails(run, "--resume")


def test_init_from_takes_the_widths_along_and_may_drop_the_ramp(run):
    second = run("--init_from", run("--channels", 8), "--ramp", 0, name="second")
    assert checkpoint.load(second)["settings"]["channels"] == 8 and "clips_seen" not in weights(second)


def test_init_from_another_frame_size(run):
    first = run()
    second = run("--init_from", first, "--height", 32, "--width", 96, "--slots", 10, "--lr", 1e-9, name="second")
    assert_close(weights(second)["conv_gru.gates.weight"], weights(first)["conv_gru.gates.weight"])
    assert weights(second)["decoder.queries.table"].shape[2:] == (8, 24)
    assert "does not fit" in fails(run, "--init_from", first, "--dim", 16, "--out", first.parent / "third")


@pytest.mark.parametrize(
    "flags", ["--steps 0", "--lr nan", "--slots -1", "--decoder mlp", "--model dinosaur --space vq", "--data x"]
)
def test_bad_flags_get_one_line(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main(flags.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--height 30", "multiples of 4"),
        ("--device gpu", "not available"),
        ("--grad_accum 3", "does not divide"),
        ("--resume", "no checkpoint"),
        ("--motion files", "--motion files needs it"),
        ("--data npy", "needs --data_dir"),
        ("--data npy --data_dir nowhere", "nowhere does not exist"),
        ("--data kitti", "cvlibs.net"),
    ],
)
def test_impossible_settings_get_one_line(run, flags, cause):
    assert cause in fails(run, *flags.split())


@pytest.mark.parametrize(
    "damage", [lambda p: p.write_bytes(p.read_bytes()[:500]), lambda p: np.save(p, np.zeros((4, 2, 48, 64)))]
)
def test_a_bad_array_is_named(run, npy, damage):
    damage(path := npy / "train/video-1/forward_flow.npy")
    assert str(path) in fails(run, "--data", "npy", "--data_dir", npy)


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


def test_each_panel_comes_from_the_part_that_it_names(monkeypatch):
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    monkeypatch.setattr(model, "draw", lambda slots, masks: torch.ones(1, 3, 64, 64))
    monkeypatch.setattr(visualize, "titled", dict)
    (clip,) = prepare.clips(prepare.Source(val_samples=1), "val", model)
    panels = visualize.panels(model, clip)[0]
    assert [title for title, picture in panels.items() if (picture == 255).all()] == ["what the slots draw"]
    assert "those tokens, decoded" in panels


def test_removal_leaves_out_the_slot_of_the_largest_object(tmp_path):
    ids = np.uint8([0, 0, 1, 2, 2, 2, 0, 0]).repeat(4).reshape(1, 8, 4)
    np.save(tmp_path / "ids.npy", ids)
    np.save(tmp_path / "rgb.npy", (np.uint8([0, 102, 255])[ids])[..., None].repeat(3, 3))
    masks = torch.from_numpy(ids == np.array([2, 0, 1])[:, None, None]).float()
    out = {"slots": torch.tensor([[0.8], [0.0], [0.4]]), "masks": masks, "coarse": masks}

    def draw(slots, masks):  # each slot paints its number on its mask, and a twentieth of it everywhere
        return torch.einsum("bkd,bkhw->bdhw", slots, masks + 0.05).expand(-1, 3, -1, -1)

    scorer = drawings.Drawings(SimpleNamespace(draws_frames=True, draw=draw))
    scorer.add(data.Clip({"video": tmp_path / "rgb.npy", "truth": tmp_path / "ids.npy"}), 0, out)
    error = (5 * 0.06**2 + 3 * 0.14**2) / 8 / np.var([0, 0, 0.4, 1, 1, 1, 0, 0])
    assert scorer.report()["drawing"] == approx({"error": error, "worst_frame": error, "removal": 21}, abs=1e-3)
