"""The paper's `cifar100-t5` from scratch, in pieces: run it again until it prints the result.

Other flags, such as --data-dir, go to `fecam run`.
"""

import argparse
import json
import signal
import subprocess
import sys
from pathlib import Path

from fecam_cli.presets import PRESETS

PRESET = "cifar100-t5"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.paper", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--minutes", type=float, help="stop and save after so long")
    parser.add_argument("--run-dir", default=str(Path(__file__).parent / "work" / PRESET))
    arguments, flags = parser.parse_known_args()
    line = ["run", "--preset", PRESET, "--json", "--run-dir", arguments.run_dir, *flags]
    with subprocess.Popen(
        [sys.executable, "-m", "fecam_cli", *line], stdout=subprocess.PIPE
    ) as job:
        try:
            out, _ = job.communicate(timeout=arguments.minutes and 60 * arguments.minutes)
        except subprocess.TimeoutExpired:
            job.terminate()
            out, _ = job.communicate()
    if job.returncode in (128 + signal.SIGTERM, -signal.SIGTERM):
        print(f"Not finished. The work so far is in {arguments.run_dir}: run this again to go on")
    elif job.returncode:
        sys.exit(job.returncode)
    else:
        result = json.loads(out)
        ours, theirs = result["average_accuracy"], PRESETS[PRESET].published["fecam"]
        print(f"Average accuracy: {ours:.1f}, and {theirs} in the paper")
        for difference in result["published"]["differences"]:
            print(f"Not comparable, as {difference}")


if __name__ == "__main__":
    main()
