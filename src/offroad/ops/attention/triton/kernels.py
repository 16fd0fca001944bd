"""The Triton kernels. They use no run-time tuning and nothing that the interpreter gets wrong.

`locate` checks each sequence's lengths and indices on the device, and writes a plan that the others trust.
Tensors come with a tuple of strides. Those of tokens are (batch, token, head, dim), with 0 for an absent axis.
"""

import triton
import triton.language as tl

# The columns of the plan.
Q_START, Q_LEN, ROW = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
K_START, K_LEN, VALID = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)
NEW_START, NEW_LEN, NEW_SLOT, ROTARY_START = (
    tl.constexpr(6),
    tl.constexpr(7),
    tl.constexpr(8),
    tl.constexpr(9),
)
COLUMNS = tl.constexpr(10)

SPLIT_KEYS = tl.constexpr(256)  # a sequence is split in as many parts as it has of these
PAGES_AT_ONCE = tl.constexpr(256)
MINUS_INF = tl.constexpr(float("-inf"))
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _narrow(x, dtype: tl.constexpr, INTERPRETED: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:  # whose cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        return rounded.to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def _dot(a, b, INTERPRETED: tl.constexpr):
    if INTERPRETED:  # which has no bf16 arithmetic
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _span(edges, b, total):
    """Sequence b's start and length under cumulative lengths, and whether they are in range."""
    start = tl.load(edges + b).to(tl.int64)
    end = tl.load(edges + b + 1).to(tl.int64)
    holds = (start >= 0) & (start <= end) & (end <= total)
    return tl.where(holds, start, 0), tl.where(holds, end - start, 0), holds


@triton.jit
def _given(values, b, most):
    value = tl.load(values + b).to(tl.int64)
    return value, (value >= 0) & (value <= most)


@triton.jit(
    do_not_specialize=["q_tokens", "new_tokens", "capacity", "rows", "pages", "most_q", "most_k", "positions"]
)
def locate(
    plan, cu_seqlens_q, seqlens_q, cu_seqlens_k, seqlens_k, leftpad_k, cache_rows, cu_seqlens_new, rotary_offsets,
    table, table_strides, q_tokens, new_tokens, capacity, rows, pages, most_q, most_k, positions,
    PAGE: tl.constexpr, ROTARY: tl.constexpr, ROTATES_EACH: tl.constexpr,
):  # fmt: skip
    """The rules of `validate.locate`, for one sequence."""
    b = tl.program_id(0).to(tl.int64)
    zero = b * 0
    valid = zero == 0

    q_start, q_room = zero, zero + q_tokens
    if cu_seqlens_q is not None:
        q_start, q_room, valid = _span(cu_seqlens_q, b, q_tokens)
    q_len = q_room
    if seqlens_q is not None:
        q_len, holds = _given(seqlens_q, b, q_room)
        valid &= holds
    new_start, new_len = zero, zero + new_tokens
    if cu_seqlens_new is not None:
        new_start, new_len, holds = _span(cu_seqlens_new, b, new_tokens)
        valid &= holds
    row = b
    if cache_rows is not None:
        row, holds = _given(cache_rows, b, rows - 1)
        valid &= holds

    k_first, new_slot, room = zero, zero + capacity, zero + capacity
    if cu_seqlens_k is not None:
        if table is None:
            k_first, new_slot, holds = _span(cu_seqlens_k, b, capacity)
            room = new_slot
        else:
            _, new_slot, holds = _span(cu_seqlens_k, b, 0x7FFFFFFF)
        valid &= holds
    if seqlens_k is not None:
        new_slot, holds = _given(seqlens_k, b, room - new_len)
        valid &= holds
    end = new_slot + new_len
    leftpad = zero
    if leftpad_k is not None:
        leftpad, holds = _given(leftpad_k, b, end)
        valid &= holds
    valid &= (end <= room) & (q_len <= most_q) & (end - leftpad <= most_k)

    rotary_start = new_slot
    if ROTARY:
        if rotary_offsets is not None:
            rotary_start = tl.load(rotary_offsets + b).to(tl.int64)
        needed = tl.maximum(new_len, q_len if ROTATES_EACH else tl.minimum(q_len, 1))
        valid &= (rotary_start >= 0) & (rotary_start + needed <= positions)

    if table is not None:  # only the entries in use are checked: the rest may be junk
        first = tl.minimum(leftpad, new_slot)
        in_use = valid & (first < end)
        first_page, end_page = (
            tl.where(in_use, first // PAGE, 0),
            tl.where(in_use, (end + PAGE - 1) // PAGE, 0),
        )
        bad = tl.zeros([PAGES_AT_ONCE], tl.int32)
        for start in range(first_page, end_page, PAGES_AT_ONCE):
            column = start + tl.arange(0, PAGES_AT_ONCE)
            used = column < end_page
            page = tl.load(table + row * table_strides[0] + column * table_strides[1], used, 0)
            bad |= (used & ((page < 0) | (page >= pages))).to(tl.int32)
        valid &= tl.max(bad) == 0

    plan += b * COLUMNS
    tl.store(plan + Q_START, q_start)
    tl.store(plan + Q_LEN, tl.maximum(tl.minimum(q_len, q_room), 0))
    tl.store(plan + ROW, tl.where(valid, row, 0))
    tl.store(plan + K_START, tl.where(valid, k_first + leftpad, 0))
    tl.store(plan + K_LEN, tl.where(valid, end - leftpad, 0))
    tl.store(plan + VALID, valid.to(tl.int32))
    tl.store(plan + NEW_START, new_start)
    tl.store(plan + NEW_LEN, tl.where(valid, new_len, 0))
    tl.store(plan + NEW_SLOT, new_slot)
    tl.store(plan + ROTARY_START, rotary_start)


@triton.jit
def _cache_index(table, table_strides, row, slot, used, PAGE: tl.constexpr):
    """Slots of a sequence as indices on the first two axes of a cache."""
    if table is None:
        return row + tl.zeros(slot.shape, tl.int64), slot.to(tl.int64)
    else:
        page = tl.load(table + row * table_strides[0] + (slot // PAGE) * table_strides[1], used, 0)
        return page.to(tl.int64), (slot % PAGE).to(tl.int64)


@triton.jit
def _load_cached(cache, strides, outer, inner, head, held, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    d = tl.arange(0, BLOCK_D)
    offset = outer * strides[0] + inner * strides[1] + head * strides[2]
    return tl.load(cache + offset[:, None] + d[None, :] * strides[3], held[:, None] & (d < DIM)[None, :], 0.0)


@triton.jit
def _load_heads(
    heads, step, used, cos, sin, position, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """The heads that start at these addresses, with their first PAIRS pairs rotated."""
    d = tl.arange(0, BLOCK_D)
    x = tl.load(heads[:, None] + d[None, :] * step, used[:, None] & (d < DIM)[None, :], 0.0)
    if PAIRS > 0:
        if INTERLEAVED:
            pair, partner, is_first = d // 2, d ^ 1, d % 2 == 0
        else:
            is_first = d < PAIRS
            pair, partner = tl.where(is_first, d, d - PAIRS), tl.where(is_first, d + PAIRS, d - PAIRS)
        turns = used[:, None] & (d < 2 * PAIRS)[None, :]
        angle = position.to(tl.int64)[:, None] * PAIRS + pair[None, :]
        other = tl.load(heads[:, None] + partner[None, :] * step, turns, 0.0).to(tl.float32)
        along = x.to(tl.float32) * tl.load(cos + angle, turns, 0.0).to(tl.float32)
        across = other * tl.load(sin + angle, turns, 0.0).to(tl.float32)
        turned = tl.where(is_first[None, :], along - across, along + across)
        x = _narrow(tl.where(turns, turned, x.to(tl.float32)), x.dtype, INTERPRETED)
    return x


@triton.jit(do_not_specialize=["blocks"])
def append(
    plan, k, k_strides, v, v_strides, k_new, k_new_strides, v_new, v_new_strides, table, table_strides, cos, sin,
    blocks, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_V: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_M: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Writes one block of a sequence's new (token, head) pairs to the caches."""
    b = (tl.program_id(0) // blocks).to(tl.int64)
    plan += b * COLUMNS
    index = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head = index // KV_HEADS, index % KV_HEADS
    used = token < tl.load(plan + NEW_LEN)
    source = tl.load(plan + NEW_START) + token
    outer, inner = _cache_index(
        table, table_strides, tl.load(plan + ROW), tl.load(plan + NEW_SLOT) + token, used, PAGE
    )

    k_new += b * k_new_strides[0] + source * k_new_strides[1] + head * k_new_strides[2]
    position = tl.load(plan + ROTARY_START) + token
    keys = _load_heads(
        k_new, k_new_strides[3], used, cos, sin, position, DIM, BLOCK_D, PAIRS, INTERLEAVED, INTERPRETED
    )
    k += outer * k_strides[0] + inner * k_strides[1] + head * k_strides[2]
    d = tl.arange(0, BLOCK_D)
    tl.store(k[:, None] + d[None, :] * k_strides[3], keys, used[:, None] & (d < DIM)[None, :])

    v_new += b * v_new_strides[0] + source * v_new_strides[1] + head * v_new_strides[2]
    v += outer * v_strides[0] + inner * v_strides[1] + head * v_strides[2]
    dv = tl.arange(0, BLOCK_DV)
    inside = used[:, None] & (dv < DIM_V)[None, :]
    values = tl.load(v_new[:, None] + dv[None, :] * v_new_strides[3], inside, 0.0)
    tl.store(v[:, None] + dv[None, :] * v_strides[3], values, inside)


@triton.jit
def _tanh(x):
    """From exp, which every target has. Near 0 that form cancels, and a large cap would magnify the loss."""
    square, fade = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    magnitude = (1 - fade) / (1 + fade)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def _finite(maximum):
    """What to subtract from scores: 0 while a row has seen no key, which avoids inf - inf."""
    return tl.where(maximum == MINUS_INF, 0.0, maximum)


@triton.jit(
    do_not_specialize=["blocks", "splits", "left", "right", "chunk"],
    do_not_specialize_on_alignment=["out_rows"],
)
def attend(
    plan, q, q_strides, k, k_strides, v, v_strides, table, table_strides, cos, sin, slopes, slope_strides, sinks,
    out, lse, out_rows, batch_rows, scale, softcap, left, right, chunk, blocks, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_V: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, ROTATES_EACH: tl.constexpr, CAPPED: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """One block of a sequence's (token, head) pairs that share a KV head, against one split of its keys.

    `out` is (splits, out_rows, heads, dim) and `lse` is (splits, out_rows, heads), both contiguous.
    """
    program = tl.program_id(0)
    block = blocks - 1 - program % blocks  # under a causal mask the last take longest, so they start first
    split = program // blocks % splits
    kv_head = (program // blocks // splits % KV_HEADS).to(tl.int64)
    b = (program // blocks // splits // KV_HEADS).to(tl.int64)
    plan += b * COLUMNS
    q_len = tl.load(plan + Q_LEN)
    if block * BLOCK_M // GROUP >= q_len:
        return
    k_start, k_len, row = tl.load(plan + K_START), tl.load(plan + K_LEN), tl.load(plan + ROW)
    index = block * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head = index // GROUP, kv_head * GROUP + index % GROUP
    used = token < q_len
    q_row = (tl.load(plan + Q_START) + token).to(tl.int64)

    # The keys that each row sees. A row with none is left out of the block's range.
    position = token + (k_len - q_len)
    begin, end = tl.zeros([BLOCK_M], tl.int32), tl.zeros([BLOCK_M], tl.int32) + k_len
    if left >= 0:
        begin = tl.maximum(position, left) - left
    if right >= 0:
        end = tl.minimum(position, k_len - 1 - right) + right + 1
    if chunk > 0:
        chunk_start = tl.maximum(position, 0) // chunk * chunk
        begin = tl.maximum(begin, chunk_start)
        end = tl.where(position < 0, 0, tl.minimum(end, chunk_start + chunk))
    sees = used & (begin < end)
    begin, end = tl.where(sees, begin, k_len), tl.where(sees, end, 0)
    first, last = tl.min(begin), tl.max(end)
    # By the sequence alone, so that its result does not depend on the batch.
    count = tl.maximum(last - first, 1)
    parts = tl.minimum((count + SPLIT_KEYS - 1) // SPLIT_KEYS, splits)
    share = ((count + parts - 1) // parts + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    first += split * share
    last = tl.minimum(last, first + share)

    q += b * q_strides[0] + q_row * q_strides[1] + head * q_strides[2]
    turn = tl.load(plan + ROTARY_START) + token * ROTATES_EACH
    queries = _load_heads(
        q, q_strides[3], sees, cos, sin, turn, DIM, BLOCK_D, PAIRS, INTERLEAVED, INTERPRETED
    )
    if slopes is not None:
        slope = tl.load(slopes + b * slope_strides[0] + head * slope_strides[1])

    maximum, total = tl.full([BLOCK_M], MINUS_INF, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # a sink is a first key with no value
        maximum = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), maximum)
        total = tl.exp(maximum - _finite(maximum))
    weighted = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    # Counted from 0: Triton 3.9 neither vectorises nor pipelines the loads of a loop from `first`.
    for step in range((tl.maximum(last - first, 0) + BLOCK_N - 1) // BLOCK_N):
        key = first + step * BLOCK_N + tl.arange(0, BLOCK_N)
        held = key < last  # other slots may hold NaN, so they are never read
        outer, inner = _cache_index(table, table_strides, row, k_start + key, held, PAGE)
        keys = _load_cached(k, k_strides, outer, inner, kv_head, held, DIM, BLOCK_D)
        scores = _dot(queries, tl.trans(keys), INTERPRETED) * scale
        if CAPPED:
            scores = _tanh(scores / softcap) * softcap
        if slopes is not None:
            scores -= slope[:, None] * tl.abs(position[:, None] - key[None, :]).to(tl.float32)
        visible = (key[None, :] >= begin[:, None]) & (key[None, :] < tl.minimum(end, last)[:, None])
        scores = tl.where(visible, scores, MINUS_INF)

        raised = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - _finite(raised)[:, None]), tl.exp(maximum - _finite(raised))
        values = _load_cached(v, v_strides, outer, inner, kv_head, held, DIM_V, BLOCK_DV)
        weighted = weighted * decay[:, None] + _dot(
            _narrow(weights, values.dtype, INTERPRETED), values, INTERPRETED
        )
        total = total * decay + tl.sum(weights, 1)
        maximum = raised

    # An out-of-range sequence could not raise; let it not pass for an answer.
    nan = tl.full([BLOCK_M], NAN_BITS, tl.int32).to(tl.float32, bitcast=True)
    total = tl.where(tl.load(plan + VALID) == 0, nan, tl.where(total == 0, 1.0, total))
    place = (split.to(tl.int64) * out_rows + b * batch_rows + q_row) * (KV_HEADS * GROUP) + head
    dv = tl.arange(0, BLOCK_DV)
    result = _narrow(weighted / total[:, None], out.dtype.element_ty, INTERPRETED)
    tl.store(out + place[:, None] * DIM_V + dv[None, :], result, used[:, None] & (dv < DIM_V)[None, :])
    if lse is not None:
        tl.store(lse + place, maximum + tl.log(total), used)


@triton.jit(do_not_specialize=["out_rows", "batch_rows", "most_q", "splits"])
def combine(
    plan, parts, part_lses, out, lse, out_rows, batch_rows, most_q, splits,
    HEADS: tl.constexpr, DIM_V: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_S: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Merges the splits of one head of one token."""
    program = tl.program_id(0).to(tl.int64)
    head, token, b = program % HEADS, program // HEADS % most_q, program // HEADS // most_q
    plan += b * COLUMNS
    if token >= tl.load(plan + Q_LEN):
        return
    place = (b * batch_rows + tl.load(plan + Q_START) + token) * HEADS + head
    split, dv = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_DV)
    places = split.to(tl.int64) * out_rows * HEADS + place
    logs = tl.load(part_lses + places, split < splits, MINUS_INF)
    values = tl.load(
        parts + places[:, None] * DIM_V + dv[None, :], (split < splits)[:, None] & (dv < DIM_V)[None, :], 0.0
    )
    maximum = tl.max(logs)
    weights = tl.exp(logs - _finite(maximum))
    total = tl.sum(weights)
    total = tl.where(total == 0, 1.0, total)
    result = tl.sum(values * weights[:, None], 0) / total
    tl.store(out + place * DIM_V + dv, _narrow(result, out.dtype.element_ty, INTERPRETED), dv < DIM_V)
    if lse is not None:
        tl.store(lse + place, maximum + tl.log(total))
