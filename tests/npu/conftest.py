import pytest
import torch
from support import npu

npu.start()


@pytest.fixture(params=["910B", "310P"])
def chip(request, monkeypatch):
    if request.param == "310P":
        monkeypatch.setattr(npu, "refused_dtypes", npu.refused_dtypes | {torch.bfloat16})
    return request.param
