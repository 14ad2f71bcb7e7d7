"""Photos of any mode and depth are read as they look, or refused."""

import cv2
import numpy as np
import pytest
from PIL import Image

import data
from nanoslots import prepare
from nanoslots.media import imaging, read_masks
from tests.helpers.pictures import loaded, picture


@pytest.mark.parametrize(
    "mode, ending",
    [("RGBA", "PNG"), ("CMYK", "tif"), ("RGB", "bmp"), ("P", "png"), ("L", "png"), ("LA", "png"), ("1", "png")],
)
def test_colour_modes(tmp_path, mode, ending):
    image = picture(tmp_path / "clean.png").convert(mode)
    image.save(tmp_path / f"x.{ending}")
    assert np.array_equal(imaging.read_photo(tmp_path / f"x.{ending}"), image.convert("RGB"))


@pytest.mark.parametrize(
    "name, scale, dtype", [("x.png", 257, np.uint16), ("x.tif", 257, ">u2"), ("x.tif", 1 / 255, np.float32)]
)
def test_deep_grey(tmp_path, name, scale, dtype):
    grey = np.array(picture(tmp_path / "clean.png").convert("L"))
    Image.fromarray((grey * float(scale)).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(imaging.read_photo(tmp_path / name)[..., 1], grey)


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_ten_bits_a_colour_in_sixteen(tmp_path, ending):
    rgb = np.array(picture(tmp_path / "clean.png")).astype(np.uint16)
    cv2.imwrite(str(file := tmp_path / f"x.{ending}"), rgb[..., ::-1] * 257)
    assert np.array_equal(imaging.read_photo(file), rgb)
    cv2.imwrite(str(file), rgb * 4)
    for read in (imaging.read_photo, read_masks.read):
        with pytest.raises(ValueError, match=f"x.{ending}: it has 16 bits"):
            read(file)


@pytest.mark.parametrize(
    "values", [np.float32([0, 3.5]), np.float32([-1, 1]), np.float32([0, np.nan]), np.int32([0, 2**20])]
)
def test_a_tiff_with_no_clear_white_is_refused(tmp_path, values):
    Image.fromarray(values[None]).save(tmp_path / "x.tif")
    with pytest.raises(ValueError, match="white is unclear"):
        imaging.read_photo(tmp_path / "x.tif")


def test_12_bits_in_16_are_not_read_as_black(tmp_path):
    Image.fromarray(np.full((4, 4), 4000, np.uint16)).save(tmp_path / "x.tif")
    with pytest.raises(ValueError, match="x.tif.*to 4000, so white is unclear"):
        imaging.read_photo(tmp_path / "x.tif")


def test_converted_flow_is_scaled_in_the_same_way():
    assert imaging.resized(np.ones((8, 8, 2), np.float32), (4, 16))[0, 0].tolist() == [0.5, 2]


def test_a_deep_or_transparent_photo_of_any_data_set_is_read_as_it_looks(tmp_path, monkeypatch):
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    clips = [data.Clip({"video": tmp_path / name}) for name in ("deep.png", "clear.png")]
    monkeypatch.setitem(prepare.DATASETS, "mine", prepare.DataSet(lambda *_: clips))
    read = [clip.read("video").mean() * 255 for clip in loaded("mine", "train", tmp_path, tmp_path / "cache")]
    assert read == pytest.approx([128, 255])
