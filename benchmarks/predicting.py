"""The time and memory that `dasktrain predict` takes on a large table."""

import random

from benchmarks.bench import Setup, Unmeasurable, fresh_project, measure
from benchmarks.tables import table


def predicting(setup: Setup) -> str:
    count = 1000 if setup.quick else 1_000_000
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
    return table(["rows", "MB", "models", "seconds", "peak memory, MB"], [figures])
