"""Weights that follow from others. A run computes each once, and hands its gradient on to those at the end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Derived(str):
    """Names the sum of some weights, each perhaps transposed. An op takes it wherever it takes a weight's name."""

    terms: tuple[tuple[str, bool], ...]

    @classmethod
    def of(cls, *names: str, transposed: bool = False) -> str:
        terms = tuple((part, flipped != transposed) for name in names for part, flipped in _terms(name))
        if terms == ((names[0], False),):
            return names[0]
        derived = cls(" + ".join(part + "ᵀ" * flipped for part, flipped in terms))
        derived.terms = terms
        return derived

    def value(self, weights: Mapping[str, Tensor]) -> Tensor:
        first, *others = (weights[part].T if flipped else weights[part] for part, flipped in self.terms)
        total = first.new_empty(first.shape).copy_(first)
        for each in others:
            total.add_(each)
        return total

    def hand_on(self, gradient: Tensor, gradients: Mapping[str, Tensor]) -> None:
        for part, flipped in self.terms:
            if part in gradients:
                gradients[part].add_(gradient.T if flipped else gradient)


def _terms(name: str) -> tuple[tuple[str, bool], ...]:
    return name.terms if isinstance(name, Derived) else ((name, False),)


def parts_of(*names: str) -> tuple[str, ...]:
    """Name the model's own weights behind these."""
    return tuple(part for name in names for part, _ in _terms(name))


def shape_of(name: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    return next(shapes[part][:: -1 if flipped else 1] for part, flipped in _terms(name) if part in shapes)
