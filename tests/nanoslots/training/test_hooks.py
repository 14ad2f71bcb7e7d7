"""What the package adds to a run: its film, its log, and what it says of its scores."""

import pytest
import torch
from PIL import Image

import train
from nanoslots import checkpoint
from tests.helpers.commands import fails, log
from tests.helpers.own_module import BRIEF, CLIPS, MASKS, VAL, Palette
from tests.helpers.pictures import write_clip


def test_a_film_changes_no_weight_goes_on_and_spares_a_users_file(run, tmp_path):
    plain, filmed = run(name="plain"), run("--film", name="filmed")
    torch.testing.assert_close(checkpoint.load(plain)["weights"], checkpoint.load(filmed)["weights"], rtol=0, atol=0)
    train.main(["--resume", str(filmed), "--steps", "3"])
    assert Image.open(filmed / "forming.gif").n_frames == 3
    (plain / "forming.gif").write_text("mine")
    assert "of its own" in fails(train.main, ["--resume", str(plain), "--steps", "3", "--film"])


def test_a_killed_run_repeats_no_picture(run):
    folder = run("--film")
    saved = (folder / "checkpoint.pt").read_bytes()
    train.main(["--resume", str(folder), "--steps", "4"])
    (folder / "checkpoint.pt").write_bytes(saved)  # as if it was killed before it saved again
    train.main(["--resume", str(folder), "--steps", "4"])
    assert Image.open(folder / "forming.gif").n_frames == 4 and not list(folder.glob(".*"))


@pytest.mark.curves
def test_loss_terms_that_come_and_go_are_logged_by_name(tmp_path):
    def terms(out):
        module.step += module.training
        losses = {"odd": 3.0} if module.step % 2 else {"even": 5.0}
        if module.step > 3:
            losses["late"] = 7.0
        return out | {"losses": losses}

    module = Palette(terms)
    module.step = 0
    train.fit(
        model=module, data=CLIPS, out=tmp_path, **BRIEF | dict(steps=102, save_every=50, eval_every=102)
    )  # a row for every two steps
    rows = [(row["loss_odd"], row["loss_even"], row["loss_late"]) for row in log(tmp_path)]
    assert rows[:2] == [("3", "", ""), ("", "5", "")] and set(rows[2:]) == {("3", "5", "7")}


@pytest.mark.parametrize("seen", [0, 1, 4])
def test_a_score_says_how_many_of_its_samples_were_trained_on(tmp_path, capsys, seen):
    val = torch.cat([CLIPS[:seen], VAL[0][seen:]]), torch.cat([MASKS[:seen], VAL[1][seen:]])
    split = train.fit(model=Palette(), data=CLIPS, val=val, out=tmp_path, **BRIEF)["protocol"]["split"]
    assert f"not held out: {seen} of the 4 clips" in split if seen else "held out" not in split
    assert split in capsys.readouterr().out and split == checkpoint.load(tmp_path)["split"]


def test_a_run_that_ends_at_the_blocks_level_says_so_and_names_common_fate(tmp_path, run, capsys):
    write_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", 0)
    run("--data", "folder", "--data_dir", tmp_path / "in", "--height", 16, "--width", 16)
    said = capsys.readouterr().out
    assert "hardly better than the block pattern" in said and "--model common_fate" in said
    train.fit(model=Palette(), data=CLIPS, val=VAL, out=tmp_path / "good", **BRIEF | dict(steps=10, warmup=0, lr=0.1))
    said = capsys.readouterr().out
    assert "hardly better" not in said and "common_fate" not in said
