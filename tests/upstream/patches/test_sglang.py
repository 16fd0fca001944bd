"""The real sglang-omni over the real SGLang, on the CPU, with the small S2-Pro checkpoint."""

import base64
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import soundfile
import torch
import yaml
from safetensors.torch import load_file, save_file
from support import speech
from support.processes import OFFROAD, ROOT, UPSTREAM, run, write

PYTHON = ROOT / "build/vllm-env/bin/python"  # it has the transformers that SGLang pins
FISH = "sglang_omni/models/fishaudio_s2_pro"


def widen(folder):
    """sglang-omni looks up semantic token 4095. The added ones have logit 0, which never wins here."""
    shutil.copytree(speech.CHECKPOINT, folder)
    tokenizer, config = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("tokenizer", "config")
    )
    first, last = config["semantic_start_token_id"], tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        last | {"id": first + i, "content": f"<|semantic:{i}|>"} for i in range(256, 4096)
    ]
    config["text_config"]["vocab_size"] = rows = 4544  # SGLang pads any other to a multiple of 64
    write(folder, {"tokenizer.json": json.dumps(tokenizer), "config.json": json.dumps(config)})
    name = "text_model.model.embeddings.weight"
    file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = load_file(speech.CHECKPOINT / file.name)
    tensors[name] = torch.nn.functional.pad(tensors[name][: first + 256], (0, 0, 0, rows - first - 256))
    save_file(tensors, file, {"format": "pt"})


def with_a_small_codec(folder):
    """sglang-omni keeps the codec's sizes in its own package, and not in the checkpoint."""
    shutil.copytree(UPSTREAM / "omni/sglang_omni", folder / "sglang_omni", copy_function=os.symlink)
    file = folder / FISH / "fish_speech/configs/modded_dac_vq.yaml"
    codec = yaml.safe_load(file.read_text())
    codec |= {"encoder_dim": 4, "decoder_dim": 96, "encoder_transformer_layers": [0, 0, 0, 2]}
    codec["quantizer"] |= {"input_dim": 64, "codebook_size": 64, "semantic_codebook_size": 256}
    transformer = codec["quantizer"]["post_module"]  # also the `pre_module`
    transformer["input_dim"] = 64
    transformer["config"] |= {"n_layer": 2, "n_head": 2, "dim": 64, "intermediate_size": 96}
    file.unlink()
    file.write_text(yaml.safe_dump(codec))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    widen(folder / "checkpoint")
    with_a_small_codec(folder)
    # These are imported and never used, and would bring dozens of packages.
    unused = {
        "IPython/display.py": "HTML = display = None",
        "audiotools/__init__.py": "AudioSignal = None",
        "audiotools/ml.py": "from torch.nn import Module as BaseModel",
    }
    for name in ("dac", "dac/nn", "dac/model"):
        unused[f"{name}/__init__.py"] = f"__path__.append({str(UPSTREAM / 'sglang' / name)!r})"
    return write(folder, unused)


def environment(folder, tmp_path):
    packages = [UPSTREAM / name for name in ("sglang", "triton", "torchaudio", "torchvision", "gguf")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, *packages, ROOT / "tests"])),
        "SGLANG_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }


def test_the_engine_gives_upstreams_greedy_codes(folder, tmp_path):
    program = Path(__file__).with_name("sglang_engine.py")
    run(
        OFFROAD,
        "run",
        PYTHON,
        program,
        folder / "checkpoint",
        env=environment(folder, tmp_path),
        cwd=tmp_path,
    )


@contextmanager
def serving(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        OFFROAD,
        "run",
        PYTHON,
        "-m",
        "sglang_omni.cli",
        "serve",
        "--model-path",
        folder / "checkpoint",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--tts_engine.engine.max_total_tokens", "4096"]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        env = os.environ | environment(folder, tmp_path)
        server = subprocess.Popen(
            command, env=env, cwd=tmp_path, stdout=output, stderr=output, start_new_session=True
        )
        try:
            deadline, is_ready = time.monotonic() + 600, False
            while not is_ready:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
                with suppress(httpx.TransportError):
                    is_ready = client.get("/health").is_success
            yield client, server.pid
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


ADDRESSES = """
import psutil, sys
server = psutil.Process(int(sys.argv[1]))
sockets = [each for process in [server, *server.children(True)] for each in process.net_connections()]
print(*{each.laddr.ip.removeprefix("::ffff:") for each in sockets})
"""


@pytest.mark.filterwarnings("ignore:chunk 1 of 1 reached the limit")
def test_the_server_speaks_in_a_cloned_voice(folder, tmp_path):
    [reference] = speech.expected("lm_clone").kwargs["references"]
    audio = base64.b64encode((speech.FOLDER / reference["audio"]).read_bytes()).decode()
    voice = {"data": audio, "media_type": "audio/wav", "text": reference["text"]}
    request = {"references": [voice], "max_new_tokens": 2, "top_k": 1, "repetition_penalty": 1.0}
    texts = [f"Good morning, room {number}!" for number in range(16)]
    with serving(folder, tmp_path) as (client, pid):
        responses = [client.post("/v1/audio/speech", json=request | {"input": text}) for text in texts]
        assert run(PYTHON, "-c", ADDRESSES, pid).stdout.split() == ["127.0.0.1"]

    errors = []
    for text, response in zip(texts, responses, strict=True):
        assert response.is_success, response.text
        got, rate = soundfile.read(io.BytesIO(response.content))
        # The server adds the tag. offroad's own engine is held to fish-speech's codes and audio in tests/speech.
        want = speech.speaker().speak(
            f"<|speaker:0|>{text}", speech.references([reference]), greedy=True, max_frames=2
        )
        assert rate == 44100 and got.shape == want.shape
        errors.append(abs(got - want.numpy()).max())
    # The server computes in bf16, which settles some near ties the other way. One other code changes all the audio.
    assert sum(error < 1e-3 for error in errors) >= 5, errors
