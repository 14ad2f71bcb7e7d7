"""The objects in a user's frames."""

import tracemalloc

import numpy as np
import torch

from nanoslots.prediction import inference, objects


def test_ten_times_the_frames_with_ever_new_ids_take_ten_times_the_memory(monkeypatch):
    def run_frames(model, frames):
        for t, frame in enumerate(frames):
            yield (
                frame,
                {"masks": torch.eye(2)[:, None], "slots": torch.full((2, 32), t), "ids": torch.tensor([0, t + 1])},
            )

    monkeypatch.setattr(inference, "run_frames", run_frames)
    peaks = []
    for length in (40, 400):
        tracemalloc.start()
        found = [maps for _, maps in objects.track(None, np.zeros((length, 2, 4, 3), np.uint8))]
        slots = objects.by_id([found], "slots")[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 15 * peaks[0]
    assert slots.shape == (400, 401, 32) and slots[7, :10, 0].tolist() == [7, 0, 0, 0, 0, 0, 0, 0, 7, 0]


def test_boxes_are_in_the_order_of_their_ids_and_an_absent_one_is_all_0():
    masks = np.array([[0, 900, 900], [0, 0, 4]])
    assert objects.boxes(masks, np.array([900, 7, 0, 4])).tolist() == [
        [1, 0, 3, 1],
        [0] * 4,
        [0, 0, 2, 2],
        [2, 1, 3, 2],
    ]
