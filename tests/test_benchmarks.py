import json
import subprocess
import sys
from pathlib import Path


def test_the_command_checks_agreement_and_writes_json(tmp_path, device):
    output = tmp_path / "results.json"
    options = ["--device", device, "--cases", "small", "--seconds", "0", "--output", output]
    # -P and the appended path keep the checkout's sources from hiding an installed package.
    start = "import sys; sys.path.append('.'); from benchmarks.__main__ import main; main()"
    subprocess.run(
        [sys.executable, "-Pc", start, *options], cwd=Path(__file__).parents[1], check=True
    )
    report = json.loads(output.read_text())
    (case,) = report["cases"]
    assert {"device", "torch", "gnnlayers"} <= set(report)
    assert {"ms", "peak_mib"} <= set(case["results"]["gnnlayers"])
    assert case["results"]["torch.mm loop"]["agrees"]
