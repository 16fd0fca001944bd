"""Decides what runs next: admission, chunked prefill, the prefix cache and finishing. It holds no tensors."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from offroad.speech.options import Options
from offroad.speech.pages import Pages, page_key

Frame = tuple[int, ...]  # a code from each codebook
Column = tuple[int, ...]  # a token, then a frame

PAGE_SIZE = 16


@dataclass(eq=False)
class Request:
    """One turn of speech."""

    columns: list[Column]  # the prompt, to which each frame is added
    options: Options
    seed: int
    max_frames: int
    frames: list[Frame] = field(default_factory=list)
    finish: str | None = None  # stop, length, cancelled or error
    error: BaseException | None = None
    slot: int = -1
    computed: int = 0  # columns whose keys and values are in the cache
    reused: int = 0  # those of them that were found there
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages

    def check(self) -> None:
        if self.error is not None:
            raise RuntimeError(f"speech failed: {self.error}") from self.error


class Slice(NamedTuple):
    request: Request
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.request.columns)


class Scheduler:
    def __init__(self, slots: int, prefill_size: int, cached_positions: int) -> None:
        self.pages = Pages(cached_positions // PAGE_SIZE)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._free_slots, self._prefill_size = list(reversed(range(slots))), prefill_size
        self._new_pages: list[tuple[int, int, int]] = []

    def admit(self) -> list[Request]:
        admitted = []
        while self.waiting and self._free_slots:
            request = self.waiting.popleft()
            request.slot = self._free_slots.pop()
            self._reuse_prefix(request)
            self.running.append(request)
            admitted.append(request)
        # Only now, so that a long text's next turn finds the whole of its last one.
        self.pages.trim()
        return admitted

    def plan_prefill(self) -> list[Slice]:
        slices, room = [], self._prefill_size
        for request in self.running:
            if count := min(room, len(request.columns) - request.computed):
                slices.append(Slice(request, request.computed, request.computed + count))
                self._reserve(request, request.computed + count)
                room -= count
        return slices

    def plan_decode(self) -> list[Request]:
        ready = [request for request in self.running if request.computed == len(request.columns)]
        for request in ready:
            self._reserve(request, request.computed + 1)
        return ready

    def take_new_pages(self) -> list[tuple[int, int, int]]:
        """The (slot, index, page) entries that the page table has gained."""
        entries, self._new_pages = self._new_pages, []
        return entries

    def prefilled(self, piece: Slice, stops: bool) -> None:
        self._advance(piece.request, piece.stop)
        if piece.is_last and stops:
            self.finish(piece.request, "stop")

    def decoded(self, request: Request, column: Column, stops: bool) -> None:
        """`stops` says that the token after this frame ends the turn."""
        request.columns.append(column)
        request.frames.append(column[1:])
        self._advance(request, len(request.columns))
        if len(request.frames) >= request.max_frames:
            self.finish(request, "length")
        elif stops:
            self.finish(request, "stop")

    def finish(self, request: Request, reason: str) -> None:
        if request in self.running:
            self.running.remove(request)
            self.pages.release(request.pages)
            self._free_slots.append(request.slot)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.finish = request.finish or reason

    def _next_key(self, request: Request) -> bytes:
        start = len(request.keys) * PAGE_SIZE
        return page_key(request.keys[-1] if request.keys else b"", request.columns[start : start + PAGE_SIZE])

    def _reuse_prefix(self, request: Request) -> None:
        # The last column is always computed, since its output gives the first token.
        while request.computed + PAGE_SIZE < len(request.columns):
            key = self._next_key(request)
            if (page := self.pages.share(key)) is None:
                return
            self._add_page(request, page)
            request.keys.append(key)
            request.reused = request.computed = request.computed + PAGE_SIZE

    def _reserve(self, request: Request, positions: int) -> None:
        while len(request.pages) * PAGE_SIZE < positions:
            self._add_page(request, self.pages.take())

    def _add_page(self, request: Request, page: int) -> None:
        self._new_pages.append((request.slot, len(request.pages), page))
        request.pages.append(page)

    def _advance(self, request: Request, computed: int) -> None:
        request.computed = computed
        while (len(request.keys) + 1) * PAGE_SIZE <= computed:
            request.keys.append(self._next_key(request))
            self.pages.remember(request.pages[len(request.keys) - 1], request.keys[-1])
