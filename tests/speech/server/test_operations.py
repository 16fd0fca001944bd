"""Load, slow and vanishing clients, failures and shutting down."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.server import ENDLESS, HOP, KEY, SPEECH, TEXT, Server, agree, alone, pcm, refused, until, wav

pytestmark = pytest.mark.slow

# The seed 13 fails at its third frame and 14 at its first. After 15, the device never works again.
# Only the request for 400 frames is soon taken to have stalled.
FAULTS = """
from offroad.speech.runner import Runner
from offroad.speech.server import limits
decode, broken = Runner.decode, []

def failing(self, requests):
    limits.STALL_SECONDS = 1 if requests[0].max_frames == 400 else 120
    broken.extend(each for each in requests if each.seed == 15)
    if broken or any((each.seed, len(each.frames)) in ((13, 2), (14, 0)) for each in requests):
        raise RuntimeError("the device fell over")
    return decode(self, requests)

Runner.decode = failing
"""
GATED = """
import os, time
from offroad.cli import _model
load = _model.load

def gated(*arguments):
    while not os.path.exists({gate!r}):
        time.sleep(0.02)
    return load(*arguments)

_model.load = gated
"""
# So that the end of a short response waits in the server, as that of a long one does.
NARROW = """
import socket
from offroad.speech.server import process
listen, process._LAST_BYTES_SECONDS = process._listen, 0.1

def narrow(*arguments):
    (listener := listen(*arguments)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return listener

process._listen = narrow
"""
BULKY = {"input": TEXT, "response_format": "pcm", "speed": 0.25, "sample_rate": 96000}


def unread(server, **fields):
    """A request whose response nobody reads. In HTTP/1.0 its body comes as it is."""
    connection, body = socket.socket(), json.dumps(ENDLESS | fields)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST {SPEECH} HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_slow_reader_stalls_nobody(server):
    server.settles(open=0, running=0)
    before = server.metric("offroad_frames_total")
    with unread(server, **BULKY, max_new_tokens=400) as connection:
        until(lambda: server.metric("offroad_frames_total") == before + 400)
        server.settles(running=0, open=1)
        agree(server.samples(), alone())
        with connection.makefile("rb") as response:
            samples = pcm(response.read().partition(b"\r\n\r\n")[2])
    assert abs(len(samples) - 400 * HOP * 4 * 96000 / 44100) <= 1


def test_memory_stays_flat(server):
    # More chunks, since the first may end before its client has gone.
    rest = f" {'North ' * 48}again." * 8

    def ask(n):
        kind = ("wav", "pcm", "flac", "mp3", "opus")[n % 5]
        fields = {"input": f"{n} {TEXT}", "seed": n, "response_format": kind, "speed": 1 + n % 7 // 6}
        if n % 3:
            assert server.speak(**fields, max_new_tokens=1, stream=n % 2 == 0).is_success
        else:
            with server.streaming(**fields | {"input": fields["input"] + rest}):
                pass

    def serve(numbers):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(ask, numbers))
        server.settles(open=0, running=0)

    def resident():
        return [server.metric(f"process_{name}") for name in ("resident_memory_bytes", "open_fds")]

    def is_flat():
        print(memory, files, after := resident())
        return after[0] - memory < 16 << 20 and after[1] <= files + 12

    cancelled = server.metric("offroad_speech_requests_total", outcome="cancelled")
    serve(range(300))
    time.sleep(2)  # an idle server hands back what it has freed, which only makes the rest stricter
    memory, files = resident()
    serve(range(300, 1300))
    until(is_flat, 30)
    assert server.metric("offroad_speech_requests_total", outcome="cancelled") - cancelled >= 434


def test_a_full_queue_failures_and_a_lost_device(tmp_path):
    with Server(tmp_path, "--slots", 1, "--queue", 1, prelude=FAULTS) as server, ThreadPoolExecutor() as pool:
        with server.ready().streaming():
            with unread(server, stream=False):
                server.settles(running=1, waiting=1)
                refused(turned_away := server.speak(), 503)
                assert turned_away.headers["retry-after"] == "1" and server.get("/ready").is_success
            server.settles(waiting=0)
            queued = pool.submit(server.samples)
            server.settles(waiting=1)
        agree(queued.result(), alone())
        with unread(server, stream=False):
            server.settles(running=1)
        server.settles(running=0, open=0)

        with unread(server, **BULKY, max_new_tokens=400):
            until(lambda: server.metric("offroad_speech_requests_total", outcome="stalled"))
            server.settles(running=0, open=0)

        refused(server.speak(seed=13), 500, None, "fell over")
        refused(server.speak(seed=14, stream=True), 500, None, "fell over")
        for kind, last in (("audio", b"RIFF"), ("sse", b'"type": "error"')):
            received = []
            with (
                pytest.raises(httpx.RemoteProtocolError),
                server.streaming(seed=13, stream_format=kind) as pieces,
            ):
                received.extend(pieces)
            assert last in b"".join(received) and b"speech.audio.done" not in b"".join(received)
        agree(server.samples(), alone())
        assert server.metric("offroad_engine_failures_total") == 4

        with pytest.raises(httpx.HTTPError):
            server.speak(seed=15).raise_for_status()
        assert server.process.wait(60) == 1 and server.logged("offroad: the device fell over")


def test_requests_wait_for_the_model_and_sigterm_drains(tmp_path):
    gated = GATED.format(gate=str(gate := tmp_path / "gate"))
    with Server(tmp_path, "--slots", 1, prelude=gated + NARROW) as server, ThreadPoolExecutor() as pool:
        refused(server.get("/ready"), 503, None, "loading")
        assert server.get("/health").is_success
        early = pool.submit(server.samples)
        server.settles(waiting=1)
        gate.touch()
        agree(early.result(), alone())
        behind = unread(server, input=TEXT, seed=1, max_new_tokens=60, stream=False)
        behind.recv(1, socket.MSG_PEEK)
        server.settles(open=0)

        with server.streaming():
            queued = pool.submit(server.samples, max_new_tokens=100, stream=True)
            server.settles(waiting=1)
            server.process.send_signal(signal.SIGTERM)
            until(lambda: server.get("/ready").status_code == 503)
            refused(server.speak(), 503, None, "shutting down")
            assert server.get("/health").is_success
        agree(queued.result(), alone(max_frames=100))
        time.sleep(1)  # time for it to end too early
        with behind, behind.makefile("rb") as response:
            agree(wav(response.read().partition(b"\r\n\r\n")[2]), alone(max_frames=60))
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


def test_with_no_key_other_sites_are_refused_and_a_second_signal_ends_it(tmp_path):
    with Server(tmp_path, key=None) as server, server.ready().streaming() as pieces:
        del server.headers["authorization"]
        refused(server.post("/v1/audio/voices", headers={"sec-fetch-site": "cross-site"}), 403)
        assert server.speak().is_success
        server.settles(open=1)
        server.process.send_signal(signal.SIGINT)
        server.logged("signal again")
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            list(pieces)
        assert server.process.wait(60) == 1 and "Traceback" not in server.log.read_text()
