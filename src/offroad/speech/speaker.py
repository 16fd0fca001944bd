"""Text in, audio out: the public face of the speech engine."""

import os
import secrets
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from offroad.ops._checks import InputError
from offroad.speech import audio, devices
from offroad.speech import text as texts
from offroad.speech.audio import Reference
from offroad.speech.engine import Engine
from offroad.speech.fish import checkpoint
from offroad.speech.fish.codec import Codec
from offroad.speech.fish.codec_layers import Carried
from offroad.speech.fish.model import QUANTIZED, Model
from offroad.speech.fish.prompt import Prompter
from offroad.speech.options import Options, options_from
from offroad.speech.scheduler import Column, Frame, Request

_LONGEST_CONTEXT = 8192  # positions; each costs 147 KB of cache, read again for every frame
_REFERENCES_KEPT = 64
WHOLE_FRAMES_AT_ONCE = 16  # the codec is faster on several frames than on one

# Told the number of chunks that are done, and the number in all.
Progress = Callable[[int, int], object]


class Speaker:
    """A loaded Fish S2-Pro. Calls from several threads share batches, up to `slots` at a time."""

    sample_rate = audio.SAMPLE_RATE

    def __init__(
        self,
        model: str | os.PathLike[str] = checkpoint.DEFAULT,
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype | None = None,
        weights: str | None = None,
        slots: int = 8,
    ) -> None:
        if weights is not None and weights not in QUANTIZED:
            raise InputError(
                f"weights must be {' or '.join(QUANTIZED)}, or None to keep the checkpoint's, not {weights!r}"
            )
        if not isinstance(slots, int) or not 1 <= slots <= 1024:
            raise InputError(f"slots must be a whole number from 1 to 1024, not {slots!r}")
        place = devices.choose_device(device)
        precision = devices.choose_dtype(dtype, place)

        # All the files are checked before any weights are read.
        files = checkpoint.Checkpoint(checkpoint.locate(model))
        config = files.config
        self._prompter, self._codec = Prompter(files.tokenizer(), config), Codec(files.codec, place)
        sizes = self._codec.codebook_sizes
        if len(sizes) != config.codebooks or max(sizes) > config.codebook_size:
            raise InputError(
                f"codec.pth has codebooks of {sizes} codes, but config.json has {config.codebooks} of {config.codebook_size}"
            )
        self._context = min(config.positions, _LONGEST_CONTEXT)
        self._codec.decoder()
        self._engine = Engine(Model(config, files.tensor, place, precision, weights, self._context), slots)
        self._encoded: dict[bytes, list[Frame]] = {}
        self._encoding = threading.Lock()

    def speak(self, text: str, references: Iterable[Reference] = (), **options: Any) -> Tensor:
        """The whole of the speech, as fp32 samples on the CPU."""
        return torch.cat(list(self._pieces(text, references, options_from(**options), WHOLE_FRAMES_AT_ONCE)))

    def stream(
        self, text: str, references: Iterable[Reference] = (), **options: Any
    ) -> Generator[Tensor, None, None]:
        """The same samples, each frame's as soon as it is made. Closing the generator cancels the rest."""
        return self._pieces(text, references, options_from(**options), 1)

    def _pieces(
        self,
        text: str,
        references: Iterable[Reference],
        options: Options,
        at_once: int,
        progress: Progress | None = None,
    ) -> Generator[Tensor, None, None]:
        """Checks everything now, and does the work as it is asked for."""
        texts.check(text)
        voices = list(references)
        if not all(isinstance(voice, Reference) for voice in voices):
            raise InputError(
                "references must be Reference objects, as in Reference('voice.wav', 'What it says.')"
            )
        audio.check_total(voices)
        turns = [self._prompter.request(chunk) for chunk in texts.chunks(text, options.chunk_length)]
        voice_frames = sum(-(-len(voice._samples) // self._codec.hop) for voice in voices)
        fixed, longest = (
            len(self._prompter.system([voice.text for voice in voices], [])) + voice_frames,
            max(map(len, turns)),
        )
        if fixed + longest >= self._context:
            cause = "the references are" if fixed > longest else "a chunk of the text is"
            raise InputError(
                f"{cause} too long: the prompt takes {fixed + longest} positions, and the model has {self._context}"
            )
        return self._speak_turns(turns, voices, options, at_once, progress or (lambda done, total: None))

    def _encode(self, voice: Reference) -> list[Frame]:
        with self._encoding, torch.inference_mode():
            frames = self._encoded.pop(voice._digest, None) or list(
                map(tuple, self._codec.encode(voice._samples).tolist())
            )
            self._encoded[voice._digest] = frames
            if len(self._encoded) > _REFERENCES_KEPT:
                del self._encoded[next(iter(self._encoded))]
            return frames

    def _speak_turns(
        self,
        turns: list[list[Column]],
        voices: list[Reference],
        options: Options,
        at_once: int,
        progress: Progress,
    ) -> Generator[Tensor, None, None]:
        system = self._prompter.system(
            [voice.text for voice in voices], [frame for voice in voices for frame in self._encode(voice)]
        )
        seed = secrets.randbits(31) if options.seed is None else options.seed
        heard: list[list[Column]] = []
        for number, turn in enumerate(turns):
            progress(number, len(turns))
            _forget(
                heard, self._context - len(system) - len(turn) - min(options.max_frames, self._context // 2)
            )
            prompt = [*system, *(column for earlier in heard for column in earlier), *turn]
            request = Request(
                prompt, options, seed + number, min(options.max_frames, self._context - len(prompt))
            )
            carried: Carried = {}
            with closing(self._engine.frames(request, at_once)) as batches:
                for frames in batches:
                    with torch.no_grad():
                        samples = self._codec.decode(torch.tensor(frames, device="cpu"), carried)
                    yield samples
            _check_ending(request, f"chunk {number + 1} of {len(turns)}")
            heard.append(turn + self._prompter.reply(request.frames))
        progress(len(turns), len(turns))


def _forget(heard: list[list[Column]], room: int) -> None:
    """Drops earlier turns once they no longer fit. The first stays if it can, since it set the voice.

    What follows a gap must be computed again, so half of the room is cleared at a time.
    """
    if sum(map(len, heard)) > room:
        while len(heard) > 1 and sum(map(len, heard)) > room // 2:
            del heard[1]
        if sum(map(len, heard)) > room:
            heard.clear()


def _check_ending(request: Request, chunk: str) -> None:
    if not request.frames:
        raise RuntimeError(f"the model made no audio for {chunk}: try another seed, or other words")
    if request.finish == "length":
        message = f"{chunk} reached the limit of {request.max_frames} frames, so its end may be missing"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
