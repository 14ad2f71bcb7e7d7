"""Video files, read as a player shows them and written as a browser plays them, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from plumbing.errors import InputError

MAX_PIXELS = 64_000_000  # in a photo or frame


@contextmanager
def stream(path: Path) -> Iterator[Any]:
    """A file's video stream. FFmpeg gets the open file, as it would take a name with a colon for an address."""
    import av

    # Before version 19, which lacks this argument, PyAV fails on a tag that is not UTF-8.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with path.open("rb") as file, av.open(file, "r", **lenient) as container:
            video = container.streams.best("video")
            if video is None or video.codec_context is None:
                raise InputError(f"cannot read {path}: it holds no video in a known codec")
            if video.codec_context.width * video.codec_context.height > MAX_PIXELS:  # type: ignore[attr-defined]
                raise InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels")
            yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def packets(video: Any) -> Iterator[Any]:
    """A file that is cut short ends where it can no longer be read."""
    import av

    with suppress(av.InvalidDataError):
        yield from video.container.demux(video)


def rate(video: Any) -> float:
    """Frames a second, on average."""
    rates = [float(x) for x in (video.average_rate, video.guessed_rate) if x and x < 1000]
    return rates[0] if rates else 24.0


def decoded(video: Any) -> Iterator[Any]:
    import av

    for packet in packets(video):
        with suppress(av.InvalidDataError):  # a player passes over a damaged frame, too
            yield from packet.decode()


def read(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Each frame's time, in seconds from the first frame's, and its picture (H, W, 3)."""
    size = None
    with stream(path) as video:
        for t, frame in enumerate(decoded(video)):
            if size is None:  # pixels need not be square, and a stream may change its size on the way
                size = {"width": round(frame.width * (video.sample_aspect_ratio or 1)), "height": frame.height}
                start = frame.time or 0.0
            picture = frame.to_ndarray(format="rgb24", **size)
            upright = np.rot90(picture, round(frame.rotation / 90))  # phones store video sideways
            yield t / rate(video) if frame.time is None else frame.time - start, np.ascontiguousarray(upright)
    if size is None:
        raise InputError(f"cannot read {path}: it has no whole frame")


@contextmanager
def writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends an RGB frame to an H.264 MP4."""
    import av

    def append(picture: np.ndarray) -> None:
        odd = [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)]  # the codec needs even sides
        frame = av.VideoFrame.from_ndarray(np.pad(picture, odd, mode="edge"), format="rgb24")
        if not video.codec_context.is_open:
            video.codec_context.width, video.codec_context.height = frame.width, frame.height
        container.mux(video.encode(frame))

    container = av.open(str(path.absolute()), "w", format="mp4")
    try:
        video = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        video.codec_context.pix_fmt = "yuv420p"
        yield append
        container.mux(video.encode())  # the frames that the encoder has held back
        container.close()
    finally:
        with suppress(OSError):  # after a failure, the first error is the one to show
            container.close()
