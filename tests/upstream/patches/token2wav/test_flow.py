import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import vocoders
from support.vocoders import both, offline, seeded, stream, utterance

pytestmark = pytest.mark.filterwarnings("error:offroad did not patch")


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def flow():
    torch.manual_seed(0)
    return vocoders.flow(depth=2)


@pytest.fixture(scope="module")
def expected(flow):
    """Upstream's mels. This also shows that a model built under offroad runs after `uninstall`."""
    with vocoders.uninstalled(), torch.compiler.set_stance("force_eager"):  # compiling takes half a minute
        assert hasattr(type(flow.encoder).forward_chunk, "_torchdynamo_orig_callable")
        twin = pickle.loads(pickle.dumps(flow))
        return offline(twin, *utterance()), list(stream(twin, *utterance()))


@pytest.mark.parametrize("onednn", [True, False])
def test_gives_upstreams_mel(flow, expected, backend, onednn, calls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    monkeypatch.setattr("offroad.patches.token2wav.eager._mkl_is_at_home", lambda: False)
    assert_close((offline(flow, *utterance()), list(stream(flow, *utterance()))), expected)
    assert calls() == ({("attention", "native"): 2 * 3 * 5} if backend == "native" else {})


def test_minicpms_copy(calls):
    model = vocoders.flow("stepaudio2.")
    assert_close(*both(lambda: offline(model, *utterance())))
    assert calls() == {("attention", "native"): 3}


def test_interleaved_streams(flow):
    def interleaved(model):
        first, second = (stream(model, *utterance(seed)) for seed in (0, 1))
        return list(zip(*zip(first, second, strict=True), strict=True))

    alone = [tuple(stream(flow, *utterance(seed))) for seed in (0, 1)]
    torch.testing.assert_close(interleaved(flow), alone, rtol=0, atol=0)


def test_streams_in_threads(flow):
    def chunks(voice):
        prompt, mel, speaker, tokens = voice
        cache = flow.setup_cache(torch.cat([prompt, prompt[:, :3]], 1), mel, speaker, 3)
        return flow.inference_chunk(tokens, speaker, cache, True, 3)

    voices = [utterance(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(chunks, voices)), list(map(chunks, voices)))


def test_a_kept_view_of_a_cache_is_never_reused(flow):
    def cache():
        mu = torch.randn(1, 80, 6)
        return flow.decoder.forward_chunk(mu, mu[..., 0], mu, 2)[2]

    view = cache()[1, 1].numpy()
    before = view.copy()
    addresses = [cache().data_ptr() for _ in range(3)]
    assert (view == before).all() and len(set(addresses)) == 1


def test_upstreams_limits_on_frames_and_steps_are_gone(flow):
    mu = torch.randn(1, 80, 4)
    past = torch.zeros(17, 2, 2, 1024, 2), torch.randn(1, 2, 2, 8, 1000, 128).expand(17, -1, -1, -1, -1, -1)
    mel, _, cache = flow.decoder.forward_chunk(mu, mu[..., 0], mu, 17, 1.0, *past)
    assert mel.isfinite().all() and torch.equal(cache[..., 4:, :], past[1])


def test_no_large_buffer():
    with torch.profiler.profile(profile_memory=True) as profile:
        model = vocoders.flow()
    assert max(event.cpu_memory_usage for event in profile.events()) < 50e6
    assert sum(buffer.nbytes for buffer in model.buffers()) < 20e6


def test_a_model_built_before_install(flow, expected):
    with vocoders.unpatched():
        model = copy.deepcopy(flow)
        model.decoder.estimator = vocoders.dit(depth=2).eval()
    model.load_state_dict(flow.state_dict())
    assert_close(list(stream(model, *utterance())), expected[1])


def test_padding_masks(flow):
    x, time, lengths = torch.randn(3, 320, 9), torch.randn(3, 1, 512), torch.tensor([9, 4, 7])
    mask = (torch.arange(9) < lengths[:, None])[:, None]
    assert_close(*both(lambda: flow.decoder.estimator.blocks_forward(x, time, mask.float())))


@pytest.mark.parametrize("aliased", [False, True])
def test_a_callers_own_buffers_and_mask(flow, aliased):
    """As in vllm-omni's batched path."""

    def run():
        x, time, mask = torch.randn(3, 320, 4), torch.randn(3, 1, 512), torch.rand(3, 4, 10) > 0.2
        buffers = torch.randn(2, 3, 1024, 2), torch.randn(2, 3, 8, 12, 128)
        past = [x if aliased else x.clone() for x in (buffers[0], buffers[1][:, :, :, :6])]
        return flow.decoder.estimator.blocks_forward_chunk(x, time, mask, *past, *buffers), buffers

    assert_close(*both(run))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.attn.to_q.register_forward_hook(lambda module, args, out: out * 2),
        lambda block: setattr(block.mlp, "act", torch.nn.ReLU().eval()),
        lambda block: block.train(),
    ],
)
def test_a_changed_block_runs_as_written(flow, change, calls):
    model = copy.deepcopy(flow)
    change(model.decoder.estimator.blocks[1])
    assert torch.equal(*both(lambda: offline(model, *utterance()))) and not calls()


def test_edited_weights_are_seen(flow):
    model = copy.deepcopy(flow)
    before = seeded(offline, model, *utterance())
    model.decoder.estimator.blocks[0].mlp.fc1.weight.data *= 3
    got, want = both(lambda: offline(model, *utterance()))
    assert_close(got, want)
    assert (got - before).abs().max() > 1e-3


def test_the_encoder_is_not_compiled(flow):
    assert not hasattr(type(flow.encoder).forward_chunk, "_torchdynamo_orig_callable")
