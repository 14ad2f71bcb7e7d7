"""The npy layout and its labels."""

import numpy as np
import pytest
from torch.testing import assert_close

from nanoslots import checkpoint
from tests.helpers.commands import fails, report, weights
from tests.helpers.pictures import COLOURS, TWO, Y, loaded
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
    (a,), (b,) = (loaded("toy", "train", None, tmp_path, 1, names=["motion"], motion=x) for x in ("flow", "parallax"))
    assert a.files["motion"] != b.files["motion"] and a.files["motion"].exists()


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


def truths(tmp_path, masks):
    """The clips of a folder with these masks (N, T, H, W), as they are scored."""
    for n, ids in enumerate(masks):
        (folder := tmp_path / f"d/val/{n}").mkdir(parents=True)
        np.save(folder / "rgb", np.zeros((*ids.shape[:3], 3), np.uint8))
        np.save(folder / "segment", ids)
    return [clip.read("truth").numpy() for clip in loaded("npy", "val", tmp_path / "d", tmp_path)]


@pytest.mark.parametrize("second", [2, 300, 10_000])
def test_only_255_is_void_even_in_a_clip_without_objects(tmp_path, second):
    full, empty = np.where(Y < 4, 255, np.choose(TWO, [0, 1, second])), np.where(Y < 4, 255, 0)
    found = truths(tmp_path, [full[None], empty[None]])
    assert np.array_equal(found[0][0], np.where(Y < 4, 255, TWO)) and np.array_equal(found[1][0], empty)


def test_255_is_an_id_where_the_ids_count_past_it(tmp_path):
    ids = np.zeros((1, 40, 60), int)
    ids[0, 10:20, 10:40] = np.repeat([254, 255, 256], 10)
    assert np.unique(truths(tmp_path, [ids])).tolist() == [0, 1, 2, 3]


def test_one_hot_masks_are_sent_to_the_argmax(tmp_path):
    with pytest.raises(ValueError, match="segment.npy has shape.*argmax"):
        truths(tmp_path, [np.eye(3, dtype=np.uint8)[TWO[None]]])


def test_a_missing_file_is_named_and_missing_flow_is_estimated(npy_clips, tmp_path):
    for name in ("moving", "forward_flow"):
        (npy_clips / f"train/video-1/{name}.npy").unlink()
    with pytest.raises(FileNotFoundError, match="moving.npy is missing, and this run takes its motion"):
        loaded("npy", "train", npy_clips, tmp_path, names=["motion"], motion="gt")
    _, clip = loaded("npy", "train", npy_clips, tmp_path, names=["motion", "flow"], motion="flow")
    assert clip.read("flow").shape == (4, 2, 48, 64) and clip.read("motion").any()
