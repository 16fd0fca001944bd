"""Names from vLLM, for `offroad.resolve`. The package itself is never stood in for."""
