"""xformers' timer."""

from collections.abc import Callable, Sequence

from torch import Tensor, get_num_threads
from torch.utils.benchmark import Timer

__all__ = ["do_bench_cudagraph"]


def do_bench_cudagraph(
    fn: Callable[[], object], rep: int = 20, grad_to_none: Sequence[Tensor] | None = None
) -> float:
    """The milliseconds that a call takes, timed for about `rep` of them. There is no graph, so Python counts too."""

    def call() -> None:
        for tensor in grad_to_none or ():
            tensor.grad = None
        fn()

    timer = Timer("call()", globals={"call": call}, num_threads=get_num_threads())
    return timer.blocked_autorange(min_run_time=rep / 1000).mean * 1000
