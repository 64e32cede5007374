"""Values to contiguous ids."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from gpu_etl.dtypes import INTEGERS, common_type, integer_range, parse_dtype
from gpu_etl.engines.base import IdRule
from gpu_etl.errors import DataError, OptionError, WorkflowError
from gpu_etl.names import abbreviate, suggest
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten
from gpu_etl.schema import ColumnSchema, Tags
from gpu_etl.stats.table import Probe
from gpu_etl.stats.vocabulary import Vocabulary
from gpu_etl.validation import Count, by_column, checked_by, one_of

NULL_ID, UNKNOWN_ID = 1, 2  # 0 is left for padding
PerColumn = Annotated[Count | dict[str, Count] | None, by_column]
_LIMITS = ("freq_threshold", "max_size", "num_buckets")


@dataclass(frozen=True)
class Categorify(Operator):
    """Number values: 0 padding, 1 null, 2 unknown, then the vocabulary by falling count and rising value.

    Columns in an inner list, such as `[["src", "dst"]]`, share one vocabulary.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> workflow = ge.Workflow(["city"] >> Categorify()).fit(pa.table({"city": ["oslo", "lima", "oslo"]}))
    >>> workflow.transform(pa.table({"city": ["oslo", "lima", None, "rome"]})).to_pydict()
    {'city': [3, 4, 1, 2]}
    """

    freq_threshold: PerColumn = 0
    _: KW_ONLY
    max_size: PerColumn = 0
    num_buckets: PerColumn = None
    dtype: Annotated[str, one_of(*INTEGERS), checked_by(lambda spec: parse_dtype(spec or "int64"))] = "int64"

    def check(self) -> None:
        if isinstance(self.max_size, int) and not isinstance(self.num_buckets, Mapping):
            _max_values(self.max_size, self.num_buckets or 1)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        names = [column.name for column in flatten(inputs)] + ["_".join(c.name for c in group) for group in inputs]
        for option in _LIMITS:
            for name in limits if isinstance(limits := getattr(self, option), Mapping) else ():
                if name not in names:
                    raise WorkflowError(f"Categorify's {option} names '{name}', not its input. {suggest(name, names)}")
        return [output for group in inputs for output in self._encode(group, results)]

    def _encode(self, group: Sequence[ColumnSchema], results: Results) -> list[Output]:
        names = tuple(column.name for column in group)
        min_count, max_size, buckets = (self._limit(option, names) for option in _LIMITS)
        rule = IdRule(NULL_ID, UNKNOWN_ID, buckets or 1, self.dtype)
        first_id = UNKNOWN_ID + rule.buckets
        vocabulary = Vocabulary(names, _key_type(group), first_id, min_count, _max_values(max_size, rule.buckets))
        table = fitted.table if (fitted := results(vocabulary)) else None
        size = first_id + (table.rows if table else 0)
        if size - 1 > integer_range(self.dtype)[1]:
            raise (DataError if table else WorkflowError)(
                f"Categorify needs {size:,} ids for {abbreviate(names)}, more than {self.dtype} holds. "
                "Choose a wider dtype, or set max_size."
            )
        probe = Probe(table, rule, is_plain=min_count <= 1 and not max_size and rule.buckets == 1)
        schemas = [replace(column, dtype=self.dtype, table_size=size if table else None) for column in group]
        return [
            Output(ids.with_tags(Tags.CATEGORICAL), ids.name, vocabulary.steps(), probe, vocabulary) for ids in schemas
        ]

    def _limit(self, option: str, names: tuple[str, ...]) -> int:
        limits = getattr(self, option)
        if not isinstance(limits, Mapping):
            return limits or 0
        given = {limits[name] for name in (*names, "_".join(names)) if name in limits}
        if len(given) > 1:
            raise WorkflowError(f"{abbreviate(names)} share a vocabulary, so Categorify needs one {option} for them.")
        return given.pop() if given else 0


def _max_values(max_size: int, buckets: int) -> int | None:
    reserved = UNKNOWN_ID + buckets
    if 0 < max_size < reserved:
        problem = f"max_size is {max_size}, but padding, null and unknown values alone take {reserved} ids. Raise it."
        raise OptionError(problem, ("max_size",))
    return max_size - reserved if max_size else None


def _key_type(group: Sequence[ColumnSchema]) -> str:
    dtype = group[0].dtype
    for column in group[1:]:
        common = common_type(dtype, column.dtype)
        if common is None:
            raise WorkflowError(
                f"{group[0].name} ({group[0].dtype}) and {column.name} ({column.dtype}) cannot share a vocabulary. "
                "Give them one type in `dtypes`."
            )
        dtype = common
    return dtype
