"""A plain script with a process pool. It stores nothing, and forks after its imports."""

import multiprocessing

from work import SLOTS, hand_in, read_order

work, points, metric = read_order()


def trial(x: float) -> tuple[float, float]:
    history: list[dict[str, float]] = []
    work(x, history.append)
    return x, history[-1][metric]


if __name__ == "__main__":
    with multiprocessing.Pool(SLOTS) as pool:
        hand_in(pool.map(trial, points, chunksize=1))
