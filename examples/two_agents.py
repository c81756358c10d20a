"""Study two agents with the same success rate, one helped by review and one harmed: python examples/two_agents.py

A benchmark score cannot tell them apart, but one randomized trial of each can.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

for profile in ("careless", "brittle"):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "stepin", "study", "--world", f"retail:agent={profile}", "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        results = json.loads(Path(out, "results.json").read_text())
    rows, answer = {row["policy"]: row for row in results["policies"]}, results["answer"]
    always = rows["always"]
    print(f"The {profile} agent succeeds {rows['never']['true_value']:.0%} of the time unaided.")
    print(
        f"  Reviewing every call: {always['gain']:+.3f} by the log (95% interval {always['low']:+.3f} to "
        f"{always['high']:+.3f}), and {always['true_gain']:+.3f} in truth."
    )
    print(f"  {answer['headline']} {answer['rule']}")
