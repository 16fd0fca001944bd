"""Names from vllm-ascend, for `offroad.resolve` and the patches. The package itself is never stood in for."""
