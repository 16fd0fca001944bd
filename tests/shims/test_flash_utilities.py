"""The lesser modules of flash_attn."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.oracles import attend, close, rms, visible

import offroad


def flash(name):
    return offroad.resolve(f"flash_attn.{name}")


def test_the_triton_version_keeps_a_float_bias_whole():
    qkv, bias = torch.randn(2, 6, 3, 2, 8).bfloat16(), 1000 + torch.randn(1, 2, 1, 6)
    got = flash("flash_attn_triton.flash_attn_qkvpacked_func")(qkv, bias, True, 0.3)
    close(got, attend(*qkv.unbind(2), visible(6, 6), bias, 0.3), 1e-2)
    q, kv = qkv[:, :4, 0].float(), qkv[:, :, 1:].float()
    got = flash("flash_attn_triton.flash_attn_kvpacked_func")(q, kv, None, True)
    close(got, attend(q, *kv.unbind(2), visible(4, 6, "top left")))


def test_norm_of_a_subset():
    x0, residual, weight, scale = torch.randn(1, 2, 8), torch.randn(3, 2, 8), *torch.randn(2, 8)
    given, wanted = torch.tensor([[[0, 0], [1, 2], [0, 0]], [[1, 2], [3, 4], [0, 0]]], dtype=torch.int32)
    out, total = flash("ops.rms_norm.dropout_add_rms_norm_subset")(
        x0, residual, weight, None, 0.0, 1e-5, scale, given, wanted, 2.0, 4, True
    )
    want = residual.index_add(0, torch.tensor([1]), 2 * x0 * scale)
    close(total, want)
    close(out, rms(want[:2], weight))


def test_the_reference_norm_takes_no_kernel(calls):
    x, residual, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    got = flash("ops.triton.layer_norm.rms_norm_ref")(x, weight, None, residual, zero_centered_weight=True)
    close(got, rms(x + residual, weight + 1, 1e-6))
    assert not calls()


def test_a_checkpoint_in_shards(tmp_path):
    load, weights = (
        flash("utils.pretrained.state_dict_from_pretrained"),
        {"a": torch.ones(2), "b": torch.zeros(3)},
    )
    with pytest.raises(FileNotFoundError, match="none of"):
        load(tmp_path)
    for name, tensor in weights.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.testing.assert_close(load(tmp_path, dtype=torch.half), {k: v.half() for k, v in weights.items()})
    torch.save({"c": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert list(load(tmp_path, "cpu")) == ["c"]


def test_collectives_in_a_group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for name in ("all_gather", "reduce_scatter", "all_reduce"):
            x = torch.randn(4, 3, requires_grad=True)
            out = flash(f"utils.distributed.{name}")(x * 2, None)
            out.sum().backward()
            assert torch.equal(out, x * 2) and x.grad.eq(2).all()
    finally:
        torch.distributed.destroy_process_group()
    assert [flash("utils.distributed.get_dim_for_local_rank")(40, 3, rank, 8) for rank in range(3)] == [
        16,
        16,
        8,
    ]


def test_a_compiled_rotation_in_place_takes_a_leaf():
    turn, qkv = flash("layers.rotary.apply_rotary_emb_qkv_"), torch.randn(1, 3, 3, 2, 8)
    angles, grad, results = torch.randn(3, 4), torch.randn_like(qkv), []
    for run in (turn, torch.compile(turn, backend="aot_eager", fullgraph=True)):
        leaf = qkv.clone().requires_grad_()
        run(leaf, angles.cos(), angles.sin()).backward(grad)
        results.append((leaf, leaf.grad))
    torch.testing.assert_close(*results)
    assert not torch.equal(leaf, qkv)
