"""The redirect under the real accelerate."""

from support.processes import UPSTREAM, hosted


def test_device_map(tmp_path):
    source = """
        import torch, transformers
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 2, 3]])
        model.save_pretrained("model")
        for where in ("cuda", "cuda:0", 0, torch.device("cuda"), {"": 0}, {"model": "cuda:0", "lm_head": 1}, "auto"):
            loaded = transformers.AutoModelForCausalLM.from_pretrained("model", device_map=where)
            assert torch.equal(loaded(ids.cuda()).logits, model(ids).logits), where
        tokens = loaded.to("cuda").generate(ids.to("cuda"), max_new_tokens=4)
        assert torch.equal(tokens, model.generate(ids, max_new_tokens=4))
    """
    hosted(source, cwd=tmp_path, env={"PYTHONPATH": UPSTREAM / "accelerate"})


def test_pipeline_and_mixed_precision():
    source = """
        import accelerate, tokenizers, torch, transformers
        config = transformers.BertConfig(vocab_size=2, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
        model = transformers.BertModel(config).eval()
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        want, *others = (
            transformers.pipeline("feature-extraction", model, tokenizer=tokenizer, device=device)("b")
            for device in ("cpu", "cuda", "cuda:0", 0)
        )
        assert others == [want] * 3

        accelerator = accelerate.Accelerator(mixed_precision="fp16")
        with accelerator.autocast():
            product = torch.eye(2) @ torch.eye(2)
            assert (product.dtype, product.sum().dtype) == (torch.float16, torch.float32)
    """
    hosted(source, env={"PYTHONPATH": UPSTREAM / "accelerate"})


def test_a_memory_budget_for_the_gpu(tmp_path):
    source = """
        import accelerate, torch, transformers
        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2
        )
        model, ids = transformers.LlamaForCausalLM(config).eval().requires_grad_(False), torch.tensor([[1, 2, 3]])
        model.save_pretrained("model")
        want = model(ids).logits

        def load(**options):
            return transformers.AutoModelForCausalLM.from_pretrained("model", offload_folder="disk", **options)

        budgets = {0: "1GiB", "cpu": 0}
        for loaded in (
            load(device_map="auto", max_memory=budgets),
            load(device_map="balanced", max_memory={0: "1GiB", 1: "1GiB"}),
            load(device_map=accelerate.infer_auto_device_map(model, budgets)),
            accelerate.load_checkpoint_and_dispatch(type(model)(config), "model", "auto", budgets),
            accelerate.dispatch_model(load(), {"model": 0, "lm_head": "cpu"}),
            accelerate.cpu_offload(load(), 0),
            accelerate.cpu_offload_with_hook(load(), "cuda")[0],
            spilled := load(device_map="auto", max_memory={0: 60_000, "cpu": 60_000}),
        ):
            torch.testing.assert_close(loaded(ids.cuda()).logits, want)
        assert set(spilled.hf_device_map.values()) == {"cpu", "disk"} and budgets == {0: "1GiB", "cpu": 0}
    """
    hosted(source, cwd=tmp_path, env={"PYTHONPATH": UPSTREAM / "accelerate"})
