"""A file is written whole or not at all, and a failure is named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import data
import train
from nanoslots import cache
from tests.helpers.commands import LESSON, contents, fails, segment
from tests.helpers.pictures import picture
from tests.helpers.project import ROOT


def test_two_runs_may_finish_one_folder_at_the_same_instant(tmp_path, monkeypatch):
    folder, replace = tmp_path / "clip", os.replace

    def overtaken(draft, path):
        folder.mkdir()
        (folder / "rgb").write_text("theirs")
        return replace(draft, path)

    monkeypatch.setattr(os, "replace", overtaken)
    with data.atomic(folder) as draft:
        draft.mkdir()
        (draft / "rgb").write_text("ours")
    assert (folder / "rgb").read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [folder]


def test_a_file_that_cannot_take_its_place_is_an_error(tmp_path):
    (tmp_path / "checkpoint.pt").mkdir()
    with pytest.raises(OSError), data.atomic(tmp_path / "checkpoint.pt") as draft:
        draft.write_text("weights")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pt"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(FileExistsError), cache.new_file(tmp_path / "x") as draft:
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


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(OSError, match="the disk is full: cannot write .*x.npy"), data.atomic(tmp_path / "x.npy"):
        raise OSError(28, os.strerror(28))


DIES_WHILE_WRITING = """
import os, pathlib, sys
import data
with data.atomic(pathlib.Path(sys.argv[1])) as one, data.atomic(pathlib.Path(sys.argv[2])) as other:
    one.write_text("half")
    other.mkdir()
    os._exit(9)  # as after kill -9, nothing is cleaned up
"""


def test_the_next_run_removes_the_drafts_of_a_killed_one_but_not_of_a_living_one(tmp_path):
    targets = tmp_path / "run/checkpoint.pt", tmp_path / "cache/movi_e/key/clip"
    subprocess.run([sys.executable, "-c", DIES_WHILE_WRITING, *targets], cwd=ROOT)
    assert len(list(tmp_path.rglob(".draft-*"))) == 2
    with data.atomic(tmp_path / "cache/living") as draft:
        draft.write_text("whole")
        train.fit(**LESSON, steps=1, cache_dir=tmp_path / "cache", out=tmp_path / "run")
    assert not list(tmp_path.rglob(".draft-*")) and (tmp_path / "cache/living").read_text() == "whole"


@pytest.mark.parametrize("content", [[], [".lock"], ["x.npy"], [".lock", "x.npy"]])
def test_a_draft_is_swept_at_whatever_moment_its_run_was_killed(tmp_path, monkeypatch, content):
    monkeypatch.setattr(data.time, "sleep", lambda _: None)
    (killed := tmp_path / f".draft-{'a' * 32}").mkdir()
    for name in content:
        (killed / name).touch()
    data.sweep(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_sweep_passes_over_drafts_that_other_runs_lock_or_finish_meanwhile(tmp_path, monkeypatch):
    starting, finishing, killed = (tmp_path / name / f".draft-{'a' * 32}" for name in ("a", "b", "c/deeper"))
    for draft in starting, finishing, killed:
        draft.mkdir(parents=True)
    lock = data.FileLock(starting / ".lock")
    monkeypatch.setattr(data.time, "sleep", lambda _: (lock.acquire(), finishing.rmdir()))
    data.sweep(tmp_path, depth=3)
    assert starting.exists() and not finishing.exists()
    lock.release()
    assert not killed.exists()
