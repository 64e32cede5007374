"""Three-valued logic, which the conditions of an expression follow."""

from typing import NamedTuple

from gpu_etl.engines.base import Column, Engine, Integers


class Truth(NamedTuple):
    """Booleans in three-valued logic. A row that is neither true nor false is null."""

    is_true: Integers
    is_false: Integers

    @classmethod
    def where(cls, holds: Integers, valid: Integers) -> "Truth":
        return cls(holds & valid, ~holds & valid)

    @classmethod
    def of(cls, engine: Engine, column: Column) -> "Truth":
        return cls.where(engine.words(column) != 0, engine.validity(column))

    def column(self, engine: Engine) -> Column:
        return engine.from_words(self.is_true, "bool", self.is_true | self.is_false)

    def __invert__(self) -> "Truth":
        return Truth(self.is_false, self.is_true)

    def __and__(self, other: "Truth") -> "Truth":
        return Truth(self.is_true & other.is_true, self.is_false | other.is_false)

    def __or__(self, other: "Truth") -> "Truth":
        return Truth(self.is_true | other.is_true, self.is_false & other.is_false)
