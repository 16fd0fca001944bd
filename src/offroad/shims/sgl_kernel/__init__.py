"""SGLang's kernels: attention only."""

__version__ = "0.4.10"

__all__ = ["__version__"]
