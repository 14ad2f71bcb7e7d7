"""Tables and plots that compare runs."""

import csv
import io

import pytest
from pytest import approx

import train
from nanoslots import records
from nanoslots.training import tables
from tests.helpers.commands import LESSON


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
