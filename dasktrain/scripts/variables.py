"""The environment in which a command runs."""

from __future__ import annotations

import os
from pathlib import Path

from dasktrain.isolation.patches import own_folder
from dasktrain.ranks import interface_variables, rank_variables, with_a_port
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts.hooks import launchers
from dasktrain.scripts.process import search_path
from dasktrain.spec.work import CommandWork


def variables_for(
    work: CommandWork, trial: RunningTrial, folder: Path, other_ranks: Path
) -> dict[str, str]:
    gang = with_a_port(trial.gang)
    processes = trial.job.assignment.processes or max(1, trial.gpus)
    imports = [str(folder / name) for name in trial.code.import_folders]
    variables = {
        **os.environ,
        "PATH": search_path(),
        "PWD": str(folder),
        "PYTHONPATH": os.pathsep.join(_startup_first(imports)),
        own_folder.OTHER_RANKS: str(other_ranks),
        launchers.GPUS: os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        # torchrun's defaults, in the static form, since its rendezvous goes by host names.
        "PET_NNODES": str(gang.nodes),
        "PET_NODE_RANK": str(gang.node_rank),
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": gang.address,
        "PET_MASTER_PORT": str(gang.port),
        "PET_MAX_RESTARTS": "0",
        **interface_variables(gang),
    }
    if gang.nodes == 1:  # or `torchrun --standalone` would listen at the host's name
        variables["PET_LOCAL_ADDR"] = gang.address
    if work.uses_torchrun and variables.get("OMP_NUM_THREADS") == str(trial.cpus):
        variables["OMP_NUM_THREADS"] = str(max(1, trial.cpus // processes))
    elif gang.nodes > 1 and not work.uses_torchrun:
        variables |= rank_variables(gang, 1, 0) | {launchers.RANK_IS_THE_NODES: "1"}
    return variables


def _startup_first(imports: list[str]) -> list[str]:
    """The guard's folder has to stay ahead of any `sitecustomize` of the project's."""
    first, *rest = os.environ["PYTHONPATH"].split(os.pathsep)
    return [first, *imports, *rest]
