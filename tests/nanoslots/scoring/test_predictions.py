"""Scoring another program's masks."""

import numpy as np
import pytest

from nanoslots import toy
from nanoslots.media import results
from tests.helpers.commands import fails, report, score_folder
from tests.helpers.pictures import TWO, TWO_BOXES, id_map, labelled_clip, loaded, picture


@pytest.mark.parametrize("first, second", [(200, 300), (255, 256), (1, 65535)])
def test_whatever_predict_writes_is_scored(tmp_path, first, second):
    truth = TWO_BOXES.copy()
    truth[0][truth[0] == 2] = 0  # so one frame has a palette, and the next 16 bits
    labelled_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", truth)
    (tmp_path / "out").mkdir()
    for t, ids in enumerate(np.array([0, first, second])[truth]):
        results.save_ids(ids, tmp_path / f"out/c/{t}.png")
    found = score_folder(tmp_path, "--predictions", tmp_path / "out")
    assert found["fg_ari"] == found["mbo"] == found["j"] == 100


def test_labels_that_are_only_prompts_are_named(tmp_path, capsys):
    labelled_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", TWO_BOXES)
    score_folder(tmp_path, "--predictions", tmp_path / "in/masks")
    assert not capsys.readouterr().err
    labelled_clip(
        tmp_path / "in/images/c",
        tmp_path / "in/masks/c",
        [TWO_BOXES[0] * (TWO_BOXES[0] == 1), TWO_BOXES[1] * (TWO_BOXES[1] == 2)],
    )
    score_folder(tmp_path, "--predictions", tmp_path / "in/masks")
    assert "labelled in one frame only" in capsys.readouterr().err


def test_masks_with_other_names_are_named(tmp_path):
    picture(tmp_path / "in/images/x.png")
    id_map(tmp_path / "in/masks/x_mask.png", TWO_BOXES[0])
    assert "x_mask.png" in fails(score_folder, tmp_path, "checkpoints/pixels.pt")


def test_predictions_are_matched_by_name_and_read_by_the_same_rule(mask_folders, tmp_path):
    flags = mask_folders(masks=TWO)
    (tmp_path / "p/c/00105.png").unlink()
    assert "no mask for frame 00105" in fails(report, tmp_path, *flags)
    (tmp_path / "d/masks/c/00105.png").unlink()
    (tmp_path / "p/notes").mkdir()
    assert report(tmp_path, *flags)["j"] == 100
    for file in (tmp_path / "p/c").iterdir():
        id_map(file, np.uint8([255, 0, 9])[TWO])
    assert "--predicted_background 255" in fails(report, tmp_path, *flags)
    assert report(tmp_path, *flags, "--predicted_background", 255)["foreground_j"] == 100


@pytest.mark.parametrize("side", ["p", "d/masks"])
def test_a_folder_for_each_object_is_named_as_the_cause(mask_folders, tmp_path, side):
    flags = mask_folders(masks=TWO)
    (tmp_path / side / "c").rename(tmp_path / "001")
    (tmp_path / side / "c").mkdir()
    (tmp_path / "001").rename(tmp_path / side / "c/001")
    assert "for each object" in fails(report, tmp_path, *flags)


def test_a_subfolder_beside_the_predictions_of_photos_is_passed_over(tmp_path):
    picture(tmp_path / "d/images/x.jpg")
    for place in ("d/masks", "p", "p/old"):
        id_map(tmp_path / place / "x.png", TWO)
    flags = "--data", "folder", "--data_dir", tmp_path / "d", "--predictions"
    assert report(tmp_path, *flags, tmp_path / "p")["mbo"] == 100
    assert "has nothing with a sample's name" in fails(report, tmp_path, *flags, tmp_path)


def test_another_programs_masks_are_scored(davis_root, coco, tmp_path):  # noqa: F811
    flags = "--data", "davis", "--data_dir", davis_root, "--predictions", tmp_path / "theirs"
    for t, ids in enumerate(toy.make_clip(1)["segment"][:3, ..., 0]):
        id_map(tmp_path / f"theirs/cow/{t}.png", (ids * 50 % 251).repeat(2, 0).repeat(2, 1))
    found = report(tmp_path, *flags)
    assert {found[name] for name in ("fg_ari", "mbo", "ari", "f1", "j", "f", "foreground_j")} == {100}
    (tmp_path / "theirs/cow/1.png").unlink()
    assert "2 masks for cow, which has 3 frames" in fails(report, tmp_path, *flags)

    for i, clip in enumerate(loaded("coco", "val", coco, tmp_path, None)):
        id_map(tmp_path / f"photos/{i}.png", clip.read("truth")[0].byte().numpy())
    assert report(tmp_path, "--data", "coco", "--data_dir", coco, "--predictions", tmp_path / "photos")["mbo"] == 100
