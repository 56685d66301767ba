"""Repeats of a function that seeds itself are one training, whose deviation of 0 means nothing."""

from tests.steps import grid

WORK = """
    import pickle, random

    def train(trial):
        return {"loss": HABITS[trial.params["x"]](trial)}

    def seeds_random(trial):
        random.seed(42)
        return random.random()

    def seeds_a_late_import(trial):
        import numpy.random
        numpy.random.seed(42)
        return numpy.random.rand()

    def seeds_after_an_import_that_draws(trial):
        import drawing
        random.seed(42)
        return random.random()

    def is_deterministic(trial):
        return 1

    def ties_with_its_seed(trial):
        random.seed(trial.seed + 1)
        return 1

    def ties_with_the_seed_of_its_desc(trial):
        pickle.loads(pickle.dumps(random.seed))(trial.desc["seed"])
        return 1

    def ties_after_a_draw(trial):
        random.random()
        random.seed(42)
        return 1

    def ties_with_another_generator(trial):
        random.seed(42)
        import numpy.random
        numpy.random.rand()
        return 1

    def has_an_unseeded_generator(trial):
        random.seed(42)
        return random.SystemRandom().random()

    HABITS = globals()
"""
REFUSED = ["seeds_random", "seeds_a_late_import", "seeds_after_an_import_that_draws"]
ACCEPTED = [
    *("is_deterministic", "ties_with_its_seed", "ties_after_a_draw"),
    *("ties_with_another_generator", "has_an_unseeded_generator", "ties_with_the_seed_of_its_desc"),
]


def test_equal_repeats_of_a_function_that_replaces_its_seed_are_an_error(project):
    project.write("work.py", WORK)
    project.write("drawing.py", "import random; random.random()")
    project.pipeline(grid("", ACCEPTED + REFUSED, repeats=2) | {"function": "work:train"})
    project.run()
    records = {record.desc["params"]["x"]: record for record in project.open()["search"].records}
    assert [name for name, each in records.items() if each.status != "finished"] == REFUSED
    assert all("seed it with trial.seed" in records[name].message for name in REFUSED)
