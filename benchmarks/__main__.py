"""Runs the comparisons that the modules in `rows/` list, and prints a Markdown table."""

import argparse
import importlib
import pkgutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import rows
from benchmarks.harness import Setting, compare


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the comparisons whose names start so")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--data", type=Path, help="the folder of real inputs; comparisons that need it are skipped without"
    )
    parser.add_argument(
        "--without", action="append", default=[], metavar="SIDE", help="leave out sides with this in their name"
    )
    arguments = parser.parse_args()
    print("| Work | Side | Median | Spread | raymill's lead | Peak memory | Note |\n" + "|---" * 7 + "|")
    for module in pkgutil.iter_modules(rows.__path__):
        names = arguments.names or [""]
        if not any(name.startswith(module.name) or module.name.startswith(name) for name in names):
            continue
        for comparison in importlib.import_module(f"{rows.__name__}.{module.name}").comparisons(arguments.device):
            if comparison.name.startswith(tuple(names)) and (arguments.data or not comparison.needs_data):
                sides = {
                    name: side
                    for name, side in comparison.sides.items()
                    if not any(w in name for w in arguments.without)
                }
                with tempfile.TemporaryDirectory() as scratch:
                    setting = Setting(arguments.device, Path(scratch), arguments.data and arguments.data.resolve())
                    print(*compare(replace(comparison, sides=sides), setting, arguments.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
