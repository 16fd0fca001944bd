"""sglang-omni's real S2-Pro engine in fp32, against fish-speech's greedy codes."""

import os
import socket
import sys
import threading

import torch
from support import speech

import offroad
from offroad.patches import sglang_omni

CASES = ("lm_plain", "lm_clone", "lm_stop", "lm_dialogue_0", "lm_dialogue_1")


def start(checkpoint):
    from sglang_omni.models.fishaudio_s2_pro import stages

    # The longest prompt is prefilled in three slices.
    overrides = {
        "dtype": "float32",
        "max_total_tokens": 4096,
        "max_running_requests": 8,
        "chunked_prefill_size": 64,
    }
    scheduler = stages.create_sglang_tts_engine_executor(checkpoint, server_args_overrides=overrides)
    # Whatever the dtype, the fast model and the prompt's embeddings are rounded to bf16, which moves logits by more
    # than these cases' margins. Without the keyword, the model reads the unrounded embeddings from the batch.
    model = scheduler.tp_worker.model_runner.model
    model.audio_decoder.float().setup_caches(16, torch.float32)
    forward = model.forward
    model.forward = lambda *args, input_embeds=None, **kwargs: forward(*args, **kwargs)
    threading.Thread(target=scheduler.start, daemon=True).start()
    return scheduler


def generate(scheduler, **requests):
    """Each request is a case and its sampling. All are in flight together."""
    from sglang_omni.models.fishaudio_s2_pro.payload_types import S2ProState
    from sglang_omni.proto import OmniRequest, StagePayload
    from sglang_omni.scheduling.message import IncomingMessage

    for name, (case, sampling) in requests.items():
        is_audio = case.prompt[0] >= 418
        state = S2ProState(
            input_ids=case.prompt[0], vq_mask_tokens=is_audio, max_new_tokens=case.kwargs["max_frames"],
            vq_parts=[case.prompt[1:, is_audio]] if is_audio.any() else None, **sampling,
        )  # fmt: skip
        scheduler.inbox.put(
            IncomingMessage(name, "new_request", StagePayload(name, OmniRequest(None), state.to_dict()))
        )
    results = {}
    while len(results) < len(requests):
        message = scheduler.outbox.get(timeout=200)
        assert message.type != "error", message.data
        if message.type == "result":
            results[message.request_id] = S2ProState.from_dict(message.data.data)
    return results


def check_greedy(scheduler, *names):
    cases = {name: speech.expected(name) for name in names}
    greedy = {"top_k": 1, "repetition_penalty": 1.0}
    for name, result in generate(scheduler, **{name: (case, greedy) for name, case in cases.items()}).items():
        assert torch.equal(result.output_codes[1:], cases[name].out0), (
            name,
            result.output_codes[1:] - cases[name].out0,
        )
        assert result.finish_reason == cases[name].finish


def check_seeded(scheduler):
    """The draws come from `murmur_hash32_cpu`, so they cannot depend on the batch."""
    case = speech.expected("lm_plain")
    together = generate(scheduler, a=(case, {"seed": 7}), b=(case, {"seed": 8}))
    alone = generate(scheduler, c=(case, {"seed": 7}))["c"].output_codes
    assert torch.equal(together["a"].output_codes, alone)
    assert not torch.equal(together["b"].output_codes, alone)


def runnable(kernel):
    """offroad runs a program's Triton kernels on the CPU, and leaves SGLang's alone."""
    kernel.fn.__module__ = "__main__"
    return kernel


def same_effect(ours, kernel, grid, *arguments, more=(), **constants):
    """Ours and SGLang's Triton kernel leave the same values in the arguments."""
    mine, theirs = ([x.clone() if isinstance(x, torch.Tensor) else x for x in arguments] for _ in range(2))
    ours(*mine)
    (runnable(kernel)[grid,] if grid else kernel)(*theirs, *more, **constants)
    torch.testing.assert_close(mine, theirs)
    assert any(
        isinstance(x, torch.Tensor) and not torch.equal(x, y) for x, y in zip(arguments, mine, strict=True)
    )
    return mine


def check_slots():
    import sgl_kernel as ours
    from sglang.kernels.ops.speculative import cache_locs, eagle, multi_layer_eagle
    from sglang.srt.mem_cache import allocation

    table, rows, slots = (
        torch.randint(999, (5, 50), dtype=torch.int32),
        torch.tensor([3, 0, 4]),
        torch.arange(48),
    )
    spans = (rows, table, torch.tensor([2, 9, 5]), torch.tensor([6, 9, 45]), slots, 50)
    same_effect(ours.assign_req_to_token_pool_cpu, allocation.assign_req_to_token_pool, 3, *spans, more=[4])
    same_effect(ours.assign_extend_cache_locs_cpu, cache_locs.assign_extend_cache_locs, 3, *spans, more=[4])
    drafts = (*spans[:3], slots, 50, 2, 3)
    same_effect(
        ours.assign_draft_cache_locs_contiguous_cpu, cache_locs.assign_draft_cache_locs_contiguous, 3, *drafts
    )
    same_effect(
        ours.fill_bonus_tokens_cpu, eagle.fill_bonus_tokens, 3, slots, torch.tensor([4, 1, 2]), rows, 4
    )
    accepted = (torch.tensor([0, 2, -1, 5, -1, -1, 9, 8]), slots + 100, slots)
    same_effect(ours.fill_accept_out_cache_loc_cpu, eagle.fill_accept_out_cache_loc, 8, *accepted, more=[8])
    for select in (None, torch.tensor([2, 0, 7])):
        rotated = (slots, torch.tensor([0, 4, 4]), torch.tensor([4, 0, 11]), rows + 70, select)
        same_effect(
            ours.rotate_input_ids_cpu, multi_layer_eagle.rotate_input_ids_kernel, 3, *rotated, BLOCK_SIZE=8
        )


def check_trees():
    import sgl_kernel as ours
    from sglang.srt.speculative import eagle_utils

    runnable(eagle_utils.sgl_build_tree_kernel_efficient_triton)
    runnable(eagle_utils.verify_tree_greedy_kernel_triton)
    # Two candidates follow each parent, for three steps. The chosen drafts are ancestors first.
    parents = torch.tensor([[-1, 0, 1, 2, 4], [-1, 0, 1, 3, 2], [-1, 0, 1, 5, 2]])
    chosen = torch.tensor([[0, 1, 2, 4, 6], [0, 2, 3, 6, 8], [0, 1, 4, 5, 7]])
    for mode in (0, 1):
        outputs = (
            torch.ones(300, dtype=torch.bool),
            torch.zeros(18, dtype=torch.long),
            *torch.full((3, 3, 6), -1),
        )
        built = same_effect(
            ours.build_tree_kernel_efficient_cpu, eagle_utils.sgl_build_tree_kernel_triton, None,
            parents, chosen, torch.tensor([5, 1, 9]), *outputs, 2, 3, 6, mode,
        )  # fmt: skip
    lengths = set()
    for _ in range(8):
        outputs = (torch.full((18,), -1), torch.full((3, 4), -1), torch.full((3,), -1))
        tokens, targets = torch.randint(2, (2, 3, 6))
        verified = same_effect(
            ours.verify_tree_greedy_cpu, eagle_utils.verify_tree_greedy_triton, None, *outputs, tokens, *built[5:8], targets
        )  # fmt: skip
        lengths |= {*verified[2].tolist()}
    assert lengths == {0, 1, 2, 3}


def check_flashinfer():
    """On a GPU such as the L4, both would take any FlashInfer that they can find."""
    from importlib.util import find_spec
    from unittest import mock

    from sglang.srt.utils import common

    with mock.patch.object(common, "is_cuda", return_value=True):
        common.is_flashinfer_available.cache_clear()
        assert find_spec("flashinfer") and not common.is_flashinfer_available()
    [decoder] = (name for name in sys.modules if name.endswith("text2semantic.audio_decoder"))
    with mock.patch("torch.cuda.get_device_capability", return_value=(8, 9)):
        assert not sglang_omni._vendor_works(decoder, "cuda", 0)
        with mock.patch("offroad.catalog.installed.is_real", return_value=True):
            assert sglang_omni._vendor_works(decoder, "cuda", 0)


def check_loopback():
    """sglang-omni's image encoders name the address in the environment, and a second stage starts again."""
    import psutil
    from sglang.srt.distributed import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for _ in range(2):
        parallel_state.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert ("127.0.0.1", port) in listening and {each.ip for each in listening} == {"127.0.0.1"}, listening


if __name__ == "__main__":
    engine = start(sys.argv[1])
    check_greedy(engine, *CASES)
    check_greedy(engine, "lm_clone_twin", "lm_dialogue_1")  # after those that share their first tokens
    check_seeded(engine)
    engine.stop()
    report = offroad.report()
    assert "drifted" not in [row["status"] for row in report["patches"]]
    assert ("attention", "native") in [(row["op"], row["backend"]) for row in report["calls"]]
    torch.manual_seed(0)
    check_slots()
    check_trees()
    check_flashinfer()
    check_loopback()
    offroad.uninstall()
    assert "SGLANG_USE_CPU_ENGINE" not in os.environ and "GLOO_SOCKET_IFNAME" not in os.environ
