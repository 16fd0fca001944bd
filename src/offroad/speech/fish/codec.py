"""The causal codec, between frames of codes and 44.1 kHz audio. It always computes in fp32."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.ops._modes import plain_torch
from offroad.speech.fish.codec_layers import Carried, Chain
from offroad.speech.fish.codec_loader import Loader

_ENCODER_WINDOW, _QUANTIZER_WINDOW = 512, 128
_FRAMES_AT_ONCE = 16  # bounds the memory that a long signal takes


@contextmanager
def _true_fp32() -> Iterator[None]:
    """TF32, which a caller may have allowed, flips about 3% of codes."""
    with ExitStack() as stack:
        for name in ("cuda", "mkldnn"):
            products = getattr(torch.backends, name).matmul
            if products.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        yield


def _codebooks(load: Loader) -> list[str]:
    residual = "quantizer.quantizer.quantizers.{}"
    return ["quantizer.semantic_quantizer.quantizers.0", *map(residual.format, load.numbered(residual + "."))]


def _contribution(load: Loader, codebook: str, latent: int | None = None) -> Tensor:
    """What each of a codebook's rows adds to the latent."""
    rows = load.take(f"{codebook}.codebook.weight", None, None)
    projection = load.weight(f"{codebook}.out_proj", latent, rows.shape[1], 1)[..., 0]
    bias = load.take(f"{codebook}.out_proj.bias", len(projection))
    with plain_torch("cpu"):
        return load.place(torch.addmm(bias, rows, projection.T))


class Encoder(nn.Module):
    def __init__(self, load: Loader) -> None:
        super().__init__()
        first = load.conv("encoder.block.0.conv", 1, None, 7)
        layers: list[nn.Module] = [first]
        channels, self.hop, stages = first.channels, 1, load.numbered("encoder.block.{}.block.", 1)
        for block in map("encoder.block.{}.block".format, stages):
            down, stride = load.resampler(f"{block}.4.conv", channels, 2 * channels, 2, up=False)
            layers += [*load.units(block, 0, channels), load.snake(f"{block}.3", channels), down]
            channels, self.hop = 2 * channels, self.hop * stride
            layers += load.windowed(f"{block}.5", channels, _ENCODER_WINDOW)
        last = load.conv(f"encoder.block.{stages.stop + 1}.conv", channels, None, 3)
        layers += [load.snake(f"encoder.block.{stages.stop}", channels), last]
        latent = last.channels
        for stage in map("quantizer.downsample.{}".format, load.numbered("quantizer.downsample.{}.")):
            down, stride = load.resampler(f"{stage}.0.conv", latent, latent, 1, up=False)
            layers += [down, load.convnext(f"{stage}.1", latent)]
            self.hop *= stride
        self.latents = Chain(*layers, *load.windowed("quantizer.pre_module", latent, _QUANTIZER_WINDOW))

        self.quantizers = []
        for name in _codebooks(load):
            rows = load.take(f"{name}.codebook.weight", None, None)
            project = load.conv(f"{name}.in_proj", latent, rows.shape[1], 1)
            directions = load.place(nn.functional.normalize(rows))
            self.quantizers.append((project, directions, _contribution(load, name, latent)))

    def forward(self, samples: Tensor, carried: Carried) -> Tensor:
        """Codes (frames, codebooks) for a whole number of frames."""
        rest, codes = self.latents(samples[:, None], carried), []
        for project, directions, contributions in self.quantizers:
            codes.append((project(rest, carried) @ directions.T).argmax(1))  # the highest cosine
            rest = rest - contributions[codes[-1]]
        return torch.stack(codes, 1)


class Decoder(nn.Module):
    def __init__(self, load: Loader) -> None:
        super().__init__()
        semantic, *residual = _codebooks(load)
        self.tables = [_contribution(load, semantic)]
        latent, self.hop = self.tables[0].shape[1], 1
        self.tables += [_contribution(load, name, latent) for name in residual]
        self.context = Chain(*load.windowed("quantizer.post_module", latent, _QUANTIZER_WINDOW))

        layers: list[nn.Module] = []
        for stage in map("quantizer.upsample.{}".format, load.numbered("quantizer.upsample.{}.")):
            up, stride = load.resampler(f"{stage}.0.conv", latent, latent, 1, up=True)
            layers += [up, load.convnext(f"{stage}.1", latent)]
            self.hop *= stride
        self.upsample = Chain(*layers)

        first = load.conv("decoder.model.0.conv", latent, None, 7)
        layers, channels, stages = [first], first.channels, load.numbered("decoder.model.{}.block.", 1)
        for block in map("decoder.model.{}.block".format, stages):
            up, stride = load.resampler(f"{block}.1.conv", channels, channels // 2, 2, up=True)
            layers += [load.snake(f"{block}.0", channels), up, *load.units(block, 2, channels // 2)]
            channels, self.hop = channels // 2, self.hop * stride
        layers.append(load.snake(f"decoder.model.{stages.stop}", channels))
        self.waveform = Chain(*layers, load.conv(f"decoder.model.{stages.stop + 1}.conv", channels, 1, 7))

    def latents(self, codes: Tensor, carried: Carried) -> Tensor:
        # The fast model can name more codes than a residual codebook has.
        rows = [table[codes[:, i].clamp(max=len(table) - 1)] for i, table in enumerate(self.tables)]
        return self.context(torch.stack(rows).sum(0), carried)

    def forward(self, codes: Tensor, carried: Carried) -> Tensor:
        """The samples of the next frames (frames, codebooks). They are final: nothing looks ahead."""
        return self.waveform(self.upsample(self.latents(codes, carried), carried), carried)[:, 0].tanh()


class Codec:
    """Checks the whole file at once, and loads each half when it is first needed. One thread uses it at a time."""

    def __init__(self, read: Callable[[], Mapping[str, Tensor]], device: torch.device) -> None:
        self._read, self._device = read, device
        self._encoder: Encoder | None = None
        self._decoder: Decoder | None = None
        check = Loader(read(), torch.device("meta"))
        encoder, decoder = Encoder(check), Decoder(check)
        if check.unused:
            raise InputError(f"codec.pth has a tensor that the codec has no place for, {min(check.unused)}")
        if encoder.hop != decoder.hop:
            raise InputError(
                f"in codec.pth, the encoder's frames have {encoder.hop} samples, and the decoder's {decoder.hop}"
            )
        self.hop, self.codebook_sizes = decoder.hop, [len(table) for table in decoder.tables]

    def encoder(self) -> Encoder:
        self._encoder = self._encoder or Encoder(Loader(self._read(), self._device))
        return self._encoder

    def decoder(self) -> Decoder:
        self._decoder = self._decoder or Decoder(Loader(self._read(), self._device))
        return self._decoder

    def encode(self, samples: Tensor, carried: Carried | None = None) -> Tensor:
        """Codes (frames, codebooks), on the CPU. `carried` joins pieces that hold whole frames."""
        padded = nn.functional.pad(samples, (0, -len(samples) % self.hop))
        with _true_fp32():
            return self._in_pieces(
                self.encoder(), padded, _FRAMES_AT_ONCE * self.hop, {} if carried is None else carried
            )

    def decode(self, codes: Tensor, carried: Carried) -> Tensor:
        """Samples, on the CPU. `carried` starts empty for each stream."""
        return self._in_pieces(self.decoder(), codes, _FRAMES_AT_ONCE, carried)

    def _in_pieces(self, half: nn.Module, signal: Tensor, size: int, carried: Carried) -> Tensor:
        with plain_torch(self._device.type):  # not in a caller's autocast
            return torch.cat([half(piece.to(self._device), carried) for piece in signal.split(size)]).cpu()
