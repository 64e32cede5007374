"""One key column that stands for any number of members. Each function is a computation for either engine."""

import operator
from functools import reduce

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.portable import SIGN, filled_like, has_nulls, null_unless


def joined(engine: Engine, *members: Column) -> Column:
    """Spell each row's members as one string, which is never null. docs/formats.md gives the spelling."""
    return engine.joined_keys(members)


def joined_unless_null(engine: Engine, *members: Column) -> Column:
    """Join the members as `joined` does, but give null where every one of them is."""
    key = engine.joined_keys(members)
    if not all(has_nulls(engine, member) for member in members):
        return key
    return null_unless(engine, key, reduce(operator.or_, map(engine.validity, members)))


def key_of(engine: Engine, *members: Column) -> Column:
    """Give one key column for these members. A lone column is its own key, with -0.0 as 0.0."""
    if len(members) > 1:
        return engine.joined_keys(members)
    [key] = members
    if engine.dtype_of(key) not in FLOATS:
        return key
    is_negative_zero = engine.validity(key) & (engine.words(key) == SIGN)
    return engine.choose(is_negative_zero, filled_like(engine, key, 0, engine.length(key)), key)


def key_unless_null(engine: Engine, *members: Column) -> Column:
    """Give `key_of` the members, but null where any of them is."""
    key = key_of(engine, *members)
    if len(members) == 1 or not any(has_nulls(engine, member) for member in members):
        return key
    return null_unless(engine, key, reduce(operator.and_, map(engine.validity, members)))
