"""CUDA idioms, as a hosted program. `idioms.py DEVICE` prints what became of each, in each place."""

import io
import json
import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import offroad

IDIOMS, CPU_ONLY, NPU_ONLY = {}, set(), set()
PLACES = ("first", "thread", "spawn")
DEVICE = sys.argv[-1]


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


def cpu_idiom(function):
    """The emulated npu has no storages, generators, autocast or memory figures."""
    CPU_ONLY.add(function.__name__)
    return idiom(function)


def npu_idiom(function):
    NPU_ONLY.add(function.__name__)
    return idiom(function)


def names(device):
    return [name for name in IDIOMS if name not in (CPU_ONLY if device == "npu" else NPU_ONLY)]


def holds(tensor, values, dtype=None):
    assert tensor.device.type == DEVICE and dtype in (None, tensor.dtype), (tensor.device, tensor.dtype)
    assert tensor.cpu().tolist() == values, tensor


@idiom
def tensor_cuda():
    x = torch.tensor([1, 2])
    for moved in (
        x.cuda(),
        x.cuda(0),
        x.cuda("cuda:0"),
        x.cuda(device=0, non_blocking=True),
        x.cuda().cuda(),
    ):
        holds(moved, [1, 2])
    holds(x.cuda(x.cuda().device), [1, 2])
    image = torch.ones(1, 2, 3, 3).cuda(memory_format=torch.channels_last)
    assert image.is_contiguous(memory_format=torch.channels_last)


@idiom
def tensor_to():
    x = torch.tensor([1, 2])
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0):
        holds(x.to(device), [1, 2], torch.int64)
        holds(x.to(device, torch.float16, True), [1, 2], torch.float16)
        holds(x.to(dtype=torch.int32, device=device), [1, 2], torch.int32)
    assert x.to(torch.float32).is_cpu and x.to("cpu") is x and x.to("meta").is_meta


@idiom
def integer_devices():
    local_rank = 0
    holds(torch.ones(1, device=torch.device(local_rank)), [1])
    holds(torch.ones(1, device=torch.cuda.current_device()), [1])
    holds(torch.ones(1, device=torch.ones(1).cuda().get_device()), [1])


@idiom
def bad_devices_are_errors():
    for name in ("cuda:x", "cudaa", "cuda:-1"):
        with pytest.raises(RuntimeError, match="device"):
            torch.ones(1, device=name)
    with pytest.raises(RuntimeError, match="must be a cuda device"):
        torch.ones(1).cuda("meta")


@cpu_idiom
def every_index_is_the_cpu():
    holds(torch.ones(1, device="cuda:3") + torch.ones(1).cuda(1), [2])


@npu_idiom
def a_missing_index_is_an_error():
    with pytest.raises(RuntimeError, match="cuda:3 would be npu:3, but the device count is 1"):
        torch.ones(1, device="cuda:3")


@idiom
def transfers_copy():
    host = torch.zeros(2)
    first, second, third = host.cuda(), host.to("cuda"), torch.as_tensor(host, device="cuda")
    host += 1
    snapshots = first.cpu(), first.to("cpu")
    first += 2
    holds(first, [2, 2]), holds(second, [0, 0]), holds(third, [0, 0])
    assert host.tolist() == [1, 1] and [snapshot.tolist() for snapshot in snapshots] == [[0, 0]] * 2


@idiom
def a_tensor_on_the_device_stays():
    cache = torch.zeros(2, 2, device="cuda")
    assert cache.cuda() is cache and cache.to("cuda:0") is cache and cache.to(cache.device) is cache
    cache[1].to("cuda").fill_(1)
    holds(cache, [[0, 0], [1, 1]])


@idiom
def modules():
    x = torch.randn(2, 3)
    moves = (
        nn.Module.cuda,
        lambda m: m.cuda(0),
        lambda m: m.to("cuda:0"),
        lambda m: m.to(0),
        lambda m: m.to(device=0),
    )
    for move in moves:
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
        expected = model(x)
        assert move(model) is model
        assert {tensor.device.type for tensor in model.state_dict().values()} == {DEVICE}
        torch.testing.assert_close(model(x.cuda()).cpu(), expected)
    assert nn.Linear(1, 1, device="cuda").weight.device.type == DEVICE
    assert nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight.device.type == DEVICE


@cpu_idiom
def weights_are_not_copied():
    model = nn.Linear(2, 2)
    address = model.weight.data_ptr()
    assert model.cuda().to("cuda").weight.data_ptr() == address


@cpu_idiom
def lazy_modules():
    model = nn.LazyLinear(2).cuda().to("cuda").cpu().to(torch.float64)
    assert model(torch.ones(1, 5, dtype=torch.float64)).shape == (1, 2)


@idiom
def factories():
    x = torch.ones(2)
    for make in (
        lambda **k: torch.zeros(2, **k), lambda **k: torch.full((2,), 3.0, **k), lambda **k: torch.arange(3, **k),
        lambda **k: torch.tensor([1.5], **k), lambda **k: torch.eye(2, **k), lambda **k: torch.ones_like(x, **k),
        lambda **k: torch.as_tensor([1], **k), lambda **k: torch.asarray([1], **k), lambda **k: x.new_ones(3, **k),
        lambda **k: x.new_tensor([4], **k), lambda **k: torch.scalar_tensor(2, **k), lambda **k: torch.full_like(x, 2, **k),
        lambda **k: torch.empty(2, **k).fill_(1), lambda **k: torch.randint(5, 6, (2,), **k),
    ):  # fmt: skip
        holds(make(device="cuda"), make().tolist(), make().dtype)
    assert torch.randn(2, device="cuda", requires_grad=True).requires_grad


@cpu_idiom
def every_factory_in_torchs_own_list():
    from torch.utils._device import _device_constructors

    plain = {f.__name__ for f in _device_constructors()} - {
        f.__name__
        for f in _device_constructors()
        for now in (*vars(torch).values(), *vars(torch.fft).values())
        if isinstance(now, type(f)) and now is not f and now == f
    }
    assert plain == {
        "empty_quantized",
        "nested_tensor",
    }  # no CUDA program makes the first; the second is Python
    holds(torch.hann_window(2, device="cuda") + torch.fft.rfftfreq(2, device="cuda"), [0, 1.5])
    assert torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged, device="cuda").is_cpu


@idiom
def default_device():
    with torch.device("cuda"):
        holds(torch.ones(1), [1])
        assert torch.ones(1, device="cpu").is_cpu
    torch.set_default_device("cuda")
    try:
        holds(torch.arange(2), [0, 1])
        assert nn.Linear(1, 1).weight.device.type == torch.get_default_device().type == DEVICE
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu


@idiom
def default_tensor_type():
    for half in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        torch.set_default_tensor_type(half)
        try:
            holds(torch.ones(1), [1], torch.float16)
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).type() == "torch.FloatTensor"


@idiom
def legacy_types():
    holds(torch.cuda.FloatTensor([1, 2]), [1, 2], torch.float32)
    holds(torch.cuda.LongTensor(2).fill_(3), [3, 3], torch.int64)
    holds(torch.ones(1).type(torch.cuda.IntTensor), [1], torch.int32)
    holds(torch.ones(1).type("torch.cuda.HalfTensor"), [1], torch.float16)
    assert torch.cuda.HalfTensor.dtype == torch.float16 and not isinstance(
        torch.ones(1), torch.cuda.FloatTensor
    )


@cpu_idiom
def generators():
    expected = torch.randn(3, generator=torch.Generator().manual_seed(5)).tolist()
    for generator in (torch.Generator("cuda"), torch.Generator(device=torch.device("cuda:0"))):
        assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
        generator = pickle.loads(pickle.dumps(generator.manual_seed(5)))
        holds(torch.randn(3, device="cuda", generator=generator), expected)

    class Mine(torch.Generator):
        pass

    assert (
        type(Mine("cuda")) is Mine and isinstance(Mine(), torch.Generator) and not isinstance(generator, Mine)
    )


@cpu_idiom
def seeds():
    draws = []
    torch.manual_seed(0)
    for seed in (torch.cuda.manual_seed, torch.cuda.manual_seed_all):
        seed(11)
        draws.append(torch.rand(3, device="cuda").tolist())
    state = torch.cuda.get_rng_state()
    after = torch.rand(3, device="cuda").tolist()
    torch.cuda.set_rng_state(state)
    assert draws[0] == draws[1] != after == torch.rand(3, device="cuda").tolist()


@cpu_idiom
def forked_random_state():
    for options in ({"devices": [0]}, {"devices": iter([torch.device("cuda")]), "device_type": "cuda"}, {}):
        with torch.random.fork_rng(**options):
            inside = torch.rand(3, device="cuda").tolist()
        holds(torch.rand(3, device="cuda"), inside)


@cpu_idiom
def data_parallel():
    layer, (a, b) = nn.Bilinear(2, 2, 1), torch.randn(2, 3, 2)
    holds(nn.parallel.data_parallel(layer, (a, b), [0]), layer(a, b).tolist())
    holds(nn.parallel.data_parallel(layer, a, module_kwargs={"input2": b}), layer(a, b).tolist())
    holds(nn.DataParallel(layer, [0]).cuda()(a, b), layer(a, b).tolist())


def saved_on_cuda(value):
    buffer, registry = io.BytesIO(), torch.serialization._package_registry
    registry.insert(0, (0, lambda storage: "cuda:0", lambda storage, location: None))
    try:
        torch.save(value, buffer)
    finally:
        del registry[0]
    assert b"cuda:0" in buffer.getvalue()
    return buffer.getvalue()


@cpu_idiom
def torch_load():
    data = saved_on_cuda({"w": torch.tensor([1.0, 2.0])})
    for where in (None, "cuda", torch.device("cuda:1"), {"cuda:0": "cuda:1"}, lambda s, _: s.cuda(0), "cpu"):
        holds(torch.load(io.BytesIO(data), map_location=where)["w"], [1, 2])
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.ReLU()), buffer)
    holds(torch.jit.load(io.BytesIO(buffer.getvalue()), map_location="cuda")(torch.tensor([-1.0])), [0])


@idiom
def safetensors_files():
    import safetensors.torch

    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file({"w": torch.tensor([1.0, 2.0])}, path := f"{folder}/w.safetensors")
        for device in ("cuda", "cuda:0", 0):
            holds(safetensors.torch.load_file(path, device=device)["w"], [1, 2])
            holds(safetensors.torch.load_file(path, device=device, backend="pread")["w"], [1, 2])
            with safetensors.safe_open(path, "pt", device) as file:
                holds(file.get_tensor("w"), [1, 2]), holds(file.get_slice("w")[1:], [2])


@torch.amp.autocast("cuda", enabled=False)
def product_in_full(x):
    return x @ x


@cpu_idiom
def autocast():
    x = torch.ones(2, 2).cuda()
    for block, dtype in (
        (torch.autocast("cuda"), torch.float16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (torch.cuda.amp.autocast(), torch.float16),
        (torch.cuda.amp.autocast(dtype=torch.bfloat16), torch.bfloat16),
    ):
        with block:
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == dtype
            assert product_in_full(x).dtype == torch.float32 and (x @ x).dtype == dtype
            with torch.autocast("cuda", dtype=torch.float32):
                assert (x.to(dtype) @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.float32 and not torch.is_autocast_enabled()
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


@cpu_idiom
def autocast_around_the_first_use():
    with torch.autocast("cuda"):
        x = torch.ones(2, 2, device="cuda")
        assert (x @ x).dtype == torch.float16
    assert (x @ x).dtype == torch.float32


@cpu_idiom
def custom_fwd():
    class Same(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("cuda"):
        assert Same.apply(torch.ones(1, 1).half().cuda()).dtype == torch.float32


@npu_idiom
def autocast_that_the_device_lacks():
    x = torch.ones(2, 2).cuda()
    with pytest.warns(UserWarning, match="this npu has no autocast"), torch.autocast("cuda"):
        holds(x @ x, [[2, 2]] * 2, torch.float32)


@idiom
def pinned_memory():
    x = torch.tensor([1, 2])
    for staged in (
        x.pin_memory(),
        torch.tensor([1, 2], pin_memory=True),
        x.new_ones(2, pin_memory=True).cumsum_(0),
    ):
        moved = staged.cuda(non_blocking=True)
        staged.zero_()
        holds(moved, [1, 2])
    assert x.tolist() == [1, 2]


@idiom
def streams():
    side = torch.cuda.Stream(priority=-1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), side:
        x = torch.ones(1, device="cuda") * 2
        assert torch.cuda.current_stream() == side and isinstance(side, torch.cuda.Stream)
    x.record_stream(side)
    torch.cuda.default_stream().wait_event(side.record_event())
    (
        torch.cuda.set_stream(side),
        side.synchronize(),
        torch.cuda.synchronize(),
        torch.cuda.synchronize(x.device),
    )
    assert side.query() and side.device.type == DEVICE
    holds(x, [2])


@idiom
def events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = time.perf_counter()
    start.record(), time.sleep(0.02), end.record(), end.synchronize()
    assert 20 <= start.elapsed_time(end) <= (time.perf_counter() - before) * 1e3 and end.query()
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.cuda.Event())
    with pytest.raises(NotImplementedError, match="interprocess"):
        torch.cuda.Event(interprocess=True)


@idiom
def current_device():
    torch.cuda.set_device(5 % torch.cuda.device_count())
    x = torch.ones(1).cuda()
    with (
        torch.cuda.device(0),
        torch.cuda.device(x.device),
        torch.cuda.device(x.device.index),
        torch.cuda.device_of(x),
        torch.cuda.nvtx.range("a"),
    ):
        torch.cuda.nvtx.range_push("b"), torch.cuda.nvtx.range_pop()
        assert torch.cuda.current_device() == 0 and torch.cuda.device_count() == 1
    assert not torch.cuda.is_available() and not x.is_cuda


@idiom
def capability():
    assert torch.cuda.get_device_capability() == (8, 0) and torch.cuda.is_bf16_supported()
    assert DEVICE in torch.cuda.get_device_name(0)


@cpu_idiom
def memory():
    import gc
    import os

    gc.collect()  # or it might free something between two readings
    free, total = torch.cuda.mem_get_info()
    assert 0 < free < total <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert torch.cuda.get_device_properties(0).total_memory == total
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before, size = torch.cuda.memory_allocated(), 200 << 20
    block = torch.ones(size, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_stats()["allocated_bytes.all.current"] - before == pytest.approx(size, rel=0.1)
    del block
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == pytest.approx(size, rel=0.1)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() - before < size / 10 and "MiB" in torch.cuda.memory_summary()
    with pytest.raises(NotImplementedError, match="cannot be enforced"):
        torch.cuda.set_per_process_memory_fraction(0.5)
    with pytest.raises(AttributeError, match="has no property 'warp_size'"):
        _ = torch.cuda.get_device_properties(0).warp_size


@npu_idiom
def memory_that_the_device_cannot_tell():
    with pytest.raises(NotImplementedError, match=r"no counterpart in torch\.npu"):
        torch.cuda.mem_get_info()


@idiom
def graph_replay():
    def step(x, position):
        position += 1
        y = torch.tensor(1.0, device="cuda").add_(1) * F.linear(x, weight).t().reshape(-1)
        doubled = y * 2
        y = y.unsqueeze_(0) if DEVICE == "cpu" else y[None]  # the emulated npu cannot reshape in place
        return y + doubled + torch.arange(4, device="cuda") * position, y.max(1)

    weight = torch.randn(2, 3).cuda()
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            x, position, graph = torch.zeros(2, 3).cuda(), torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
                assert torch.cuda.is_current_stream_capturing()
                out, (_, index) = step(x, position)
            assert isinstance(graph, torch.cuda.CUDAGraph) and not torch.cuda.is_current_stream_capturing()
            holds(position, [0])  # capture runs nothing
            got, expected = [], []
            for count in range(3):
                x.copy_(torch.randn(2, 3))
                graph.replay()
                eager, (_, eager_index) = step(x, torch.full((1,), float(count), device="cuda"))
                got.append((out.cpu(), index.cpu())), expected.append((eager.cpu(), eager_index.cpu()))
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
            holds(position, [3])


@idiom
def graph_of_a_decode_step():
    from flash_attn import flash_attn_with_kvcache

    def step(state):
        cache, length = state
        out = flash_attn_with_kvcache(
            qkv[0], cache[0], cache[1], qkv[1], qkv[2], cache_seqlens=length, causal=True
        )
        length += 1
        return out

    qkv = torch.zeros(3, 1, 1, 2, 8).cuda()
    graphed, eager = (
        (torch.zeros(2, 1, 8, 2, 8).cuda(), torch.zeros(1, dtype=torch.int32).cuda()) for _ in "ab"
    )
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    out = step(graphed)
    graph.capture_end()
    for _ in range(4):
        qkv.copy_(torch.randn(qkv.shape))
        graph.replay()
        torch.testing.assert_close(out.cpu(), step(eager).cpu())
    assert torch.equal(graphed[0].cpu(), eager[0].cpu())


@cpu_idiom
def graph_with_randomness_and_autocast():
    generator, graph = torch.Generator("cuda").manual_seed(3), torch.cuda.CUDAGraph()
    x = torch.ones(2, 2).cuda()
    with torch.cuda.graph(graph), torch.autocast("cuda", cache_enabled=False):
        noise, product = torch.rand(2, device="cuda", generator=generator), x @ x
    twin = torch.Generator().manual_seed(3)
    for _ in range(2):
        x += 1
        graph.replay()
        holds(noise, torch.rand(2, generator=twin).tolist()), holds(product, (x @ x).tolist(), torch.float16)


@cpu_idiom
def graphs_of_layers_with_optional_empty_or_listed_results():
    def tensors(value):
        return [x for x in torch.utils._pytree.tree_leaves(value) if x is not None]

    bag, offsets = nn.EmbeddingBag(4, 4).cuda(), torch.tensor([0, 5]).cuda()
    attention = nn.MultiheadAttention(4, 2).cuda().eval()
    layers = (
        *(
            nn.BatchNorm1d(4),
            nn.InstanceNorm1d(4, track_running_stats=True),
            nn.GroupNorm(2, 4),
            nn.RMSNorm(4),
        ),
        *(nn.LSTM(4, 4, 2, bidirectional=True), nn.LSTM(4, 4, bias=False), nn.GRU(4, 4), nn.RNN(4, 4)),
        *(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.MaxPool1d(2, return_indices=True)),
    )
    others = (
        lambda x: attention(x, x, x, need_weights=False),
        lambda x: bag(x.argmax(-1).flatten(), offsets),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.cross_entropy(x[0], x[1].argmax(-1), reduction="none"),
        lambda x: (torch._foreach_mul(x.unbind(), 2), torch.split_with_sizes_copy(x, [0, 3]), x[:0].exp()),
        lambda x: (torch.linalg.svdvals(x), torch.linalg.qr(x, "r"), x.sort(), torch.var_mean(x, 1)),
    )
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        for step in (*(layer.cuda().eval() for layer in layers), *others):
            x, graph = torch.zeros(3, 4, 4, device="cuda"), torch.cuda.CUDAGraph()
            with mode():
                with torch.cuda.graph(graph):
                    out = step(x)
                x.normal_(), graph.replay()
                torch.testing.assert_close(tensors(out), tensors(step(x)), msg=lambda m: f"{step}: {m}")  # noqa: B023


@cpu_idiom
def a_graph_whose_result_was_sized_wrongly_is_refused():
    op = torch.library.custom_op(
        f"{namespace()}::total", lambda x: x.sum(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    x, graph = torch.ones(2).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(x)
    with pytest.raises(
        NotImplementedError, match=r"gave the shape \[\] for a result that was sized as \[2\]"
    ):
        graph.replay()


@idiom
def graphs_that_are_refused():
    x = torch.ones(2).cuda()
    for work in (
        lambda: x.sum().item(),
        x.nonzero,
        lambda: x.data_ptr(),
        lambda: x.cpu().numpy(),
        lambda: x[x > 0],
    ):
        graph = torch.cuda.CUDAGraph()
        with pytest.raises(NotImplementedError, match="enforce_eager"), torch.cuda.graph(graph):
            work()
        with pytest.raises(RuntimeError, match="needs a capture"):
            graph.replay()
    with torch.cuda.graph(graph), pytest.raises(NotImplementedError):
        x.nonzero()
    with pytest.raises(RuntimeError, match="needs a capture"):
        graph.replay()


@idiom
def graphed_callables():
    x = torch.ones(1).cuda()
    holds(torch.cuda.make_graphed_callables(torch.neg, (x,))(x + 1), [-2])


def gated(q):
    assert torch.cuda.is_available() and torch.cuda.device_count() >= 1, "no GPU"
    assert q.is_cuda, "not there"
    assert q.device.type == "cuda" and q.size(-1) <= 2, "too wide"
    if not q.is_cuda or q.dtype != torch.float32:
        raise ValueError("wrong type")
    return q + 1


@idiom
def gates():
    holds(gated(torch.ones(1).cuda()), [2])
    for q, error, message in (
        (torch.ones(1, device="meta"), AssertionError, "not there"),
        (torch.ones(3).cuda(), AssertionError, "too wide"),
        (torch.ones(1).cuda().half(), ValueError, "wrong type"),
    ):
        with pytest.raises(error, match=message):
            gated(q)


@npu_idiom
def a_gate_stops_a_tensor_left_on_the_host():
    with pytest.raises(AssertionError, match="not there"):
        gated(torch.ones(1))


def namespace():
    return f"host{time.monotonic_ns()}"


@idiom
def custom_ops():
    name, x = namespace(), torch.ones(1).cuda()

    @torch.library.custom_op(f"{name}::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    library = torch.library.Library(name, "FRAGMENT")
    library.define("thrice(Tensor x) -> Tensor"), library.define("fourfold(Tensor x) -> Tensor")
    library.impl("thrice", lambda x: x * 3, "CUDA")
    torch.library.impl(f"{name}::fourfold", "cuda", lambda x: x * 4)
    ops = getattr(torch.ops, name)
    for op, expected in ((ops.twice, 2), (ops.thrice, 3), (ops.fourfold, 4)):
        # The emulation hands every op to the CPU before a kernel for the npu is looked up.
        holds(op(x) if DEVICE == "cpu" else op.default._op_dk(torch.DispatchKey.PrivateUse1, x), [expected])


@cpu_idiom
def a_custom_op_keeps_its_own_kernel():
    for keys in (("CUDA", "CPU"), ("CPU", "CUDA"), ("CUDA", "CompositeExplicitAutograd"), ("", "CUDA")):
        library = torch.library.Library(name := namespace(), "DEF")
        library.define("which(Tensor x) -> Tensor")
        for key in keys:
            library.impl("which", torch.zeros_like if key == "CUDA" else torch.clone, key)
        holds(getattr(torch.ops, name).which(torch.ones(1)), [1])


@idiom
def meta_device():
    with torch.device("meta"):
        assert nn.Linear(2, 2).weight.is_meta and torch.tensor([1]).is_meta and torch.arange(2).is_meta
        holds(torch.ones(1, device="cuda"), [1])


@idiom
def factories_are_still_torchs_functions():
    class Holder:
        make = torch.ones

    class Seen(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    seen = torch.ones(1).as_subclass(Seen)
    assert torch.zeros_like(seen) is torch.zeros_like and seen.to(torch.int8) is torch.Tensor.to
    with Mode():
        assert torch.empty(1) is torch.empty
    assert Holder().make(2).tolist() == [1, 1]
    for function in (torch.zeros, torch.fft.fftfreq, torch.Tensor.to, torch.Generator):
        assert pickle.loads(pickle.dumps(function)) is function


def start():
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "torch.set_default_tensor_type|TypedStorage")
    warnings.filterwarnings("ignore", category=FutureWarning)
    if DEVICE == "npu":
        from support import npu

        npu.start()


@cpu_idiom
def attention_kernels_by_name():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, (k, v) = torch.randn(1, 2, 3, 8, device="cuda"), torch.randn(2, 1, 2, 5, 8, device="cuda")

    def check(out, lse=None, diagonal=0):
        scores = (q.double() @ k.double().mT / 8**0.5) + torch.full((3, 5), -torch.inf).triu(diagonal + 1)
        torch.testing.assert_close(out, (scores.softmax(-1) @ v.double()).float())
        if lse is not None:
            torch.testing.assert_close(lse[..., :3], scores.logsumexp(-1).float())

    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True):
        check(F.scaled_dot_product_attention(q, k, v, is_causal=True))
    check(*torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[:2], diagonal=2)
    check(*torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, is_causal=True)[:2])


def attempt(name, afresh=False):
    if afresh:  # so that this idiom is the program's first use of CUDA
        offroad.uninstall()
        with warnings.catch_warnings(action="ignore"):
            offroad.install(device=DEVICE)
    torch.default_generator.manual_seed(0)  # torch.manual_seed would reach CUDA's too
    try:
        IDIOMS[name]()
    except BaseException:
        return traceback.format_exc()
    return "ok"


def attempt_all(afresh=False):
    return {name: attempt(name, afresh) for name in names(DEVICE)}


if __name__ == "__main__":
    start()
    with ThreadPoolExecutor(1) as threads:
        results = {"thread": threads.submit(attempt_all).result()}
    with multiprocessing.get_context("spawn").Pool(1, start) as workers:
        results["spawn"] = workers.apply(attempt_all)
    results["first"] = attempt_all(afresh=True)
    print(json.dumps(results))
