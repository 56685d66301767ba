"""The trainer's settings in the form that a fingerprint hashes, which is the same in every release.

A fingerprint decides whether a checkpoint may be continued and whether a result may be reused.
If a new key changed it, an upgrade would throw both away.
"""

from __future__ import annotations

from typing import Any

from dasktrain.spec.schema.settings import Settings

_ALWAYS_HASHED = {
    "Trainer": (
        "epochs batch_size optimizer loss scheduler scheduler_interval accumulate clip_norm "
        "clip_value metrics predict val_split loader transform target_transform early_stopping "
        "weights adversarial stages device precision compile processes callbacks validate_every "
        "log_every checkpoint_seconds"
    ),
    "Optimizer": "type",
    "Scheduler": "type monitor",
    "EarlyStopping": "metric mode patience min_delta",
    "Adversarial": "eps steps step_size share random_start range",
    "Compile": "backend mode dynamic fullgraph",
    "Loader": (
        "batch_size shuffle drop_last sampler collate_fn num_workers worker_init_fn "
        "prefetch_factor persistent_workers timeout pin_memory"
    ),
}
"""The keys that release 0.1 had, by class, which are hashed even at their default values.

Never add to them. A newer key is hashed only if it differs from its default, so its default must
mean what the trainer did before the key existed.
"""


def hashed_form(settings: Settings) -> dict[str, Any]:
    """The data to hash for `settings`, which is the same whether or not defaults are written."""
    plain = settings.model_dump(mode="json")
    always = _ALWAYS_HASHED.get(type(settings).__name__, "").split()
    for key, field in type(settings).model_fields.items():
        value = getattr(settings, key)
        if key not in always and value == field.get_default(call_default_factory=True):
            del plain[key]
        else:
            plain[key] = _with_nested_forms(value, plain[key])
    return plain


def _with_nested_forms(value: Any, plain: Any) -> Any:
    """Convert each `Settings` nested in `value` to its hashed form, within the dump `plain`."""
    if isinstance(value, Settings):
        return hashed_form(value)
    if isinstance(value, dict):
        return {key: _with_nested_forms(item, plain[key]) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nested_forms, value, plain))
    return plain
