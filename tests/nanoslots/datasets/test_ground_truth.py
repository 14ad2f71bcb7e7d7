"""Labels fit their photos."""

import numpy as np
import pytest
from PIL import Image

import data
from nanoslots.datasets import coco_voc, ground_truth
from tests.helpers.pictures import DISC, TWO, grey, truth_of


def test_a_mask_is_checked_against_its_photo(tmp_path):
    assert truth_of(tmp_path, grey(DISC[::2, ::2])).shape == (20, 30)
    with pytest.raises(ValueError, match="is 40x60, which does not fit"):
        truth_of(tmp_path, grey(DISC.T))


@pytest.mark.parametrize("turn", range(2, 9))
def test_labels_follow_a_photos_exif_rotation(tmp_path, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    grey(TWO).save(photo := tmp_path / "x.png", exif=exif)
    if turn < 5:  # both ways up have one shape
        with pytest.raises(ValueError, match="either way up"):
            ground_truth.upright(TWO, photo, "mask")
        return
    shown = np.round(data.Clip({"video": photo}).read("video")[0, 0].numpy() * 255)
    assert np.array_equal(ground_truth.upright(TWO, photo, "mask"), shown)
    assert np.array_equal(ground_truth.upright(shown, photo, "mask"), shown)
    y, x = np.nonzero(shown == 2)
    halved = coco_voc.on_photo(np.array([[23.0, 0, 30, 20]]), (20, 30), photo, "boxes")
    assert halved.tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]]
