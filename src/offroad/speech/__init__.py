"""Fish S2-Pro text to speech. It needs the `speech` extra; docs/speech.md describes it."""

try:
    from offroad.speech.audio import Reference
    from offroad.speech.speaker import Speaker
except ModuleNotFoundError as error:
    if error.name not in ("huggingface_hub", "numpy", "safetensors", "soundfile", "soxr", "tokenizers"):
        raise
    raise ModuleNotFoundError(
        f"speech needs {error.name}: install offroad with its extra, as in pip install '.[speech]'",
        name=error.name,
    ) from None

__all__ = ["Reference", "Speaker"]
