"""The one rule for masks: however they are saved, they give the clean ids, or a line that names the file and a flag."""

import json

import numpy as np
import pytest
from conftest import fails, id_map, loaded, picture, scores
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from test_labels import DISC, SHIPPED, TWO, X, Y, edit, grey, palette, report
from test_photos import coco  # noqa: F401

import metrics
from nanoslots import checkpoint
from nanoslots.media import mask_rule
from nanoslots.media.mask_rule import Rule
from nanoslots.scoring.tally import Tally

COLOURS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 200, 0]])


def ids_of(tmp_path, *images, rule=mask_rule.GUESS, ending="png"):
    files = [tmp_path / f"{t}.{ending}" for t in range(len(images))]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    return np.stack(list(mask_rule.ids(lambda: map(mask_rule.read, files), files[0], rule)))


def same_objects(ids, truth):
    return np.array_equal(ids == 0, truth == 0) and metrics.ari(ids, truth) == 1 and 255 not in ids


@given(st.permutations(range(6)), st.permutations(range(6)))
def test_one_colour_is_one_object_under_any_index_and_mode(tmp_path_factory, first, second):
    frames = [Image.fromarray(COLOURS[TWO]), Image.fromarray(COLOURS[TWO]).convert("RGBA")]
    for order in (first, second):  # each colour has two indices, for the upper and the lower half
        frames.append(palette(np.take(order, TWO + 3 * (Y > 20)), np.tile(COLOURS, (2, 1))[np.argsort(order)].ravel()))
    assert same_objects(ids_of(tmp_path_factory.mktemp("masks"), *frames), np.stack([TWO] * 4))


def test_a_palette_without_black_starts_with_its_background(tmp_path):
    assert same_objects(ids_of(tmp_path, palette(TWO, [70, 0, 80, 0, 200, 0, 250, 250, 0]))[0], TWO)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "alpha", "16 bits"])
def test_soft_edges_around_one_colour_are_cut_halfway(tmp_path, mode):
    soft = np.array(grey(DISC * 255).filter(ImageFilter.GaussianBlur(0.8)))
    red = Image.fromarray(np.dstack([soft, 0 * soft, 0 * soft]))
    images = {"P": red.quantize(16), "16 bits": grey(soft * 257.0, np.uint16), "RGB": red, "RGBA": red.convert("RGBA")}
    images["alpha"] = Image.fromarray(np.dstack([0 * soft + 200, 0 * soft, 0 * soft, soft]))
    (ids,) = ids_of(tmp_path, images[mode])
    assert ids.max() == 1 and (ids != DISC).sum() < 8


BLENDS = {
    "two colours": Image.fromarray(COLOURS[TWO]).filter(ImageFilter.GaussianBlur(0.8)),
    "a palette": Image.fromarray(COLOURS[TWO]).filter(ImageFilter.BoxBlur(1)).convert("P", dither=Image.Dither.NONE),
    "ids, resized": grey(np.choose(TWO, [0, 3, 1]) + 2 * (Y > 35) * (X < 9)).resize((120, 80), Image.BILINEAR),
}


@pytest.mark.parametrize("kind", BLENDS)
def test_any_other_blend_is_refused_until_a_flag_settles_it(tmp_path, kind):
    with pytest.raises(ValueError, match=r"0\.png seems to have blended edges.*--mask_exact"):
        ids_of(tmp_path, BLENDS[kind])
    assert ids_of(tmp_path, BLENDS[kind], rule=Rule(exact=True)).max() > 2


def test_ids_saved_as_jpeg_are_refused(tmp_path):
    with pytest.raises(ValueError, match="blended edges"):
        ids_of(tmp_path, grey(np.choose(TWO, [0, 3, 1])), ending="jpg")


def test_specks_and_thin_poles_are_objects(tmp_path):
    truth = np.where(X == 20, 3, TWO)
    truth[2, 2], truth[35:37, 5:7] = 4, 5
    assert np.array_equal(ids_of(tmp_path, grey(truth))[0], truth)


@pytest.mark.parametrize("colour, value", [((255, 255, 255), "255"), ((0, 0, 90), "0,0,90")])
@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_another_background_is_refused_and_the_line_gives_its_flag(tmp_path, colour, value, mode):
    image = Image.fromarray(np.uint8([colour, (0, 0, 0), (0, 200, 0)])[TWO])
    image = image.quantize() if mode == "P" else image
    with pytest.raises(ValueError, match=f"background is unclear; give --mask_background {value},"):
        ids_of(tmp_path, image)
    assert same_objects(ids_of(tmp_path, image, rule=Rule(value))[0], TWO)


def test_what_is_ignored(tmp_path):
    mots = grey(np.choose(TWO, [0, 1001, 10_000]), np.uint16)
    assert np.array_equal(ids_of(tmp_path, mots)[0], np.choose(TWO, [0, 1, 255]))
    assert np.array_equal(ids_of(tmp_path, mots, rule=Rule(ignore="none"))[0], TWO)
    for image, value in [
        (grey(TWO), "1"),
        (palette(TWO, COLOURS.ravel()), "1"),
        (Image.fromarray(COLOURS[TWO]), "200,0,0"),
    ]:
        assert np.array_equal(ids_of(tmp_path, image, rule=Rule(ignore=value))[0], np.choose(TWO, [0, 255, 1]))
    with pytest.raises(ValueError, match="a number, or a colour"):
        Rule("white")


# ---- Folders


@pytest.fixture
def folder(tmp_path):
    """Write masks of three frames under these folders. Gives the flags that score perfect predictions."""

    def write(**masks):
        for stem in ("00100", "00105", "00110"):
            picture(tmp_path / f"d/images/c/{stem}.jpg")
            id_map(tmp_path / f"p/c/{stem}.png", TWO)
            for name, ids in masks.items():
                id_map(tmp_path / f"d/{name}/c/{stem}.png", ids)
        return "--data", "folder", "--data_dir", tmp_path / "d", "--predictions", tmp_path / "p"

    return write


@pytest.mark.parametrize(
    "masks", [dict(SegmentationClass=DISC, SegmentationObject=TWO), dict(gt_masks=TWO), dict(x=TWO)]
)
def test_a_doubtful_folder_of_masks_is_asked_for_and_is_never_footage(folder, tmp_path, run, masks):
    flags, right = folder(**masks), list(masks)[-1]
    assert f"{' or '.join(masks)}; name their folder with --mask_dir" in fails(report, tmp_path, *flags)
    assert "--mask_dir" in fails(run, *flags[:4])
    for place in (right, tmp_path / "d" / right):
        assert report(tmp_path, *flags, "--mask_dir", place)["mbo"] == 100
    assert "no mask with the name" in fails(report, tmp_path, *flags, "--mask_dir", "absent")
    out = run(*flags[:4], "--mask_dir", right, "--motion", "none", "--height", 16, "--width", 16)
    assert checkpoint.load(out)["frames"] == 3 and scores(out)["protocol"]["objects"] == 2


def test_masks_elsewhere_and_other_folders_beside(folder, tmp_path):
    flags = folder(masks=TWO, depth=DISC)
    (tmp_path / "d/labels/c").mkdir(parents=True)
    (tmp_path / "d/labels/c/00100.txt").touch()
    found = report(tmp_path, *flags)
    assert found["mbo"] == 100 and not found["protocol"]["left_out"] and "frame 0" in found["protocol"]["j_and_f"]
    assert report(tmp_path, *flags, "--mask_dir", (tmp_path / "d/masks").rename(tmp_path / "far"))["mbo"] == 100


def test_one_line_and_a_picture_say_what_was_read(folder, tmp_path, capsys):
    flags = folder(masks=np.where(Y < 4, 9, np.choose(TWO, [7, 1, 2])).astype(np.uint8))
    report(tmp_path, *flags, "--mask_background", 7, "--mask_ignore", 9, "--show_labels", tmp_path / "labels.png")
    assert capsys.readouterr().out.startswith("labels: 1 clips, 2 objects, background 7, 10% ignored\n")
    assert (np.array(Image.open(tmp_path / "labels.png"))[16:28, -100] == 255).all()


def test_predictions_are_matched_by_name_and_read_by_the_same_rule(folder, tmp_path):
    flags = folder(masks=TWO)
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
def test_a_folder_for_each_object_is_named_as_the_cause(folder, tmp_path, side):
    flags = folder(masks=TWO)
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


def test_an_array_of_text_is_named(tmp_path):
    (clip := tmp_path / "d/val/c").mkdir(parents=True)
    np.save(clip / "rgb", COLOURS[TWO][None])
    np.save(clip / "segment", TWO[None].astype(str))
    assert "not numbers" in fails(report, tmp_path, SHIPPED, "--data", "npy", "--data_dir", tmp_path / "d")


# ---- COCO


@pytest.mark.parametrize(
    "shape", [[[]], [[10, 5, 20, 20]], [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]], [[70, 50, 90, 50, 90, 70]]]
)
def test_an_outline_that_encloses_nothing_is_left_out(coco, tmp_path, shape):  # noqa: F811
    edit(coco, thing=lambda x: x | {"segmentation": shape, "id": 77} if x["image_id"] == 1 else x)
    assert len(loaded("coco", "val", coco, tmp_path, left_out=(left_out := []))) == 2 and "annotation 77" in left_out[0]


def test_an_annotation_given_twice_is_left_out(coco, tmp_path):  # noqa: F811
    content = json.loads((file := coco / "annotations/instances_val2017.json").read_text())
    content["annotations"].append(content["annotations"][-1] | {"id": 78})
    file.write_text(json.dumps(content))
    assert len(loaded("coco", "val", coco, tmp_path, left_out=(left_out := []))) == 2 and "78 of 1.jpg" in left_out[0]


def test_a_slot_that_comes_late_was_right_only_while_its_object_was_absent():
    tally, square = Tally(background=True, outlines=1), (X < 9) & (Y < 9)
    for truth, pred in [(0, 0), (0, 0), (1, 0), (1, 5)]:
        tally.add(pred * square, {"truth": truth * square})
    assert tally.scores()["j"] == [3 / 4]
