"""Tables and plots that compare runs."""

import csv
import io

import pytest
from pytest import approx

import train
from nanoslots import checkpoint, records
from nanoslots.scoring import tables
from tests.helpers.commands import LESSON
from tests.helpers.own_module import BRIEF, CLIPS, VAL, Palette
from tests.helpers.project import ROOT


def saved(seed, mbo, step=9, **settings):
    settings = {"model": "m", "module": "gone", "seed": seed} | settings
    return {"settings": settings, "log": [{"step": step, "mbo": mbo}], "split": "test"}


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
        assert row[:3] == [lr, "1", f"{x['fg_ari']:.2f}"] and row[-4:] == [
            "validation,",
            "each",
            "frame",
            str(tmp_path / f"_${lr}^$"),
        ]
    events = EventAccumulator(str(tmp_path / "_$0.1^$/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("mbo")] == approx([found[0]["mbo"]])


def rows_of(folders, **options):
    return list(csv.DictReader(io.StringIO(records.compare(folders, form="csv", average=True, **options))))


def test_a_table_has_each_rows_own_baseline_and_takes_strings(tmp_path):
    found = [train.fit(**LESSON, steps=1, slots=slots, out=tmp_path / str(slots)) for slots in (2, 9)]
    rows = rows_of([str(tmp_path / "2"), str(tmp_path / "9")], picture=str(tmp_path / "plot.png"))
    for name in "fg_ari", "mbo":
        first, second = (x["block_pattern"][name] for x in found)
        assert [float(row[f"blocks_{name}_mean"]) for row in rows] == [first, second] and first != second
    assert len(rows_of(str(tmp_path / "2"))) == 1 and (tmp_path / "plot.png").exists()


def test_one_recipe_in_an_old_format_and_in_todays_is_one_row(tmp_path):
    old = checkpoint.load(ROOT / "tests/format2/run.pt")
    known = vars(train.MODELS["motok_plus"].Config())
    config = known | {name: x for name, x in old["settings"].items() if name in known}
    data = {name: old["settings"][name] for name in ("model", "data", "train_samples", "val_samples", "precision")}
    train.fit(**config, **data, seed=7, device="cpu", out=tmp_path)
    new = checkpoint.load(tmp_path)
    assert new["settings"].keys() - old["settings"].keys()
    old["log"] = new["log"]  # as if it had trained as far
    assert len(tables.groups({"old": old, "new": new}, average=True)[1]) == 1


class Paler(Palette):
    def forward(self, batch):
        return super().forward({"video": batch["video"] * 0.5})


def test_seeds_of_an_earlier_model_are_not_averaged_in(tmp_path):
    same = BRIEF | dict(data=CLIPS, val=VAL, out=tmp_path)
    train.fit(model=lambda: Palette(), seeds=[0, 1], **same)
    renamed = type("Palette", (Paler,), {"__module__": __name__})  # as when a notebook's cell is edited
    with pytest.raises(ValueError, match="seed1 would stay"):
        train.fit(model=renamed, seeds=[0], overwrite=True, **same)
    train.fit(model=renamed, seeds=[2], **same)
    assert [row["seeds"] for row in rows_of(tmp_path)] == ["2", "1"]


def test_seeds_on_other_tensors_are_not_averaged_in(tmp_path):
    for seeds, clips in ([0, 1], CLIPS), ([2], 1 - CLIPS):
        train.fit(**LESSON, steps=1, data=clips, val=VAL, seeds=seeds, out=tmp_path)
    assert [row["seeds"] for row in rows_of(tmp_path)] == ["2", "1"]


@pytest.mark.parametrize("model", train.MODELS)
def test_the_runs_of_every_model_make_a_table(model):
    module = train.MODELS[model].__name__
    runs = {str(seed): saved(seed, 1.0 + seed, model=model, module=module) for seed in (0, 1)}
    assert tables.table(runs, "csv").splitlines()[1].startswith("2,1.50,")


EDITS = {
    "a comment": (("import torch\n", "import torch  # my note\n"), 1),
    "a docstring": (('"""', '"""My note. '), 1),
    "the code": (("softmax(dim=1)", "softmax(dim=2)"), 2),
}


@pytest.mark.parametrize("edit, rows", EDITS.values(), ids=EDITS)
def test_a_model_whose_code_was_edited_gets_a_row_of_its_own(student, tmp_path, edit, rows):
    flags = dict(model="mine", steps=1, batch_size=2, train_samples=2, val_samples=1, height=16, width=16, device="cpu")
    for seed, edits in enumerate([[], [edit]]):
        student(*edits, file="motok.py")
        train.fit(**flags, seed=seed, out=tmp_path / str(seed))
    assert edit[1] in (tmp_path / "1/copy_of_mine_from_step_0.py").read_text("utf-8")
    header, *lines = records.compare([tmp_path / "0", tmp_path / "1"], average=True).splitlines()
    assert len(lines) == rows and ("code" in header) == (rows == 2)

    # A run that was edited half way keeps both copies, and equals neither of the others.
    train.fit(resume=tmp_path / "0", steps=2)
    assert len(list(tmp_path.glob("0/copy_of_*"))) == 2
    assert len({tables.code_of(tmp_path / "0"), tables.code_of(tmp_path / "1")}) == rows


def test_a_table_says_which_runs_were_scored_on_whole_clips(tmp_path):
    for model in "motok", "slot_attention":
        flags = dict(steps=1, batch_size=2, train_samples=2, val_samples=1, height=16, width=16, device="cpu")
        train.fit(**flags, model=model, out=tmp_path / model)
    saved = checkpoint.load(tmp_path / "motok")
    del saved["sample"]  # as an earlier release wrote it
    train.write_checkpoint(tmp_path / "motok/checkpoint.pt", saved)
    _, clips, frames = records.compare([tmp_path / "motok", tmp_path / "slot_attention"]).splitlines()
    assert "each whole clip" in clips and "each frame" in frames
