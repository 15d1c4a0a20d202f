"""Decodes and resamples sound with FFmpeg's libraries, so that no ffmpeg program is needed."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError

# A playlist could otherwise make FFmpeg open the files or URLs that it names.
_NO_OTHER_FILES = {"protocol_whitelist": "none"}


def decode(content: bytes, rate: int) -> Array:
    """Returns a sound file's samples, as one channel at that sampling rate."""
    try:
        with av.open(io.BytesIO(content), "r", options=_NO_OTHER_FILES) as file:
            samples = _resampled(_frames(file), rate)
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"the file holds no sound that FFmpeg can read ({error})") from None
    if not len(samples):
        raise InputError("the file holds no sound")
    return samples


def _frames(file: Any) -> Iterator[av.AudioFrame]:
    for packet in file.demux(audio=0):
        # The ffmpeg program also skips such a packet. Tags and padding in an MP3 look like one.
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def resample(samples: Array, given_rate: int, rate: int) -> Array:
    """Returns one channel of samples at another sampling rate."""
    planes = numpy.ascontiguousarray(samples[None], numpy.float32)
    frame = av.AudioFrame.from_ndarray(planes, format="flt", layout="mono")
    frame.sample_rate = given_rate
    return _resampled([frame], rate)


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Array:
    resampler = av.AudioResampler("flt", "mono", rate)
    parts = [x.to_ndarray()[0] for frame in [*frames, None] for x in resampler.resample(frame)]
    return numpy.concatenate([numpy.zeros(0, numpy.float32), *parts])
