"""This module checks which settings go together.

Methods, losses and optimizers list their own requirements. The remaining requirements are listed here.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from mfrec.config import BASELINE_PRECISIONS, NARROW, Config
from mfrec.errors import Message, Setting
from mfrec.objectives.losses import LOSSES

Needs = Mapping[str, tuple[object, ...]]  # the values that other settings must have

BACKEND_NEEDS: dict[str, Needs] = dict.fromkeys(("cuda", "ray"), {"deterministic": (False,)})
PRECISION_NEEDS: dict[str, Needs] = dict.fromkeys(
    BASELINE_PRECISIONS,
    {
        "backend": ("cpu",),
        "loss": ("squared",),
        "optimizer": ("sgd",),
        "biases": (False,),
        "audience_factors": (False,),
        "rounding": ("nearest",),
    },
)
CONSTRAINT_NEEDS: Needs = {
    "precision": ("fp32",),
    "optimizer": ("rowwise", "sgd"),
    "loss": tuple(name for name, loss in LOSSES.items() if loss.pointwise),
}
# Time effects are subtracted from the ratings, which is valid only if the loss depends on the error alone. Models of
# lists use timestamps without this setting.
TIME_NEEDS: Needs = {
    "loss": tuple(n for n, loss in LOSSES.items() if loss.pointwise and not loss.uncentred),  # type: ignore[attr-defined]
    "biases": (True,),
}


def is_pointwise_sgd(config: Config) -> bool:
    return config.objective.pointwise and not config.step_rule.moments


def could_take_fp16(config: Config, conflict: Callable[[Config], object]) -> bool:
    """Return whether this run could switch to fp16 without a conflict, so that a message may suggest it."""
    return config.precision not in NARROW and not conflict(replace(config, precision="fp16"))


def unmet(cause: Setting, needs: Needs, config: Config) -> Message | None:
    """Return a message that names the settings which `cause` needs and `config` lacks, or None."""
    wanted = [
        Message.joined(" or ", [Setting(name, allowed[0]), *allowed[1:]])
        for name, allowed in needs.items()
        if getattr(config, name) not in (*allowed, "auto")
    ]
    return Message("{} needs {}.", cause, Message.joined(" and ", wanted)) if wanted else None


def conflict(config: Config) -> Message | None:
    """Return why these settings conflict whatever the method, or None if they do not."""
    if config.backend != "ray" and (config.workers or config.address or config.gpus):
        return Message("{gpus}, {workers} and {address} need {backend:ray}.")
    if (config.backend == "cuda" or config.gpus) and not config.objective.pointwise and config.narrow_format != "fp16":
        # That kernel adds to the rows atomically, which a GPU cannot do in these formats.
        return Message("On a GPU, {loss:{}} needs {precision:fp32} or fp16.", config.loss)
    needs_of = {
        "backend": BACKEND_NEEDS.get(config.backend, {}),
        "optimizer": config.step_rule.needs,
        "loss": config.objective.needs,
        "precision": PRECISION_NEEDS.get(config.precision, {}),
        "time": TIME_NEEDS if config.timed else {},
        "l1": CONSTRAINT_NEEDS if config.l1 else {},
        "nonnegative": {**CONSTRAINT_NEEDS, "audience_factors": (False,)} if config.nonnegative else {},
    }
    found = (unmet(Setting(name, getattr(config, name)), needs, config) for name, needs in needs_of.items())
    return next(filter(None, found), None)
