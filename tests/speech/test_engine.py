"""Codes depend on the request alone: not on slicing, batch mates, order, the cache or other threads."""

import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import speech
from support.speech import engine, expected, finish, frames, request, speaker, synthesizer
from torch.overrides import TorchFunctionMode

from offroad.speech import Speaker

CASES = [
    expected(f"lm_{name}") for name in ("plain", "clone", "clone_twin", "stop", "dialogue_0", "dialogue_1")
]
SAMPLED = [
    {"seed": 1}, {"seed": 2, "top_k": 200, "top_p": 1.0, "temperature": 1.3}, {"seed": 3, "sampler": "fish"},
    {"seed": 4, "repetition_penalty": 2.0, "repetition_window": 3}, {"greedy": True},
]  # fmt: skip


@pytest.mark.parametrize(("slots", "prefill_size"), [(1, 1), (1, 256), (2, 7), (8, 41), (8, 1000)])
def test_greedy_codes(slots, prefill_size):
    running, requests = engine(slots=slots, prefill_size=prefill_size), [request(case) for case in CASES]
    assert finish(running, *requests) == [frames(case.out0) for case in CASES]
    assert [each.finish for each in requests] == [case.finish for case in CASES]
    assert running.scheduler.pages.in_use == 0


def test_greedy_codes_on_every_back_end(backend):
    assert finish(engine(prefill_size=50), *map(request, CASES[1:4])) == [
        frames(case.out0) for case in CASES[1:4]
    ]


def test_the_prefix_cache_tells_voices_apart():
    running, requests = engine(), [request(CASES[i]) for i in (1, 2, 1)]
    assert [finish(running, each)[0] for each in requests] == [frames(CASES[i].out0) for i in (1, 2, 1)]
    assert requests[0].reused == 0 < requests[1].reused < requests[2].reused == 80


@pytest.mark.parametrize("seed", range(3))
def test_sampled_codes_with_arrivals_and_cancellations(seed):
    def requests():
        return [request(CASES[i % 3], 14, **options) for i, options in enumerate(SAMPLED * 2)]

    alone = [finish(engine(), each)[0] for each in requests()]
    assert len(set(map(tuple, alone))) >= 9
    draw, running, together = (
        random.Random(seed),
        engine(slots=3, prefill_size=30, cached_positions=64),
        requests(),
    )
    for each in draw.sample(together, len(together)):
        doomed = running.submit(request(CASES[4], 50, seed=9))
        running.submit(each)
        for _ in range(draw.randrange(9)):
            running.step()
        running.cancel(doomed)
    while not all(each.finish for each in together):
        running.step()
    assert [each.frames for each in together] == alone


@pytest.mark.filterwarnings("ignore:chunk")
def test_threads_share_batches_and_closing_cancels(monkeypatch):
    monkeypatch.setattr(synthesizer(), "engine", running := engine(slots=3))

    def speak(seed):
        return speaker().speak("Hello there.", seed=seed, max_frames=10)

    with ThreadPoolExecutor(5) as pool:
        assert all(map(torch.equal, list(pool.map(speak, range(5))), map(speak, range(5))))
    stream = speaker().stream("The river runs 2 miles north.", greedy=True)
    next(stream)
    (live,) = running.scheduler.running
    stream.close()
    running.step()
    assert (live.finish, len(live.frames), running.scheduler.pages.in_use) == ("cancelled", 1, 0)


@pytest.mark.filterwarnings("ignore:chunk")
def test_without_a_seed_each_call_draws_one(monkeypatch):
    drawn = [1, 2]
    monkeypatch.setattr("secrets.randbits", lambda _: drawn.pop(0))
    for seed in (1, 2):
        assert torch.equal(*(speaker().speak("Hello.", seed=each, max_frames=3) for each in (None, seed)))


def test_a_failed_step_fails_its_requests_and_no_later_ones(monkeypatch):
    running = engine()
    doomed = running.submit(request(CASES[0]))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(running.runner._replayed, "_step", lambda *_: 1 / 0)
        running.step()
    assert doomed.finish == "error" and finish(running, request(CASES[3])) == [frames(CASES[3].out0)]


def test_logits_that_are_not_finite_are_an_error(monkeypatch):
    model = synthesizer().engine.model
    monkeypatch.setattr(model, "head", model.head * torch.inf)
    with pytest.raises(RuntimeError, match="not finite"):
        speaker().speak("Hello.")


def test_no_audio_is_an_error(monkeypatch):
    monkeypatch.setattr(
        synthesizer().engine.model, "choice_logits", lambda hidden: torch.eye(257)[[0] * len(hidden)] * 50
    )
    with pytest.raises(RuntimeError, match="no audio"):
        speaker().speak("Hello.")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_a_step_reads_back_once_and_does_not_grow_with_the_batch():
    steps = []
    for batch in (2, 8):
        running = engine(prefill_size=1000)
        for seed in range(batch):
            running.submit(request(CASES[0], seed=seed, sampler="fish"))
        running.step()
        with Calls() as calls:
            running.step()
        steps.append(calls.names)
    assert steps[0] == steps[1] and [
        name for name in steps[0] if name in ("tolist", "item", "tensor", "__bool__")
    ] == ["tolist"]


def test_a_step_compiles_whole():
    options = [{"seed": 3, "sampler": "fish"}, {"seed": 1}]
    want, running = finish(engine(), *(request(CASES[0], 5, **each) for each in options)), engine()
    torch.compiler.reset()
    running.runner.step = torch.compile(running.runner.step, fullgraph=True, backend="aot_eager")
    assert finish(running, *(request(CASES[0], 5, **each) for each in options)) == want


@pytest.mark.filterwarnings("ignore:chunk")
@pytest.mark.parametrize(
    "mode", [torch.autocast("cpu"), torch.device("meta")], ids=["autocast", "default device"]
)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_the_callers_modes_change_nothing(mode, weights):
    def speak():
        voice = Speaker(speech.CHECKPOINT, device="cpu", dtype="float32", weights=weights)
        return voice.speak(
            "Hi", speech.references([{"audio": "ref1.wav", "text": "Hi"}]), seed=1, max_frames=3
        )

    with mode:
        got = speak()
    assert torch.equal(got, speak())


def test_the_cache_follows_the_lengths_in_use():
    running = engine(slots=64, cached_positions=0)
    for case in CASES:
        finish(running, request(case))
    assert running.runner.caches[0][0].shape[:2].numel() <= 1.5 * (170 + 12 + 16)


@pytest.mark.filterwarnings("ignore:chunk")
def test_a_text_longer_than_the_context_keeps_its_first_turn(monkeypatch):
    monkeypatch.setattr("offroad.speech.synthesizer._LONGEST_CONTEXT", 200)
    voice, seen = Speaker(speech.CHECKPOINT, dtype="float32"), []
    running = voice._synthesizer.engine
    monkeypatch.setattr(running, "submit", lambda each: seen.append(each) or running._submitted.append(each))
    audio = voice.speak("The river runs 2 miles north. " * 9, greedy=True, max_frames=4, chunk_length=30)
    assert len(seen) == 9 and len(audio) == 2048 * sum(len(each.frames) for each in seen)
    assert all(len(each.columns) <= 200 and each.columns[:41] == seen[0].columns for each in seen)
    with pytest.raises(ValueError, match="chunk of the text is too long"):
        voice.stream("word " * 200, chunk_length=5000)


def test_two_threads_never_use_torch_at_once(monkeypatch):
    made, inside, most = speaker(), set(), []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*args):
            inside.add(threading.get_ident())
            time.sleep(0.002)
            most.append(len(inside))
            try:
                return original(*args)
            finally:
                inside.discard(threading.get_ident())

        monkeypatch.setattr(owner, name, watched)

    watch(made._synthesizer.codec, "decode")
    watch(made._synthesizer.engine, "_decode")
    with ThreadPoolExecutor() as pool, warnings.catch_warnings(action="ignore"):
        list(pool.map(lambda seed: list(made.stream("Hello.", seed=seed, max_frames=8)), range(3)))
    assert set(most) == {1}
