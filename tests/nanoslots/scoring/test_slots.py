"""Slots as data."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

import data
import evaluate
from data import InputError
from nanoslots.scoring import slots
from tests.helpers.commands import fails
from tests.helpers.own_module import CLIPS, VAL, Palette
from tests.helpers.pictures import id_map
from tests.helpers.project import ROOT


def test_slots_as_data_say_which_object_each_holds():
    model = Palette().train()
    model.colours.data = torch.tensor([[0, 1, 0], [0.2, 0.2, 0.2], [0, 0, 9], [1, 0, 0]])
    found = evaluate.slots(model, VAL)
    assert found.slots.shape == (4, 3, 4, 3) and found.masks.shape == (4, 3, 4, 24, 32) and model.training
    assert (found.objects == [2, 0, 0, 1]).all() and (found.in_use == [True, True, False, True]).all()
    assert (found.iou == [1, 0, 0, 1]).all() and (evaluate.slots(model, VAL[0]).objects == -1).all()
    ragged = evaluate.slots(model, [CLIPS[0], CLIPS[1, :2]])
    assert ragged.lengths.tolist() == [3, 2] and not ragged.in_use[1, 2].any()
    with pytest.raises(InputError, match="its 'slots'"):
        evaluate.slots(Palette(lambda out: {"masks": out["masks"]}), VAL)


def test_an_object_that_is_missed_does_not_take_the_grounds_slot():
    masks = torch.eye(3)[:, None, [0, 0, 0, 0, 1, 1, 2]]
    truth = np.array([[[0, 0, 0, 2, 1, 1, 1]]])
    clip = data.Clip({"video": truth, "truth": truth})
    objects, fits = slots.held({"masks": masks, "slots": masks}, clip, 0, (1, 7))
    assert objects.tolist() == [0, 1, 0] and fits.tolist() == pytest.approx([0, 2 / 3, 0])


def perfect():
    """Its slots hold the background, the red square and the green one."""
    model = Palette()
    model.colours.data = torch.tensor([[0.2, 0.2, 0.2], [1, 0, 0], [0, 1, 0]])
    return model


def written(folder, form, masks):
    """The first clips of VAL with these masks (N, T, H, W), as evaluate.slots takes them."""
    if form == "arrays":
        return {"data": (VAL[0][: len(masks)], masks)}
    videos = (255 * VAL[0]).round().byte().movedim(2, 4).numpy()
    for n, ids in enumerate(masks):
        if form == "npy":
            (folder / f"val/{n}").mkdir(parents=True)
            np.save(folder / f"val/{n}/rgb.npy", videos[n])
            np.save(folder / f"val/{n}/segment.npy", ids[..., None])
            continue
        for t in range(len(ids)):
            id_map(folder / f"images/{n}/{t}.png", videos[n, t])
            id_map(folder / f"masks/{n}/{t}.png", ids[t], palette=form == "palette")
    return {"data": "npy" if form == "npy" else "folder", "data_dir": folder, "height": 24, "width": 32}


@pytest.mark.parametrize(
    "form, ids",
    [(form, np.uint8([0, 7, 3])) for form in ("arrays", "npy", "palette", "grey")]
    + [(form, np.uint16([0, 26001, 300])) for form in ("arrays", "npy", "grey")],
)
def test_objects_have_the_ids_that_their_masks_came_with(tmp_path, form, ids):
    found = evaluate.slots(perfect(), **written(tmp_path, form, ids[VAL[1][:2]]))
    assert found.objects.shape == (2, 3, 3) and (found.objects == ids).all()


def test_a_frame_without_a_mask_has_no_labels(tmp_path):
    given = written(tmp_path, "grey", np.uint8([0, 7, 3])[VAL[1][:1]])
    (tmp_path / "masks/0/1.png").unlink()
    assert evaluate.slots(perfect(), **given).objects.tolist() == [[[0, 7, 3], [-1, -1, -1], [0, 7, 3]]]


def test_an_object_with_a_soft_edge_has_the_value_of_its_inside(tmp_path):
    soft = ndimage.gaussian_filter(np.uint8([0, 200, 0])[VAL[1][:1]], (0, 0, 0.7, 0.7))
    assert (evaluate.slots(perfect(), **written(tmp_path, "grey", soft)).objects[..., 1] >= 198).all()


def test_a_black_object_on_white_is_still_an_object(tmp_path):
    given = written(tmp_path, "grey", np.uint8([255, 0, 9])[VAL[1][:1]])
    assert (evaluate.slots(perfect(), **given, mask_background=255).objects == [0, 255, 9]).all()


def test_a_run_gives_the_slots_of_its_own_data(run, npy_labels):
    for name, flags in {"toy": (), "npy": npy_labels(frames=2)}.items():
        folder = run("--model", "slot_attention", *flags, name=name)
        evaluate.main([str(folder), "--device", "cpu", "--save_slots", str(folder / "slots.npz")])
        assert_close(vars(evaluate.slots(folder, device="cpu")), dict(np.load(folder / "slots.npz")))
    assert evaluate.slots(folder, "shapes", device="cpu", val_samples=1).lengths.tolist() == [8]


def test_keywords_are_the_commands_flags():
    run = ROOT / "checkpoints/pixels.pt"
    assert evaluate.slots(run, VAL, device="cpu", slots=11, val_samples=2).slots.shape[:3] == (2, 3, 11)
    assert evaluate.slots(perfect(), VAL, mask_ignore=2).objects[0, 0].tolist() == [0, 1, 0]
    for name, value in {"slots": -1, "val_samples": "all", "protocol": "other", "zoom": 2, "slotz": 3}.items():
        with pytest.raises(InputError, match=name):
            evaluate.slots(run, VAL, device="cpu", **{name: value})
    with pytest.raises(InputError, match="slots"):
        evaluate.slots(perfect(), VAL, slots=11)


def test_the_flag_saves_what_the_call_gives(tmp_path):
    run = str(ROOT / "checkpoints/shapes.pt")
    flags = [run, "--device", "cpu", "--val_samples", "2", "--save_slots", str(tmp_path / "slots.npz")]
    evaluate.main(flags)
    assert_close(dict(np.load(tmp_path / "slots.npz")), vars(evaluate.slots(run, val_samples=2)))
    assert "exists already" in fails(evaluate.main, flags)
    found = evaluate.slots(run, split="train", train_samples=3)
    assert found.slots.shape == (3, 8, 8, 48) and found.iou[found.objects > 0].mean() > 0.8
