"""Slots as data."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import evaluate
from nanoslots.errors import InputError
from nanoslots.scoring import slots
from tests.helpers.commands import fails
from tests.helpers.own_module import CLIPS, VAL, Palette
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
    objects, fits = slots.held(np.array([0, 0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 2, 1, 1, 1]), slots=3)
    assert objects.tolist() == [0, 1, 0] and fits.tolist() == pytest.approx([0, 2 / 3, 0])


def test_the_flag_saves_what_the_call_gives(tmp_path):
    run = str(ROOT / "checkpoints/shapes.pt")
    flags = [run, "--device", "cpu", "--val_samples", "2", "--save_slots", str(tmp_path / "slots.npz")]
    evaluate.main(flags)
    assert_close(dict(np.load(tmp_path / "slots.npz")), vars(evaluate.slots(run, val_samples=2)))
    assert "exists already" in fails(evaluate.main, flags)
    found = evaluate.slots(run, split="train", train_samples=3)
    assert found.slots.shape == (3, 8, 8, 48) and found.iou[found.objects > 0].mean() > 0.8
