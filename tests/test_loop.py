"""The loop itself, what a student meets on extending the code, and a run's folder."""

import importlib
import json
import math
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from conftest import ROOT, fails, picture, scores, vit_weights
from pytest import approx
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import data
import motok
import train
from additions import dinosaur_plus, motok_plus
from nanoslots import cache, checkpoint, cli, interface, prepare, records
from nanoslots.scoring import discovery
from nanoslots.training import extras, record
from nanoslots.training.flags import read

FEW = dict(batch_size=2, device="cpu", train_samples=6, val_samples=1, eval_every=99)
LESSON = dict(model="slot_attention", height=16, width=16, frames=2, **FEW)


@pytest.fixture
def student(tmp_path, monkeypatch):
    """Copy lesson zero with these replacements, and register it as --model mine."""

    def make(*edits, file="slot_attention.py"):
        source = (ROOT / file).read_text("utf-8")
        for old, new in edits:
            assert old in source
            source = source.replace(old, new, 1)
        (tmp_path / "mine.py").write_text(source, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setitem(train.MODELS, "mine", importlib.import_module("mine"))

    return make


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
    model = train.make_model(saved["settings"])
    clips = prepare.clips(cli.fill(prepare.Source, saved["settings"]), "train", model)
    batches = train.make_batches(model, clips, 2 // parts, 3, None)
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
    monkeypatch.setattr(extras, "PROCESSES", 2)
    for rank in 0, 1:
        monkeypatch.setattr(extras, "RANK", rank)
        train.fit(**LESSON, steps=2, out=tmp_path / str(rank))
    assert len(set(draws)) == 4 and sizes == {1}


@pytest.mark.parametrize("flip, crop", [(True, False), (False, True)])
def test_flip_and_crop_reach_the_batches(encoder, flip, crop):
    config = replace(dinosaur_plus.preset("quick", "toy"), encoder=encoder, height=32, width=32, flip=flip, crop=crop)
    model = dinosaur_plus.Model(config)
    batches = train.make_batches(
        model, prepare.clips(prepare.Source(train_samples=2), "train", model), 2, 5, lambda *_: 0
    )
    assert (batches.flip, batches.crop, batches.seed) == (flip, crop, 5)


def test_training_skips_the_frames_that_inference_skips(encoder, tmp_path):
    train.fit(
        **FEW, model="common_fate", encoder=encoder, height=32, width=32, vit_every=4, paste=0, steps=1, out=tmp_path
    )
    assert checkpoint.load(tmp_path)["frames"] == 6 * len([0, 4, 8])


@pytest.mark.parametrize("slots", [2, 11])
def test_another_number_of_slots_keeps_the_learned_ones(slots):
    saved = checkpoint.load(ROOT / "tests/format1/toy.pt")["weights"]["first_slots"].float()
    model, _ = checkpoint.load_model(ROOT / "tests/format1/toy.pt", slots=slots)
    assert len(model.first_slots) == slots and torch.equal(model.first_slots[:8], saved[:slots])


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


def test_an_epoch_takes_every_clip_once_in_a_new_order(tmp_path):
    clips = []
    for i in range(7):  # a frame's value is 10 * clip + time
        np.save(
            tmp_path / f"{i}.npy", np.broadcast_to(np.uint8(10 * i + np.arange(4))[:, None, None, None], (4, 2, 2, 3))
        )
        clips.append(data.Clip({"video": tmp_path / f"{i}.npy"}, range(4)))
    batches = data.Batches(clips, ["video"], (2, 2), 7, frames=2)
    epochs = torch.stack([(batches[i]["video"][:, :, 0, 0, 0] * 255).round().int() for i in range(6)])
    assert all(sorted(epoch[:, 0] // 10) == list(range(7)) for epoch in epochs)
    assert not torch.equal(epochs[0] // 10, epochs[1] // 10)
    assert (epochs[..., 1] - epochs[..., 0] == 1).all() and (epochs[..., 0] % 10).unique().tolist() == [0, 1, 2]
    assert [clip.frames[0] for clip in data.as_photos([data.Clip({}, range(24))], 3)] == [4, 12, 20]


@pytest.mark.parametrize("length, gaps", [(9, {1, 2, 3}), (5, {1, 2}), (3, {1})])
def test_frames_lie_up_to_a_gap_apart_as_far_as_the_clip_allows(length, gaps, tmp_path):
    np.save(
        tmp_path / "x.npy", np.broadcast_to(np.arange(length, dtype=np.uint8)[:, None, None, None], (length, 2, 2, 3))
    )
    clips = [data.Clip({"video": tmp_path / "x.npy"}, range(length))]
    times = data.Batches(clips, ["video"], (2, 2), 99, frames=3, gap=3, packed=True)[0]["video"][:, :, 0, 0, 0].int()
    assert set(times.diff().ravel().tolist()) == gaps and not times.diff(n=2).any()
    assert (times.min(), times.max()) == (0, length - 1)


def test_the_slow_parts_get_a_lower_rate_and_no_decay():
    model = motok.MoTok(motok.preset("quick", "toy"), lr=0.001, slow_lr=0.25, weight_decay=0.5)
    fast, slow = train.make_optimizers(model)[1].param_groups
    assert [(group["peak"], group["decay"]) for group in (fast, slow)] == [(0.01, 0.5), (0.0025, 0)]
    assert any(weight is model.slot_attention.gru.weight_hh for weight in slow["params"])
    assert any(weight is model.resnet[0][0].weight for weight in fast["params"])


def test_batches_travel_as_bytes_and_mirror_together(tmp_path):
    ids = np.zeros((1, 4, 4, 1), np.int32)
    ids[..., 0, :], ids[:, 0, 1] = 156_000, 255
    np.save(tmp_path / "m.npy", ids)
    np.save(tmp_path / "v.npy", np.uint8(ids > 255).repeat(3, 3) * 255)
    clips = [data.Clip({"video": tmp_path / "v.npy", "motion": tmp_path / "m.npy"})]
    batch = data.Batches(clips, ["video", "motion"], (4, 4), 8, flip=True, packed=True)[0]
    assert {x.dtype for x in batch.values()} == {torch.uint8} and len(batch["motion"].unique(dim=0)) == 2
    assert torch.equal(data.unpack("video", batch["video"])[:, :, 0], batch["motion"].float())


def test_fit_returns_the_scores_and_raises(tmp_path):
    with ThreadPoolExecutor(1) as other_thread:
        found = other_thread.submit(train.fit, **LESSON, steps=1, flip=False, out=tmp_path / "a").result()
    assert found == scores(tmp_path / "a") and checkpoint.load(tmp_path / "a")["settings"]["flip"] is False
    for wrong in [{"steps": 0}, {"stpes": 1}, {"model": "x"}, {"height": 30}, {"data_dir": tmp_path}]:
        with pytest.raises(ValueError, match=f"--{next(iter(wrong))}"):
            train.fit(**wrong, out=tmp_path / "b")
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


@pytest.mark.parametrize("file", ["motok.py", "dinosaur.py"])
def test_a_new_decoder_name_builds_nothing_in_silence(student, run, encoder, file):
    student(("decoder: Literal[", 'decoder: Literal["new", '), file=file)
    assert "--decoder new" in fails(
        run, "--model", "mine", "--decoder", "new", *["--encoder", encoder] * ("dino" in file)
    )


def test_a_data_set_is_one_function_and_one_line(monkeypatch, tmp_path):
    picture(tmp_path / "a.png")
    entry = prepare.DataSet(lambda source, wanted: [data.Clip({"video": source.root / "a.png"})])
    monkeypatch.setitem(prepare.DATASETS, "mine", entry)
    assert "no score" in train.fit(**LESSON, steps=1, data="mine", data_dir=tmp_path, out=tmp_path / "run")["note"]


def test_overwrite_and_the_claim_on_a_folder(tmp_path):
    train.fit(**LESSON, steps=2, out=tmp_path)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "motion.png").touch()
    with pytest.raises(ValueError, match="needs --data_dir"):
        train.fit(**LESSON, data="npy", overwrite=True, out=tmp_path)
    assert checkpoint.load(tmp_path)["step"] == 2 and scores(tmp_path)
    with record.claim(tmp_path), pytest.raises(FileExistsError, match="another run"):
        train.fit(**LESSON, steps=1, overwrite=True, out=tmp_path)
    train.fit(**LESSON, steps=1, overwrite=True, out=tmp_path)
    assert checkpoint.load(tmp_path)["step"] == 1 and (tmp_path / "notes.txt").exists()
    assert not (tmp_path / "motion.png").exists()
    train.fit(resume=tmp_path, steps=2)
    assert (tmp_path / "notes.txt").exists() and len(checkpoint.load(tmp_path)["log"]) == 2


def test_a_resumed_run_must_be_the_same_run(tmp_path, encoder):
    for i in range(3):
        picture(tmp_path / f"in/{i}.png", seed=i)
    flags = dict(model="dinosaur", encoder=encoder, height=32, width=32, data="folder", data_dir=tmp_path / "in")
    train.fit(**FEW, **flags, steps=2, out=(out := tmp_path / "run"))
    before = (out / "checkpoint.pt").read_bytes()
    save_file(vit_weights(), other := tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="at step 2 already"):
        train.fit(resume=out, steps=1)
    with pytest.raises(ValueError, match="other weights"):
        train.fit(resume=out, steps=3, encoder=other)
    with pytest.raises(ValueError, match="other weights"):
        checkpoint.load_model(out, encoder=str(other))
    checkpoint.load_model(out, encoder=str(shutil.copy(encoder, other)))
    (tmp_path / "in/1.png").unlink()
    with pytest.raises(ValueError, match="had 3 frames to train on and now has 2"):
        train.fit(resume=out, steps=3)
    assert (out / "checkpoint.pt").read_bytes() == before


def test_the_checkpoint_is_saved_before_scoring(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "report", lambda *_, **__: bytearray(2**60))
    with pytest.raises(MemoryError):
        train.fit(**LESSON | dict(eval_every=2), steps=9, save_every=9, out=tmp_path)
    assert checkpoint.load(tmp_path)["step"] == 2


def test_a_checkpoint_from_before_a_setting_keeps_its_behaviour():
    model, settings = checkpoint.load_model(ROOT / "tests/format1/toy.pt")
    assert "background" not in settings and interface.options(model) == interface.Options(
        motion="flow", draws_frames=True
    )
    assert checkpoint.load_model(ROOT / "tests/format1/toy.pt", refine=64)[0].config.refine == 64


def test_compare_and_tensorboard(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = [train.fit(**LESSON, steps=2, lr=lr, tensorboard=True, out=tmp_path / f"_${lr}^$") for lr in (0.1, 0.2)]
    assert "\r" not in "".join(capsys.readouterr())  # output that goes to a file has no progress bars
    records.main([*map(str, sorted(tmp_path.iterdir())), "--out", str(tmp_path / "plot.png")])
    head, first, second = (line.split() for line in capsys.readouterr().out.splitlines())
    assert head[:4] == ["lr", "seeds", "fg_ari", "mbo"] and (tmp_path / "plot.png").exists()
    for row, lr, x in zip([first, second], ["0.1", "0.2"], found, strict=True):
        assert row[:3] == [lr, "1", f"{x['fg_ari']:.2f}"] and row[-2:] == ["validation", str(tmp_path / f"_${lr}^$")]
    events = EventAccumulator(str(tmp_path / "_$0.1^$/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("mbo")] == approx([found[0]["mbo"]])


def test_paper_says_what_it_costs_before_it_downloads(server, tmp_path, capsys):
    with pytest.raises(ConnectionError):
        train.fit(data="movi_e", preset="paper", device="cpu", data_url=server.url, out=tmp_path / "run")
    said = capsys.readouterr().out
    assert all(fact in said for fact in ["76,000 steps", "80 GB to download", "150 GB of disk", "--preset gpu"])


@pytest.mark.parametrize("model", train.MODELS)
def test_every_preset_of_every_data_set_passes_its_own_flags(model):
    for name in prepare.DATASETS:
        steps = []
        for preset in ("quick", "gpu"):
            config = train.MODELS[model].preset(preset, name)
            argv = train.as_flags(asdict(config) | dict(model=model, data=name, preset=preset))
            ((settings, _),) = read(train.make_parser, train.read_flags, train.MODELS, argv)
            steps.append(settings["steps"])
        assert steps[1] > 5 * steps[0]
    assert sum(prepare.DATASETS["movi_e"].gpu) * (8e6 + 7.9e6 + 6 * 2 * 0.2e6) < 30e9  # shards, arrays, features


def facts(config, names):
    return [getattr(config, name) for name in names.split()]


def test_paper_presets_are_their_papers_tables():
    names = "lr warmup schedule half_life optimizer motion_weight contrast_weight decoder space dim memory token_dim"
    for name, steps in {"movi_e": 76_000, "tri_pd": 58_000, "kitti": 19_000}.items():  # MoTok, Appendix D
        c = motok_plus.preset("paper", name)
        assert facts(c, names) == [5e-4, 3000, "exponential", 50_000, "adam", 1, 0.05, "perceiver", "vq", 64, 128, 64]
        assert c.steps == steps and c.motion in ("flow", "files")
        assert not any(facts(c, "background context refine forget cluster_weight weight_decay"))

    names = "encoder slots dim decoder steps crop flip"
    table_14 = {
        "movi_c": ["dino_vitb8", 11, 128, "mlp", 500_000, False, False],
        "movi_e": ["dino_vitb8", 24, 128, "mlp", 500_000, False, False],
        "voc": ["dino_vitb16", 6, 256, "transformer", 250_000, True, True],
        "coco": ["dino_vitb16", 7, 256, "transformer", 500_000, False, True],
    }
    for name, row in table_14.items():
        c = dinosaur_plus.preset("paper", name)
        assert facts(c, names) == row and facts(c, "masks refine final_norm") == ["decoder", 0, False]
        shared = facts(c, "lr warmup schedule half_life optimizer batch_size clip iterations layers height")
        assert shared == [4e-4, 10_000, "exponential", 100_000, "adam", 64, 1, 3, 4, 224]
    assert dinosaur_plus.preset("paper", "movi_e").hidden == 1024
    assert [dinosaur_plus.preset("paper", name).heads for name in ("voc", "coco")] == [4, 8]

    c = train.MODELS["slot_attention"].preset("paper", "coco")  # DINOSAUR, Table 15
    row = facts(c, "lr warmup schedule steps batch_size clip dim iterations height optimizer")
    assert row == [2e-4, 2500, "cosine", 500_000, 64, 1, 256, 3, 128, "adam"]


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(OSError, match="the disk is full: cannot write .*x.npy"), cache.atomic(tmp_path / "x.npy"):
        raise OSError(28, os.strerror(28))


def test_a_damaged_config_is_not_taken_for_a_free_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(FileExistsError):
        train.fit(**LESSON, steps=1, out=tmp_path)
