"""The settings that each arm of a study ran with, including defaults."""

from typing import Any

from resift.study.analysis import Analysis

_OMITTED_SETTINGS = {"seed", "dev_depth"}
"""The seed differs between trials, and a study validates at `depth`."""
_SCORING_SETTINGS = {
    "max_length",
    "long",
    "prompt",
    "instruction",
    "merger",
    "merger_size",
    "new_head",
    "device",
}

type Settings = dict[str, Any]


def collect_settings(analysis: Analysis) -> tuple[Settings, dict[str, Settings]]:
    """The settings that all arms share, and the others by arm. A value of None is a default."""
    by_arm = {name: _collect_arm_settings(analysis, name) for name in analysis.arms}
    shared = {
        key: value
        for key, value in next(iter(by_arm.values()), {}).items()
        if all((key, value) in settings.items() for settings in by_arm.values())
    }
    return shared, {
        name: {key: value for key, value in settings.items() if key not in shared}
        for name, settings in by_arm.items()
    }


def _collect_arm_settings(analysis: Analysis, name: str) -> Settings:
    trial = analysis.plan.trials[name][0][0]
    resolved = analysis.list_results(name)[0].settings
    model = trial.model_options
    settings: Settings = {
        "model": model.model,
        "revision": model.revision,
        "label": model.label,
        "depth": trial.depth,
    }
    if not trial.training_data:
        return (
            settings
            | {"trained": False}
            | {key: resolved[key] for key in resolved if key in _SCORING_SETTINGS}
        )
    settings |= trial.training_data.model_dump(exclude_defaults=True) | trial.sampling_options.to_dict()
    settings |= resolved | {"dev_queries": analysis.spec.dev_queries}
    return {key: value for key, value in settings.items() if key not in _OMITTED_SETTINGS}
