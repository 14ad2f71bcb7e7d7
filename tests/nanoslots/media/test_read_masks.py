"""However masks are saved, they give the clean ids, or a line that names the file and a flag."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

import metrics
from nanoslots.media import read_masks
from nanoslots.media.read_masks import Rule
from tests.helpers.pictures import COLOURS, DISC, TWO, X, Y, grey, truth_of


def ids_of(tmp_path, *images, rule=read_masks.GUESS, ending="png"):
    files = [tmp_path / f"{t}.{ending}" for t in range(len(images))]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    return np.stack(list(read_masks.ids(lambda: map(read_masks.read, files), files[0], rule)))


def same_objects(ids, truth):
    return np.array_equal(ids == 0, truth == 0) and metrics.ari(ids, truth) == 1 and 255 not in ids


def palette(ids, colours):
    image = grey(ids)
    image.putpalette(bytes(colours))
    return image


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


ONE_OBJECT = {
    "0/255": grey(DISC * 255),
    "0/255 in a palette": grey(DISC * 255).convert("P"),
    "a palette with white first": palette(1 - DISC, [255] * 3 + [0] * 3),
    "0/65535": grey(DISC * 65535.0, np.uint16),
    "one bit": grey(DISC * 255).convert("1"),
    "RGB": grey(DISC * 255).convert("RGB"),
    "RGBA": grey(DISC * 255).convert("RGBA"),
    "grey with alpha": grey(DISC * 255).convert("LA"),
    "black on nothing": Image.fromarray(np.dstack([0 * DISC] * 3 + [DISC * 255])),
    "red": Image.fromarray(np.dstack([DISC * 128, 0 * DISC, 0 * DISC])),
}


@pytest.mark.parametrize("kind", ONE_OBJECT)
def test_one_object_however_it_is_saved(tmp_path, kind):
    assert np.array_equal(truth_of(tmp_path, ONE_OBJECT[kind], "x.PNG"), DISC)


@pytest.mark.parametrize("name", ["x.png", "x.jpg"])
def test_grey_edges_are_not_objects(tmp_path, name):
    ids = truth_of(tmp_path, grey(DISC * 255).filter(ImageFilter.GaussianBlur(0.8)), name)
    assert ids.max() == 1 and (ids != DISC).sum() < 8


def test_blended_objects_are_refused_and_plain_ones_kept(tmp_path):
    assert np.array_equal(truth_of(tmp_path, grey(np.choose(TWO, [0, 128, 255]))), TWO)
    assert np.array_equal(truth_of(tmp_path, Image.fromarray(np.uint8([[0, 0, 0], [0, 0, 9], [9, 0, 0]])[TWO])), TWO)
    with pytest.raises(ValueError, match="blended edges"):
        truth_of(tmp_path, grey(np.choose(TWO, [0, 128, 255])).filter(ImageFilter.GaussianBlur(1)))


def test_wide_ids_stay_distinct_and_void_stays_void(tmp_path):
    assert np.array_equal(truth_of(tmp_path, grey(np.choose(X // 15, [0, 1, 255, 257]), np.uint16)), X // 15)
    many = truth_of(tmp_path, grey(((Y // 4 * 60 + X) % 310).repeat(4, 0).repeat(4, 1), np.uint16))
    assert len(np.unique(many)) == 310 and 255 not in many
    outlined = np.choose(TWO, [0, 7, 255])
    assert np.array_equal(truth_of(tmp_path, palette(outlined, range(256)).convert("P")), np.choose(TWO, [0, 1, 255]))
