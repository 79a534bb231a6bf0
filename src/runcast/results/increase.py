"""One figure of an answer, against the same figure of an earlier one."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any


@dataclass(frozen=True, slots=True)
class Growth:
    figure: str
    module: str  # empty for a total
    old: float
    new: float

    def exceeds(self, share: float) -> bool:
        return self.new - self.old > self.old * Fraction(f"{share:.12g}")

    def to_dict(self) -> dict[str, Any]:
        increase = self.new / self.old - 1 if self.old else None
        return {"figure": self.figure, "module": self.module, "old": self.old, "new": self.new, "increase": increase}
