"""ggml's matrix product, called through its C interface. `make bench` builds it for this CPU."""

import ctypes
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.harness import Unavailable

FOLDER = Path(__file__).parent.parent / "build/upstream/ggml/build/bin"
TYPES = {32: 0, 16: 30, 8: 8, 4: 2}  # by bits: F32, BF16, Q8_0 and Q4_0


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("describes_only", c_bool))


_SIGNATURES = {  # the result, then the parameters
    "init": (c_void_p, _Memory),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


@cache
def _library():
    try:
        library = ctypes.CDLL(str(next(FOLDER.glob("libggml-cpu.*"))))
    except StopIteration:
        raise Unavailable("not built") from None
    ggml = SimpleNamespace()
    for name, (result, *parameters) in _SIGNATURES.items():
        setattr(ggml, name, ctypes.CFUNCTYPE(result, *parameters)((f"ggml_{name}", library)))
    ggml.log_set(_SILENCE, None)
    ggml.cpu = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(ggml.cpu, torch.get_num_threads())
    return ggml


def _layouts(ggml):
    """The buffer types, in llama.cpp's order: those that repack the weights come first."""
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extra = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(ggml.backend_get_device(ggml.cpu))
    return [*takewhile(bool, (extra[i] for i in count())), ggml.backend_cpu_buffer_type()]


def products(x, weight, bits, copies):
    """A function that multiplies fp32 x by each of `copies` copies of the weight, as one graph."""
    ggml, (outputs, depth) = _library(), weight.shape
    weight, out = weight.float(), torch.empty(len(x), outputs)
    stored = torch.empty_like(weight)
    size = ggml.quantize_chunk(TYPES[bits], weight.data_ptr(), stored.data_ptr(), 0, outputs, depth, None)

    def free(contexts, buffers):
        for context, buffer in zip(contexts, buffers, strict=True):
            ggml.backend_buffer_free(buffer)
            ggml.free(context)

    for layout in _layouts(ggml):
        contexts = held, working = [ggml.init(_Memory(16 << 20, None, True)) for _ in range(2)]
        weights = [ggml.new_tensor_2d(held, TYPES[bits], depth, outputs) for _ in range(copies)]
        rows = ggml.new_tensor_2d(working, TYPES[32], depth, len(x))
        results = [ggml.mul_mat(working, each, rows) for each in weights]
        kinds = (layout, ggml.backend_cpu_buffer_type())
        buffers = list(map(ggml.backend_alloc_ctx_tensors_from_buft, contexts, kinds))
        if ggml.backend_supports_op(ggml.cpu, results[0]):
            break
        free(contexts, buffers)

    graph = ggml.new_graph(working)
    ggml.backend_tensor_set(rows, x.data_ptr(), 0, x.nbytes)
    for each, result in zip(weights, results, strict=True):
        ggml.backend_tensor_set(each, stored.data_ptr(), 0, size)
        ggml.build_forward_expand(graph, result)

    def run():
        ggml.backend_graph_compute(ggml.cpu, graph)
        ggml.backend_tensor_get(results[0], out.data_ptr(), 0, out.nbytes)
        return out

    weakref.finalize(run, free, contexts, buffers)
    return run
