"""The one thread that uses the model. It runs the engine for all requests, and never waits for a reader.

One thread, because each thread that calls torch gets a pool of its own, and the pools would fight for the cores.
"""

import ctypes
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from offroad.speech.fish.codec_layers import Carried
from offroad.speech.options import options_from
from offroad.speech.scheduler import Request
from offroad.speech.server import limits
from offroad.speech.server.metrics import Metrics
from offroad.speech.speaker import WHOLE_FRAMES_AT_ONCE, Script, Speaker

log = logging.getLogger("offroad.serve")

# How long an idle engine waits for another request: a share of a step, and at most these seconds.
_GATHER_SHARE, _MOST_GATHER_SECONDS = 0.03, 0.01
_IDLE_SECONDS = 0.5


def _return_free_memory() -> None:
    """glibc would keep much of what the busiest moment used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclass(eq=False)
class Job:
    """One request for speech. Frames are kept as codes, which are tiny, until its reader has room for audio."""

    streamed: bool
    # Called in the worker's thread: with samples, and then with None or with what went wrong.
    deliver: Callable[[np.ndarray | Exception | None], None]
    cancelled: bool = False
    taken: int = 0  # samples that the reader has had

    # Only the worker writes these.
    generated: bool = False  # it needs no slot any more
    finish: str = "stop"
    frames: int = 0  # decoded so far
    requests: Iterator[Request | None] = field(default_factory=lambda: iter(()))
    current: Request | None = None
    undecoded: deque[Request] = field(default_factory=deque)
    position: int = 0  # within the first of them
    carried: Carried = field(default_factory=dict)

    @property
    def frames_at_once(self) -> int:
        """The codec is faster on several frames. A stream's pieces grow only as its listener's buffer does."""
        return min(1 + self.frames // 8, 8) if self.streamed else WHOLE_FRAMES_AT_ONCE


class Worker:
    def __init__(self, speaker: Speaker, slots: int, metrics: Metrics) -> None:
        self.speaker, self._engine, self._slots = speaker, speaker._engine, slots
        self._arrived: deque[Job] = deque()  # the only one that another thread adds to
        self._waiting: deque[Job] = deque()
        self.generating: list[Job] = []
        self._started: list[Job] = []
        self._wake = threading.Event()
        self._metrics = metrics
        self._step_seconds = 0.0

    def submit(self, job: Job, script: Script) -> None:
        job.requests = self.speaker._requests(script)
        self._arrived.append(job)
        self.wake()

    def wake(self) -> None:
        """To be called when a job is cancelled, or its reader takes some audio."""
        self._wake.set()

    def try_out(self) -> None:
        """Makes one frame, on an idle engine. It raises if the device does not work."""
        script = self.speaker._script("Hello.", [], options_from(seed=0, max_frames=1))
        for frames in self._engine.frames(next(filter(None, self.speaker._requests(script)))):
            self.speaker._decode(frames, {})

    def run(self) -> None:
        while True:
            self._wake.clear()
            if not self._round() and not self._wake.wait(_IDLE_SECONDS):
                _return_free_memory()
                self._wake.wait()

    def _gather(self) -> None:
        """Requests that come together should start together, or the later ones cost a step of their own."""
        seen = 0
        while seen < len(self._arrived) < self._slots:
            seen = len(self._arrived)
            time.sleep(min(_GATHER_SHARE * self._step_seconds, _MOST_GATHER_SECONDS))

    def _round(self) -> bool:
        """A frame for each job that has a slot, and some audio for each with room. Says whether it did anything."""
        if not self._started:
            self._gather()
        while self._arrived:
            self._waiting.append(self._arrived.popleft())
        self._waiting = deque(job for job in self._waiting if not job.cancelled)
        for job in [job for job in self._started if job.cancelled]:
            self._drop(job)
        while self._waiting and len(self.generating) < self._slots:
            self.generating.append(job := self._waiting.popleft())
            self._started.append(job)

        busy = bool(self.generating) or self._engine.has_work
        for job in [job for job in self.generating if job.current is None]:
            self._attempt(self._next_turn, job)
        if self._engine.has_work:
            self._step()
        for job in [job for job in self.generating if job.current and job.current.finish]:
            self._attempt(self._next_turn, job)
        decoded = [self._attempt(self._decode, job) for job in list(self._started) if not job.cancelled]
        return busy or any(decoded)

    def _step(self) -> None:
        requests = [job.current for job in self.generating if job.current]
        before = sum(len(request.frames) for request in requests)
        start = time.perf_counter()
        try:
            self._engine.step()
            self._step_seconds = time.perf_counter() - start
        except Exception:
            # The engine has failed its requests and begun afresh. If even that does not work, the server ends.
            log.exception("a step of the engine failed")
            self._metrics.failures.inc()
            self.try_out()
        self._metrics.frames.inc(sum(len(request.frames) for request in requests) - before)

    def _attempt(self, work: Callable[[Job], bool], job: Job) -> bool:
        try:
            return work(job)
        except Exception as error:
            self._drop(job)
            job.deliver(error)
            return True

    def _next_turn(self, job: Job) -> bool:
        if job.current and job.current.finish == "length":
            job.finish = "length"
        try:
            job.current = next(job.requests)
        except StopIteration:
            self._free_slot(job)
        if job.current:
            job.undecoded.append(self._engine.submit(job.current))
        return True

    def _decode(self, job: Job) -> bool:
        if not job.undecoded or job.frames - job.taken // self.speaker._codec.hop >= limits.BACKLOG_FRAMES:
            return False
        turn = job.undecoded[0]
        frames = turn.frames[job.position : job.position + job.frames_at_once]
        if len(frames) < job.frames_at_once and not turn.finish:
            return False
        if frames:
            samples = self.speaker._decode(frames, job.carried).numpy()
            job.position, job.frames = job.position + len(frames), job.frames + len(frames)
            job.deliver(samples)
        if turn.finish and job.position == len(turn.frames):
            job.undecoded.popleft()
            job.position, job.carried = 0, {}
            if job.generated and not job.undecoded:
                self._drop(job)
                job.deliver(None)
        return True

    def _free_slot(self, job: Job) -> None:
        if job.current:
            self._engine.cancel(job.current)
        if job in self.generating:
            self.generating.remove(job)
        job.current, job.requests, job.generated = None, iter(()), True

    def _drop(self, job: Job) -> None:
        self._free_slot(job)
        self._started.remove(job)
        job.undecoded.clear()
        job.carried = {}
