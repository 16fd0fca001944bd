"""FlashInfer's stand-in under `offroad run`: alone, beside the real package, and for those who only look for it."""

import sys

from support.hosts import environment, run_host, script
from support.pip import Environment
from support.processes import OFFROAD, run

# One layer of an engine's decode step. Its plans come from host tensors that it then reuses.
ENGINE = """
    import flashinfer
    from flashinfer.sampling import softmax, top_k_top_p_sampling_from_probs
    from torch.nn import functional

    def ints(*values, device="cuda"):
        return torch.tensor(values, dtype=torch.int32, device=device)

    workspace, weight = torch.empty(16, dtype=torch.uint8, device="cuda"), torch.randn(64, device="cuda").half()
    cache, x = torch.randn(8, 2, 4, 1, 64, device="cuda").half(), torch.zeros(2, 4, 64, device="cuda").half()
    pages, positions, sequences = (ints(0, 0, 0), ints(*[0] * 6), ints(0, 0)), ints(0, 0), ints(0, 1)
    decoder = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *pages)
    assert isinstance(decoder, flashinfer.BatchDecodeWithPagedKVCacheWrapper)

    def step():
        q, k, v = flashinfer.rmsnorm(x, weight).split([2, 1, 1], 1)
        flashinfer.apply_rope_pos_ids_inplace(q, k, positions)
        flashinfer.append_paged_kv_cache(k, v, sequences, positions, cache, pages[1], pages[0], pages[2])
        out = decoder.run(q, cache)
        return out, top_k_top_p_sampling_from_probs(softmax(flashinfer.silu_and_mul(out[:, 0]), 0.5), 1, 0.9)

    def check(function, own_pages, lengths):
        x.normal_(), positions.copy_(ints(*lengths) - 1)
        planned = [0, len(own_pages[0]), sum(map(len, own_pages))], sum(own_pages, []), [(n - 1) % 4 + 1 for n in lengths]
        planned = [ints(*values, device="cpu") for values in planned]
        decoder.plan(*planned, 2, 1, 64, 4)
        eager = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
        eager.plan(*planned, 2, 1, 64, 4)
        for tensor in planned:
            tensor.zero_()
        before = cache.clone()
        out, tokens = function()
        for row, own, length, got in zip(rms(x, weight, 1e-6), own_pages, lengths, out):
            new = torch.cat([rotate(row[:3].expand(length, -1, -1), 64)[-1:], row[None, 3:]], 1)
            k, v = (torch.cat([before[own, i].flatten(0, 1)[: length - 1], new[:, 2 + i, None]]) for i in (0, 1))
            close(got, attend(new[:, :2], k, v)[0], 5e-3)
        assert tokens.tolist() == (functional.silu(out[:, 0, :32].float()) * out[:, 0, 32:]).argmax(1).tolist()
        close(eager.run(x[:, :2], cache), decoder.run(x[:, :2], cache))

    check(step, [[3], [1]], [1, 2])
"""

# diffusers' layer would call FlashInfer's fp4 product on a GPU of capability 10.
LOOKING = """
    import importlib.util, unittest.mock
    assert importlib.util.find_spec("flashinfer") is None
    try:
        import flashinfer
        product = flashinfer.mm_bf16
    except ImportError:
        product = torch.mm
    assert product is torch.mm

    import flashinfer  # from here on anyone finds it
    from diffusers.quantizers.bfl import utils

    layer, x = utils.BFLNVFP4Linear(32, 8, bias=False, compute_dtype=torch.float32), torch.randn(2, 32)
    rounded = utils.quantize_nvfp4(torch.randn(8, 32))
    layer.weight.data, layer.weight_scale, layer.weight_scale_2 = rounded

    class OnCuda(torch.Tensor):
        is_cuda = True

    with unittest.mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)):
        close(layer(x.as_subclass(OnCuda)), x @ utils.dequantize_nvfp4(*rounded).T)
"""

# On CUDA a plan copies a host tensor, and keeps one on the device by reference.
REUSING = """
    import warnings
    from xformers.ops.fmha.attn_bias import BlockDiagonalPaddedKeysMask

    def planned(last):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
        wrapper.plan(ints(0, 1, 3), ints(4, 2, 7), last, 2, 1, 64, 4)
        return wrapper

    with torch.inference_mode():
        for last, want, warnings_due in (
            (ints(1, 2, device="cpu"), (1, 2), 0),
            (ints(1, 2), (2, 3), 0),
            (ints(1, 1, device="cpu").cumsum(0).int(), (1, 2), 1),  # an operator's result has no side
        ):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                wrapper = planned(last)
                wrapper.run(x[:, :2], cache)
                last += 1
                for _ in range(2):
                    close(wrapper.run(x[:, :2], cache), planned(ints(*want)).run(x[:, :2], cache))
            said = [each.filename for each in caught if "last_page_len changed" in str(each.message)]
            assert said == [__file__] * warnings_due == [each.filename for each in caught], caught

    lengths = BlockDiagonalPaddedKeysMask.from_seqlens([1], 8, [3]).k_seqinfo.seqlen
    on_host = lengths.cpu()
    lengths += 1
    assert on_host.tolist() == [3]
"""


def test_those_who_only_look_keep_their_path_and_an_engine_gets_ours(tmp_path):
    source = """
    import importlib.metadata, pytest
    assert (flashinfer.__version__, importlib.metadata.version("flashinfer-python")) == ("0.6.18", "0.6.18+offroad")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()

    def replay():
        graph.replay()
        return results

    for function in (replay, torch.compile(step, backend="aot_eager", fullgraph=True)):
        check(function, [[5, 0, 7], [2, 6]], [11, 5])
        check(function, [[4], [6, 1, 3, 2]], [3, 16])
    positions.fill_(99)
    with pytest.raises(RuntimeError, match="positions has a place outside"):
        graph.replay()
    """
    run_host(tmp_path, ["diffusers"], LOOKING + ENGINE + REUSING + source)


def test_the_real_package_gets_our_kernels_and_wrappers(tmp_path):
    source = """
    import offroad
    assert "offroad" not in flashinfer.__file__.split("/")[-4:] and hasattr(flashinfer, "mm_fp4")
    assert calls("attention") and calls("norm")
    assert not [row for row in offroad.report()["patches"] if row["status"] == "drifted"]
    """
    variables = {"FLASHINFER_WORKSPACE_BASE": tmp_path, "XDG_CACHE_HOME": tmp_path}
    run(OFFROAD, "run", script(tmp_path, ENGINE + source), env=environment("flashinfer") | variables)


def test_the_signatures_are_the_real_ones(tmp_path):
    source = """
    import importlib, inspect
    from offroad.shims import flashinfer as ours

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return {p.name: (p.kind, p.default) for p in found if not p.name.startswith("_")}

    def pairs(name, our, their):
        if not inspect.isclass(our):
            yield name, our, their
        elif not issubclass(our, int):
            for method in ("__init__", *(each for each in dir(their) if not each.startswith("_"))):
                if callable(getattr(their, method)) and method != "workspace_size":  # ours takes anything
                    yield f"{name}.{method}", getattr(our, method), getattr(their, method)

    compared = 0
    for module in filter(inspect.ismodule, (getattr(ours, name) for name in ours.__all__)):
        real = importlib.import_module(module.__name__.removeprefix("offroad.shims."))
        for offered in module.__all__:
            for name, our, their in pairs(offered, getattr(module, offered), getattr(real, offered)):
                compared += 1
                if "deprecated_positional_args" not in parameters(their):
                    assert list(parameters(our).items()) == list(parameters(their).items()), name
                    continue
                theirs = parameters(real.BatchDecodeWithPagedKVCacheWrapper._plan_impl)
                assert {k: v[1] for k, v in parameters(our).items()} == {k: v[1] for k, v in theirs.items()}
                assert tuple(parameters(our))[8:-1] == real._BATCH_DECODE_PLAN_LEGACY_POS_ARGS
    assert compared > 100
    """
    variables = {"FLASHINFER_WORKSPACE_BASE": tmp_path}
    run(sys.executable, script(tmp_path, source), env=environment("flashinfer") | variables)


def test_pip_installs_the_stand_in_wheels(tmp_path):
    target = Environment(tmp_path)
    target.pip("install", "flashinfer-python>=0.5.3", "flashinfer-cubin==0.6.17")
    assert target.installed() == {"flashinfer_python": "0.6.18+offroad", "flashinfer_cubin": "0.6.17+offroad"}
