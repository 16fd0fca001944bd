"""The speech engine on the emulated device."""

import pytest
import soundfile
import torch
from support import npu
from support.speech import CHECKPOINT, FOLDER, expected, references

from offroad.speech import Speaker

pytestmark = pytest.mark.filterwarnings("ignore:chunk")


def speaker(**options):
    voice = Speaker(CHECKPOINT, device="npu", **options)
    runner = voice._synthesizer.engine.runner
    runner.step = npu.without_sync(runner.step)
    return voice


def test_a_cloned_voice(monkeypatch):
    monkeypatch.setattr(npu, "refused_dtypes", npu.refused_dtypes | {torch.bfloat16})
    arguments = expected("lm_clone").kwargs
    audio = speaker(dtype="float32").speak(
        arguments["text"], references(arguments["references"]), greedy=True, max_frames=2
    )
    want = soundfile.read(FOLDER / "expected/lm_clone.wav", dtype="float32")[0][: 2 * 2048]
    torch.testing.assert_close(audio, torch.from_numpy(want), atol=1e-3, rtol=0)


def test_draws_equal_those_of_the_cpu():
    with pytest.warns(RuntimeWarning, match="no float32 product with int4 weights on npu"):
        there = speaker(dtype="float32", weights="int4")
    voices = there, Speaker(CHECKPOINT, device="cpu", dtype="float32", weights="int4")
    got, want = (voice.speak("Hello there.", sampler="fish", seed=5, max_frames=2) for voice in voices)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def test_the_default_precision(chip):
    voice = speaker()
    assert voice._synthesizer.engine.model.dtype == (torch.float16 if chip == "310P" else torch.bfloat16)
    assert voice.speak("Hello there.", seed=1, max_frames=1).isfinite().all()
