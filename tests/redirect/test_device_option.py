"""`--device` and `install(device=...)`, and NCCL under torchrun."""

import pytest
from support.processes import OFFROAD, ROOT, hosted, python, run, write


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "the device cuda was asked for"), ("tpu", "invalid choice")]
)
def test_a_device_that_is_not_there_stops_the_run(device, message):
    result = run(OFFROAD, "run", "--device", device, "echo", "ran", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_an_npu_is_looked_for_at_first_use_and_a_named_device_beats_it():
    source = """
        import offroad, pytest, torch
        from support import npu
        with pytest.raises(RuntimeError, match="the device npu was asked for"):
            torch.ones(1).cuda()
        npu.start()
        assert torch.ones(1).cuda().device.type == "npu"
        offroad.install(device="cpu")
        assert torch.ones(1).cuda().is_cpu
    """
    hosted(source, "--device", "npu", env={"PYTHONPATH": ROOT / "tests"})


def test_install_and_uninstall():
    source = """
        import importlib.machinery, os, runpy, subprocess, sys, warnings
        import offroad, pytest, torch
        from torch import zeros

        warnings.simplefilter("error")
        owners = (
            torch, torch.Tensor, torch.nn.Module, torch.cuda, torch.cuda.Stream, torch.cuda.graph, torch.autocast,
            torch.distributed, torch.library.Library, importlib.machinery.SourceFileLoader, runpy,
        )
        before = [dict(vars(owner)) for owner in owners]
        with pytest.raises(ValueError, match="device must be one of auto, cpu"):
            offroad.install(device="cuda:0")
        with pytest.raises(RuntimeError, match="the device xpu was asked for"):
            offroad.install(device="xpu")
        assert "OFFROAD_ACTIVE" not in os.environ

        offroad.install(device="cpu")
        offroad.install(backend="portable")
        kept = [torch.ones]
        assert zeros(1, device="cuda").is_cpu
        rows = offroad.report()["patches"]
        assert len(rows) == len({row["target"] for row in rows}) and {row["status"] for row in rows} == {"applied"}
        subprocess.run([sys.executable, "-c", "import offroad.base.options as s; assert s.device == 'cpu'"], check=True)

        offroad.uninstall()
        assert all(vars(o)[name] is value for o, names in zip(owners, before) for name, value in names.items())
        assert "to" not in vars(torch.Tensor) and zeros is torch.zeros
        assert offroad.report()["patches"] == [] and "OFFROAD_DEVICE" not in os.environ
        with pytest.raises((AssertionError, RuntimeError)):
            kept[0](1, device="cuda")
    """
    python(source)


def test_a_usable_cuda_is_left_alone():
    """There is no GPU here, so torch is made to count one."""
    source = """
        import offroad, torch
        torch.cuda.device_count, torch.cuda.is_available, original = lambda: 1, lambda: True, torch.zeros
        for device in ("auto", "cuda"):
            offroad.install(device=device)
            rows = [row for row in offroad.report()["patches"] if row["target"].startswith("redirect")]
            assert torch.zeros is original and [row["status"] for row in rows] == ["skipped"]
        offroad.install(device="cpu")
        assert torch.zeros(1, device="cuda").is_cpu
    """
    python(source)


WORKER = """
import os, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

assert torch.cuda.is_available()
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device(f"cuda:{rank}"))
groups = None, dist.new_group(backend="nccl"), dist.new_group(backend="cpu:gloo,cuda:nccl")
for group in (*groups, init_device_mesh("cuda", (2,)).get_group()):
    total = torch.tensor([rank + 1.0], device=rank)
    dist.all_reduce(total, group=group)
    assert total.item() == 3
dist.barrier(device_ids=[rank])

torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[rank], output_device=rank)
both = [None, None]
dist.all_gather_object(both, model(torch.ones(2).cuda()).item())
assert both[0] == both[1]
os.write(1, f"{dist.get_backend()} ".encode())
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_nccl_under_torchrun(tmp_path):
    torchrun = """
        import socket
        from torch.distributed import TCPStore, run

        # torchrun would listen on every interface, unless its process already serves that port.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
        assert run.determine_local_world_size("gpu") == 1
        run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "main.py"])
    """
    result = hosted(torchrun, cwd=write(tmp_path, {"main.py": WORKER}), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout == "gloo gloo "
