"""What is said of the samples that are scored."""

import numpy as np
import pytest

from data import Clip
from nanoslots.datasets.source import Source
from nanoslots.scoring import samples


def clip(*frames, grey=0):
    """One row of pixels in each frame, with these ids."""
    truth = np.array(frames)[:, None]
    return Clip({"video": np.full((*truth.shape, 3), grey, np.uint8), "truth": truth}, range(len(frames)))


@pytest.mark.parametrize(
    "frames, warns",
    [
        ([[0, 1, 2, 3]], True),
        ([[0, 1, 1, 1], [0, 1, 2, 3]], True),
        ([[0, 1, 2, 255]], False),
        ([[0, 1, 2, 2], [0, 3, 4, 4]], False),  # a slot may take a new object when its own has left
    ],
)
def test_too_few_slots_for_a_frames_objects_and_background_are_named(capsys, frames, warns):
    samples.announce([clip([0, 0, 0, 1]), clip(*frames)], Source("npy"), slots=3)
    assert ("3 objects and a background, which 3 slots cannot hold" in capsys.readouterr().out) == warns


def test_only_scored_samples_are_counted_as_training_samples():
    a, b, c = (clip([0, 1], [0, 1], grey=grey) for grey in (10, 20, 30))
    unlabelled = Clip({"video": a.files["video"]}, a.frames)
    assert samples.overlap([a, b], [b, c], Source("npy")) == "; not held out: 1 of the 2 clips are training samples"
    assert samples.overlap([a, b], [c, unlabelled], Source("npy")) == ""


def test_a_folder_of_which_a_part_is_trained_on_is_not_called_the_training_samples():
    a, b = clip([0, 1], grey=10), clip([0, 1], grey=20)
    source = Source("folder", train_samples=1)
    source.part = "the whole folder"
    assert "1 of the 2" in samples.overlap([a], [a, b], source)
