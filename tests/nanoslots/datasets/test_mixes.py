import pytest
from conftest import picture

from nanoslots import prepare
from nanoslots.errors import InputError


def names(tmp_path, patterns, split="train"):
    for pattern in patterns:
        for n in range(3):
            picture(tmp_path / "data" / pattern.format(n))
    source = prepare.Source("folder", str(tmp_path / "data"), cache_dir=str(tmp_path / "cache"))
    return [clip.name for clip in prepare.load(source, prepare.Wanted(split, None, [], (16, 16), temporal=False))]


@pytest.mark.parametrize(
    "photo, label",
    [
        ("0/scene_{}.png", "0/scene_{}_flat.png"),
        ("{}.jpg", "{}.png"),
        ("rgba_{}.png", "segmentation_{}.png"),
        ("rgb/{}.png", "depth/{}.png"),
    ],
)
def test_labels_beside_their_photos_are_not_trained_on(tmp_path, photo, label):
    with pytest.raises(InputError, match="mixes photos"):
        names(tmp_path, [photo, label])


@pytest.mark.parametrize(
    "patterns", [("IMG_{}.jpg", "DSC_{}.jpg"), ("normal/{}.png", "ill/{}.png"), ("a_{}.jpg", "a_{}_2.jpg")]
)
def test_photos_that_only_share_their_numbers_are_all_trained_on(tmp_path, patterns):
    assert len(names(tmp_path, patterns)) == 6


@pytest.mark.parametrize(
    "folders", ["images/train images/val images/test", "v1/Training v1/valid", "train2017 test2017"]
)
def test_only_the_training_split_is_trained_on(tmp_path, folders):
    patterns = [f"{folder}/{letter}{{}}.png" for folder, letter in zip(folders.split(), "abc", strict=False)]
    assert names(tmp_path, patterns) == ["a0", "a1", "a2"]
    assert names(tmp_path, patterns, "val") == ["b0", "b1", "b2"]
