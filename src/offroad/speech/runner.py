"""Holds the state of each slot on the device, and runs the model on what the scheduler planned."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offroad.speech import sampling
from offroad.speech.compiled import Compiled
from offroad.speech.fish.model import Model
from offroad.speech.options import LONGEST_WINDOW
from offroad.speech.replay import Replayed
from offroad.speech.scheduler import PAGE_SIZE, Request, Slice

# In place of a code: the logits were not finite.
BROKEN = -1


class Bounds(NamedTuple):
    """What the host knows of a batch. A compiled step is specialised on these, which seldom change."""

    positions: int
    ranks: int  # the largest top-k
    draws_residuals: bool


class Runner:
    def __init__(self, model: Model, slots: int) -> None:
        self.model = model

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros((slots, *shape), dtype=dtype, device=model.device)

        self.caches = model.slow.new_caches(0, PAGE_SIZE, model.dtype)
        self.page_table = zeros(-(-model.positions // PAGE_SIZE), dtype=torch.int32)
        self.lengths = zeros(dtype=torch.int32)
        self.settings = zeros(len(sampling.Settings._fields), dtype=torch.float32)
        self.seeds, self.steps, self.history = zeros(), zeros(), zeros(LONGEST_WINDOW)
        # The next frame's first code, and the hidden state that it was drawn from.
        self.first_codes, self.hidden = zeros(), zeros(model.config.slow.dim, dtype=model.dtype)
        self._batch: list[int] = []
        self._rows = self._upload([])
        self._replayed: Replayed | Compiled | None = None
        if model.device.type == "cuda":
            self._replayed = Replayed(self.step)
        elif model.device.type == "cpu":
            state = (self.lengths, self.steps, self.history, self.first_codes, self.hidden)
            self._replayed = Compiled(self.step, state, self.caches)

    def _upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.model.device)

    def admit(self, requests: Sequence[Request]) -> None:
        """The only time that the host writes a request's settings."""
        rows = self._upload([request.slot for request in requests])
        self.settings[rows] = self._upload(
            [sampling.settings_row(request.options) for request in requests], torch.float32
        )
        self.seeds[rows] = self._upload([request.seed & 0x7FFFFFFF for request in requests])
        self.steps.index_fill_(0, rows, 0)
        self.history.index_fill_(0, rows, -1)

    def map_pages(self, entries: Sequence[tuple[int, int, int]], count: int) -> None:
        """Record new pages, and grow the cache to hold `count` of them, a layer at a time."""
        held = self.caches[0][0].shape[0]
        for layer, pair in enumerate(self.caches if count > held else ()):
            keys, values = (cache.new_empty((count + count // 2, *cache.shape[1:])) for cache in pair)
            keys[:held], values[:held] = pair
            self.caches[layer] = keys, values
        if count > held and self._replayed:
            self._replayed.forget()
        if entries:
            slot, index, page = self._upload(entries).unbind(1)
            self.page_table[slot, index] = page.int()

    def _bounds(self, requests: Sequence[Request]) -> Bounds:
        pages = max(len(request.pages) for request in requests)
        ranks = min(max(request.options.top_k for request in requests), self.model.config.codebook_size + 1)
        residuals = any(sampling.draws_residuals(request.options) for request in requests)
        return Bounds(max(PAGE_SIZE << (pages - 1).bit_length(), 256), ranks, residuals)

    def _hidden(self, x: Tensor, rows: Tensor, held: Tensor, bounds: Bounds, **where: Any) -> Tensor:
        # Off the CPU, attention reads as far as the bound, not as far as each length.
        table = self.page_table[:, : bounds.positions // PAGE_SIZE]
        return self.model.hidden(
            x, self.caches, page_table=table, cache_rows=rows.int(), seqlens_k=held, **where
        )

    def prefill(self, slices: Sequence[Slice]) -> list[int]:
        """Runs the slices, packed together. Gives the first code for each one that ends its prompt."""
        columns = self._upload(
            [column for piece in slices for column in piece.request.columns[piece.start : piece.stop]]
        )
        sizes = [piece.stop - piece.start for piece in slices]
        edges = self._upload([0, *accumulate(sizes)], torch.int32)
        rows, starts, stops = self._upload(
            [(piece.request.slot, piece.start, piece.stop) for piece in slices]
        ).unbind(1)
        bounds = self._bounds([piece.request for piece in slices])
        hidden = self._hidden(
            self.model.embed(columns[:, 0], columns[:, 1:]), rows, starts.int(), bounds,
            cu_seqlens_q=edges, cu_seqlens_new=edges, max_seqlen_q=max(sizes),
        )  # fmt: skip
        self.lengths[rows] = stops.int()
        if not (last := [i for i, piece in enumerate(slices) if piece.is_last]):
            return []
        chosen = self._upload(last)
        return self._draw_first_codes(rows[chosen], hidden[edges.long()[chosen + 1] - 1], bounds).tolist()

    def decode(self, requests: Sequence[Request]) -> list[list[int]]:
        """For each request, its next frame and then the first code of the one after."""
        batch = [request.slot for request in requests]
        if batch != self._batch:
            self._batch, self._rows = batch, self._upload(batch)
        return (self._replayed or self.step)(self._rows, self._bounds(requests)).tolist()

    def step(self, rows: Tensor, bounds: Bounds) -> Tensor:
        """Finishes a frame, and begins the next. In this order the fast model never runs for a turn that has ended."""
        model, config = self.model, self.model.config
        if bounds.draws_residuals:
            settings = self._settings(rows)
            gumbel = sampling.noise(
                self.seeds[rows],
                self.steps[rows] - 1,
                range(2, config.codebooks + 1),
                min(bounds.ranks, config.codebook_size),
            )

        def choose(logits: Tensor, codebook: int) -> Tensor:
            return (
                sampling.choose_residual(logits, settings, gumbel[codebook - 1])
                if bounds.draws_residuals
                else logits.argmax(1)
            )

        codes, held = model.frame(self.hidden[rows], self.first_codes[rows], choose), self.lengths[rows]
        hidden = self._hidden(model.embed_frames(codes)[:, None], rows, held, bounds)[:, 0]
        self.lengths[rows] = held + 1
        return torch.cat([codes, self._draw_first_codes(rows, hidden, bounds)[:, None]], 1)

    def _settings(self, rows: Tensor) -> sampling.Settings:
        return sampling.Settings(*self.settings[rows].split(1, 1))

    def _draw_first_codes(self, rows: Tensor, hidden: Tensor, bounds: Bounds) -> Tensor:
        logits, history, steps = self.model.choice_logits(hidden), self.history[rows], self.steps[rows]
        gumbel = sampling.noise(self.seeds[rows], steps, range(1 + bounds.draws_residuals), bounds.ranks)
        choice = sampling.choose_token(logits, history, steps, self._settings(rows), gumbel)
        self.history[rows], self.steps[rows] = torch.cat([history[:, 1:], choice[:, None]], 1), steps + 1
        codes = self.model.code_of(choice)
        self.first_codes[rows], self.hidden[rows] = codes, hidden
        return torch.where(logits.isfinite().all(1), codes, BROKEN)
