"""Bad requests get an error that names the cause, while a stream goes on."""

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import soundfile
from support.processes import OFFROAD, run
from support.server import RECORDINGS, SPEECH, TEXT, agree, alone, data_url, encoded, refused, until
from support.speech import FOLDER


def silence(seconds, rate=8000):
    soundfile.write(data := io.BytesIO(), np.zeros(int(seconds * rate), np.int16), rate, format="FLAC")
    return data_url(data.getvalue())


def unscaled():
    """16-bit values saved as floats."""
    soundfile.write(data := io.BytesIO(), np.full(800, 20000.0), 8000, "FLOAT", format="WAV")
    return data_url(data.getvalue())


@pytest.fixture
def busy(server):
    with server.streaming() as pieces:
        next(pieces)
        yield server
        assert server.metric("offroad_requests_running") == 1 and next(pieces)
    server.settles(open=0)


def test_fields(busy):
    clip = {"ref_audio": data_url(RECORDINGS[0]), "ref_text": "One."}
    for fields, mentions in [
        ({"input": None}, "required"), ({"input": " "}, "empty"), ({"input": 5}, "string"),
        ({"input": "a" * 4097}, "4,096"), ({"input": "<|im_end|>"}, "control token"),
        ({"model": "whisper-1"}, "whisper-1"), ({"voice": "nobody"}, "no voice"), ({"voice": "../x"}, "cannot be"),
        ({"voice": ".."}, "cannot be"), ({"voice": "a\0"}, "cannot be"), ({"voice": "é" * 200}, "cannot be"),
        ({"voice": "somebody", **clip}, "not both"), ({"response_format": "wma"}, "'opus'"),
        ({"speed": 0.2}, "0.25"), ({"speed": "1"}, "number"), ({"seed": 1.5}, "integer"), ({"seed": True}, "integer"),
        ({"sample_rate": 1}, "8000"), ({"sample_rate": 44100, "response_format": "opus"}, "48000"),
        ({"max_new_tokens": 2049}, "2048"), ({"max_new_tokens": 0}, "1"), ({"temperature": -1}, "from 0"),
        ({"top_p": 2}, "to 1"), ({"top_k": 0}, "1 or more"), ({"stream_format": "ws"}, "'sse'"),
        ({"word_timestamps": True}, "cannot honour"), ({"pitch": 2}, "cannot honour"),
        ({"extra_params": {"cfg": 2}}, "extra_params.cfg"), ({"ref_text": "One."}, "needs ref_audio"),
        ({"ref_text": None, "ref_audio": clip["ref_audio"]}, "transcript"),
        ({"ref_audio": "data:audio/wav;base64,?", "ref_text": "One."}, "not base64"),
        ({"ref_audio": data_url(b"words"), "ref_text": "One."}, "cannot be read"),
        ({"ref_audio": data_url(b"\0\0\0\x20ftypM4A broken"), "ref_text": "One."}, "cannot be read"),
        ({"ref_audio": unscaled(), "ref_text": "One."}, "as large as 20000"),
        ({"ref_audio": silence(1000), "ref_text": "One."}, "120 seconds"),
        ({"ref_audio": silence(0.1, 600_000), "ref_text": "One."}, "384,000"),
        ({"ref_audio": data_url(encoded(np.zeros(968_000), 8000, "matroska", "flac")), "ref_text": "."}, "120 seconds"),
        ({"references": [{"audio_path": silence(70), "text": "One."}] * 2}, "limit is 120"),
        ({"references": [{"audio_path": silence(1), "text": "One."}] * 17}, "16"),
        ({"references": [{"text": "One."}]}, "one of"), ({"references": [5]}, "object"),
        ({"references": [{"vq_codes": [[1]] * 9, "text": "One."}]}, "10 rows"),
        ({"references": [{"vq_codes": [[-1]] * 10, "text": "One."}]}, "from 0"),
        ({"references": [{"vq_codes": [[1], [1, 2]], "text": "One."}]}, "differ"),
        ({"references": [{"vq_codes": [[1] * 3000] * 10, "text": "One."}]}, "limit is 120"),
    ]:  # fmt: skip
        refused(busy.speak(**fields), 400, next(iter(fields)), mentions)
    for fields in ({"reference_id": "../x"}, {"chunk_length": 5}, {"condition_on_previous_chunks": False}):
        refused(busy.post("/v1/tts", json={"text": TEXT} | fields), 400, next(iter(fields)))
    defaults = {
        "language": "Auto",
        "word_timestamps": False,
        "stage_params": None,
        "top_k": -1,
        "speaker": "nova",
    }
    agree(busy.samples(**defaults, stream=False, stream_format="audio"), alone())


def test_it_opens_no_path_and_fetches_no_url(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, path = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav", FOLDER / "ref0.wav"
        for source in (url, str(path), path.as_uri()):
            refused(server.speak(ref_audio=source, ref_text="One."), 400, "ref_audio", "opens no path")
            refused(server.speak(references=[{"audio_path": source, "text": "One."}]), 400, "references")
            refused(server.speak(voice=source), 400, "voice")
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        refused(server.speak(ref_audio=data_url(playlist.encode()), ref_text="One."), 400, "ref_audio")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bodies(busy):
    for body in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 50_000, b'{"seed": ' + b"9" * 9000 + b"}"):
        refused(busy.post(SPEECH, content=body), 400)
    refused(busy.post(SPEECH, content=b'{"input": "Hi", "speed": NaN}'), 400, "speed")
    refused(busy.post(SPEECH, content=b'{"input": "\\ud800"}'), 400, "input")
    packed = {"content-type": "application/msgpack"}
    for body in (b"", b"\xc1", b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, b"\x81\x01\x01"):
        refused(busy.post("/v1/tts", content=body, headers=packed), 400)
    refused(
        busy.post("/v1/tts", content=msgpack.packb([[[]] * 1000] * 1000), headers=packed), 413, None, "values"
    )
    refused(busy.post(SPEECH, content=b"[" + b"[]," * 1_000_000 + b"1]"), 413, None, "values")
    refused(busy.post(SPEECH, content=b"x", headers={"content-encoding": "gzip"}), 415)
    for path in (SPEECH, "/v1/tts", "/v1/audio/voices", "/v1/references/add"):
        refused(busy.post(path, content=iter([b" " * (1 << 20)] * 33)), 413, None, "32 MiB")  # with no length
    refused(
        busy.post(
            "/v1/audio/voices", content=b"x", headers={"content-type": "multipart/form-data; boundary=b"}
        ),
        400,
    )
    refused(busy.get(SPEECH), 405)
    refused(busy.get("/v1/nothing"), 404)


def test_a_stated_length_is_refused_before_its_body(server):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        key = server.headers["authorization"]
        connection.sendall(
            f"POST {SPEECH} HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\nContent-Length: {1 << 40}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_half_a_body_holds_no_place(server):
    sent, go_on = threading.Event(), threading.Event()

    def body():
        yield b'{"input": "Hi", '
        sent.set()
        go_on.wait()
        yield b'"seed": 1, "max_new_tokens": 1}'

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.post, SPEECH, content=body())
        try:
            until(sent.is_set)
            assert server.speak().is_success
            server.settles(open=0)
        finally:
            go_on.set()
        assert slow.result().is_success


def test_the_key(busy):
    for key in ("", "Bearer", "Bearer a-ke", "Bearer a-key2", "Basic a-key", "a-key", "Bearer é".encode()):
        for method, path in [
            ("POST", SPEECH),
            ("POST", "/v1/tts"),
            ("GET", "/v1/models"),
            ("DELETE", "/v1/audio/voices/a"),
        ]:
            refused(busy.request(method, path, headers={"authorization": key}), 401)
    for path in ("/", "/health", "/v1/health", "/ready", "/metrics"):
        assert busy.get(path, headers={"authorization": ""}).is_success


def test_starting_badly(server, tmp_path):
    for options, status, mentions in [
        (["--port", 0, "--model", tmp_path], 2, "config.json"),
        (["--port", server.port, "--model", tmp_path], 1, "cannot listen"),
        (["--api-key", ""], 2, "key is empty"),
        (["--slots", 0], 2, "from 1 to 1024"),
    ]:
        result = run(OFFROAD, "serve", *options, check=False)
        assert result.returncode == status and mentions in result.stderr and "Traceback" not in result.stderr
