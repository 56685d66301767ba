"""The sizes at which the quality of searches is measured."""

from benchmarks.bench import Setup
from benchmarks.search_quality.curves import read_tables
from benchmarks.search_quality.digits import compare_pruning
from benchmarks.search_quality.episodes import compare_on_episodes
from benchmarks.search_quality.landscapes import compare_samplers
from benchmarks.search_quality.proposal_time import time_proposals
from benchmarks.search_quality.replays import compare_on_curves


def _seeds(setup: Setup, usual: int) -> int:
    return setup.seeds or (3 if setup.quick else usual)


def curves(setup: Setup) -> str:
    if setup.curves is None:
        return "The case `curves` is skipped: it needs `--curves FOLDER`."
    return compare_on_curves(read_tables(setup.curves), _seeds(setup, 6), quick=setup.quick)


def episodes(setup: Setup) -> str:
    return compare_on_episodes(_seeds(setup, 40))


def functions(setup: Setup) -> str:
    return compare_samplers(_seeds(setup, 20), trials=15 if setup.quick else 100)


def proposals(setup: Setup) -> str:
    return time_proposals(50 if setup.quick else 1000)


def asha(setup: Setup) -> str:
    return compare_pruning(_seeds(setup, 5), *((6, 4) if setup.quick else (32, 20)))
