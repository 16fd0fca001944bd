"""`return_intermediate_states`: the state with which each chunk starts."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# From the inputs that have an axis of tokens, and three keywords, to the result and the last state.
Run = Callable[..., tuple[Tensor, Any]]


def run_chunked(
    run: Run,
    inputs: tuple[Tensor, ...],
    state: Tensor | None,
    keeps_state: bool,
    cu_seqlens: Tensor | None,
    size: int | None,
) -> tuple[Any, ...]:
    """With a `size`, a third result has those states, (batch, chunks, ...), at the cost of a second pass."""
    out, final = run(
        *inputs, initial_state=state, output_final_state=keeps_state or bool(size), cu_seqlens=cu_seqlens
    )
    if not size:
        return out, final
    first = torch.zeros_like(final) if state is None else state.float()
    spans = [(0, out.shape[1])] if cu_seqlens is None else pairwise(cu_seqlens.tolist())
    states = [first[: len(out), None][:, :0]]
    for number, (begin, end) in enumerate(spans):
        state = first if cu_seqlens is None else first[number, None]
        for start in range(begin, end, size):
            if start > begin:
                _, state = run(
                    *(x[:, start - size : start] for x in inputs),
                    initial_state=state,
                    output_final_state=True,
                )
            states.append(state[:, None])
    return out, final if keeps_state else None, torch.cat(states, 1).to(inputs[1].dtype)
