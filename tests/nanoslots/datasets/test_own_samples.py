"""A student's own tensors as data."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import data
import train
from data import InputError
from dinosaur import Dinosaur
from nanoslots import prepare
from tests.helpers.commands import weights
from tests.helpers.own_module import BRIEF, CLIPS, MASKS, VAL, Palette
from tests.helpers.pictures import id_map, loaded

SAME = {
    "an array": lambda x: x.numpy(),
    "bytes": lambda x: (x * 255).round().byte(),
    "channels last": lambda x: x.movedim(2, 4).double(),
    "a TensorDataset": TensorDataset,
    "a Dataset with classes": lambda x: TensorDataset(x, torch.arange(len(x))),
    "dicts": lambda x: [{"video": clip, "name": "mine"} for clip in x],
}


def read(samples, split="train", names=(), motion="none"):
    source = prepare.source_of(samples, split)
    return prepare.load(source, prepare.DataRequest(split, None, list(names), (24, 32), motion))


@pytest.mark.parametrize("form", SAME)
def test_each_form_of_the_same_clips_is_the_same_data(form):
    assert_close(torch.stack([clip.read("video") for clip in read(SAME[form](CLIPS))]), CLIPS)


def test_masks_of_another_size_or_type_give_the_same_score(tmp_path):
    videos, masks = VAL
    forms = masks, masks.float()[:, :, None], masks.repeat_interleave(2, 2).repeat_interleave(2, 3).numpy(), masks * 300
    flags = BRIEF | dict(data=CLIPS, overwrite=True, out=tmp_path)
    assert all(train.fit(model=Palette(), val=(videos, form), **flags)["mbo"] > 97 for form in forms)


@pytest.mark.parametrize("second", [2, 300, 10_000, 2**40])
def test_only_255_is_void_even_in_a_clip_without_objects(second):
    ids = MASKS.clone()
    ids[0], ids[..., 22:, :] = 0, 255
    clips = read((CLIPS, torch.where(ids == 2, second, ids)), "val")
    assert torch.equal(torch.stack([clip.read("truth") for clip in clips]), ids.int())


def test_masks_of_only_0_and_255_show_one_object():
    clips = read((CLIPS, (MASKS == 1) * 255), "val")
    assert torch.equal(torch.stack([clip.read("truth") for clip in clips]), (MASKS == 1).int())


@pytest.mark.parametrize("flag", ["mask_ignore", "mask_background"])
@pytest.mark.parametrize("value", ["1,2,3", "77"])
def test_a_value_that_no_mask_has_is_refused(tmp_path, flag, value):
    with pytest.raises(InputError, match=f"{flag} {value} matches no pixel"):
        train.fit(model=Palette(), data=CLIPS, val=VAL, out=tmp_path, **BRIEF, **{flag: value})


@pytest.mark.parametrize("axis", [1, 3])
def test_one_hot_masks_of_photos_are_sent_to_the_argmax(axis):
    planes = torch.nn.functional.one_hot(MASKS[:, 0]).movedim(3, axis)[..., None] * 255
    with pytest.raises(InputError, match="argmax"):
        read((CLIPS[:, 0], planes), "val")


@pytest.mark.parametrize("name, x", [("classes", MASKS[0] * 300), ("depth", -CLIPS[0, :, :1])])
def test_values_are_checked_as_those_of_files_are(name, x):
    with pytest.raises(InputError, match=f"the {name} of sample 0"):
        read([{"video": CLIPS[0], name: x}], "val", ["depth"])


def test_masks_that_come_with_the_training_data_are_not_denied(tmp_path):
    assert "val=(videos, masks)" in train.fit(model=Palette(), data=(CLIPS, MASKS), out=tmp_path, **BRIEF)["note"]


class Shifted(TensorDataset):
    """Each reading rolls a clip and its motion masks sideways, by a new amount."""

    def __getitem__(self, n):
        shift = int(torch.randint(32, ()))
        return {name: x[n].roll(shift, -1) for name, x in zip(["video", "motion"], self.tensors, strict=False)}


@pytest.mark.parametrize("temporal", [True, False])
def test_a_dataset_is_drawn_anew_at_each_step_and_its_motion_masks_with_it(tmp_path, temporal):
    model = Palette()
    model.temporal = temporal
    train.fit(model=model, data=Shifted(CLIPS[:1, :1], MASKS[:1, :1]), out=tmp_path, **BRIEF | dict(steps=5))
    videos, motion = (torch.cat([batch[name] for batch in model.seen[1:6]]) for name in ("video", "motion"))
    assert len(videos.unique(dim=0)) > 5 and torch.equal(motion > 0, videos.amax(2) > 0.9)


def test_motion_is_found_in_the_frames_of_each_draw():
    clips = read(Shifted((CLIPS[:1] + 0.05 * torch.rand(24, 32)).clamp(max=1)), "train", ["motion"], "flow")
    batch = data.Batches(clips, ["video", "motion"], (24, 32), 4, frames=2)[0]
    moving, squares = batch["motion"] > 0, batch["video"].amax(2) > 0.9
    assert len(squares.unique(dim=0)) > 2 and (moving & squares).sum() / (moving | squares).sum() > 0.7


def test_a_frozen_encoder_sees_each_draw(tmp_path, encoder, monkeypatch):
    seen, forward = [], Dinosaur.forward

    def watched(self, batch):
        if self.training:
            seen.append(batch["video"])
        return forward(self, batch)

    monkeypatch.setattr(Dinosaur, "forward", watched)
    flags = dict(model="dinosaur", encoder=encoder, height=32, width=32, flip=False, **BRIEF)
    train.fit(data=Shifted(CLIPS[:1, 0]), val=VAL, out=tmp_path, **flags | dict(steps=4))
    assert len(torch.cat(seen).unique(dim=0)) > 4


def test_a_run_on_an_augmented_dataset_resumes_exactly_but_not_on_another_length(tmp_path):
    flags = dict(data=Shifted(CLIPS), batch_size=2, lr=0.1, schedule="exponential", device="cpu", eval_every=99)
    train.fit(model=Palette, steps=4, out=tmp_path / "a", **flags)
    train.fit(model=Palette, steps=2, out=tmp_path / "b", **flags)
    train.fit(model=Palette, steps=4, out=tmp_path / "b", resume=True, **flags)
    assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), rtol=0, atol=0)
    with pytest.raises(InputError, match="the number of samples to train on"):
        train.fit(model=Palette, steps=5, out=tmp_path / "b", resume=True, **flags | dict(data=Shifted(CLIPS[:3])))


def sliding_square(size, speed, contrast):
    """A textured square moves over a still ground. Returns the frames and where it is."""
    rng, side = np.random.default_rng(1), size // 4
    ground, thing = (np.kron(rng.integers(90, size=(n // 4, n // 4, 3)), np.ones((4, 4, 1))) for n in (size, side))
    video, truth = np.stack([contrast * ground + 60] * 3), np.zeros((3, size, size), bool)
    for t in range(3):
        place = np.s_[t, side : 2 * side, side + speed * t : 2 * side + speed * t]
        video[place], truth[place] = thing + [160, 20, 20], True
    return video.astype(np.uint8), truth


@pytest.mark.parametrize("kind", ["plane", "flow", "salient"])
@pytest.mark.parametrize("size, speed, contrast", [(64, 2, 1), (128, 1, 1), (256, 2, 1), (128, 1, 0), (256, 2, 0)])
def test_a_slow_object_is_found_in_arrays_as_in_a_folder(tmp_path, size, speed, contrast, kind):
    video, truth = sliding_square(size, speed, contrast)
    for t, frame in enumerate(video):
        id_map(tmp_path / f"d/{t}.png", frame)
    (of_folder,) = loaded("folder", "train", tmp_path / "d", tmp_path, None, (size, size), ["motion"], kind)
    (of_array,) = read(video[None], "train", ["motion"], kind)
    assert torch.equal(of_array.read("motion"), of_folder.read("motion"))
    found = of_array.read("motion").numpy() > 0
    assert ((found & truth).sum((1, 2)) > 0.5 * (found | truth).sum((1, 2))).all()  # in the last frame too


def test_an_object_too_slow_for_block_matching_is_still_found():
    video, truth = sliding_square(256, 1, 0)
    found = read(video[None], "train", ["motion"], "plane")[0].read("motion").numpy() > 0
    assert (found & truth).sum() > 0.5 * (found | truth).sum()
