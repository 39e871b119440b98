"""The keys under `encode`."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from outcrop.pipeline.stage import Count, Parameters, suggest

KINDS = ("number", "log", "raw", "boolean", "category", "tags", "time", "drop")


def _check_kind(kind: str) -> str:
    if kind not in KINDS and "%" not in kind:
        raise ValueError(f'{kind!r} is no treatment. {suggest(kind, KINDS)[:-1]}, or a form of time such as "%d/%m/%Y"')
    return kind


class Encode(Parameters):
    like: str | None = None
    columns: dict[str, Annotated[str, AfterValidator(_check_kind)]] = Field(default_factory=dict)
    max_categories: Annotated[Count, Field(ge=2, le=1024)] = 64

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if not isinstance(value, dict | Encode) and value != "auto":
            raise ValueError(f"expected `auto`, `{{like: STAGE}}` or `{{columns: {{NAME: TREATMENT}}}}`, got {value!r}")
        return {} if value == "auto" else value

    @model_validator(mode="after")
    def _like_stands_alone(self) -> Self:
        if self.like is not None and (others := sorted(self.model_fields_set - {"like"})):
            raise ValueError(f"`like` encodes exactly as {self.like!r} did, so `{others[0]}` has no effect. Remove it")
        return self
