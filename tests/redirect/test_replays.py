"""CUDA graphs, compiled for the CPU."""

from support.processes import hosted


def test_a_compiled_graph_is_the_eager_step():
    source = """
        import gc, offroad, torch, weakref
        from torch.nn import functional as F
        from torch.utils.flop_counter import FlopCounterMode
        from offroad.speedups.steps import loops

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        up, down = torch.nn.Linear(64, 512).cuda(), torch.nn.Linear(512, 64).cuda()
        x, place = torch.zeros(2, 3, 64, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")

        def step(cache):
            wide = F.silu(up(x * x.pow(2).mean(-1, keepdim=True).add_(1e-6).rsqrt()))
            step.wide = weakref.ref(wide.untyped_storage())
            cache.index_copy_(1, place, (down(wide) + x)[:, :1].tanh())
            return cache.cumsum(1).softmax(-1), wide.sum(-1)

        def check():
            cache, twin, graph = torch.zeros(2, 5, 64).cuda(), torch.zeros(2, 5, 64).cuda(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = step(cache)
            wide = step.wide
            for turn in range(4):
                x.normal_(), place.fill_(turn), up.weight.mul_(1.1)
                graph.replay()
                first = [result.clone() for result in results]
                torch.testing.assert_close((*results, cache), (*step(twin), twin), atol=0, rtol=0)
                graph.replay()
                assert all(map(torch.equal, first, results))
            gc.collect()
            assert wide() is None
            x.normal_()
            with FlopCounterMode(display=False) as counter:
                graph.replay()
            assert counter.get_total_flops() == 2 * 2 * 6 * 64 * 512
            torch.testing.assert_close(results, step(twin), atol=1e-4, rtol=1e-5)  # by torch's products

        check()
        assert "steps.graphs" in [row["target"] for row in offroad.report()["patches"]]
        loops.RULES["rsqrt"] = loops.RULES["abs"]  # a wrong rule is found out, and torch's operator stays
        check()
    """
    hosted(source)
