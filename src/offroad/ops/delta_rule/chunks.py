"""The chunked form of the delta rule, in which only the products with the state are sequential.

Work goes in rounds, each of which advances some sequences by one chunk. What a chunk needs besides the
state is worked out for many rounds at once.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from offroad.ops._indexing import take_rows
from offroad.ops.delta_rule.tokens import Tokens
from offroad.ops.delta_rule.validate import Sequences

_CHUNK = 64
_CHUNKS_AT_ONCE = {"cpu": 2}  # sized for its caches
_CHUNKS_AT_ONCE_ELSEWHERE = 64


def advance(tokens: Tokens, sequences: Sequences, longest: int, states: Tensor, out: Tensor) -> Tensor:
    """Fills the rows of `out`, and returns the last states."""
    size = min(_CHUNK, longest) if out.is_cpu else _CHUNK
    sequence, chunk, rounds = _schedule(tokens, sequences, longest, size)
    index = chunk[:, None] * size + torch.arange(size, device=out.device)
    used = index < sequences.length[sequence, None]
    rows = torch.where(used, sequences.start[sequence, None] + index, tokens.count)

    # Value heads are grouped under their key head: (batch, key heads, group, K, V).
    states = states.clone(memory_format=torch.contiguous_format).unflatten(1, (-1, tokens.group))
    for edges in _batches(rounds, _CHUNKS_AT_ONCE.get(out.device.type, _CHUNKS_AT_ONCE_ELSEWHERE)):
        batch = slice(edges[0], edges[-1])
        prepared, outputs = _prepare(tokens, rows[batch], used[batch]), []
        for begin, end in pairwise(edges):
            q, keys, values, scores, k, decay = (x[begin - edges[0] : end - edges[0]] for x in prepared)
            old = states[sequence[begin:end]]
            written = values - keys @ old
            outputs.append(q @ old + scores @ written)
            states[sequence[begin:end]] = torch.addcmul(k @ written, old, decay)
        out[rows[batch]] = torch.cat(outputs).flatten(1, 2).transpose(1, 2).to(out.dtype)
    return states.flatten(1, 2)


def _schedule(
    tokens: Tokens, sequences: Sequences, longest: int, size: int
) -> tuple[Tensor, Tensor, list[int]]:
    """Each chunk's sequence and its number in that sequence, and how many chunks each round has."""
    length, most = sequences.length, -(-longest // size)
    batch, device = length.shape[0], length.device
    if length.is_cpu:
        needed = torch.arange(most, device=device)[:, None] * size < length
        chunk, sequence = needed.nonzero().unbind(1)
        return sequence, chunk, [count for count in needed.sum(1).tolist() if count]
    if tokens.call.cu_seqlens is None:
        number = torch.arange(most * batch, device=device)
        return number % batch, number // batch, [batch] * most

    # The host does not know the lengths. First chunks go together; the others, of which the total
    # count of tokens bounds the number, go one at a time. Any that are left over hold no tokens.
    later = (tokens.count - 1) // size if most > 1 else 0
    first, number = torch.arange(batch, device=device), torch.arange(later, device=device)
    extra = (length - 1).clamp(min=0) // size
    ends = extra.cumsum(0)
    sequence = torch.searchsorted(ends, number, right=True).clamp(max=batch - 1)
    chunk = number - take_rows(ends - extra, sequence) + 1
    return torch.cat([first, sequence]), torch.cat([first * 0, chunk]), [batch, *[1] * later]


def _batches(rounds: list[int], least: int) -> Iterator[list[int]]:
    """The edges of consecutive rounds, in lists that span at least `least` chunks."""
    edges = [0]
    for end in accumulate(rounds):
        edges.append(end)
        if end - edges[0] >= least:
            yield edges
            edges = [end]
    if len(edges) > 1:
        yield edges


def _prepare(tokens: Tokens, rows: Tensor, used: Tensor) -> tuple[Tensor, ...]:
    """The factors of each chunk, as (chunks, key heads, group, ...)."""
    q, k, *rest = (x.transpose(1, 2) for x in tokens.take(rows, used))
    q, k = q[:, :, None], k[:, :, None]
    v, g, beta = (x.unflatten(1, (-1, tokens.group)) for x in rest)
    position = torch.arange(rows.shape[1], device=rows.device)
    later = position[:, None] > position

    # Each span of g is summed afresh. A difference of running sums would cancel under strong decay.
    between = torch.where(later.mT, 0, torch.where(later, g, 0).cumsum(-2).exp())
    from_start, to_end = g.cumsum(-2).exp(), between[..., -1:, :].mT
    mixing = _invert(torch.where(later, beta * (k @ k.mT) * between, 0), position) * beta.mT
    scores = (q @ k.mT) * between
    return (
        q * from_start,
        mixing @ (k * from_start),
        mixing @ v,
        scores,
        (k * to_end).mT,
        from_start[..., -1:, :],
    )


def _invert(lower: Tensor, position: Tensor) -> Tensor:
    """The inverse of I + lower, by substitution: a power series blows up when keys repeat."""
    inverse = (position[:, None] == position).to(lower.dtype)
    if lower.device.type in ("cpu", "cuda"):
        return torch.linalg.solve_triangular(lower, inverse.expand_as(lower), upper=False, unitriangular=True)
    # Other devices may lack that kernel. Invert diagonal blocks of twice the size each time.
    for level in range((len(position) - 1).bit_length()):
        block = position // (1 << level)
        corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ torch.where(corner, lower, 0) @ inverse
    return inverse
