"""A student's own tensors as data."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import data
import train
from nanoslots import prepare
from nanoslots.datasets import arrays
from tests.helpers.own_module import BRIEF, CLIPS, VAL, Palette

SAME = {
    "an array": lambda x: x.numpy(),
    "bytes": lambda x: (x * 255).round().byte(),
    "channels last": lambda x: x.movedim(2, 4).double(),
    "a TensorDataset": TensorDataset,
    "a Dataset with classes": lambda x: TensorDataset(x, torch.arange(len(x))),
    "dicts": lambda x: [{"video": clip, "name": "mine"} for clip in x],
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_of_the_same_clips_is_the_same_data(form, tmp_path):
    stored = arrays.store(SAME[form](CLIPS), "train", tmp_path)
    assert stored == arrays.store(CLIPS, "train", tmp_path) != arrays.store(CLIPS.flip(0), "train", tmp_path)
    clips = prepare.load(prepare.Source("npy", str(stored.folder)), prepare.DataRequest("train", None, [], (24, 32)))
    assert_close(torch.stack([data.read(clip, "video") for clip in clips]), CLIPS)


def test_masks_of_another_size_or_type_give_the_same_score(tmp_path):
    videos, masks = VAL
    forms = masks, masks.float()[:, :, None], masks.repeat_interleave(2, 2).repeat_interleave(2, 3).numpy(), masks * 300
    flags = BRIEF | dict(data=CLIPS, overwrite=True, out=tmp_path)
    assert all(train.fit(model=Palette(), val=(videos, form), **flags)["mbo"] > 97 for form in forms)
