"""The distributed tests that ship in PyTorch's wheel."""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Each looks for Gloo's own name or error text.
ONLY_GLOO = {
    "test_barrier_timeout_full_group",
    "test_ddp_logging_data_cpu",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


def test_all_that_gloo_passes_but_for_its_wording():
    wanted = set((HERE / "torch-gloo-passes.txt").read_text().split()) - ONLY_GLOO
    command = [sys.executable, HERE / "torch_suite.py", "dist", f"^({'|'.join(wanted)})$"]
    results = map(json.loads, subprocess.check_output(command, timeout=900).splitlines())
    assert {it["test"]: it["result"] for it in results} == dict.fromkeys(wanted, "pass")
