"""--seeds and its tables, --partial, and --film."""

import csv
import io
import shutil

import numpy as np
import pytest
import torch
from conftest import fails, scores
from PIL import Image

import train
from nanoslots import checkpoint, records
from nanoslots.training import tables

LESSON = dict(model="slot_attention", steps=2, batch_size=2, train_samples=2, val_samples=1, device="cpu")


def test_seeds_train_apart_go_on_and_are_averaged(tmp_path, capsys):
    found = train.fit(**LESSON, seeds=[0, 3], out=tmp_path / "a")
    assert found["seed3"] == train.fit(**LESSON, seed=3, out=tmp_path / "b", lr=1e-3) != found["seed0"]
    assert "would count twice" in fails(records.main, [str(tmp_path / "a"), str(tmp_path / "b")])
    train.fit(**LESSON, lr=0.01, out=tmp_path / "c")
    capsys.readouterr()
    records.main([str(tmp_path / "a"), str(tmp_path / "c"), "--format", "csv", "--out", str(tmp_path / "p.png")])
    both, one = csv.DictReader(io.StringIO(capsys.readouterr().out))
    values = [x["mbo"] for x in found.values()]
    assert (both["lr"], both["seeds"], one["lr"], one["seeds"], one["mbo_std"]) == ("0.001", "2", "0.01", "1", "")
    assert [float(both["mbo_mean"]), float(both["mbo_std"])] == pytest.approx(
        [np.mean(values), np.std(values, ddof=1)], abs=0.006
    )
    assert (tmp_path / "p.png").exists()

    shutil.rmtree(tmp_path / "a/seed3")
    assert "has not begun" in fails(train.main, ["--resume", str(tmp_path / "a"), "--seeds", "0", "3"])
    train.fit(**LESSON, seeds=[0, 3], out=tmp_path / "a", resume=True)
    assert scores(tmp_path / "a/seed3") == found["seed3"]
    assert "each seed once" in fails(train.main, ["--seeds", "1", "1"])


def saved(seed, mbo, step=9, **settings):
    return {"settings": {"model": "m", "seed": seed, **settings}, "log": [{"step": step, "mbo": mbo}], "split": "test"}


def test_tables_keep_text_as_text_and_unfinished_runs_apart():
    runs = [saved(0, 1.0, data_dir="=a_b|5%"), saved(1, 3.0, data_dir="=a_b|5%"), saved(0, 7.0, data_dir="c")]
    runs = dict(zip("xyz", runs, strict=True))
    assert tables.table(runs, "csv").splitlines()[1:] == ['\'=a_b|5%,2,2.00,1.41,test,"x, y"', "c,1,7.00,,test,z"]
    assert " ".join(tables.table(runs, "markdown").splitlines()[2].split()).startswith(
        r"| =a_b\|5% | 2 | 2.00 &plusmn; 1.41 |"
    )
    assert r"=a\_b\textbar{}5\% & 2 & 2.00 $\pm$ 1.41 & test & x, y \\" in " ".join(tables.table(runs, "latex").split())
    lines = tables.table({"x": saved(0, 1.0), "y": saved(1, 3.0, step=4)}).splitlines()
    assert [line.split()[:3] for line in lines] == [["step", "seeds", "mbo"], ["9", "1", "1.00"], ["4", "1", "3.00"]]


def test_latex_prints_each_sign_as_typed():
    typed = r"\textless{}a\textgreater{}\{\}\textbackslash{}\textasciitilde{}\textasciicircum{}-{}-{}-{[}"
    assert tables.quoted("<a>{}\\~^---[", "latex") == typed


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_with_a_setting_that_the_others_lack_is_a_row_of_its_own(seed):
    runs = {"old": saved(0, 1.0), "new": saved(seed, 3.0, aux_weight=0.1), "other": saved(0, 5.0, model="n", own=1)}
    rows = list(csv.DictReader(io.StringIO(tables.table(runs, "csv"))))
    assert [(row["aux_weight"], row["seeds"], row["runs"]) for row in rows[:2]] == [
        ("", "1", "old"),
        ("0.1", "1", "new"),
    ]
    assert "own" not in rows[0]


def test_partial_takes_what_fits_and_lists_the_rest(tmp_path, capsys):
    train.fit(**LESSON, seed=5, out=tmp_path / "a")
    deeper = LESSON | dict(doublings=3, init_from=tmp_path / "a", lr=1e-9, out=tmp_path / "b")
    with pytest.raises(ValueError, match="--partial"):
        train.fit(**deeper)
    train.fit(**deeper, partial=True)
    said = capsys.readouterr().out
    assert "decoder.7.weight: new" in said and "decoder.5.weight: of another shape" in said and "encoder." not in said
    a, b = (checkpoint.load(tmp_path / name)["weights"] for name in "ab")
    torch.testing.assert_close(a["slot_attention.gru.weight_hh"], b["slot_attention.gru.weight_hh"])
    train.fit(resume=tmp_path / "b", steps=3)


def test_a_film_changes_no_weight_goes_on_and_spares_a_users_file(run, tmp_path):
    plain, filmed = run(name="plain"), run("--film", name="filmed")
    torch.testing.assert_close(checkpoint.load(plain)["weights"], checkpoint.load(filmed)["weights"], rtol=0, atol=0)
    train.main(["--resume", str(filmed), "--steps", "3"])
    assert Image.open(filmed / "forming.gif").n_frames == 3
    (plain / "forming.gif").write_text("mine")
    assert "of its own" in fails(train.main, ["--resume", str(plain), "--steps", "3", "--film"])


def test_a_killed_run_repeats_no_picture_and_leaves_no_draft(run):
    folder = run("--film")
    saved = (folder / "checkpoint.pt").read_bytes()
    train.main(["--resume", str(folder), "--steps", "4"])
    (folder / "checkpoint.pt").write_bytes(saved)  # as if it was killed before it saved again
    (folder / ".draft-1-abc.pt").touch()
    train.main(["--resume", str(folder), "--steps", "4"])
    assert Image.open(folder / "forming.gif").n_frames == 4 and not list(folder.glob(".*"))
