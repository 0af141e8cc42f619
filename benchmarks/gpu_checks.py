"""Runs every GPU check without a network: parity, training speed and scoring speed.

`--packed` takes the directory that `gpu.py --pack` wrote. The exit status is 1 if any step fails.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

STEPS = {
    "parity": ["gpu_parity.py"],
    "training": ["gpu_training.py"],
    "scoring": ["gpu.py", "--models", "minilm", "base", "qwen3"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packed", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    args = parser.parse_args()
    failed_steps = []
    for name in args.steps:
        script, *flags = STEPS[name]
        print(f"== {name}", flush=True)
        command = [sys.executable, Path(__file__).with_name(script), *flags]
        command += ["--packed", args.packed, "--device", args.device]
        if subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False).returncode:
            failed_steps.append(name)
    sys.exit(f"Failed steps: {', '.join(failed_steps)}." if failed_steps else 0)


if __name__ == "__main__":
    main()
