"""Values to contiguous ids."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from gpu_etl.core.dtypes import HEX, INTEGERS, common_type, integer_range, parse_dtype
from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Count, by_column, checked_by, one_of
from gpu_etl.engines.base import Compute, IdRule
from gpu_etl.engines.steps import Cast, Step
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, refuse_strangers, require_single
from gpu_etl.ops.ids import moved_up
from gpu_etl.sources.given_vocabulary import read_vocabulary, typed_vocabulary
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.decoding import Decoder
from gpu_etl.stats.table import Probe, Table, held_table
from gpu_etl.stats.vocabulary import Vocabulary

NULL_ID, UNKNOWN_ID = 1, 2  # 0 is left for padding
PerColumn = Annotated[Count | dict[str, Count] | None, by_column]
_LIMITS = ("freq_threshold", "max_size", "num_buckets")


def _supplied(given: Any) -> Any:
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


@dataclass(frozen=True)
class Categorify(Operator):
    """Number values: 0 padding, 1 null, 2 unknown, then the vocabulary by falling count and rising value.

    Columns in an inner list, such as `[["src", "dst"]]`, share one vocabulary; or, as a "combo", are one value.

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
    vocabs: Annotated[dict[str, Table] | None, checked_by(_supplied)] = None
    single_table: bool = False

    @property
    def fixes_table_sizes(self) -> bool:  # type: ignore[override]
        return self.single_table

    def check(self) -> None:
        if isinstance(self.max_size, int) and not isinstance(self.num_buckets, Mapping):
            _max_values(self.max_size, self.num_buckets or 1)
        if self.vocabs and self.encode_type == "combo":
            raise OptionError("the vocabulary of a combo cannot be supplied.", ("vocabs",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        names = [c.name for c in flatten(inputs)] + [self.name_sep.join(c.name for c in group) for group in inputs]
        for option in (*_LIMITS, "vocabs"):
            refuse_strangers(self, option, names)
        inputs.use_as_keys(flatten(inputs))
        outputs, offset = list[Output](), 0
        for group in inputs:
            encoded, size = self._encode(group, self._vocabulary(group, inputs), results, offset)
            if self.single_table:
                cast = "int64", [Cast(self.dtype)]
                encoded = [moved_up(output, offset) for output in encoded]
                encoded = [replace(o, schema=replace(o.schema, dtype=self.dtype), last_steps=cast) for o in encoded]
                offset += size
            outputs += encoded
        return outputs

    def _encode(
        self, group: Sequence[ColumnSchema], vocabulary: Vocabulary, results: Results, offset: int
    ) -> tuple[list[Output], int]:
        """Also the size of their table."""
        names, rule = vocabulary.columns, IdRule(NULL_ID, UNKNOWN_ID, vocabulary.first_id - UNKNOWN_ID, self.dtype)
        table = fitted.table if (fitted := results(vocabulary)) else None
        if table and not table.rows:  # the column may have had no values to tell its type by
            table = vocabulary.empty_table()
        size = vocabulary.first_id + (table.rows if table else 0)
        if offset + size - 1 > integer_range(self.dtype)[1]:
            raise (DataError if table else WorkflowError)(
                f"Categorify needs {offset + size:,} ids for {abbreviate(names)}, more than {self.dtype} holds. "
                "Choose a wider dtype, or set max_size."
            )
        probe = Probe(table, rule, is_plain=vocabulary.is_complete and rule.buckets == 1)
        members = tuple(group) if vocabulary.is_combo else (replace(group[0], dtype=vocabulary.dtype),)
        decoder = Decoder(table, members) if table else None

        def output(column: ColumnSchema, steps: Sequence[Step], compute: Compute, **rest: Any) -> Output:
            ids = replace(column, dtype=self.dtype, table_size=size if table else None).with_tags(Tags.CATEGORICAL)
            source = names[0] if vocabulary.is_combo else column.name
            return Output(ids, source, steps, compute, vocabulary, decoder=lambda _: decoder, **rest)

        if vocabulary.joint:
            combo = ColumnSchema(self.name_sep.join(names), "", tags=frozenset.intersection(*(c.tags for c in group)))
            return [output(combo, (), vocabulary.joint, others=names[1:], then=[probe])], size
        return [output(column, vocabulary.steps(column.name), probe) for column in group], size

    def _vocabulary(self, group: Sequence[ColumnSchema], inputs: Inputs) -> Vocabulary:
        names = tuple(column.name for column in group)
        min_count, max_size, buckets = (self._limit(option, names) or 0 for option in _LIMITS)
        is_combo, given = self.encode_type == "combo" and len(group) > 1, None
        dtype = "string" if is_combo and require_single(self, group) else _key_type(group)
        if supplied := self._limit("vocabs", names):
            buckets = _buckets_of(supplied, buckets, names)
            first_id, frame = UNKNOWN_ID + buckets, supplied.whole()
            kind = HEX if dtype == "uint64" and any(map(inputs.is_hex, names)) else dtype
            table = supplied.derived(
                (kind, first_id), lambda: held_table(typed_vocabulary(frame, abbreviate(names), kind, first_id))
            )
            given = Fitted({"values": 0, "nulls": 0, "distinct": table.rows}, table)
        most = _max_values(max_size, buckets or 1)
        return Vocabulary(names, dtype, UNKNOWN_ID + (buckets or 1), min_count, most, is_combo, given)

    def _limit(self, option: str, names: tuple[str, ...]) -> Any:
        limits = getattr(self, option)
        if not isinstance(limits, Mapping):
            return limits
        given = {limits[name] for name in (*names, self.name_sep.join(names)) if name in limits}
        if len(given) > 1:
            raise WorkflowError(f"{abbreviate(names)} share a vocabulary, so Categorify needs one {option} for them.")
        return given.pop() if given else None


def _buckets_of(supplied: Table, buckets: int, names: Sequence[str]) -> int:
    """Where a supplied vocabulary has ids, the first tells how many come before it."""
    ids = supplied.whole().get("id")
    own = ids[0].as_py() - UNKNOWN_ID if ids is not None and len(ids) else buckets or 1
    if buckets not in (0, own):
        raise WorkflowError(f"The vocabulary of {abbreviate(names)} was made with num_buckets={own}, not {buckets}.")
    return own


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


def embedding_width(table_size: int) -> int:
    return min(max(16, round(1.6 * table_size**0.56)), 512)


def get_embedding_sizes(workflow: Any) -> Any:
    """`{column: (table size, width)}` for each column of ids, by NVTabular's rule of thumb.

    If any is a list of varying length, it gives two such dicts: one of the other columns, and one of those lists.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> get_embedding_sizes(ge.Workflow(["city"] >> Categorify()).fit(pa.table({"city": ["oslo"]})))
    {'city': (4, 16)}
    """
    plain, ragged = dict[str, tuple[int, int]](), dict[str, tuple[int, int]]()
    for column in getattr(workflow, "output_schema", workflow):
        if column.table_size is not None:
            (ragged if column.is_ragged else plain)[column.name] = column.table_size, embedding_width(column.table_size)
    return (plain, ragged) if ragged else plain
