"""How the learning rate changes over the epochs."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from outcrop.pipeline.stage import Count, Number, Parameters, Whole


class LrSchedule(Parameters):
    """Written as a name, or as a mapping with `name`."""

    name: Literal["constant", "cosine", "linear", "step"] = "constant"
    """`cosine` and `linear` fall to 0 over `epochs`. `lr_schedule: cosine` is short for this key alone."""
    warmup: Annotated[Whole, Field(ge=0)] = 0
    """The number of first epochs in which the rate climbs evenly to `lr`."""
    every: Count | None = None
    """For `step`: the epochs between changes."""
    factor: Annotated[Number, Field(gt=0, le=1)] = 0.1
    """For `step`: what the rate is multiplied by at each change."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name == "step" and not self.every:
            raise ValueError("`step` needs the epochs between steps, as in {name: step, every: 50, factor: 0.5}")
        if self.name != "step" and self.model_fields_set & {"every", "factor"}:
            raise ValueError("`every` and `factor` are for `name: step` only. Remove them")
        return self

    @property
    def needs_epochs(self) -> bool:
        return self.name in ("cosine", "linear")

    def scale(self, epoch: int, epochs: int) -> float:
        """Return the share of `lr` for an epoch, counted from 1."""
        if epoch <= self.warmup:
            return epoch / self.warmup
        done, span = epoch - 1 - self.warmup, epochs - self.warmup
        if self.every:
            return float(self.factor ** (done // self.every))
        return {"cosine": (1 + math.cos(math.pi * done / span)) / 2, "linear": 1 - done / span}.get(self.name, 1.0)
