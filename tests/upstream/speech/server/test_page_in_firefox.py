"""The page's playback in a second engine. Playwright drives only its own Firefox, so this speaks Marionette."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest
from support.server import KEY, TEXT, agree, alone
from upstream.speech.server.test_page import SPY

ELEMENT = "element-6066-11e4-a52e-4f735466cecf"


def eventually(find):
    deadline = time.monotonic() + 180
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


class Browser:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.call("NewSession")

    def _receive(self):
        return json.loads(self._stream.read(int(b"".join(iter(lambda: self._stream.read(1) or b":", b":")))))

    def call(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert error is None, error
        return result.get("value")

    def run(self, script):
        return self.call("ExecuteScript", script=script, args=[], sandbox=None)

    def use(self, name, command="ElementClick", **parameters):
        found = self.call("FindElement", using="css selector", value=f"#{name}")
        self.call(command, id=found[ELEMENT], **parameters)


@pytest.fixture
def firefox(tmp_path):
    program = shutil.which("firefox-esr")
    assert program, "install Debian's firefox-esr"
    with ExitStack() as stack:
        # All but loopback goes to a proxy that refuses it: a port that is held, and not listened on.
        nowhere = stack.enter_context(socket.socket())
        nowhere.bind(("127.0.0.1", 0))
        preferences = {
            "marionette.port": 0, "network.proxy.type": 1, "network.proxy.socks": "127.0.0.1",
            "network.proxy.socks_port": nowhere.getsockname()[1], "network.proxy.socks5_remote_dns": True,
            "network.proxy.failover_direct": False, "network.proxy.allow_bypass": False,
            "network.dns.disabled": True, "network.trr.mode": 5, "network.connectivity-service.enabled": False,
            "network.captive-portal-service.enabled": False,
        }  # fmt: skip
        (tmp_path / "user.js").write_text(
            "".join(f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
        )
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", tmp_path, "about:blank"]
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | {"HOME": str(tmp_path)}))
        stack.callback(process.terminate)
        active = tmp_path / "MarionetteActivePort"
        port = int(eventually(lambda: active.exists() and active.read_text()))
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=180))
        yield Browser(stack.enter_context(connection.makefile("rwb")))


def test_playback(server, firefox):
    """Without a sound device Firefox's audio clock stands still, so this sees what is queued and not its end."""

    def has(name, condition):
        return lambda: firefox.run(f"return document.getElementById('{name}').{condition}")

    firefox.call("Navigate", url=server.url)
    firefox.run(SPY + "window.extra = {max_new_tokens: 6};")
    eventually(has("locked", "hidden === false"))
    firefox.use("key", "ElementSendKeys", text=KEY)
    firefox.use("text", "ElementSendKeys", text=TEXT)
    firefox.use("speak")
    eventually(has("status", "textContent.includes('cut off')"))
    played = firefox.run("return window.played.flatMap((piece) => [...piece])")
    agree(np.array(played) * 32768, alone([], max_frames=6))
    assert eventually(has("player", "duration")) == pytest.approx(len(played) / 44100, abs=1e-3)
