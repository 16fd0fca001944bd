import torch

from benchmarks import gpu


def test_every_contender_is_right_and_can_be_captured(device, monkeypatch, capsys):
    for name in ("ROUNDS", "CALLS"):
        monkeypatch.setattr(gpu, name, 1)
    with torch.inference_mode():
        gpu.print_table({"small": [9, 3]}, [5, 2])
    assert capsys.readouterr().out.count("| offroad triton |") == 2
