"""What an entry carries through the sort when it has more than a weight: one row of 32-bit words."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Payload:
    """A row holds the features, then the bits of the int32 type if there is one, then the weight if there is one."""

    features: int
    relations: int  # the types that the sources give, or 0. A mirrored copy of type r gets `relations + r`
    weighted: bool

    @property
    def words(self) -> int:
        return self.features + bool(self.relations) + self.weighted

    def pack(self, features: np.ndarray | None, types: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        """Return (entries, words) float32."""
        parts = [] if features is None else [features]
        parts += [] if types is None else [types.reshape(-1, 1).view(np.float32)]
        parts += [weights[:, None]] * self.weighted
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

    def unpack(self, keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and types of sorted entries. Those that they lack are empty."""
        features, types = rows[:0, : self.features], keys[:0]
        if self.features:
            features = rows[:, : self.features]
        if self.relations:
            types = rows[:, self.features].view(np.int32) + (keys & 1) * self.relations
        return features, types
