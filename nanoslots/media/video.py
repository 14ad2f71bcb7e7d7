"""Video files, read as a player shows them and written as a browser plays them, through PyAV."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from data import MAX_PIXELS, InputError, warn


@contextmanager
def stream(path: Path) -> Iterator[Any]:
    """A file's video stream. FFmpeg gets the open file, as it would take a name with a colon for an address."""
    import av

    # Before version 19, which lacks this argument, PyAV fails on a tag that is not UTF-8.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    only_this_file = {"protocol_whitelist": "none"}  # a playlist would name others
    try:
        with path.open("rb") as file, av.open(file, "r", options=only_this_file, **lenient) as container:
            video = container.streams.best("video")
            if video is None or video.codec_context is None:
                raise InputError(f"cannot read {path}: it holds no video in a known codec")
            if video.codec_context.width * video.codec_context.height > MAX_PIXELS:  # type: ignore[attr-defined]
                raise InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels")
            yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def is_video(path: Path) -> bool:
    """Has it two frames? FFmpeg would also play a text file, as a terminal's output."""
    with suppress(InputError, ModuleNotFoundError), stream(path) as video:
        frames = (packet for packet in packets(video, []) if packet.size)
        return video.codec_context.name not in ("ansi", "bintext", "xbin", "idf") and len(list(islice(frames, 2))) == 2
    return False


def packets(video: Any, faults: list[str]) -> Iterator[Any]:
    """A file that is cut short ends where it can no longer be read, and that is noted in `faults`."""
    import av

    first, last = math.inf, 0.0  # the seconds that any stream reaches, as the sound may outlast the picture
    with suppress(av.InvalidDataError):
        for packet in video.container.demux():
            if packet.pts is not None or packet.dts is not None:
                stamp = packet.dts if packet.pts is None else packet.pts
                first = min(first, float(stamp * packet.time_base))
                last = max(last, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is video:
                yield packet
    promised = max((video.container.duration or 0) / av.time_base, video.frames / rate(video))
    if last and promised > last - min(first, 0) + 0.2 + 2 / rate(video):
        faults.append(f"it ends after {last - first:.1f} of its {promised:.1f} seconds")


def rate(video: Any) -> float:
    """Frames a second, on average."""
    rates = [float(x) for x in (video.average_rate, video.guessed_rate) if x and x < 1000]
    return rates[0] if rates else 24.0


def decoded(video: Any, faults: list[str]) -> Iterator[tuple[float, Any]]:
    """Frames come in the right order, but their timestamps may not, as in an AVI with B-frames. So those are sorted."""
    import av

    waiting: deque[Any] = deque()
    stamps: list[float] = []
    for packet in packets(video, faults):
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # a player passes over a damaged frame, too
            frames = None
        if frames is None or packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            faults[:] = ["it is damaged"]
        for frame in frames or []:
            waiting.append(frame)
            heapq.heappush(stamps, frame.time or 0.0)
            if len(waiting) > 16:  # no codec moves a frame further
                yield heapq.heappop(stamps), waiting.popleft()
    yield from zip(sorted(stamps), waiting, strict=True)


def upright(picture: np.ndarray, frame: Any) -> np.ndarray:
    """Phones store video sideways or mirrored, with a matrix that takes (x, y) to (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5]
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    return np.ascontiguousarray(picture[:: np.sign(d) or 1, :: np.sign(a) or 1])


def read(path: Path) -> Iterator[tuple[int, float, np.ndarray]]:
    """Each frame's number, its time in seconds from the start, and its picture (H, W, 3)."""
    faults: list[str] = []
    lost: list[int] = []
    size = None
    try:
        with stream(path) as video:
            step = 1 / rate(video)
            number, time = -1, -step
            for stamp, frame in decoded(video, faults):
                if size is None:  # pixels need not be square, and a stream may change its size on the way
                    size = {"width": round(frame.width * (video.sample_aspect_ratio or 1)), "height": frame.height}
                    start = float((video.start_time or 0) * video.time_base) if faults else stamp
                    if video.codec_context.color_trc in (16, 18):
                        warn(f"{path} is HDR video, so its colours will look too pale; export it without HDR")
                gap = stamp - start - time
                if faults:  # in a whole file, a gap is only a frame that is shown for longer
                    lost += range(number + 1, number + round(gap / step))
                number = max([number, *lost[-1:]]) + 1
                time += gap if gap > 1e-6 else step  # timestamps may repeat, start anew, or be missing
                yield number, time, upright(frame.to_ndarray(format="rgb24", **size), frame)
    finally:
        if lost:
            faults.append(f"{len(lost)} frames are lost, from number {lost[0]} to {lost[-1]}")
        if faults and size:
            warn(f"{path}: {'; '.join(faults)}; {number + 1 - len(lost)} frames were read")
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


@contextmanager
def gif_writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends an RGB frame to a GIF. Image.save would hold the whole clip in memory."""
    frames = shown = 0  # `shown` counts hundredths of a second, the unit of a GIF

    def append(frame: np.ndarray) -> None:
        nonlocal frames, shown
        frames += 1
        delay = round(100 * frames / rate) - shown
        if delay < 2 and shown:  # viewers slow down anything shorter, so this frame is dropped
            return
        image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
        if not shown:
            file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
        delay = min(max(delay, 2), 65535)
        shown += delay
        file.writelines(GifImagePlugin.getdata(image, duration=10 * delay, include_color_table=True))

    with path.open("wb") as file:
        yield append
        file.write(b";")
