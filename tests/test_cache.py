from pathlib import Path

import pytest

from nanoslots import cache


def test_two_runs_may_finish_one_folder_at_the_same_instant(tmp_path, monkeypatch):
    folder, replace = tmp_path / "clip", Path.replace

    def overtaken(draft, path):
        folder.mkdir()
        (folder / "rgb").write_text("theirs")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", overtaken)
    with cache.atomic(folder) as draft:
        draft.mkdir()
        (draft / "rgb").write_text("ours")
    assert (folder / "rgb").read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [folder]


def test_a_file_that_cannot_take_its_place_is_an_error(tmp_path):
    (tmp_path / "checkpoint.pt").mkdir()
    with pytest.raises(OSError), cache.atomic(tmp_path / "checkpoint.pt") as draft:
        draft.write_text("weights")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pt"]
