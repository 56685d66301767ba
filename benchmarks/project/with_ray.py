"""Ray Tune on one node. Arguments: the two files, and a temporary folder."""

import sys
from pathlib import Path

import psutil
import ray
from ray import tune
from work import SLOTS, hand_in, read_order

work, points, metric = read_order()


def trial(config: dict[str, float]) -> None:
    work(config["x"], tune.report)


if __name__ == "__main__":
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        sys.exit("Ray looks for an outside address: run this through make bench")
    temporary = sys.argv[3]
    ray.init(
        address="local",
        num_cpus=SLOTS,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=temporary,
    )
    results = tune.Tuner(
        tune.with_resources(trial, {"cpu": 1}),
        param_space={"x": tune.grid_search(points)},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("ray_results").resolve()), verbose=0),
    ).fit()
    hand_in((result.config["x"], result.metrics[metric]) for result in results)
