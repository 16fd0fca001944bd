"""The loaded model, as `Speaker`, `offroad speak` and the server use it. It is internal."""

import os
import secrets
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.speech import audio, devices
from offroad.speech import text as texts
from offroad.speech.audio import Codes, Reference
from offroad.speech.encodings import Encodings
from offroad.speech.engine import Engine
from offroad.speech.fish import checkpoint
from offroad.speech.fish.codec import Codec
from offroad.speech.fish.model import EMBEDDINGS, QUANTIZED, Model
from offroad.speech.fish.prompt import Prompter
from offroad.speech.options import Options
from offroad.speech.scheduler import Column, Frame, Request
from offroad.speech.utterance import Utterance

_LONGEST_CONTEXT = 8192  # positions; each costs 147 KB of cache, read again for every frame

# Told the number of chunks that are done, and the number in all.
Progress = Callable[[int, int], object]


class Script(NamedTuple):
    """A text that has been checked and cut into turns."""

    turns: list[list[Column]]
    voices: Sequence[Reference | Codes]
    options: Options
    positions: int  # of the references and all of the text


class Synthesizer:
    """`script` checks a text. Then `speak` gives its audio, or `begin` leaves the pace to the caller."""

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
        with devices.IN_USE:  # a dtype is tried on the device
            place = devices.choose_device(device)
            precision = devices.choose_dtype(dtype, place)

        # All the files are checked before any weights are read.
        files = checkpoint.Checkpoint(checkpoint.locate(model))
        config = files.config
        self.prompter, self.codec = Prompter(files.tokenizer(), config), Codec(files.codec, place)
        sizes = self.codec.codebook_sizes
        if len(sizes) != config.codebooks or max(sizes) > config.codebook_size:
            raise InputError(
                f"codec.pth has codebooks of {sizes} codes, but config.json has {config.codebooks} of {config.codebook_size}"
            )
        self._context = min(config.positions, _LONGEST_CONTEXT)
        with devices.IN_USE:
            self.codec.decoder()
            rows = files.rows(EMBEDDINGS) if place.type == "cpu" and hasattr(os, "pread") else None
            loaded = Model(config, files.tensor, place, precision, weights, self._context, rows)
            self.engine = Engine(loaded, slots)
        self.encodings = Encodings(self.codec, config.codebook_size)

    def script(self, text: str, voices: Sequence[Reference | Codes], options: Options) -> Script:
        """Checks everything, and does no work on the device."""
        texts.check(text)
        audio.check_total(voices)
        turns = [self.prompter.request(chunk) for chunk in texts.chunks(text, options.chunk_length)]
        fixed = len(self.prompter.system([voice.text for voice in voices], []))
        fixed += sum(map(self.encodings.length, voices))
        if fixed + (longest := max(map(len, turns))) >= self._context:
            cause = "the references are" if fixed > longest else "a chunk of the text is"
            raise InputError(
                f"{cause} too long: the prompt takes {fixed + longest} positions, and the model has {self._context}"
            )
        return Script(turns, voices, options, fixed + sum(map(len, turns)))

    def begin(self, script: Script) -> Utterance:
        """It does no work until it is advanced."""
        return Utterance(self.engine, self.codec, self._requests(script))

    def speak(
        self, script: Script, at_once: int, progress: Progress = lambda done, total: None
    ) -> Generator[Tensor, None, None]:
        """Does the work in the caller's thread, as it is asked for. Closing the generator cancels the rest."""
        total = len(script.turns)
        with closing(self.begin(script)) as utterance:
            while not utterance.generated:
                utterance.advance()
                progress(utterance.turns_done, total)
                while utterance.has_undecoded:
                    utterance.wait(at_once)
                    if (samples := utterance.decode(at_once)) is not None:
                        yield samples
                if (turn := utterance.turn) and turn.finish == "length":
                    message = f"chunk {utterance.turns_done + 1} of {total} reached the limit of {turn.max_frames} frames"
                    warnings.warn(f"{message}, so its end may be missing", RuntimeWarning, stacklevel=2)

    def _requests(self, script: Script) -> Generator[Request | None, None, None]:
        """Each turn's request, which must finish before the next is asked for.

        While references are encoded it gives None now and then, so that a caller can do other work.
        """
        turns, voices, options, _ = script
        frames: list[Frame] = []
        for voice in voices:
            for number, piece in enumerate(self.encodings.pieces(voice)):
                frames += piece
                if number:
                    yield None
        system = self.prompter.system([voice.text for voice in voices], frames)
        seed = secrets.randbits(31) if options.seed is None else options.seed
        heard: list[list[Column]] = []
        for number, turn in enumerate(turns):
            _forget(
                heard, self._context - len(system) - len(turn) - min(options.max_frames, self._context // 2)
            )
            prompt = [*system, *(column for earlier in heard for column in earlier), *turn]
            self.engine.model.prepare(column[0] for column in prompt)
            request = Request(
                prompt, options, seed + number, min(options.max_frames, self._context - len(prompt))
            )
            yield request
            request.check()
            if not request.frames:
                raise RuntimeError(
                    f"the model made no audio for chunk {number + 1} of {len(turns)}: try another seed, or other words"
                )
            heard.append(turn + self.prompter.reply(request.frames))


def _forget(heard: list[list[Column]], room: int) -> None:
    """Drops earlier turns once they no longer fit. The first stays if it can, since it set the voice.

    What follows a gap must be computed again, so half of the room is cleared at a time.
    """
    if sum(map(len, heard)) > room:
        while len(heard) > 1 and sum(map(len, heard)) > room // 2:
            del heard[1]
        if sum(map(len, heard)) > room:
            heard.clear()
