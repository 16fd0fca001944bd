"""The plain reference."""

from offroad.shims.fla.ops._naive import (
    naive_chunk_simple_gla,
    naive_parallel_simple_gla,
    naive_recurrent_simple_gla,
)

__all__ = ["naive_chunk_simple_gla", "naive_parallel_simple_gla", "naive_recurrent_simple_gla"]
