"""A replay keeps torch's threads spinning between its kernels, unless OpenMP is passive, as in the other tests."""

from support.processes import hosted

SPINNING = {"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "1000", "OMP_NUM_THREADS": "2"}


def test_generate_keeps_its_tokens():
    source = """
        import offroad, torch, transformers
        from concurrent.futures import ThreadPoolExecutor

        torch.manual_seed(0)
        sizes = dict(vocab_size=2000, hidden_size=512, num_hidden_layers=2, num_attention_heads=8, eos_token_id=None)
        experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
        models = [
            transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **more)).eval()
            for kind, more in (("llama", dict(intermediate_size=1024)), ("qwen3_moe", experts))
        ]
        prompt = torch.randint(2000, (2, 5))

        def tokens(model, **options):
            return model.generate(prompt, max_new_tokens=10, do_sample=False, **options).tolist()

        eager = [tokens(model, disable_compile=True) for model in models]
        for threads in (2, 1, 3, 2):
            torch.set_num_threads(threads)
            assert list(map(tokens, models)) == eager
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(tokens, models)) == eager
        assert sum(row["count"] for row in offroad.report()["calls"] if row["op"] == "decode_step") >= 80
    """
    hosted(source, env=SPINNING)


def test_a_graph_goes_on_after_an_error_between_its_products():
    source = """
        import pytest, torch

        torch.set_grad_enabled(False)
        first, second = (torch.nn.Linear(1024, 1024).cuda() for _ in range(2))
        x, index = torch.randn(2, 1024).cuda(), torch.tensor([1, 0]).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = second(first(x)[index])
        for _ in range(3):
            x.normal_(), graph.replay()
            assert y.equal(second(first(x)[index]))
            index[0] = 7
            with pytest.raises(IndexError):
                graph.replay()
            index[0] = 1
    """
    hosted(source, env=SPINNING)


def test_a_small_operator_keeps_the_bits_that_torchs_threads_give():
    source = """
        import torch

        torch.manual_seed(0)
        x = torch.randn(3, 7, 37).bfloat16().cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [x.softmax(axis) for axis in range(3)]
        for _ in range(3):
            graph.replay()
            assert all(y.equal(x.softmax(axis)) for axis, y in enumerate(results))
    """
    hosted(source, env=SPINNING)
