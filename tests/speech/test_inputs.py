"""Text, recordings and checkpoints as people have them."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from support.speech import CHECKPOINT, FOLDER, encode, speaker, synthesizer

from offroad.speech import Reference, Speaker, text
from offroad.speech.fish import checkpoint, config
from offroad.speech.fish.codec import Codec, Encoder
from offroad.speech.fish.codec_loader import Loader
from offroad.speech.fish.model import EMBEDDINGS, Model


@pytest.mark.parametrize(
    ("sentences", "joiner"),
    [
        (["Dr. Smith paid 3.50 for it.", 'He said "Why not?"', "Then J. Doe went home!"], " "),
        (["今天天气很好，我们去公园。", "你想一起来吗？", "「好的，走吧！」"], ""),  # noqa: RUF001
        (["今天天气真是好极了!", "你想一起去吗?", "我也不知道……"], ""),
        (["これは最初の文である．", "値は３．５だ．"], ""),  # noqa: RUF001
        (["„Wir gehen jetzt nach Hause.“", "»Das ist gut so.«"], " "),
        (["« Nous partons demain matin. »", "Il ne dit plus rien."], " "),
        (["यह एक वाक्य है।", "वह घर गया।"], " "),
        (["هل أنت بخير يا صديقي؟", "نعم أنا بخير تماما."], "\n"),
    ],
)
def test_long_text_is_cut_at_sentence_ends(sentences, joiner):
    assert (
        text.chunks(joiner.join(sentences * 3), max(len(each.encode()) for each in sentences))
        == sentences * 3
    )


@pytest.mark.parametrize("limit", [1, 20, 100])
@pytest.mark.parametrize(
    "whole", ["word " * 200, "字" * 300, "e\u0301" * 200, "Say [very softly] this. " * 20, "ภาษาไทย " * 40]
)
def test_nothing_is_dropped(whole, limit):
    chunks = text.chunks(whole, limit)
    assert "".join("".join(chunks).split()) == "".join(whole.split())
    assert all(
        len(chunk.encode()) <= max(limit, 13)
        and chunk[0] != "\u0301"
        and chunk.count("[") == chunk.count("]")
        for chunk in chunks
    )


def test_a_very_long_turn_keeps_its_speaker():
    chunks = text.chunks("Intro. <|speaker:3|>" + "One more sentence. " * 60, 100)
    assert chunks[0] == "Intro." and all(chunk.startswith("<|speaker:3|>One") for chunk in chunks[1:])
    assert "".join(chunks).count("One more sentence.") == 60


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files(encoding, newline):
    assert text.decode(f"Café 你好.{newline}Bye.{newline}".encode(encoding), "file") == "Café 你好.\nBye."


@pytest.mark.parametrize(
    ("words", "encoding"),
    [("Café au lait", "cp1252"), ("你好，世界。", "gbk"), ("こんにちは、世界。", "shift_jis")],  # noqa: RUF001
)
def test_a_legacy_encoding_is_guessed_and_named(words, encoding):
    guessed = []
    assert text.decode(words.encode(encoding), "file", guessed.append) == words
    assert words.encode(guessed[0]) == words.encode(encoding)


@pytest.mark.parametrize(
    "words", ["Hi \u200b\u200b", "a +AGEAYgBj- b", "\x1b[1mHi", "¿¿¡¡§§ ±±", "word " * 99_999 + "é"], ids=len
)
def test_utf8_is_never_taken_for_another_encoding(words):
    assert text.decode(words.encode(), "file", pytest.fail) == words


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (" \n\u200b", {}, "empty"),
        ("<|speaker:0|> ", {}, "empty"),
        ("Hi<|im_end|>", {}, r"control token <\|im_end\|>"),
        ("Hi <|semantic:3|>", {}, "control token"),
        ("Hi <think>", {}, "control token <think>"),
        ("Hi \udcff", {}, "encoding"),
        ("a" * 1_000_001, {}, "limit"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_k": 0}, "top_k"),
        ("Hi", {"max_frames": 2.5}, "max_frames"),
        ("Hi", {"greedy": True, "top_k": 5}, "greedy"),
        ("Hi", {"references": ["voice.wav"]}, "Reference"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_requests_raise_before_any_work(words, options, message):
    with pytest.raises(ValueError, match=message):
        speaker().stream(words, **options)


def tone(rate, seconds=1.0):
    time = np.arange(int(rate * seconds)) / rate
    return 0.4 * np.sin(2 * np.pi * 440 * time) * np.sin(np.pi * time / seconds)


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [
        ("a.wav", 8000, "PCM_16"), ("a.wav", 96000, "PCM_24"), ("a.wav", 48000, "FLOAT"), ("a.flac", 22050, None),
        ("a.mp3", 44100, None), ("a.ogg", 32000, None), ("a.ogg", 48000, "OPUS"),
    ],
)  # fmt: skip
def test_recordings(tmp_path, name, rate, subtype):
    soundfile.write(tmp_path / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate, subtype)
    misnamed = (tmp_path / name).rename(tmp_path / "voice.raw")
    for audio in (misnamed, misnamed.read_bytes()):
        samples = Reference(audio, "Hi")._samples.numpy()
        assert len(samples) == 44100 and np.abs(samples - tone(44100)).max() < 0.05


def test_a_long_mp3_has_no_dropouts(tmp_path):
    """At a low bit rate, a frame keeps much of its data in earlier ones."""
    noise = np.random.default_rng(0).normal(0, 0.05, 8 * 44100)
    soundfile.write(tmp_path / "a.mp3", tone(44100, 8) + noise, 44100, compression_level=0.9)
    samples = Reference(tmp_path / "a.mp3", "Hi")._samples.numpy()
    assert np.abs(samples - soundfile.read(tmp_path / "a.mp3")[0]).max() < 1e-6


def test_a_flac_that_was_written_to_a_pipe(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(44100, 2), 44100)
    data = bytearray((tmp_path / "a.flac").read_bytes())
    data[22:26] = bytes(4)  # the count of samples, which its encoder could not go back and fill in
    assert np.abs(Reference(bytes(data), "Hi")._samples.numpy() - tone(44100, 2)).max() < 1e-4


def test_high_frequencies_do_not_alias(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 30000 * np.arange(96000) / 96000), 96000)
    assert Reference(tmp_path / "a.wav", "Hi")._samples[500:-500].abs().max() < 1e-3


def test_bad_recordings(tmp_path):
    for name, samples in (
        ("long.flac", np.zeros(121 * 8000)),
        ("empty.wav", np.zeros(0)),
        ("minute.wav", np.zeros(61 * 8000)),
    ):
        soundfile.write(tmp_path / name, samples, 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 8000, "FLOAT")
    (tmp_path / "text.wav").write_text("not audio")
    messages = {
        "long.flac": "too long",
        "empty.wav": "no audio",
        "nan.wav": "not finite",
        "text.wav": "cannot be read",
        "none.wav": "No such file",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            Reference(tmp_path / name, "Hi")
    with pytest.raises(ValueError, match="122 seconds in all"):
        speaker().stream("Hi", [Reference(tmp_path / "minute.wav", "Hi")] * 2)


def test_a_reference_is_encoded_once(monkeypatch):
    data = (FOLDER / "ref1.wav").read_bytes()
    frames = encode(Reference(data, "One"))
    monkeypatch.setattr(synthesizer().codec, "encode", None)
    assert encode(Reference(FOLDER / "ref1.wav", "Two")) == frames


def test_exactly_the_real_layout():
    real = json.loads((FOLDER / "real-layout.json").read_text())
    sizes, meta = config.parse(real["config"]), torch.device("meta")
    shapes = {name: tuple(entry["shape"]) for name, entry in real["tensors"].items()}
    assert sizes.shapes() == shapes
    model = Model(sizes, lambda name: torch.empty(shapes[name], device=meta), meta, torch.bfloat16, None, 16)
    assert model.head.shape == (4097, 2560)

    tensors = {
        name: torch.empty(entry["shape"], device=meta) for name, entry in real["codec_tensors"].items()
    }
    codec = Codec(lambda: tensors, meta)
    assert (codec.hop, codec.codebook_sizes) == (2048, [4096] + [1024] * 9)
    (windowed,) = codec.decoder().context.layers
    assert (windowed.window, windowed.transformer.sizes.layers, windowed.transformer.sizes.heads) == (
        128,
        8,
        16,
    )
    for name in [name for name in tensors if not name.endswith(("freqs_cis", "causal_mask"))][::67]:
        for spoiled in (
            {key: value for key, value in tensors.items() if key != name},
            tensors | {name: tensors[name].repeat_interleave(3, 0)},
        ):
            with pytest.raises(ValueError, match=r"codec\.pth"):
                Codec(lambda spoiled=spoiled: spoiled, meta)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(CHECKPOINT, tmp_path / "model")


@pytest.mark.parametrize(
    "name", sorted(path.name for path in CHECKPOINT.iterdir() if path.name != "tokenizer_config.json")
)
def test_a_truncated_file(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}.*download it again"):
        Speaker(copy)


def one_file(folder, change):
    tensors = {}
    for path in sorted(folder.glob("model*")):
        tensors |= (
            {name: x.clone() for name, x in load_file(path).items()} if path.suffix == ".safetensors" else {}
        )
        path.unlink()
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_one_file_and_a_wrapped_codec(copy):
    one_file(copy, lambda tensors: None)
    wrapped = {f"generator.{name}": value for name, value in torch.load(copy / "codec.pth").items()}
    torch.save({"state_dict": wrapped | {"discriminator.weight": torch.ones(1)}}, copy / "codec.pth")
    got, want = (
        voice.speak("Stop after 100 words.", greedy=True)
        for voice in (Speaker(copy, dtype="float32"), speaker())
    )
    assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("audio_decoder.norm.weight"), "lacks the tensor audio_decoder.norm"),
        (lambda tensors: tensors.update({"audio_decoder.norm.weight": torch.ones(3)}), r"shape \[3\]"),
        (lambda tensors: tensors.update({"extra": torch.ones(3)}), "no place for, extra"),
    ],
)
def test_wrong_tensors(copy, change, message):
    one_file(copy, change)
    with pytest.raises(ValueError, match=message):
        Speaker(copy)


def test_an_unsupported_config(copy):
    (copy / "config.json").write_text(
        (copy / "config.json").read_text().replace('"use_moe": false', '"use_moe": true')
    )
    with pytest.raises(ValueError, match="use_moe"):
        Speaker(copy)


def test_code_in_the_codec_is_not_run(copy):
    class Payload:
        def __reduce__(self):
            return open, (str(copy / "ran"), "w")

    torch.save({"weight": Payload()}, copy / "codec.pth")
    with pytest.raises(ValueError, match="runs no code"):
        Speaker(copy)
    assert not (copy / "ran").exists()


def test_hub_names(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: CHECKPOINT / file)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or CHECKPOINT
    )
    assert Speaker()._synthesizer.codec.hop == 2048 and asked == ["fishaudio/s2-pro"]
    with pytest.raises(ValueError, match="neither a folder nor a hub name"):
        checkpoint.locate("./no/such/folder")


@pytest.mark.parametrize("data", [b"Hello there\0", b"Hello\0there!", "Grüß dich\0\0\0".encode()])
def test_a_stray_zero_byte_does_not_make_utf16(data):
    assert text.decode(data, "it") == data.decode()


def test_a_loaded_model_outlives_its_files(copy):
    speaker, options = Speaker(copy, dtype="float32"), {"seed": 1, "max_frames": 2}
    with pytest.warns(match="chunk"):
        before = speaker.speak("Hello.", [], **options)
        for file in copy.iterdir():
            file.write_bytes(b"")
        assert (speaker.speak("Hello.", [], **options) == before).all()
    with pytest.raises(ValueError, match=r"codec\.pth has changed"):
        speaker._synthesizer.codec.encoder()
    with pytest.raises(ValueError, match=r"safetensors has changed"):
        speaker.speak("Quite new words.", [], **options)
    with pytest.warns(match="chunk"):
        assert (speaker.speak("Hello.", [], **options) == before).all()


def test_the_codec_may_be_copied_over_while_it_loads(copy):
    stored = dict(checkpoint.Checkpoint(CHECKPOINT).codec())
    views = {"turned": torch.arange(24.0).view(4, 6)[1:, ::2].T, "half": torch.arange(3.0).bfloat16()}
    torch.save({"state_dict": stored | views, "other": [torch.ones(0), torch.ones(2)]}, copy / "codec.pth")
    mapped = checkpoint.Checkpoint(copy).codec()
    assert all(torch.equal(mapped.read(name), tensor) for name, tensor in mapped.items())
    (copy / "codec.pth").write_bytes(b"")
    with pytest.raises(ValueError, match=r"codec\.pth has changed"):
        Encoder(Loader(mapped, torch.device("cpu")))


@pytest.mark.filterwarnings("ignore:chunk")
def test_the_text_embeddings_stay_in_a_file_that_may_be_replaced(copy, monkeypatch):
    asked, read = [], checkpoint.Checkpoint.tensor
    monkeypatch.setattr(
        checkpoint.Checkpoint, "tensor", lambda self, name: asked.append(name) or read(self, name)
    )
    loaded, options = Speaker(copy, dtype="float32"), {"seed": 1, "max_frames": 2}
    assert asked and EMBEDDINGS not in asked
    want = Speaker(copy, dtype="float32").speak("Quite new words.", [], **options)
    for file in copy.glob("*.safetensors"):
        file.unlink()
        file.write_bytes(b"")
    assert (loaded.speak("Quite new words.", [], **options) == want).all()


@pytest.mark.filterwarnings("ignore:chunk")
def test_weights_on_huge_pages_give_the_same_speech(monkeypatch):
    call, options = ("Hello.", [Reference(FOLDER / "ref0.wav", "One.")]), {"seed": 1, "max_frames": 20}
    want = speaker().speak(*call, **options)
    monkeypatch.setattr("offroad.ops._pages._HUGE", 1)
    assert torch.equal(Speaker(CHECKPOINT, dtype="float32").speak(*call, **options), want)
