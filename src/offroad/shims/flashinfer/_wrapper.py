"""What the batch wrappers share: `plan` checks a batch on the host and keeps it, and `run` reads no value back."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._modes import is_watched
from offroad.shims._common import overwrite
from offroad.shims.flashinfer._batch import Batch, Scoring
from offroad.shims.flashinfer._tensors import check, check_choice, check_indices, check_layout, dtype_of
from offroad.shims.flashinfer.quantization import segment_packbits

# Each names a kernel for the same result. "cudnn" counts its offsets in elements, and is refused.
_BACKENDS = ("auto", "fa2", "fa3", "trtllm-gen", "cutlass", "cute-dsl")

_CHANGED = (
    "{} changed between plan and run, and offroad cannot tell whether it was on the host. It uses the planned "
    "values, as CUDA does for a host tensor. For a tensor on the device CUDA would read the new ones: plan again."
)

DType = str | torch.dtype


class Form(NamedTuple):
    """The tensors that a plan is for."""

    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    page: tuple[int, ...]  # its size, or nothing without pages
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype

    def check(self, tokens: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        check("q, as planned,", q, [tokens, self.heads, self.dim], [self.q_dtype])
        rows = ["pages" if self.page else "tokens", *self.page, self.kv_heads]
        check("k, as planned and with tokens before heads,", k, [*rows, self.dim], [self.kv_dtype])
        check("v, as planned and with tokens before heads,", v, [*rows, self.dim_v], [self.kv_dtype])


def form_of(
    heads: int,
    kv_heads: int,
    dim: int,
    dim_v: int | None,
    page_size: int | None,
    q_data_type: DType,
    kv_data_type: DType | None,
    o_data_type: DType | None,
) -> Form:
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise InputError(f"num_qo_heads = {heads} must be a multiple of num_kv_heads = {kv_heads}")
    if page_size is not None and page_size < 1:
        raise InputError(f"page_size must be 1 or more, not {page_size}")
    return Form(
        heads,
        kv_heads,
        dim,
        dim if dim_v is None else dim_v,
        () if page_size is None else (page_size,),
        dtype_of("q_data_type", q_data_type),
        dtype_of("kv_data_type", kv_data_type or q_data_type),
        dtype_of("o_data_type", o_data_type or q_data_type),
    )


def spans(name: str, indptr: Tensor, batch: int | None = None, total: int = 2**31 - 1) -> Tensor:
    """The lengths between cumulative offsets, on the host."""
    check_indices(name, indptr, "batch + 1" if batch is None else batch + 1)
    edges = indptr.cpu().long()
    if len(edges) == 0 or edges[0] < 0 or edges[-1] > total or (edges.diff() < 0).any():
        raise InputError(f"{name} must rise from 0 to at most {total}")
    return edges.diff()


def longest(lengths: Tensor) -> int:
    return max(lengths.tolist(), default=0)


def paged_lengths(
    prefix: str,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    page_size: int,
    seq_lens: Tensor | None,
    batch: int | None = None,
) -> Tensor:
    """Each sequence's keys, on the host. `prefix` starts the three tensors' names."""
    check_indices(f"{prefix}indices", indices, "pages")
    pages = spans(f"{prefix}indptr", indptr, batch, min(len(indices), (2**31 - 1) // page_size))
    check_indices(f"{prefix}last_page_len", last_page_len, len(pages))
    last, used = last_page_len.cpu(), pages > 0
    if (used & ((last < 0) | (last > page_size))).any():
        raise InputError(f"{prefix}last_page_len must lie between 0 and page_size = {page_size}")
    lengths = ((pages - 1) * page_size + last) * used
    if seq_lens is not None and not torch.equal(seq_lens.cpu().flatten().long(), lengths):
        raise InputError(
            f"seq_lens disagrees with the lengths that {prefix}indptr and {prefix}last_page_len give"
        )
    return lengths


def packed_masks(
    custom_mask: Tensor | None, packed_custom_mask: Tensor | None, bits: Tensor
) -> dict[str, Tensor | None]:
    """`bits` has each sequence's queries times its keys. A packed mask comes before the other."""
    if packed_custom_mask is not None:
        indptr = F.pad(((bits + 7) // 8).cumsum(0), (1, 0))
        check("packed_custom_mask", packed_custom_mask, ["bytes"], [torch.uint8])
        if len(packed_custom_mask) < indptr[-1]:
            raise InputError(
                f"packed_custom_mask has {len(packed_custom_mask)} bytes, but the batch needs {int(indptr[-1])}"
            )
        return {"custom_mask": packed_custom_mask, "mask_indptr": indptr.int()}
    if custom_mask is None:
        return {"custom_mask": None, "mask_indptr": None}
    check("custom_mask", custom_mask, None, [torch.bool, torch.uint8])
    if custom_mask.numel() < bits.sum():
        raise InputError(
            f"custom_mask has {custom_mask.numel()} items, but the batch needs {int(bits.sum())}"
        )
    packed, indptr = segment_packbits(custom_mask.flatten().cpu(), F.pad(bits.cumsum(0), (1, 0)), "little")
    return {"custom_mask": packed, "mask_indptr": indptr}


def _has_no_side(x: Tensor) -> bool:
    """Whether the redirect cannot tell the host's from the device's here. Such tensors share one device object."""
    return x.is_cpu and x.device is (x[:0] + 0).device


class Wrapper:
    """Engines read and set upstream's private attributes, so options and index tensors lie under those names."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        backend: str,
        **buffers: Tensor | None,
    ) -> None:
        if not isinstance(workspace, Tensor):
            raise InputError(f"float_workspace_buffer must be a tensor, not {type(workspace).__name__}")
        check_layout(kv_layout)
        if backend == "cudnn":
            raise NotImplementedError(
                "offroad does not support backend='cudnn', whose offsets count elements"
            )
        check_choice("backend", backend, _BACKENDS)
        self.device = workspace.device
        for name, buffer in buffers.items():
            if use_cuda_graph and not (buffer is None and "mask" in name):
                dtype = torch.uint8 if name == "custom_mask" else torch.int32
                check(f"with use_cuda_graph, the buffer for {name}", buffer, ["size"], [dtype], self.device)  # type: ignore[arg-type]
            setattr(self, f"_{name}_buf", buffer)
        self._kv_layout, self._use_cuda_graph, self._backend = kv_layout, use_cuda_graph, backend
        self._form: Form | None = None
        self._tokens = 0
        self._has_mask = False
        self._as_planned: list[tuple[str, Tensor, Tensor]] = []  # a name, a tensor with no side, and its copy
        self._bounds: tuple[int | None, int | None] = None, None
        self.reset_workspace_buffer(workspace, workspace.new_empty(0, dtype=torch.uint8))

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """They are kept for whoever reads them back. The op needs no workspace."""
        self._float_workspace_buffer, self._int_workspace_buffer = (
            float_workspace_buffer,
            int_workspace_buffer,
        )

    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes that any plan needs in the two workspaces."""
        return 0, 0

    def end_forward(self) -> None:
        """Does nothing, as upstream's does."""

    def _keep(
        self, form: Form, scoring: Scoring, tokens: int, bounds: tuple[int, int], **tensors: Tensor | None
    ) -> None:
        """A CUDA graph reads fixed memory, so for one the tensors are copied into the caller's buffers."""
        scoring.check()
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if self._use_cuda_graph:
            for name, tensor in given.items():
                self._check_room(name, len(tensor))
        self._as_planned = []
        for name, tensor in given.items():
            if self._use_cuda_graph:
                overwrite(self._buffer(name)[: len(tensor)], tensor)
                continue
            # As upstream, this copies a host tensor, and keeps one that is on the device by reference.
            setattr(self, f"_{name}_buf", kept := tensor.to(self.device))
            if _has_no_side(kept):
                self._as_planned.append((name, kept, kept.clone()))
        self._form, self._tokens, self._has_mask = form, tokens, "custom_mask" in given
        self._bounds = (None, None) if self._use_cuda_graph else bounds
        self._score(scoring)

    def _check_room(self, name: str, size: int) -> None:
        if (buffer := self._buffer(name)) is None:
            raise InputError(f"with use_cuda_graph, a custom mask needs {name}_buf")
        if size > len(buffer) or (size < len(buffer) and not name.endswith(("indices", "custom_mask"))):
            raise InputError(
                f"with use_cuda_graph, {name} must fit its buffer of {len(buffer)} items, but has {size}"
            )

    def _buffer(self, name: str) -> Tensor:
        return getattr(self, f"_{name}_buf")

    def _score(self, scoring: Scoring) -> None:
        for name, value in scoring._asdict().items():
            setattr(self, f"_{name}", value)

    def _planned(self, window_left: int | None = None) -> tuple[Form, Scoring]:
        if self._form is None:
            raise InputError("plan must be called before run")
        if not is_watched():
            self._undo_changes()
        scoring = Scoring._make(getattr(self, f"_{name}") for name in Scoring._fields)
        return self._form, scoring if window_left is None else scoring._replace(window_left=window_left)

    def _undo_changes(self) -> None:
        """It compares values, since torch counts no writes in inference mode."""
        for name, kept, planned in self._as_planned:
            if self._buffer(name) is kept and not torch.equal(kept, planned):
                setattr(self, f"_{name}_buf", planned)
                warnings.warn(_CHANGED.format(name), RuntimeWarning, stacklevel=4)

    def _batch(self, qo_indptr: Tensor, kv_indptr: Tensor, kv_lens: Tensor, pages: Tensor | None) -> Batch:
        mask = [self._buffer(name) if self._has_mask else None for name in ("custom_mask", "mask_indptr")]
        return Batch(
            qo_indptr.int(),
            kv_indptr.int(),
            kv_lens.int(),
            None if pages is None else pages.int(),
            *self._bounds,
            *mask,
        )

    def _paged_batch(self, qo_indptr: Tensor, page_size: int) -> Batch:
        """From the tensors as they are now: a program may change them between `plan` and `run`."""
        edges = self._buffer("paged_kv_indptr") * page_size
        room = edges.diff()
        lengths = torch.where(room > 0, room - page_size + self._buffer("paged_kv_last_page_len"), 0)
        return self._batch(qo_indptr, edges, lengths, self._buffer("paged_kv_indices"))
