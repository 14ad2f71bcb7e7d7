"""DAVIS's layout, lists and masks."""

import shutil
import zipfile

import numpy as np
import pytest

from nanoslots import datasets
from tests.helpers.commands import report, scores
from tests.helpers.pictures import id_map, loaded, picture


def test_davis_is_downloaded_and_both_years_lists_are_read(davis_root, server, tmp_path):
    with zipfile.ZipFile(server.root / "DAVIS-2017-Unsupervised-trainval-480p.zip", "w") as archive:
        for path in davis_root.rglob("*.*"):
            archive.write(path, path.relative_to(davis_root.parent))
    assert datasets.davis.listed("val", tmp_path / "d", server.url) == [tmp_path / "d/DAVIS/JPEGImages/480p/cow"]
    shutil.rmtree(davis_root / "ImageSets/2017")
    (davis_root / "ImageSets/480p").mkdir()
    lines = [f"/JPEGImages/480p/bear/{t:05d}.jpg /Annotations/480p/bear/{t:05d}.png \r\n" for t in range(3)]
    (davis_root / "ImageSets/480p/val.txt").write_text("".join(lines))
    assert datasets.davis.listed("val", davis_root, server.url) == [davis_root / "JPEGImages/480p/bear"]
    (davis_root / "ImageSets/480p/val.txt").write_text("")
    with pytest.raises(ValueError, match="val.txt names no clip"):
        datasets.davis.listed("val", davis_root, server.url)


def test_an_image_model_is_scored_on_whole_clips(davis_root, run, encoder, tmp_path):
    out = run("--model", "dinosaur", "--encoder", encoder, "--data", "davis", "--data_dir", davis_root, "--height", 32)
    found = scores(out)
    assert (found["protocol"]["sample"], found["protocol"]["mask_size"]) == ("whole clip", "64x64") and found["j"] > 0
    assert report(tmp_path, out, "--data", "toy", "--val_samples", 1, "--protocol", "clips")["protocol"]["samples"] == 1


@pytest.mark.parametrize("palette", [True, False])
def test_davis_masks_are_for_scoring_only(tmp_path, palette):
    for t in range(2):
        picture(tmp_path / f"JPEGImages/480p/c/{t}.jpg")
    id_map(tmp_path / "Annotations/480p/c/0.png", np.eye(40, 60, dtype=np.uint8) * 255, palette)
    (train,), (val,) = (loaded("folder", split, tmp_path, tmp_path / ".cache") for split in ("train", "val"))
    truth = val.read("truth")
    assert "truth" not in train.files and truth[0].unique().tolist() == [0, 1] and (truth[1] == 255).all()
