"""S2-Pro at its real size, with random weights. It needs 11 GB of disk, under build/, and 12 GB of memory."""

import json
import multiprocessing
import shutil
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks import eager_speech, harness, roofline
from offroad.speech import Reference, Speaker, compiled
from offroad.speech.fish import checkpoint
from offroad.speech.options import options_from
from offroad.speech.scheduler import Request

TITLE = "Speech"
GOLDEN, FOLDER = Path("tests/golden/fish-s2"), Path("build/s2-pro-random")
TEXT, FRAMES, FRAME_SECONDS = "The river runs 2 miles north.", 16, 2048 / 44100


def write_checkpoint():
    """The real layout, with the small checkpoint's tokenizer and so its token ids."""
    real = json.loads((GOLDEN / "real-layout.json").read_text())
    settings = real["config"] | {
        "eos_token_id": 385,
        "semantic_start_token_id": 418,
        "semantic_end_token_id": 418 + 4095,
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(GOLDEN / "checkpoint/tokenizer.json", FOLDER / "tokenizer.json")
    torch.manual_seed(0)

    def values(shape, dtype):
        is_scale = len(shape) == 1 or shape[0] == 1 == shape[-1] or shape[1:] == [1, 1]
        return torch.ones(shape, dtype=dtype) if is_scale else (torch.randn(shape) * 0.02).to(dtype)

    files = real["index"]["weight_map"]
    for file in set(files.values()):
        names = [name for name in files if files[name] == file]
        save_file(
            {name: values(real["tensors"][name]["shape"], torch.bfloat16) for name in names}, FOLDER / file
        )
    codec = {
        name: entry["shape"]
        for name, entry in real["codec_tensors"].items()
        if not name.endswith(("_cis", "_mask"))
    }
    torch.save({name: values(shape, torch.float32) for name, shape in codec.items()}, FOLDER / "codec.pth")
    (FOLDER / "model.safetensors.index.json").write_text(json.dumps(real["index"]))
    (FOLDER / "config.json").write_text(json.dumps(settings))


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def prompt_of(synthesizer):
    return synthesizer.prompter.system([], []) + synthesizer.prompter.request(TEXT)


def steps(synthesizer, batch, count, between=lambda: None):
    """The seconds of some replayed steps, each with what `between` then gave."""
    engine = synthesizer.engine
    requests = [
        engine.submit(Request(prompt_of(synthesizer), options_from(), seed, 99)) for seed in range(batch)
    ]
    while not all(len(request.frames) > compiled._EAGER_STEPS + 1 for request in requests):
        engine.step()
    found = [(timed(engine.step), between()) for _ in range(count)]
    assert not any(request.finish for request in requests)
    for request in requests:
        engine.cancel(request)
    return found


def bytes_per_frame(model):
    slow, fast = (
        sum(matrix.nbytes for block in stack.blocks for matrix in block.matrices())
        for stack in (model.slow, model.fast)
    )
    return slow + model.head.nbytes + (model.config.codebooks - 1) * (fast + model.fast_head.nbytes)


def forced_logits(synthesizer):
    """The slow and the fast logits along fixed random frames."""
    model, prompt = synthesizer.engine.model, prompt_of(synthesizer)
    codes = torch.randint(1024, (FRAMES, model.config.codebooks), generator=torch.Generator().manual_seed(0))
    columns, fast = torch.tensor(prompt + synthesizer.prompter.speech(codes.tolist())), []
    x = model.embed(columns[:, 0], columns[:, 1:])[None]
    hidden = model.hidden(x, model.slow.new_caches(1, len(columns), model.dtype), seqlens_k=0)[
        0, len(prompt) - 1 : -1
    ]
    model.frame(hidden, codes[:, 0], lambda logits, i: fast.append(logits) or codes[:, i])
    return model.choice_logits(hidden), torch.cat(fast)


@torch.inference_mode()
def measure_ours(weights):
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    speaker = Speaker(FOLDER, device="cpu", dtype="bfloat16", weights=weights)
    synthesizer = speaker._synthesizer
    found = {"load": time.perf_counter() - start, "logits": [x.numpy() for x in forced_logits(synthesizer)]}
    found["first audio"] = timed(lambda: next(speaker.stream(TEXT, seed=0)))
    found["rtf"] = timed(lambda: speaker.speak(TEXT, seed=0, max_frames=FRAMES)) / (FRAMES * FRAME_SECONDS)
    voice = Reference(GOLDEN / "ref0.wav", "Hello.")
    list(synthesizer.encodings.pieces(voice))  # so that the peak includes the encoder
    found["peak"] = harness.memory("VmHWM")  # getrusage would count the parent's peak

    # The machine's bandwidth drifts, so each frame is compared with a read as long that follows it.
    size, read = bytes_per_frame(synthesizer.engine.model), roofline.reader(1 << 30)
    singles = steps(synthesizer, 1, 21, lambda: read(size, 1))
    return found | {
        "rate": size / median(seconds for seconds, _ in singles),
        "bandwidth": median(rate for _, rate in singles),
        "share": median(size / seconds / rate for seconds, rate in singles),
        1: 1 / min(singles)[0],
        8: 8 / min(seconds for seconds, _ in steps(synthesizer, 8, 12)),
        "prompt": prompt_of(synthesizer),
    }


@torch.inference_mode()
def measure_eager(prompt):
    frames = eager_speech.frames(checkpoint.Checkpoint(FOLDER), torch.tensor(prompt)[:, 0])
    (logits,) = islice(frames, 1)
    return logits.float().numpy(), 1 / min(timed(lambda: next(frames)) for _ in range(6))


def alone(function, *arguments):
    """In a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def divergence(logits, reference):
    logs, wanted = (torch.from_numpy(x).double().log_softmax(-1) for x in (logits, reference))
    return (wanted.exp() * (wanted - logs)).sum(-1).mean().item()


def ensure_checkpoint():
    if not (FOLDER / "config.json").exists():
        alone(write_checkpoint)


def main():
    ensure_checkpoint()
    columns = [
        "weights", "frames/s, batch 1", "batch 8", "GB/s at batch 1", "of a read as long",
        "real-time factor", "first audio, s",
        "load, s", "peak GB", "KL slow", "KL fast",
    ]  # fmt: skip
    harness.print_heading(TITLE, *columns)
    results = {}
    for weights in (None, "int8", "int4"):
        found = results[weights] = alone(measure_ours, weights)
        kl = [
            f"{divergence(*pair):.4f}" if weights else "-"
            for pair in zip(found["logits"], results[None]["logits"], strict=True)
        ]
        cells = [
            weights or "bf16", f"{found[1]:.2f}", f"{found[8]:.1f} ({found[8] / found[1]:.1f}x)",
            f"{found['rate'] / 1e9:.0f}",
            f"{found['share']:.0%} of {found['bandwidth'] / 1e9:.0f}",
            f"{found['rtf']:.1f}",
            f"{found['first audio']:.1f}", f"{found['load']:.0f}", f"{found['peak'] / 1e9:.1f}", *kl,
        ]  # fmt: skip
        harness.print_row(*cells)
    logits, speed = alone(measure_eager, results[None]["prompt"])
    assert divergence(logits, results[None]["logits"][0][0, 1:]) < 0.05, "eager torch runs another model"
    print(f"| eager torch, bf16 | {speed:.2f} |{' - |' * (len(columns) - 2)}")
