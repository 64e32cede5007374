"""Categorify, which turns values into contiguous ids."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, NamedTuple

from gpu_etl.core.dtypes import HEX, INTEGERS, common_type, integer_range, parse_dtype
from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Count, by_column, checked_by, one_of
from gpu_etl.engines.base import Compute, IdRule
from gpu_etl.engines.steps import Cast, Step
from gpu_etl.ops.base import (
    Inputs,
    LastSteps,
    Operator,
    Output,
    Results,
    flatten,
    refuse_unknown_columns,
    require_single,
)
from gpu_etl.ops.ids import offset_ids
from gpu_etl.sources.given_vocabulary import read_vocabulary, typed_vocabulary
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.decoding import Decoder
from gpu_etl.stats.table import Probe, Table, held_table
from gpu_etl.stats.vocabulary import Vocabulary

NULL_ID = 1  # 0 is left for padding
UNKNOWN_ID = 2
PerColumn = Annotated[Count | dict[str, Count] | None, by_column]
_LIMITS = ("freq_threshold", "max_size", "num_buckets")


def _read_vocabularies(given: Any) -> Any:
    """Read each entry of the option `vocabs` into a table."""
    if not isinstance(given, Mapping):
        return given
    tables = {}
    for key, source in given.items():
        name = "_".join(key) if isinstance(key, tuple) else str(key)
        try:
            tables[name] = source if isinstance(source, Table) else held_table(read_vocabulary(source))
        except WorkflowError as error:
            raise WorkflowError(f"{name}: {error}") from None
    return tables or None


class _EncodedGroup(NamedTuple):
    """The columns of ids that share one vocabulary."""

    outputs: list[Output]
    table_size: int


@dataclass(frozen=True)
class Categorify(Operator):
    """Number values: 0 padding, 1 null, 2 unknown, then the vocabulary by falling count and rising value.

    Columns in an inner list, such as `[["src", "dst"]]`, share one vocabulary; or, as a "combo", are one value.
    Up to `max_rare` counts below `freq_threshold` are kept for each vocabulary, and `partial_fit` adds to them.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> workflow = ge.Workflow(["city"] >> Categorify()).fit(pa.table({"city": ["oslo", "lima", "oslo"]}))
    >>> workflow.transform(pa.table({"city": ["oslo", "lima", None, "rome"]})).to_pydict()
    {'city': [3, 4, 1, 2]}
    """

    path_options = ("vocabs",)

    freq_threshold: PerColumn = 0
    _: KW_ONLY
    max_size: PerColumn = 0
    num_buckets: PerColumn = None
    dtype: Annotated[str, one_of(*INTEGERS), checked_by(lambda spec: parse_dtype(spec or "int64"))] = "int64"
    encode_type: Annotated[str, one_of("joint", "combo")] = "joint"
    name_sep: str = "_"
    vocabs: Annotated[dict[str, Table] | None, checked_by(_read_vocabularies)] = None
    single_table: bool = False
    max_rare: Count = 1_000_000

    @property
    def fixes_table_sizes(self) -> bool:  # type: ignore[override]
        return self.single_table

    def check(self) -> None:
        if isinstance(self.max_size, int) and not isinstance(self.num_buckets, Mapping):
            _max_values(self.max_size, self.num_buckets or 1)
        if self.vocabs and self.encode_type == "combo":
            raise OptionError("the vocabulary of a combo cannot be supplied.", ("vocabs",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = flatten(inputs)
        names = [column.name for column in columns]
        names += [self.name_sep.join(column.name for column in group) for group in inputs]
        for option in (*_LIMITS, "vocabs"):
            refuse_unknown_columns(self, option, names)
        inputs.use_as_keys(columns)
        outputs: list[Output] = []
        offset = 0
        for group in inputs:
            encoded = self._encode(group, self._vocabulary(group, inputs), results, offset)
            if self.single_table:
                outputs += [self._move_into_single_table(output, offset) for output in encoded.outputs]
                offset += encoded.table_size
            else:
                outputs += encoded.outputs
        return outputs

    def _move_into_single_table(self, output: Output, offset: int) -> Output:
        """Add an offset to a column's ids, and cast them back to `dtype`."""
        moved = offset_ids(output, offset)
        schema = replace(moved.schema, dtype=self.dtype)
        return replace(moved, schema=schema, last_steps=LastSteps("int64", [Cast(self.dtype)]))

    def _encode(
        self, group: Sequence[ColumnSchema], vocabulary: Vocabulary, results: Results, offset: int
    ) -> _EncodedGroup:
        """Describe the ids of one group of columns. They have to fit `dtype` once `offset` is added."""
        names = vocabulary.columns
        fitted = results(vocabulary)
        table = fitted.table if fitted else None
        if table and not table.rows:  # the column may have had no values to tell its type by
            table = vocabulary.empty_table()
        size = vocabulary.first_id + (table.rows if table else 0)
        _, highest_id = integer_range(self.dtype)
        if offset + size - 1 > highest_id:
            error_type = DataError if table else WorkflowError
            raise error_type(
                f"Categorify needs {offset + size:,} ids for {abbreviate(names)}, more than {self.dtype} holds. "
                "Choose a wider dtype, or set max_size."
            )
        rule = IdRule(NULL_ID, UNKNOWN_ID, vocabulary.first_id - UNKNOWN_ID, self.dtype)
        probe = Probe(table, rule, is_plain=vocabulary.is_complete and rule.buckets == 1)
        members = tuple(group) if vocabulary.is_combo else (replace(group[0], dtype=vocabulary.dtype),)
        decoder = Decoder(table, members) if table else None

        def describe(column: ColumnSchema, steps: Sequence[Step], compute: Compute, **rest: Any) -> Output:
            ids = replace(column, dtype=self.dtype, table_size=size if table else None).with_tags(Tags.CATEGORICAL)
            source = names[0] if vocabulary.is_combo else column.name
            return Output(ids, source, steps, compute, vocabulary, decoder=lambda _: decoder, **rest)

        if vocabulary.joint:
            shared_tags = frozenset.intersection(*(column.tags for column in group))
            combo = ColumnSchema(self.name_sep.join(names), "", tags=shared_tags)
            outputs = [describe(combo, (), vocabulary.joint, others=names[1:], then=[probe])]
        else:
            outputs = [describe(column, vocabulary.steps(column.name), probe) for column in group]
        return _EncodedGroup(outputs, size)

    def _vocabulary(self, group: Sequence[ColumnSchema], inputs: Inputs) -> Vocabulary:
        """Make the statistic that fits a group's vocabulary, or that holds the one which the user supplied."""
        names = tuple(column.name for column in group)
        min_count = self._option_for("freq_threshold", names) or 0
        max_size = self._option_for("max_size", names) or 0
        buckets = self._option_for("num_buckets", names) or 0
        is_combo = self.encode_type == "combo" and len(group) > 1
        if is_combo:
            require_single(self, group)
        dtype = "string" if is_combo else _key_type(group)
        given = None
        supplied = self._option_for("vocabs", names)
        if supplied:
            buckets = _count_buckets(supplied, buckets, names)
            is_hex = dtype == "uint64" and any(map(inputs.is_hex, names))
            given = _as_fitted(supplied, names, HEX if is_hex else dtype, first_id=UNKNOWN_ID + buckets)
        buckets = buckets or 1
        max_values = _max_values(max_size, buckets)
        return Vocabulary(names, dtype, UNKNOWN_ID + buckets, min_count, max_values, is_combo, given, self.max_rare)

    def _option_for(self, option: str, names: tuple[str, ...]) -> Any:
        """Give an option's value for the columns that share a vocabulary, or None if a mapping leaves them out."""
        limits = getattr(self, option)
        if not isinstance(limits, Mapping):
            return limits
        given = {limits[name] for name in (*names, self.name_sep.join(names)) if name in limits}
        if len(given) > 1:
            raise WorkflowError(f"{abbreviate(names)} share a vocabulary, so Categorify needs one {option} for them.")
        return given.pop() if given else None


def _as_fitted(supplied: Table, names: Sequence[str], dtype: str, first_id: int) -> Fitted:
    """Turn a supplied vocabulary into the result that a fit would give, with values of the columns' type."""

    def convert() -> Table:
        return held_table(typed_vocabulary(frame, abbreviate(names), dtype, first_id))

    frame = supplied.whole()
    table = supplied.derived((dtype, first_id), convert)
    return Fitted({"values": 0, "nulls": 0, "distinct": table.rows}, table)


def _count_buckets(supplied: Table, asked: int, names: Sequence[str]) -> int:
    """Count the buckets for unknown values. If a supplied vocabulary has ids, its first one tells how many."""
    ids = supplied.whole().get("id")
    if ids is None or not len(ids):
        return asked or 1
    found = ids[0].as_py() - UNKNOWN_ID
    if asked not in (0, found):
        raise WorkflowError(f"The vocabulary of {abbreviate(names)} was made with num_buckets={found}, not {asked}.")
    return found


def _max_values(max_size: int, buckets: int) -> int | None:
    """Count the values that `max_size` leaves room for beside the reserved ids. None stands for no limit."""
    reserved = UNKNOWN_ID + buckets
    if 0 < max_size < reserved:
        problem = f"max_size is {max_size}, but padding, null and unknown values alone take {reserved} ids. Raise it."
        raise OptionError(problem, ("max_size",))
    return max_size - reserved if max_size else None


def _key_type(group: Sequence[ColumnSchema]) -> str:
    """Find the type that holds the values of all the columns that share a vocabulary."""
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


def embedding_width(table_size: int) -> int:
    """Choose the width of an embedding table by NVTabular's rule of thumb."""
    return min(max(16, round(1.6 * table_size**0.56)), 512)


def get_embedding_sizes(workflow: Any) -> Any:
    """Give `{column: (table size, width)}` for each column of ids, by NVTabular's rule of thumb.

    If any is a list of varying length, it gives two such dicts: one of the other columns, and one of those lists.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> get_embedding_sizes(ge.Workflow(["city"] >> Categorify()).fit(pa.table({"city": ["oslo"]})))
    {'city': (4, 16)}
    """
    plain: dict[str, tuple[int, int]] = {}
    ragged: dict[str, tuple[int, int]] = {}
    for column in getattr(workflow, "output_schema", workflow):
        if column.table_size is not None:
            sizes = ragged if column.is_ragged else plain
            sizes[column.name] = column.table_size, embedding_width(column.table_size)
    return (plain, ragged) if ragged else plain
