"""The two transformers: the slow one picks a frame's first code, and the fast one the others."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops import _extension
from offroad.ops.linear import linear, packed
from offroad.speech.fish.checkpoint import Rows
from offroad.speech.fish.config import FAST, SLOW, Config
from offroad.speech.fish.transformer import Transformer, rope_table

# Bits for the slow and the fast model. Four bits ruin the fast one.
QUANTIZED = {"int8": (8, 8), "int4": (4, 8)}
EMBEDDINGS = f"{SLOW}.embeddings.weight"


def _warn_if_wider(bits: int, device: torch.device, dtype: torch.dtype) -> None:
    if (kept := packed.bits_kept(bits, device, dtype)) != bits:
        name = str(dtype).removeprefix("torch.")
        outcome = (
            f"they take {kept} bits" if kept else f"they are rounded but held in {name}, which saves nothing"
        )
        message = f"torch has no {name} product with int{bits} weights on {device}, so {outcome}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class Model(nn.Module):
    def __init__(
        self,
        config: Config,
        read: Callable[[str], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        weights: str | None,
        positions: int,
        text_rows: Rows | None = None,
    ) -> None:
        """With `text_rows`, the largest table is left in its file."""
        super().__init__()
        self.config, self.device, self.dtype, self.positions = config, device, dtype, positions
        # The native kernel widens weights as it reads them, so they keep the file's dtype.
        as_stored = device.type == "cpu" and _extension.module is not None

        def place(tensor: Tensor, bits: int = 0) -> Any:
            if tensor.dim() == 1:
                return tensor.float().to(device)
            if bits:
                return packed.place(tensor, bits, device, dtype)
            return tensor if as_stored else tensor.to(dtype).to(device)

        slow_bits, fast_bits = QUANTIZED[weights] if weights else (0, 0)
        if weights:
            _warn_if_wider(slow_bits, device, dtype)
        self.slow = Transformer(config.slow, lambda name: place(read(f"{SLOW}.{name}"), slow_bits))
        self.fast = Transformer(config.fast, lambda name: place(read(f"{FAST}.{name}"), fast_bits))
        self.fast_head = place(read(f"{FAST}.output.weight"), fast_bits)
        self.fast_embeddings: Tensor = place(read(f"{FAST}.embeddings.weight"))
        self.code_embeddings: Tensor = place(read(f"{FAST}.codebook_embeddings.weight"))
        self._text: Tensor | Rows = text_rows or place(read(EMBEDDINGS))
        self._text_dtype = torch.float32 if as_stored else dtype

        # The only tokens that may be chosen, in the order of their ids, which is how ties are broken.
        choices = sorted(
            [config.stop_token, *range(config.first_semantic, config.first_semantic + config.codebook_size)]
        )
        self.head: Tensor = place(self._text[torch.tensor(choices, device="cpu")])
        self.stop_choice = choices.index(config.stop_token)
        self._semantic = self.head[1:] if self.stop_choice == 0 else self.head[:-1]
        self.code_offsets = (torch.arange(config.codebooks, device="cpu") * config.codebook_size).to(device)
        self.slow_rope, self.fast_rope = (
            [
                table.to(dtype).to(device)
                for table in rope_table(torch.arange(count, device="cpu"), sizes.head_dim, sizes.rope_base)
            ]
            for sizes, count in ((config.slow, positions), (config.fast, config.codebooks))
        )

    def prepare(self, tokens: Iterable[int]) -> None:
        """Reads what `embed` will need of the checkpoint, so that a changed file fails one prompt and not a batch."""
        if isinstance(self._text, Rows):
            self._text.fetch(tokens)

    def embed(self, tokens: Tensor, codes: Tensor) -> Tensor:
        """fp32 inputs for tokens (n,) with codes (n, codebooks), which count only at semantic tokens."""
        config, text = self.config, self._text[tokens].to(self._text_dtype).float()
        is_speech = (tokens >= config.first_semantic) & (
            tokens < config.first_semantic + config.codebook_size
        )
        return torch.where(is_speech[:, None], self._with_codes(text, codes), text)

    def embed_frames(self, codes: Tensor) -> Tensor:
        """`embed`, for the semantic tokens of the frames' first codes. The host reads nothing."""
        return self._with_codes(self._semantic[codes[:, 0]].float(), codes)

    def _with_codes(self, text: Tensor, codes: Tensor) -> Tensor:
        total = text + self.code_embeddings[codes + self.code_offsets].float().sum(1)
        return total / (self.config.codebooks + 1) ** 0.5

    def hidden(self, x: Tensor, caches: Sequence[tuple[Tensor, Tensor]], **where: Any) -> Tensor:
        return self.slow(x, caches, rotary_cos=self.slow_rope[0], rotary_sin=self.slow_rope[1], **where)

    def choice_logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head, dtype=torch.float32, steady=True)

    def code_of(self, choice: Tensor) -> Tensor:
        """A choice as a frame's first code. The stop token gives `codebook_size`."""
        return torch.where(
            choice == self.stop_choice, self.config.codebook_size, choice - (choice > self.stop_choice).long()
        )

    def frame(self, hidden: Tensor, first: Tensor, choose: Callable[[Tensor, int], Tensor]) -> Tensor:
        """All codes (batch, codebooks). `choose` picks one from the logits for a codebook."""
        batch, codes = hidden.shape[0], [first]
        caches = self.fast.new_caches(batch, self.config.codebooks, self.dtype)
        held = first.new_zeros(batch, dtype=torch.int32)
        # Nothing is read from position 0, so it goes through together with position 1.
        x = torch.stack([hidden.float(), self.fast_embeddings[first].float()], 1)
        for codebook in range(1, self.config.codebooks):
            out = self.fast(
                x, caches, seqlens_k=held, rotary_cos=self.fast_rope[0], rotary_sin=self.fast_rope[1]
            )
            logits = linear(out[:, -1], self.fast_head, dtype=torch.float32, steady=True)
            codes.append(choose(logits, codebook))
            held, x = held + x.shape[1], self.fast_embeddings[codes[-1], None]
        return torch.stack(codes, 1)
