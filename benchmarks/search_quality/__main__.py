"""How good the searches are: `python -m benchmarks.search_quality`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.search_quality.curves import UnusableCurves, read_tables
from benchmarks.search_quality.episodes import compare_on_episodes
from benchmarks.search_quality.landscapes import compare_samplers
from benchmarks.search_quality.proposal_time import time_proposals
from benchmarks.search_quality.replays import compare_on_curves
from benchmarks.tables import progress, versions


def _curves(arguments: argparse.Namespace) -> str:
    return compare_on_curves(
        read_tables(arguments.curves), arguments.seeds or 6, quick=arguments.quick
    )


def _episodes(arguments: argparse.Namespace) -> str:
    return compare_on_episodes(arguments.seeds or 40)


def _landscapes(arguments: argparse.Namespace) -> str:
    return compare_samplers(arguments.seeds or 20, trials=15 if arguments.quick else 100)


def _proposals(arguments: argparse.Namespace) -> str:
    return time_proposals(50 if arguments.quick else 1000)


def _digits(arguments: argparse.Namespace) -> str:
    # Only this part starts real runs, for which it needs the tests' harness.
    from benchmarks.search_quality.digits import compare_pruning

    return compare_pruning(arguments.seeds or 10, *((6, 4) if arguments.quick else (32, 20)))


_PARTS: dict[str, Callable[[argparse.Namespace], str]] = {
    "curves": _curves,
    "episodes": _episodes,
    "tpe": _landscapes,
    "proposals": _proposals,
    "asha": _digits,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_quality", description=__doc__)
    add = parser.add_argument
    add("--curves", type=Path, metavar="FOLDER", help="holds taskset/, lcbench/ or both")
    add("--only", choices=list(_PARTS), help="tpe: test functions; asha: real training")
    add("--seeds", type=int, help="how many (curves: 6, episodes: 40, tpe: 20, asha: 10)")
    add("--quick", action="store_true", help="tiny sizes, to try the benchmark")
    arguments = parser.parse_args()
    if arguments.seeds is not None and arguments.seeds < 3:
        parser.error("--seeds must be 3 or more, to have a spread")
    if arguments.only == "curves" and not arguments.curves:
        parser.error("--only curves needs --curves FOLDER")
    if arguments.quick:
        arguments.seeds = arguments.seeds or 3
    for part in [arguments.only] if arguments.only else _PARTS:
        if part == "curves" and not arguments.curves:
            progress("No learning curves are replayed, as --curves is not given.")
            continue
        try:
            figures = _PARTS[part](arguments)
        except UnusableCurves as error:
            parser.error(str(error))
        print(figures, end="\n\n", flush=True)
    print(versions("dasktrain", "numpy", "optuna", "torch"))


if __name__ == "__main__":
    main()
