"""`offroad doctor`: prints the findings."""

import json
import sys
from typing import Any

from offroad.hooks.reporting import table


def main(as_json: bool, clear_probes: bool) -> int:
    try:
        from offroad.doctor.findings import examine
    except (ImportError, ValueError) as error:  # no torch, or a bad OFFROAD_ISA
        print(f"offroad: {error}", file=sys.stderr)
        return 1
    findings = examine()
    print(json.dumps(findings, indent=2) if as_json else "\n".join(_lines(findings)))
    return 0 if findings["ok"] else 1


def _lines(findings: dict[str, Any]) -> list[str]:
    native = findings["native"]
    if native["loaded"]:
        threads = f"{native['threads']} thread{'s' * (native['threads'] > 1)}"
        kernels = f"{native['isa']} on {threads} (this CPU runs {', '.join(native['supported_isas'])})"
    else:
        kernels = f"none, so the portable back end is used: {native['reason']}"
    return [
        ", ".join(f"{name} {version}" for name, version in findings["versions"].items()),
        f"Native kernels: {kernels}",
        *("", "Devices", *table(findings["devices"])),
        *("", "Vendor packages", *table(findings["packages"])),
        *("", "Back ends chosen", *table(findings["backends"])),
        *("", "Self-checks against the float64 reference", *table(findings["checks"])),
        "",
        "All checks passed." if findings["ok"] else "A check FAILED.",
    ]
