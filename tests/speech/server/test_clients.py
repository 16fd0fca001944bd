"""The clients that people have."""

import json
from base64 import b64decode, b64encode

import fish_audio_sdk
import fishaudio
import msgpack
import openai
import ormsgpack
import pytest
import soxr
from fishaudio.types import ReferenceAudio, TTSConfig
from support.server import (
    ENDLESS,
    HOP,
    KEY,
    RECORDINGS,
    SPEECH,
    TEXT,
    agree,
    alone,
    data_url,
    decoded,
    pcm,
    wav,
)
from support.speech import encode

from offroad.speech import Reference

SHORT = {"model": "tts-1", "voice": "alloy", "input": TEXT, "extra_body": {"seed": 1, "max_new_tokens": 6}}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def test_openai(client):
    agree(wav(client.audio.speech.create(**SHORT, instructions="Be calm.").content), alone())
    raw = client.audio.speech.create(**SHORT, response_format="pcm")
    agree(pcm(raw.content), soxr.resample(alone(), 44100, 24000).clip(-32768, 32767))
    assert (
        raw.response.headers["x-sample-rate"] == "24000"
        and raw.response.headers["x-finish-reason"] == "length"
    )
    (model,) = client.models.list()
    assert client.audio.speech.create(**SHORT | {"model": model.id, "voice": {"id": "default"}}).content
    with pytest.raises(openai.BadRequestError) as refusal:
        client.audio.speech.create(**SHORT, response_format="wma")
    assert refusal.value.param == "response_format"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").audio.speech.create(**SHORT)


def test_openai_streams_without_being_told(client, server):
    server.settles(open=0, running=0)
    create = client.audio.speech.with_streaming_response.create
    with create(
        **SHORT | {"input": ENDLESS["input"], "extra_body": {"seed": 0}}, response_format="pcm"
    ) as response:
        pieces = response.iter_bytes()
        assert next(pieces) and server.metric("offroad_requests_running") == 1
        pieces.close()
    with create(**SHORT) as response:
        agree(wav(response.read()), alone())


def test_server_sent_events(client, server):
    create = client.audio.speech.with_streaming_response.create
    with create(**SHORT, response_format="pcm", stream_format="sse") as response:
        assert response.headers["content-type"] == "text/event-stream"
        *deltas, done = [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]
    assert {event["type"] for event in deltas} == {"speech.audio.delta"} and len(deltas) >= 6
    agree(
        pcm(b"".join(b64decode(event["audio"]) for event in deltas)),
        pcm(server.speak(response_format="pcm").content),
    )
    usage = done["usage"]
    assert done["type"] == "speech.audio.done" and usage["output_tokens"] == 6
    assert usage["total_tokens"] == usage["input_tokens"] + 6 > 6
    accepting = server.post(
        SPEECH, json=ENDLESS | {"input": TEXT, "max_new_tokens": 1}, headers={"accept": "text/event-stream"}
    )
    assert accepting.text.startswith("data: ")


def test_cloning_in_each_form(server):
    first, second = Reference(RECORDINGS[0], "One."), Reference(RECORDINGS[1], "Two.")
    cloned = alone([first])
    assert abs(cloned - alone()).max() > 1000
    agree(server.samples(ref_audio=data_url(RECORDINGS[0]), ref_text="One.", task_type="Base"), cloned)
    codes = list(zip(*encode(first), strict=True))
    for entry in (
        {"data": b64encode(RECORDINGS[0]).decode(), "media_type": "audio/wav"},
        {"audio_path": data_url(RECORDINGS[0])},
        {"vq_codes": codes},
    ):
        both = [entry | {"text": "One."}, {"audio_path": data_url(RECORDINGS[1]), "text": "Two."}]
        agree(server.samples(references=both), alone([first, second]))


@pytest.mark.parametrize(
    "option", [{"temperature": 5}, {"top_p": 0.1}, {"top_k": 2}, {"repetition_penalty": 0.1}]
)
def test_sampling_fields(server, option):
    wanted = alone(**option)
    assert abs(wanted - alone()).max() > 1000
    agree(server.samples(**option), wanted)
    agree(server.samples(extra_params=option), wanted)


def test_fish_in_json_and_msgpack(server):
    wanted = alone([Reference(RECORDINGS[0], "One.")])
    asked = {
        "text": TEXT,
        "seed": 1,
        "max_new_tokens": 6,
        "use_memory_cache": "off",
        "normalize": True,
        "reference_id": None,
    }
    in_json = asked | {"references": [{"audio": b64encode(RECORDINGS[0]).decode(), "text": "One."}]}
    agree(wav(server.post("/v1/tts", json=in_json).content), wanted)
    packed = msgpack.packb(
        asked | {"references": [{"audio": RECORDINGS[0], "text": "One."}], "streaming": True}
    )
    streamed = server.post("/v1/tts", content=packed, headers={"content-type": "application/msgpack"})
    assert "content-length" not in streamed.headers
    agree(pcm(streamed.content[44:]), wanted)
    quiet = server.post("/v1/tts", json=in_json | {"format": "pcm", "prosody": {"volume": -20}})
    agree(pcm(quiet.content), wanted / 10)


@pytest.fixture
def seeded_sdk(monkeypatch):
    """Fish's clients have no field for a seed, and without one the random checkpoint may stop at any frame."""
    pack = ormsgpack.packb
    monkeypatch.setattr(ormsgpack, "packb", lambda fields: pack({"seed": 1, "max_new_tokens": 20} | fields))


def test_fish_sdk(server, seeded_sdk):
    with fishaudio.FishAudio(api_key=KEY, base_url=server.url) as client:
        asked = {"text": TEXT, "config": TTSConfig(max_new_tokens=20)}
        samples, rate = decoded(client.tts.convert(**asked))
        assert rate == 44100 and 0 <= len(samples) - 20 * HOP < 2400
        assert decoded(client.tts.convert(**asked, format="opus"))[1] == 48000
        voice = [ReferenceAudio(audio=RECORDINGS[0], text="One.")]
        assert (
            len(wav(b"".join(client.tts.stream(**asked, format="wav", references=voice, speed=2))))
            == 10 * HOP
        )
        with pytest.raises(fishaudio.APIError, match="no voice 'nobody'"):
            client.tts.convert(**asked, reference_id="nobody")


def test_fish_sdk_of_old(server, seeded_sdk):
    with fish_audio_sdk.Session(KEY, base_url=server.url) as session:
        voice = fish_audio_sdk.ReferenceAudio(audio=RECORDINGS[0], text="One.")
        samples, rate = decoded(
            b"".join(session.tts(fish_audio_sdk.TTSRequest(text=TEXT, references=[voice])))
        )
    assert rate == 44100 and 0 <= len(samples) - 20 * HOP < 2400 and samples.std() > 1000
