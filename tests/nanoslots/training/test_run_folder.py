"""A run's folder: claiming it, stopping, and going on."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import motok
import train
from nanoslots import checkpoint, toy
from nanoslots.scoring import tables
from tests.helpers.commands import FEW, LESSON, TINY, contents, fails, log, scores, weights
from tests.helpers.models import vit_weights
from tests.helpers.own_module import BRIEF, CLIPS, MASKS, VAL, Palette, squares
from tests.helpers.pictures import picture, write_clips
from tests.helpers.project import ROOT


def test_overwrite_and_the_claim_on_a_folder(tmp_path):
    train.fit(**LESSON, steps=2, out=tmp_path)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "motion.png").touch()
    with pytest.raises(ValueError, match="needs --data_dir"):
        train.fit(**LESSON, data="npy", overwrite=True, out=tmp_path)
    assert checkpoint.load(tmp_path)["step"] == 2 and scores(tmp_path)
    with train.claim(tmp_path, must_be_free=False), pytest.raises(FileExistsError, match="another run"):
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
    with pytest.raises(ValueError, match="number of frames to train on"):
        train.fit(resume=out, steps=3)
    assert (out / "checkpoint.pt").read_bytes() == before


def test_a_damaged_config_is_not_taken_for_a_free_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(FileExistsError):
        train.fit(**LESSON, steps=1, out=tmp_path)


@pytest.mark.parametrize("own", ["log.csv", "metrics.json", "masks.png"])
def test_a_run_keeps_the_users_own_files(tmp_path, run, own):
    (mine := tmp_path / "run/tensorboard/notes.txt").parent.mkdir(parents=True)
    for file in (mine, tmp_path / "run" / own):
        file.write_text("mine")
    assert f"has a {own} of its own" in fails(run) and set(contents(tmp_path / "run").values()) == {b"mine"}
    assert run("--overwrite") and mine.exists()


def test_a_stopped_run_says_how_to_go_on_and_when_it_was_scored(tmp_path, run, monkeypatch):
    steps, real = iter(range(1, 99)), motok.segments
    monkeypatch.setattr(
        motok, "segments", lambda *x: next(steps) == 3 and signal.raise_signal(signal.SIGINT) or real(*x)
    )
    with pytest.raises(SystemExit) as stop:
        run("--model", "motok_plus", "--steps", 9, "--eval_every", 2, name="my run")
    assert shlex.split(stop.value.code.partition("with ")[2]) == ["--resume", str(tmp_path / "my run")]
    assert tables.last_scores(checkpoint.load(tmp_path / "my run"))["step"] == 2


def test_resume_refuses_other_data_of_the_same_length(tmp_path, run):
    for seed, name in enumerate("ab"):
        (tmp_path / name / "train/c").mkdir(parents=True)
        np.save(tmp_path / name / "train/c/rgb", toy.make_clip(seed)["rgb"][:2])
    out = run("--data", "npy", "--data_dir", tmp_path / "a", "--motion", "none")
    assert "change in the frames to train on" in fails(
        train.main, ["--resume", str(out), "--data_dir", str(tmp_path / "b")]
    )
    train.fit(resume=out, steps=3, data_dir=(tmp_path / "a").rename(tmp_path / "moved"))


FEW_FLAGS = ["--train_samples", "6", "--val_samples", "1"]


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
    flags = [*TINY, *FEW_FLAGS, *"--model slot_attention --steps 30 --eval_every 99 --save_every 3".split()]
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


def test_saved_moments_take_their_weights_layout():
    def after_two_steps(layout):
        torch.manual_seed(0)
        layer, x, saved = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5), None
        for now in torch.contiguous_format, layout:
            layer.zero_grad()
            adam = torch.optim.Adam(layer.to(memory_format=now).parameters(), 0.1, fused=True)
            if saved:
                train.restore_optimizer(adam, saved)
            layer(x).square().sum().backward()
            adam.step()
            saved = adam.state_dict()
        return layer.weight

    assert_close(after_two_steps(torch.channels_last), after_two_steps(torch.contiguous_format))


@pytest.mark.parametrize("names", [["forming.gif", "motion.png"], ["checkpoint.pt", "forming.gif", "motion.png"]])
def test_overwrite_spares_the_users_files_that_the_run_does_not_write(tmp_path, names):
    (tmp_path / "tensorboard").mkdir()
    for name in [*names, "tensorboard/events.out.tfevents.1"]:
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    train.fit(**LESSON, steps=1, overwrite=True, out=tmp_path)
    before.pop(tmp_path / "checkpoint.pt", None)
    assert before.items() <= contents(tmp_path).items() and checkpoint.load(tmp_path)["step"] == 1


@pytest.mark.parametrize(
    "change, what",
    [
        ({"motion": MASKS.flip(-1)}, "the motion masks"),
        ({"val": squares(4, seed=2)}, "the frames to score"),
        ({"val": (VAL[0], VAL[1].clamp(max=1))}, "the masks to score by"),
        ({"val": (VAL[0][:3], VAL[1][:3])}, "the frames to score"),
    ],
)
def test_resume_refuses_other_motion_masks_and_another_val(tmp_path, change, what):
    same = BRIEF | dict(data=CLIPS, motion=MASKS, val=VAL, out=tmp_path)
    train.fit(model=Palette(), **same)
    same |= dict(resume=True, steps=3)
    with pytest.raises(ValueError, match=f"a change in {what}"):
        train.fit(model=Palette(), **same | change)
    train.fit(model=Palette(), **same)
    assert checkpoint.load(tmp_path)["step"] == 3


def test_resume_refuses_to_go_on_without_its_val(tmp_path):
    train.fit(model=Palette(), data=CLIPS, val=VAL, out=tmp_path, **BRIEF)
    with pytest.raises(ValueError, match="a change in the frames to score"):
        train.fit(model=Palette(), data=CLIPS, out=tmp_path, resume=True, **BRIEF | dict(steps=3))


def test_resume_takes_the_folder_or_its_checkpoint_and_no_copy(tmp_path):
    train.fit(**LESSON, steps=1, out=tmp_path)
    train.fit(resume=tmp_path / "checkpoint.pt", out=tmp_path, steps=2)
    assert checkpoint.load(tmp_path)["step"] == 2
    with pytest.raises(ValueError, match="not a run's own whole checkpoint"):
        train.fit(resume=shutil.copy(tmp_path / "checkpoint.pt", tmp_path / "my_checkpoint.pt"))
    with pytest.raises(ValueError, match="leave out --out"):
        train.fit(resume=tmp_path, out=tmp_path / "other")


def test_resuming_refuses_motion_masks_from_another_flow(tmp_path, run):
    folders = write_clips("toy", "train", tmp_path / "clips", 2)
    out = run("--data", "npy", "--data_dir", tmp_path / "clips")
    for folder in folders:
        np.save(folder / "forward_flow", 0 * np.load(folder / "forward_flow.npy"))
    assert "motion masks" in fails(train.main, ["--resume", str(out), "--steps", "3"])
