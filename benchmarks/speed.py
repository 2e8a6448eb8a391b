"""The main comparisons of speed and memory with the peers, in turn, as Markdown tables."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

PARTS = {
    "peers": [],
    "training_step": [],
    "alpha_crown": [],
    "vit": ["--cases", "pgd", "ibp"],
    "nine_lps": [],
    "scaling": [],
}
ON_THE_CPU_ONLY = {"nine_lps"}  # it is also the only part that needs a solver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    environment, failed = os.environ | {"DUALCHECK_DEVICE": arguments.device}, []
    for part in arguments.parts:
        if arguments.device == "cpu" or part not in ON_THE_CPU_ONLY:
            print(f"\n## {part}\n", flush=True)
            command = [sys.executable, Path(__file__).with_name(f"{part}.py"), *PARTS[part]]
            if subprocess.run(command, env=environment, check=False).returncode:
                failed.append(part)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
