"""The npy layout and its labels."""

import numpy as np
import pytest
from torch.testing import assert_close

from nanoslots import checkpoint, datasets, toy
from tests.helpers.commands import fails, report, weights
from tests.helpers.pictures import COLOURS, TWO
from tests.helpers.project import SHIPPED


def test_npy_labels_of_any_type_score_alike(npy_labels, tmp_path):
    clean = report(tmp_path, SHIPPED, *npy_labels())
    for change in [lambda x: x.astype(np.float32), lambda x: x.astype(np.int64) * 2_000_000, lambda x: x[..., 0]]:
        assert report(tmp_path, SHIPPED, *npy_labels(change)) == clean
    one = report(tmp_path, SHIPPED, *npy_labels(lambda x: x == 1))
    assert (
        report(tmp_path, SHIPPED, *npy_labels(lambda x: np.uint8(x == 1) * 255)) == one
        and one["protocol"]["objects"] == 1
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda x: x / 255, "whole numbers"),
        (lambda x: x.astype(int) - 1, "holds the value -1"),
        (lambda x: x * np.nan, "holds the value nan"),
        (lambda x: x * 0, "show no object"),
        (lambda x: x[:, :32], "does not fit"),
    ],
)
def test_npy_labels_without_a_plain_meaning_give_no_score(npy_labels, tmp_path, change, cause):
    assert cause in fails(report, tmp_path, SHIPPED, *npy_labels(change))


def test_motion_masks_of_0_and_255_teach_and_none_at_all_are_noted(npy_labels, run, capsys):
    out = run(*npy_labels(lambda x: np.uint8(x > 0) * 255, "moving"), "--motion", "gt")
    assert checkpoint.load(out)["log"][0]["loss_motion"] > 0.1 and "no motion mask" not in capsys.readouterr().out
    run(*npy_labels(lambda x: x * 0, "moving"), "--motion", "gt", name="none")
    assert "no motion mask" in capsys.readouterr().out
    assert "depth.npy holds inf" in fails(
        run, *npy_labels(lambda x: x * np.inf, "depth"), "--space", "depth", "--overwrite"
    )


def test_two_kinds_of_motion_mask_do_not_share_a_cache(tmp_path):
    (folder,) = toy.write("toy", "train", tmp_path, 1)
    files = [datasets.npy.clip(folder, ["motion"], kind, tmp_path).files for kind in ("flow", "parallax")]
    assert files[0]["motion"] != files[1]["motion"]


@pytest.mark.parametrize("source", ["flow", "none"])
def test_labels_do_not_leak(run, npy_clips, source):
    flags = "--data", "npy", "--data_dir", npy_clips, "--motion", source, "--mask_exact"
    before = weights(run(*flags))
    for path in [*npy_clips.rglob("segment.npy"), *npy_clips.rglob("moving.npy")]:
        np.save(path, np.random.default_rng(0).integers(5, size=np.load(path).shape))
    assert_close(weights(run(*flags, name="scrambled")), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage", [lambda p: p.write_bytes(p.read_bytes()[:500]), lambda p: np.save(p, np.zeros((4, 2, 48, 64)))]
)
def test_a_bad_array_is_named(run, npy_clips, damage):
    damage(path := npy_clips / "train/video-1/forward_flow.npy")
    assert str(path) in fails(run, "--data", "npy", "--data_dir", npy_clips)


def test_an_array_of_text_is_named(tmp_path):
    (clip := tmp_path / "d/val/c").mkdir(parents=True)
    np.save(clip / "rgb", COLOURS[TWO][None])
    np.save(clip / "segment", TWO[None].astype(str))
    assert "not numbers" in fails(report, tmp_path, SHIPPED, "--data", "npy", "--data_dir", tmp_path / "d")
