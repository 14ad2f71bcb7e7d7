"""From a data set's name to its clips."""

import pytest

import data
import train
from nanoslots import prepare
from tests.helpers.commands import LESSON, fails
from tests.helpers.pictures import picture


def test_a_data_set_is_one_function_and_one_line(monkeypatch, tmp_path):
    picture(tmp_path / "a.png")
    entry = prepare.DataSet(lambda source, wanted: [data.Clip({"video": source.root / "a.png"})])
    monkeypatch.setitem(prepare.DATASETS, "mine", entry)
    assert "no score" in train.fit(**LESSON, steps=1, data="mine", data_dir=tmp_path, out=tmp_path / "run")["note"]


def test_paper_says_what_it_costs_before_it_downloads(server, tmp_path, capsys):
    with pytest.raises(ConnectionError):
        train.fit(data="movi_e", preset="paper", device="cpu", data_url=server.url, out=tmp_path / "run")
    said = capsys.readouterr().out
    assert all(fact in said for fact in ["76,000 steps", "80 GB to download", "150 GB of disk", "--preset gpu"])


@pytest.mark.parametrize("flag, value", [("--refine", 20000), ("--height", 40000), ("--slots", 256)])
def test_a_size_that_cannot_fit_is_refused(run, flag, value):
    assert f"{flag} can be" in fails(run, flag, value)
