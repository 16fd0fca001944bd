"""The real xformers' masks and trees, which are plain Python, against offroad's."""

from support.hosts import run_host
from support.processes import HOSTS


def test_masks_and_trees(tmp_path):
    source = f"""
        import dataclasses, re
        from xformers import attn_bias_utils
        from xformers.ops import fmha, tree_attention

        def real(file, name, edit=str):
            module = sys.modules[name] = types.ModuleType(name)
            exec(edit(open({str(HOSTS / "xformers/xformers")!r} + file).read()), vars(module))
            return module

        masks = real("/ops/fmha/attn_bias.py", "real.fmha.attn_bias")
        table = torch.tensor([[5, 0], [2, 3], [4, 1]], dtype=torch.int32)
        queries, lengths = [3, 1, 2], [4, 7, 2]

        def every(m):
            yield m.LocalAttentionFromBottomRightMask(2, 1)
            yield m.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(queries, 8, lengths, 2, 1)
            yield m.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(queries, 8, lengths, 2)
            for causal in ("", "CausalWithOffset"):
                for kind, keys, notional in (("Padded", 8, ()), ("Gappy", [1, 8, 21, 24], (8,))):
                    name = f"BlockDiagonal{{causal}}{{kind}}KeysMask"
                    yield (mask := getattr(m, name).from_seqlens(queries, keys, lengths))
                    yield mask.make_paged(table, 4, *notional, getattr(m, "Paged" + name))

        q, (k, v) = torch.randn(1, 6, 2, 8), torch.randn(2, 1, 24, 2, 8)
        for theirs, ours in zip(every(masks), every(fmha.attn_bias), strict=True):
            matrix = theirs.materialize((1, 2, 6, 24))
            assert torch.equal(ours.materialize((1, 2, 6, 24)), matrix), theirs
            for name, value in vars(getattr(theirs, "k_seqinfo", theirs)).items():
                mine = getattr(getattr(ours, "k_seqinfo", ours), name)
                assert torch.equal(mine[:3], value[:3]) if torch.is_tensor(value) else mine == value, (theirs, name)
            for mask in (theirs, ours):
                close(fmha.memory_efficient_attention(q, k, v, mask), attend(q, k, v, bias=matrix))
        assert calls("attention") == 22

        for kind in fmha.AttentionOpBase.SUPPORTED_ATTN_BIAS_TYPES:
            mask = attn_bias_utils.create_attn_bias(kind, 2, 2, 1, 3, 12, "cpu", q.dtype, False, "BMHK", None, 4)
            qkv = [x if issubclass(kind, fmha.VARLEN_BIASES) else x.view(2, -1, 2, 8) for x in (q, k, v)]
            assert type(mask) is kind
            close(fmha.memory_efficient_attention(*qkv, mask), attn_bias_utils.ref_attention(*qkv, mask))

        trees = real("/ops/tree_attention.py", "trees", lambda text: re.sub(r"(?m)^from \\.", "from xformers.ops.", text))
        choices = [(0,), (2,), (0, 1), (0, 0), (2, 3), (5,), (0, 1, 0), (2, 3, 1), (2, 3, 4)]
        theirs, ours = (each.TreeAttnMetadata.from_tree_choices(choices) for each in (trees, tree_attention))
        torch.testing.assert_close(dataclasses.asdict(ours), dataclasses.asdict(theirs), rtol=0, atol=0)
    """
    run_host(tmp_path, [], source)
