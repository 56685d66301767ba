"""What an ensemble is made of."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from dasktrain.core.state.trial_state import TrialState


class Candidate(NamedTuple):
    step: str
    number: int
    share: float | None
    """Of all its folds and seeds together. `None` if the shares are not known."""


def candidates_of(trial: TrialState, folder: Path) -> list[Candidate]:
    """An ensemble's candidates, the largest share first. `folder` is the trial's."""
    links = [(link["step_name"], link["worker_id"]) for link in trial.plan.candidates or ()]
    members = _member_shares(folder) if trial.status == "finished" else {}
    # A member's name is `<step>-<number>`, followed by `-<part>` if the candidate has parts.
    prefixes = {f"{step}-{number}-": (step, number) for step, number in links}
    shares = dict.fromkeys(links, 0.0)
    for name, share in members.items():
        if matching := [prefix for prefix in prefixes if f"{name}-".startswith(prefix)]:
            shares[prefixes[max(matching, key=len)]] += share
    ordered = sorted(links, key=lambda link: -shares[link])
    return [Candidate(*link, round(shares[link], 6) if members else None) for link in ordered]


def _member_shares(folder: Path) -> dict[str, float]:
    """Empty if the trial's `stats.json` is gone or damaged, which must not cost the report."""
    try:
        members = json.loads((folder / "stats.json").read_bytes())["members"]
        shares = {name: float(share) for name, share in members.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return shares if all(0 <= share < 2 for share in shares.values()) else {}
