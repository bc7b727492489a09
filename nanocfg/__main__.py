"""The installed command: `nanocfg train config/cfg3f.py`, or `torchrun -m nanocfg train ...`."""

import importlib
import sys

STAGES = "cfg exact train sweep sample probe attention view implicit robust patch gpt2 bench".split()


def main() -> None:
    stage = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if stage not in STAGES:
        usage = f"usage: nanocfg STAGE [config.py ...] [--key value ...], where STAGE is one of {', '.join(STAGES)}"
        if stage not in ("--help", "-h"):
            raise SystemExit(usage)
        print(usage)
        return
    importlib.import_module(f"nanocfg.{stage}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
