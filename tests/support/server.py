"""A real `offroad serve` on loopback, with the small checkpoint."""

import io
import os
import re
import subprocess
import sys
import textwrap
import time
from base64 import b64encode
from contextlib import contextmanager

import av
import httpx
import numpy as np
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from support.processes import OFFROAD
from support.speech import CHECKPOINT, FOLDER, speaker

KEY, TEXT, HOP = "a-key", "The river runs north.", 2048
SPEECH = "/v1/audio/speech"
ENDLESS = {"input": "The river runs north. " * 150, "max_new_tokens": 2048, "stream": True, "seed": 0}
RECORDINGS = [(FOLDER / f"ref{i}.wav").read_bytes() for i in range(2)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


class Client(httpx.Client):
    def __init__(self, url):
        headers, limits = {"Authorization": f"Bearer {KEY}"}, httpx.Limits(max_connections=None)
        super().__init__(base_url=url, headers=headers, timeout=120, limits=limits, trust_env=False)
        self.url, self.port = url, self.base_url.port

    def speak(self, **fields):
        return self.post(SPEECH, json={"input": TEXT, "seed": 1, "max_new_tokens": 6} | fields)

    def samples(self, **fields):
        response = self.speak(**fields)
        assert response.status_code == 200, response.text
        return wav(response.content)

    @contextmanager
    def streaming(self, **fields):
        """The pieces of a stream that has begun, and that lasts for minutes unless `fields` shorten it."""
        with self.stream("POST", SPEECH, json=ENDLESS | fields) as response:
            assert response.status_code == 200, response.read()
            yield response.iter_raw()


class Server(Client):
    """`prelude` is Python that runs in the server's process first, to make things go wrong."""

    def __init__(self, folder, *options, prelude=None, key=KEY):
        self.log, self.voices = folder / f"log-{time.monotonic_ns()}", folder / "voices"
        main = "\nfrom offroad.cli import main\nraise SystemExit(main())"
        command = [sys.executable, "-c", textwrap.dedent(prelude) + main] if prelude else [OFFROAD]
        command += [
            "serve",
            "--model",
            CHECKPOINT,
            "--dtype",
            "float32",
            "--port",
            0,
            "--voices",
            self.voices,
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, [*command, *(["--api-key", key] if key else []), *options])),
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def __enter__(self):
        try:
            super().__init__(self.logged(r"(http://\S+)/ready")[1])
        except BaseException:
            self.process.kill()
            raise
        return super().__enter__()

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        print(self.log.read_text())
        super().__exit__(*error)

    def logged(self, pattern):
        def look():
            ended, log = self.process.poll() is not None, self.log.read_text()
            found = re.search(pattern, log)
            assert found or not ended, log
            return found

        return until(look)

    def ready(self):
        self.logged("serving on")
        return self

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        (value,) = (
            s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels)
        )
        return value

    def settles(self, **wanted):
        until(lambda: all(self.metric(f"offroad_requests_{name}") == count for name, count in wanted.items()))


def wav(data):
    return soundfile.read(io.BytesIO(data), dtype="int16")[0].astype(int)


def pcm(data):
    return np.frombuffer(data, "<i2").astype(int)


def decoded(data):
    """As FFmpeg reads it: samples on the scale of 16 bits, and their rate."""
    with av.open(io.BytesIO(data)) as file:
        frames = list(file.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples * (1.0 if samples.dtype == np.int16 else 32768.0), frames[0].sample_rate


def encoded(samples, rate, container, codec):
    with av.open(data := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, layout="mono")
        stream.bit_rate = 128_000
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


def data_url(data):
    return f"data:audio/wav;base64,{b64encode(data).decode()}"


def alone(references=(), text=TEXT, **options):
    """What the library says, in this process."""
    return speaker().speak(text, references, **{"seed": 1, "max_frames": 6} | options).numpy() * 32768


def agree(first, second):
    """To the last bit of 16, but for its rounding."""
    assert len(first) == len(second) and np.abs(first - second).max() < 1.5


def refused(response, status, param=None, mentions=""):
    assert response.status_code == status, response.text[:200]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["param"] == param and mentions in error["message"], error
