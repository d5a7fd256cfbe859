"""Rows as their features alone predict them. That is all that a model has for a user or an item without ratings."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mfrec.model.parts.base import SIDES, Part, Stored
from mfrec.model.parts.encoding import Column, SparseMatrix
from mfrec.runtime.ndarrays import all_finite
from mfrec.runtime.tensorfile import Facts, Tensors, expect


class Profile(NamedTuple):
    columns: list[Column]
    coefficients: np.ndarray  # float32 [features + 1, factors + 1], with the intercept and the bias last

    def rows(self, features: SparseMatrix, nonnegative: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Their factors and their biases."""
        rows = features @ self.coefficients[:-1] + self.coefficients[-1]
        return rows[:, :-1].clip(min=0) if nonnegative else rows[:, :-1], rows[:, -1]


@dataclass(frozen=True, eq=False)
class Features(Part):
    """It adds no term of its own, but gives new ids their factors and biases."""

    profiles: dict[int, Profile]  # by side

    def stored(self) -> tuple[Tensors, Facts]:
        tensors, facts = Tensors(), Facts()
        for side, profile in self.profiles.items():
            tensors[f"{SIDES[side]}_profile"] = profile.coefficients
            facts[f"{SIDES[side]}_features"] = [column._asdict() for column in profile.columns]
        return tensors, facts

    @classmethod
    def load(cls, file: Stored) -> Self | None:
        profiles = {}
        for side, name in enumerate(SIDES):
            if f"{name}_features" in file.facts:
                columns = [Column(**entry) for entry in file.facts[f"{name}_features"]]
                coefficients = file.tensors[f"{name}_profile"]
                shape = sum(column.width for column in columns) + 1, file.config.factors + 1
                expect(all(len(own.weights) == own.width * (own.kind == "text") for own in columns), "features")
                expect(coefficients.shape == shape and all_finite(coefficients), "features")
                profiles[side] = Profile(columns, coefficients)
        return cls(profiles) if profiles else None
