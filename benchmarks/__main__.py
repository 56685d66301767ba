"""Speed, scale and search quality, beside other tools. It needs Linux and a quiet machine.

Each result goes to stderr as it comes, and the tables go to stdout as Markdown.
"""

import argparse
import functools
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

from benchmarks import (
    checkpoints,
    commands,
    deadline,
    external_cluster,
    fusing,
    growth,
    importance,
    isolation,
    predicting,
    races,
    scale,
    scripts,
    serving,
    sharing,
)
from benchmarks.against import against
from benchmarks.bench import Setup, Unmeasurable
from benchmarks.contestants import NAMES, why_ray_cannot_run
from benchmarks.search_quality import cases as quality
from benchmarks.tables import hardware, stolen_seconds, versions

CASES = {
    "scripts": scripts.scripts,
    "deadline": deadline.deadline,
    "startup": races.startup,
    "empty": races.empty,
    "isolation": isolation.isolation,
    "digits": races.digits,
    "fused": fusing.fused,
    "fused-models": fusing.larger_models,
    "fused-asha": fusing.pruned,
    "fused-gpu": fusing.on_a_gpu,
    "commands": commands.commands,
    "checkpoints": checkpoints.checkpoints,
    "long": scale.long_run,
    "growth": growth.growth,
    "bookkeeping": scale.bookkeeping,
    "cluster": scale.cluster,
    "external-cluster": external_cluster.external_cluster,
    "sharing": sharing.sharing,
    "serve": serving.serving,
    "saturation": scale.saturation,
    "predict": predicting.predicting,
    "proposals": quality.proposals,
    "curves": quality.curves,
    "episodes": quality.episodes,
    "functions": quality.functions,
    "asha": quality.asha,
    "importance": importance.importance,
}


def _some_of(known: Collection[str], text: str) -> list[str]:
    for name in (names := text.split(",")):
        if name not in known:
            raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(known)}')
    return names


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="how many to take medians of (3)")
    parser.add_argument(
        "--only",
        type=functools.partial(_some_of, CASES),
        default=list(CASES),
        metavar="CASE,...",
        help=f"of {', '.join(CASES)}",
    )
    parser.add_argument(
        "--without",
        type=functools.partial(_some_of, NAMES),
        default=[],
        metavar="CONTESTANT,...",
        help=f"of {', '.join(NAMES)}",
    )
    parser.add_argument("--curves", type=Path, metavar="FOLDER", help="holds taskset/ or lcbench/")
    parser.add_argument("--seeds", type=int, help="how many, for each measure of search quality")
    parser.add_argument("--against", metavar="COMMIT", help="only compare with it, in minutes")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the benchmark")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    if arguments.seeds is not None and arguments.seeds < 3:
        parser.error("--seeds must be 3 or more, to have a spread")
    return arguments


def main() -> int:
    """Run the chosen cases. The exit status is 1 if one of them could not be measured."""
    arguments = _arguments()
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # so that SIGTERM cleans up as Ctrl-C does
    say = functools.partial(print, end="\n\n", flush=True)
    contestants = [who for who in NAMES if who not in arguments.without]
    cases = {name: CASES[name] for name in arguments.only}
    if arguments.against:
        cases, contestants = {"against": functools.partial(against, arguments.against)}, []
    if "ray" in contestants and (reason := why_ray_cannot_run()):
        say(f"Ray Tune is skipped: {reason}.")
        contestants.remove("ray")
    ray = ["ray"] if "ray" in contestants else []
    packages = ["dasktrain", "distributed", "torch", "numpy", "optuna", *ray]
    say(f"{hardware()}. {versions(*packages)}.")
    say(f"Medians of {arguments.runs} runs, with the lowest and the highest in brackets.")
    if arguments.quick:
        say("The sizes are tiny, so the figures mean little.")

    setup = Setup(
        runs=arguments.runs,
        quick=arguments.quick,
        contestants=contestants,
        curves=arguments.curves,
        seeds=arguments.seeds,
    )
    status = 0
    for case, measure in cases.items():
        began, stolen = time.monotonic(), stolen_seconds()
        try:
            table = measure(setup)
        except Unmeasurable as error:
            say(f"**The case `{case}` has no result:** {error}")
            status = 1
        else:
            say(table)
            seconds = time.monotonic() - began
            share = (stolen_seconds() - stolen) / seconds
            say(f"`{case}` took {seconds:.0f} s, and the hypervisor {share:.1%} of the CPU time.")
    return status


if __name__ == "__main__":
    sys.exit(main())
