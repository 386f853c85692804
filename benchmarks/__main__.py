"""Time cxrd against baselines, check that their outputs agree, and print which targets are met."""

import argparse
import sys
import traceback
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import get_args

from benchmarks.registry import CPU_PARTS, GPU_PARTS, OPTIONAL_PARTS, Part, run_part
from benchmarks.timing import print_table
from cxrd_models.environment import get_cache_directory
from cxrd_models.types import Device


def main() -> None:
    parser = _create_parser()
    arguments = parser.parse_args()
    targets, failed_names = [], []
    for name, part in _select_parts(parser, arguments.parts, arguments.device).items():
        # One process per part, so that none inherits another's memory, threads or patched libraries.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            future = pool.submit(run_part, part, arguments.work.absolute(), arguments.device, arguments.random_xl)
            if error := future.exception():
                traceback.print_exception(error, limit=0, chain=not isinstance(error, SystemExit))
                failed_names.append(name)
            else:
                targets += future.result()
    if targets:
        rows = [
            [target.workload, target.goal, target.measured, "met" if target.is_met else "**missed**"]
            for target in targets
        ]
        print_table(["Workload", "Target", "Measured", ""], rows)
    if failed_names:
        sys.exit(f"These parts failed: {', '.join(failed_names)}")


def _create_parser() -> argparse.ArgumentParser:
    parts_by_title = {"CPU parts": CPU_PARTS, "GPU parts": GPU_PARTS, "Only when named": OPTIONAL_PARTS}
    epilog = " ".join(f"{title}: {', '.join(parts)}." for title, parts in parts_by_title.items())
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("parts", nargs="*", metavar="PART", help="a part's name, or a prefix of several")
    parser.add_argument("--device", choices=get_args(Device), default="cpu")
    parser.add_argument(
        "--work",
        type=Path,
        default=get_cache_directory() / "benchmarks",
        metavar="DIR",
        help="caches weights, converted baselines and bundles; delete DIR/bundles after a change to export",
    )
    parser.add_argument("--random-xl", action="store_true", help="build Flan-T5-XL with seeded random weights")
    return parser


def _select_parts(parser: argparse.ArgumentParser, prefixes: list[str], device: Device) -> Mapping[str, Part]:
    """Return the parts whose names start with one of `prefixes`, or the device's default parts if there are none."""
    default_parts = CPU_PARTS if device == "cpu" else GPU_PARTS
    if not prefixes:
        return default_parts
    available_parts = default_parts | OPTIONAL_PARTS
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in available_parts):
            parser.error(f"{device} has no part {prefix}. Choose from {', '.join(available_parts)}")
    return {name: part for name, part in available_parts.items() if name.startswith(tuple(prefixes))}


if __name__ == "__main__":
    main()
