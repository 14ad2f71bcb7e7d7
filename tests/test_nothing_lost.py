"""We replace or delete only under --overwrite, and only once the new result is whole."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, fails, picture
from test_own_files import SHIPPED, segment, write_video

import evaluate
import predict
import train
from additions import motok_plus
from nanoslots import cache, checkpoint, records, toy
from nanoslots.media import footage, results
from nanoslots.training import tables

RGB = toy.make_clip(0)["rgb"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("own", ["c_overlay.mp4", "c_slots.npz"])
def test_a_file_of_the_users_beside_our_overlay_is_kept(tmp_path, own):
    write_video(tmp_path / "c.mp4", RGB[:2])
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--save_slots")
    (tmp_path / "out" / own).write_text("mine")
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    assert (tmp_path / "out" / own).read_text() == "mine" and (tmp_path / "out/c_2").exists()


@pytest.mark.parametrize("second", ["tue/clip.mp4", "clip.jpg", "mon/clip.mp4"])
def test_a_later_input_of_the_same_name_replaces_nothing(tmp_path, second):
    for t, day in enumerate(["mon", "tue"]):
        (tmp_path / day).mkdir()
        write_video(tmp_path / day / "clip.mp4", RGB[t : t + 2])
    picture(tmp_path / "clip.jpg")
    segment(tmp_path / "mon/clip.mp4", "--out", out := tmp_path / "out", "--save_slots", "--cutouts")
    before = contents(out)
    segment(tmp_path / second, "--out", out)
    assert before.items() < contents(out).items() and len(list(out.glob("*_overlay.[gj]*"))) == 2


def test_overwrite_replaces_all_of_a_result_but_no_input_and_not_its_own(tmp_path):
    for seed, name in enumerate(["a/x.jpg", "b/x.jpg", "out/y.png"]):
        picture(tmp_path / name, seed=seed)
    segment(tmp_path / "a/x.jpg", "--out", out := tmp_path / "out", "--save_slots")
    before = contents(out)
    segment(tmp_path / "b/x.jpg", tmp_path / "a/x.jpg", out / "y.png", "--out", out, "--overwrite")
    after = contents(out)
    assert after[out / "x_2.png"] == before[out / "x.png"] != after[out / "x.png"]
    assert after[out / "y.png"] == before[out / "y.png"] and out / "x_slots.npz" not in after


def test_of_two_runs_that_find_a_name_free_only_one_gets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(results.Folder, "is_free", lambda *_: True)  # as if both had looked at the same instant
    (tmp_path / "x_overlay.jpg").write_text("theirs")
    out = results.Folder(tmp_path, [], overwrite=False)
    with out.drafts(results.OF_PHOTO) as drafts:
        drafts["masks"].write_text("ours")
        drafts["overlay"].write_text("ours")
        assert out.publish(drafts, "x") == "x_2"
    found = {path.name: text for path, text in contents(tmp_path).items()}
    assert found == {"x_overlay.jpg": b"theirs", "x_2.png": b"ours", "x_2_overlay.jpg": b"ours"}


def test_the_drafts_of_a_killed_run_go_and_those_of_a_living_one_stay(tmp_path):
    (dead := tmp_path / ".drafts-0/files").mkdir(parents=True)
    with results.Folder(tmp_path, [], False).drafts(results.OF_PHOTO) as drafts:
        drafts["masks"].touch()
        results.Folder(tmp_path, [], False)
        assert drafts["masks"].exists() and not dead.parent.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size to set")
@pytest.mark.parametrize("victim", ["c_overlay.mp4", "c_overlay.gif"])
def test_a_failed_write_is_named_and_the_old_result_stays(tmp_path, victim):
    write_video(tmp_path / "c.mp4", RGB)
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    before, limit = contents(tmp_path / "out"), (tmp_path / "out" / victim).stat().st_size - 200
    code = f"import predict, resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2); predict.main()"
    flags = [SHIPPED, tmp_path / "c.mp4", "--out", tmp_path / "out", "--device", "cpu", "--overwrite"]
    done = subprocess.run([sys.executable, "-B", "-c", code, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and f"cannot write {tmp_path / 'out/c'}" in done.stderr and done.stderr.count("\n") == 1
    assert contents(tmp_path / "out") == before


def test_sigterm_leaves_no_draft(tmp_path, monkeypatch):
    write_video(tmp_path / "c.mp4", RGB[:2])
    real = results.save_ids
    monkeypatch.setattr(results, "save_ids", lambda *x: real(*x) or signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(sys.platform == "win32", reason="Windows limits the whole path to 260 letters")
def test_a_long_name_and_a_wide_frame_lose_nothing(tmp_path):
    picture(long := tmp_path / f"{'x' * 245}.jpg")
    picture(tmp_path / "wide/0.png", 8, 9000)
    assert "y" * 300 in fails(segment, long, tmp_path / ("y" * 300), tmp_path / "wide", "--out", tmp_path / "out")
    assert (
        len(contents(tmp_path / "out")) == 5
        and next(footage.frames(tmp_path / "out/wide_overlay.mp4")).shape[1] == 4096
    )


@pytest.mark.parametrize("own", ["log.csv", "metrics.json", "masks.png"])
def test_a_run_keeps_the_users_own_files(tmp_path, run, own):
    (mine := tmp_path / "run/tensorboard/notes.txt").parent.mkdir(parents=True)
    for file in (mine, tmp_path / "run" / own):
        file.write_text("mine")
    assert f"has a {own} of its own" in fails(run) and set(contents(tmp_path / "run").values()) == {b"mine"}
    assert run("--overwrite") and mine.exists()


def test_reports_and_plots_replace_nothing_unless_told_to(tmp_path, run):
    out = run()
    for flag in "--json", "--show_labels":
        command = [str(out), flag, str(file := tmp_path / flag[2:])]
        evaluate.main(command)
        file.write_bytes(edited := file.read_bytes() + b" ")
        assert "--overwrite" in fails(evaluate.main, command) and file.read_bytes() == edited
        evaluate.main([*command, "--overwrite"])
        assert file.read_bytes() != edited
    for ending in ("png", "pdf", "svg"):
        (plot := tmp_path / f"plot.{ending}").write_text("mine")
        for _ in range(2):
            records.main([str(out), "--out", str(plot)])
        assert plot.read_text() == "mine" and len(list(tmp_path.glob(f"plot*.{ending}"))) == 3
    records.main([str(out), "--out", str(plot), "--overwrite"])
    assert plot.read_text() != "mine" and str(plot) in fails(checkpoint.main, [str(out), str(plot)])


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(FileExistsError), cache.atomic(tmp_path / "x", overwrite=False) as draft:
        draft.write_text("ours")
        (tmp_path / "x").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "x": b"mine"}


def test_a_folder_that_cannot_be_written_is_named_and_no_draft_is(tmp_path, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    picture(tmp_path / "x.png")
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert (
        fails(segment, tmp_path / "x.png", "--out", tmp_path)
        == f"error: cannot write {tmp_path / 'x'}: Permission denied"
    )


def test_a_stopped_run_says_how_to_go_on_and_when_it_was_scored(tmp_path, run, monkeypatch):
    steps, real = iter(range(1, 99)), motok_plus.motion_loss
    monkeypatch.setattr(
        motok_plus, "motion_loss", lambda *x: next(steps) == 3 and signal.raise_signal(signal.SIGINT) or real(*x)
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
    assert "not the frames" in fails(train.main, ["--resume", str(out), "--data_dir", str(tmp_path / "b")])
    train.fit(resume=out, steps=3, data_dir=(tmp_path / "a").rename(tmp_path / "moved"))


def test_the_home_folder_and_the_shipped_checkpoints_are_found_from_anywhere(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    few = dict(steps=1, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    train.fit(**few, out="~/tilde", data="shapes", init_from="checkpoints/shapes.pt")
    assert checkpoint.load(home / "tilde")["step"] == 1 and predict.find(RGB[0], "~/tilde", "cpu").ids.shape == (
        1,
        64,
        64,
    )
    assert not list(tmp_path.iterdir())
