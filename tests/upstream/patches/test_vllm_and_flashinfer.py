"""vLLM does not take offroad's FlashInfer for the vendor's."""

from support.processes import OFFROAD, ROOT, UPSTREAM, run

PROGRAM = """
import flashinfer, offroad
from vllm.utils import flashinfer as seen
assert seen.has_flashinfer_cubin() and not (seen.has_flashinfer() or seen.has_flashinfer_moe())
assert "drifted" not in [row["status"] for row in offroad.report()["patches"]]
"""


def test_even_once_the_program_has_imported_it():
    variables = {"PYTHONPATH": UPSTREAM / "vllm", "VLLM_HAS_FLASHINFER_CUBIN": 1, "VLLM_NO_USAGE_STATS": 1}
    run(OFFROAD, "run", ROOT / "build/vllm-env/bin/python", "-c", PROGRAM, env=variables)
