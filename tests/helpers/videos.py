"""Small video files whose frames can be told apart."""

from fractions import Fraction

import av
import cv2
import numpy as np

from nanoslots import toy
from nanoslots.media import frames


def read_greys(path):
    """Each frame's number, its time in tenths, and which frame it really is."""
    return [(n, round(10 * time), round(frame[24:].mean() / 8)) for n, time, frame in frames.timed_frames(path)]


WHOLE = [(t, t, t) for t in range(30)]


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()


def encode(path, times, kind="mp4", aspect=1, **options):
    """Frame t is a flat grey of 20 (t + 1), shown at times[t] hundredths of a second."""
    with open(path, "wb") as file, av.open(file, "w", format=kind) as container:
        stream = container.add_stream("libx264", 25, options)
        stream.codec_context.width, stream.codec_context.height = 48, 32
        stream.codec_context.sample_aspect_ratio, stream.codec_context.time_base = Fraction(aspect), Fraction(1, 100)
        for t, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 20 * (t + 1), np.uint8), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 100)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return [round(frame.mean() / 20) - 1 for frame in frames]


RGB = toy.make_clip(0)["rgb"]
