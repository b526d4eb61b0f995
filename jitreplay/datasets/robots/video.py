"""A video's frames, found by their timestamps with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.robots.demonstrations import checked_row_bytes
from jitreplay.utils.arrays import Floats, Ids

# Whatever its name, a file may be a playlist, which would have FFmpeg open other files or addresses.
_ONLY_VIDEOS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}


class Video:
    """One file. Its packets say when each frame is shown, so that is known without decoding any.

    Attributes:
        size: The frames' height and width.
    """

    def __init__(self, key: str, path: Path) -> None:
        import av.video.reformatter

        self.path, self._name = path, repr(str(path))
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._last: int | None = None  # the stamp of the frame decoded last
        with self._naming_errors(), self._open() as container:
            if not container.streams.video:
                raise ValueError(f"{self._name} is damaged, or holds no video")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise ValueError(f"{self._name} has a codec that this build of PyAV can't decode")
            self.size = stream.codec_context.height, stream.codec_context.width
            self._unit = float(stream.time_base or 0)
            checked_row_bytes(key, (*self.size, 3), 1)
            packets = [
                (packet.pts, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.pts is not None and not packet.is_corrupt and not getattr(packet, "is_discard", False)
            ]
        if not packets:
            raise ValueError(f"{self._name} holds no frame with a timestamp")
        self._stamps = np.array(sorted(stamp for stamp, _ in packets), np.int64)
        self._keyframes = np.array(sorted(stamp for stamp, is_key in packets if is_key), np.int64)
        self._times = self._stamps * self._unit

    def stamps_at(self, times: Floats, tolerance: float, what: str) -> Ids:
        """The frames that are shown at these seconds."""
        nearest = np.minimum(np.searchsorted(self._times, times - tolerance), len(self._times) - 1)
        after = np.minimum(nearest + 1, len(self._times) - 1)
        while (closer := abs(self._times[after] - times) < abs(self._times[nearest] - times)).any():
            nearest = np.where(closer, after, nearest)
            after = np.minimum(nearest + 1, len(self._times) - 1)
        if (is_off := abs(self._times[nearest] - times) > tolerance).any():
            time, found = times[is_off.argmax()], self._times[nearest[is_off.argmax()]]
            fault = "is too short: its last" if time > self._times[-1] else "is out of step: its nearest"
            raise ValueError(f"{what} needs a frame at {time:.3f} s, but {self._name} {fault} is at {found:.3f} s")
        return self._stamps[nearest]

    def read(self, stamps: Ids, size: tuple[int, int]) -> NDArray[np.uint8]:
        """These frames in RGB, scaled to this size."""
        frames = np.empty((len(stamps), *size, 3), np.uint8)
        with self._naming_errors():
            for row, stamp in enumerate(stamps.tolist()):
                frame = self._reformatter.reformat(self._decode(stamp), size[1], size[0], "rgb24")
                frames[row] = frame.to_ndarray()
        return frames

    def _decode(self, stamp: int) -> Any:
        before = self._keyframes[: np.searchsorted(self._keyframes, stamp, "right")]
        is_behind = self._last is None or stamp <= self._last
        if is_behind or (len(before) > 1 and before[-2] > self._last):
            self._restart(int(before[-1]) if len(before) > 1 else None)
        frame = self._advance(stamp)
        if frame is None and len(before) > 1:  # a seek may land late, where frames are stored out of order
            self._restart(None)
            frame = self._advance(stamp)
        if frame is None:
            raise ValueError(f"{self._name} is damaged: its frame at {stamp * self._unit:.3f} s can't be decoded")
        return frame

    def _advance(self, stamp: int) -> Any:
        for frame in self._frames:
            if frame.pts is not None and frame.pts >= stamp:
                self._last = frame.pts
                return frame if frame.pts == stamp and not frame.is_corrupt else None
        return None

    def _restart(self, keyframe: int | None) -> None:
        """Decode from a keyframe, or from the start."""
        if keyframe is None or self._container is None:
            self.close()
            self._container = self._open()
            # Later frames are then decoded while this one is stored.
            self._container.streams.video[0].codec_context.thread_type = "AUTO"
        stream = self._container.streams.video[0]
        if keyframe is not None:
            self._container.seek(keyframe, stream=stream)
        self._frames = self._container.decode(stream)

    def _open(self) -> Any:
        import av

        # Before version 19, PyAV refuses a video whose tags aren't UTF-8 unless it is told otherwise.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        return av.open(str(self.path), container_options=dict(_ONLY_VIDEOS), **lenient)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            raise ValueError(f"{self._name} is damaged, or no MP4, Matroska or AVI video: {error.strerror}") from None

    def close(self) -> None:
        container, self._container, self._frames, self._last = self._container, None, iter(()), None
        if container is not None:
            container.close()
