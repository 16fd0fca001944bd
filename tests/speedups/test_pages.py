"""Large tensors ask for huge pages, where the system gives those only on request."""

from pathlib import Path

import pytest
from support.processes import hosted

POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
SOURCE = """
    import os, re, torch

    held, flags = torch.empty(1 << 24), ""
    maps = open("/proc/self/smaps").read() if os.path.exists("/proc/self/smaps") else ""
    for first, end, listed in re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", maps):
        flags = listed if int(first, 16) <= held.data_ptr() < int(end, 16) else flags
    print("hg" in flags.split(), os.environ.get("THP_MEM_ALLOC_ENABLE"))
"""


@pytest.mark.parametrize(
    ("options", "switch", "asks"), [((), None, True), (("--no-speedups",), None, False), ((), "0", False)]
)
def test_unless_the_user_says_otherwise(options, switch, asks):
    is_on_request = POLICY.exists() and "[madvise]" in POLICY.read_text()
    result = hosted(SOURCE, *options, env={"THP_MEM_ALLOC_ENABLE": switch} if switch else {})
    assert result.stdout.split() == [str(asks and is_on_request), str(switch)]
