"""Which settings go together. A loss and an optimizer list their needs in their records; the others are here."""

from collections.abc import Mapping

from mfrec.config import BASELINES, Config

Needs = Mapping[str, tuple[object, ...]]  # the values that other settings must have

BACKEND_NEEDS: dict[str, Needs] = dict.fromkeys(("cuda", "ray"), {"deterministic": (False,)})
PRECISION_NEEDS: dict[str, Needs] = dict.fromkeys(
    BASELINES,
    {
        "backend": ("cpu",),
        "loss": ("squared",),
        "optimizer": ("sgd",),
        "biases": (False,),
        "audience_factors": (False,),
        "rounding": ("nearest",),
    },
)


def _flag(name: str, values: tuple[object, ...]) -> str:
    flag = name.replace("_", "-")
    if isinstance(values[0], bool):
        return f"--{flag}" if values[0] else f"--no-{flag}"
    return f"--{flag} {' or '.join(map(str, values))}"


def conflict(config: Config) -> str | None:
    """Why these settings do not go together, if they do not."""
    needs_of = {
        "backend": BACKEND_NEEDS.get(config.backend, {}),
        "optimizer": config.step_rule.needs,
        "goal" if config.goal else "loss": config.objective.needs,
        "precision": PRECISION_NEEDS.get(config.precision, {}),
    }
    for name, needs in needs_of.items():
        unmet = [
            _flag(key, allowed) for key, allowed in needs.items() if getattr(config, key) not in (*allowed, "auto")
        ]
        if unmet:
            return f"{_flag(name, (getattr(config, name),))} needs {' and '.join(unmet)}."
    return None
