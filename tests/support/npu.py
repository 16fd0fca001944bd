"""An emulated `npu`: CPU tensors behind a device that refuses what accelerators refuse.

It changes torch for the whole process, so only tests in tests/npu, which get their own, may start it.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

# The Ascend 310P has no bf16.
refused_dtypes = {torch.float64, torch.complex64, torch.complex128}

_SYNCS = {
    aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2,
    aten.unique_consecutive, aten.unique_dim, aten.bincount, aten._linalg_check_errors,
}  # fmt: skip
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Fault(RuntimeError):
    pass


class State:
    reading_back = True  # set False around the code under test


def _inspect(op, args, kwargs):
    packet = op.overloadpacket
    masks = packet in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    counts = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if not State.reading_back and (packet in _SYNCS or masks or counts):
        raise Fault(f"{op} syncs with the host")
    if packet is aten.upsample_linear1d and args[1] and args[1][0] < args[0].shape[-1]:
        raise Fault("linear downsampling faults")
    stray = [x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.dim() > 0]
    if stray and packet not in (aten.copy_, aten._to_copy, *_INDEXING):
        raise Fault(f"{op} mixes CPU and npu tensors")


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype in refused_dtypes:
            raise Fault(f"this device has no {host.dtype}")
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="npu:0"
            )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"npu({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        # Inference mode skips the step that breaks composite ops down, and our SDPA with it.
        if op is aten.scaled_dot_product_attention.default:
            return _sdpa(*args, **kwargs)
        if op is aten.upsample_linear1d.vec:  # whose Python decomposition would hide the kernel
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        _inspect(op, args, kwargs)
        leaves = torch.device(kwargs.get("device") or "npu").type == "cpu"
        if not State.reading_back and (leaves or (op is aten.copy_.default and not isinstance(args[0], cls))):
            raise Fault("a copy to the CPU syncs with the host")
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        wrappers = {id(x.host): x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)}
        args, kwargs = tree_map(lambda x: x.host if isinstance(x, cls) else x, (args, kwargs))
        result = op(*args, **kwargs)
        if leaves or (op is aten.copy_.default and id(args[0]) not in wrappers):
            return result

        def wrap(x):
            if not isinstance(x, torch.Tensor):
                return x
            return wrappers[id(x)] if op._schema.is_mutable and id(x) in wrappers else cls(x)

        return tree_map(wrap, result)


def _factory(op):
    return lambda *args, **kwargs: NpuTensor(op(*args, **kwargs | {"device": "cpu"}))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _sdpa(query, key, value, attn_mask=None, *args, **kwargs):
    if attn_mask is not None and attn_mask.shape[-2:] != (query.shape[-2], key.shape[-2]):
        raise Fault("the attention mask must not be broadcast over queries or keys")
    mask = None if attn_mask is None else attn_mask.host
    return NpuTensor(
        aten.scaled_dot_product_attention(query.host, key.host, value.host, mask, *args, **kwargs)
    )


@functools.cache
def start():
    _setup_privateuseone_for_python_backend("npu")
    # Autograd's device thread frees Python's tensors after `backward` returns, and aborts if Python is exiting.
    torch.autograd.set_multithreading_enabled(False)
    library = start.library = torch.library.Library("aten", "IMPL")
    for op in (
        aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start,
        aten.arange.start_step, aten.eye.default,
    ):  # fmt: skip
        library.impl(op, _factory(op), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _sdpa, "AutogradPrivateUse1")


def without_sync(function):
    def call(*args, **kwargs):
        State.reading_back = False
        try:
            return function(*args, **kwargs)
        finally:
            State.reading_back = True

    return call
