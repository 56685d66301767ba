"""The memory that `dasktrain predict` takes on a large table: `python -m benchmarks.predicting`."""

import argparse
import random

from benchmarks.bench import Unmeasurable, fresh_project, measure
from benchmarks.tables import table, versions


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.predicting", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    count = parser.parse_args().rows
    with fresh_project("examples/csv") as project:
        project.run()
        header, *wines = (project.folder / "wine.csv").read_text().splitlines()
        rows, output, dice = project.base / "rows.csv", project.base / "out.csv", random.Random(0)
        with rows.open("w") as file:
            print(f"id,{header.rpartition(',')[0]}", file=file)
            for number in range(count):
                values = map(float, dice.choice(wines).split(",")[:-1])
                print(
                    number, *(f"{x * dice.gauss(1, 0.05):.6g}" for x in values), sep=",", file=file
                )
        flags = ("-o", output, "--keep", "id", "--probabilities")
        cost = measure(lambda: project.start("predict", project.out, rows, *flags), patience=3600)
        with output.open() as file:
            if sum(1 for _ in file) != count + 1:
                raise Unmeasurable("the output lacks rows")
        models = len(project.open()["test"].best.load_model())
        figures = [f"{count:,}", rows.stat().st_size >> 20, models, f"{cost.seconds:.0f}"]
    figures.append(f"{cost.peak_megabytes:.0f}")
    print(table(["rows", "MB", "models", "seconds", "peak memory, MB"], [figures]), end="\n\n")
    print(versions("dasktrain", "torch"))


if __name__ == "__main__":
    main()
