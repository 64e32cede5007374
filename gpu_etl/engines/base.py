"""The Engine protocol: the few primitives from which every operator and statistic is built."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol

from gpu_etl.core.schema import Schema
from gpu_etl.engines.digest import Digest
from gpu_etl.engines.histogram import Histogram
from gpu_etl.engines.steps import Step
from gpu_etl.engines.text_layout import ParsedText, TextLayout

# A column is the engine's own array, with validity and optional list offsets. It never holds NaN.
# Other code may take its `len` and slice it, and does nothing else with it.
Column = Any
# A plain dict, because Dask can size, send and spill a dict of arrays but not a class that holds one.
Frame = dict[str, Column]
# One of `Engine.arrays` that holds integers or booleans.
Integers = Any
# One that holds float64. CuPy flushes subnormal float32 values to zero, so no array has that type.
Reals = Any
# Takes the engine and one or more columns of a batch, and gives a column of as many rows. Raises RowFault.
Compute = Callable[..., Any]


class Counted(NamedTuple):
    """What a computation gives in place of its column, if it has made non-finite values null."""

    column: Column
    nonfinite: int


@dataclass(frozen=True)
class IdRule:
    """The ids of the values that a look-up table lacks."""

    null: int
    unknown: int
    buckets: int  # an unknown value gets `unknown` + its hash mod `buckets`
    dtype: str


class SortKey(NamedTuple):
    column: str
    descending: bool = False


class ItemDraws(NamedTuple):
    """What `scalars.searching.draw_distinct` needs, to draw items for some rows. All the arrays hold int64."""

    states: Integers  # a random word for each row
    firsts: Integers  # where each row's excluded items begin, in `gaps` and `removed`
    stops: Integers
    edges: Integers
    gaps: Integers
    removed: Integers


class Counter(Protocol):
    """How often each value occurs. Nulls are skipped, and lists count by element."""

    @property
    def nbytes(self) -> int: ...

    def add(self, values: Column, counts: Column | None = None) -> None:
        """Count each value once, or as many times as `counts` says."""

    def parts(self) -> Sequence[tuple[Column, Column]]:
        """Give pairs of values and counts that `result` would merge.

        It allocates nothing on a device, so some of them may be on the host.
        """

    def result(self) -> tuple[Column, Column]:
        """Give the distinct values and their int64 counts, in no fixed order."""


class Summer(Protocol):
    """Counts, exact sums and extremes of some columns, by key and fold. `keyed/sums.py` describes its rows."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with the room that it takes to combine its rows."""

    def add(self, key: Column, columns: Sequence[Column], folds: Integers | None) -> None:
        """Add a batch: each row's key, its values, and its fold if there are several."""

    def flush(self) -> list[Frame]:
        """Hand over the rows so far, which may repeat a key and slot, and start anew."""


class Lookup(Protocol):
    """A table built once and probed by many threads."""

    def probe(self, values: Column, rule: IdRule) -> Column:
        """Give each value's id. Nulls and unknown values get theirs from the rule."""


class ParquetWriter(Protocol):
    """Writes frames to one Parquet file, which is complete once it is closed."""

    def write(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


class Engine(Protocol):
    """The primitives on columns. An engine is stateless and picklable, and all give the same values for a call."""

    name: str
    # What a failed allocation raises, if the call that fails has then changed nothing and may be made again.
    out_of_memory: tuple[type[Exception], ...]

    arrays: Any  # NumPy or CuPy

    def from_arrow(self, array: Any) -> Column:
        """Take a host array, in the types of `arrow_types`, making NaN null."""

    def to_arrow(self, column: Column) -> Any:
        """Give a column as an Arrow array on the host."""

    def dtype_of(self, column: Column) -> str:
        """Name the type of a column's values, or of its lists' elements."""

    def length(self, column: Column) -> int:
        """Give a column's rows. Code that is also exported to ONNX, where no length is known, takes this for `len`."""

    def first_fault(self, mask: Integers) -> int | None:
        """Give the first row that a mask marks as wrong, if it marks any. An ONNX model flags the rows instead."""

    def repeat(self, value: Any, rows: int) -> Column:
        """Make a column of so many copies of an Arrow scalar."""

    def decoded(self, column: Column) -> Column:
        """Give the plain form of a column that may be dictionary-encoded."""

    def read_parquet(
        self,
        file: Any,
        path: str | None,
        metadata: Any,
        row_groups: Sequence[int],
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[Frame]:
        """Read neighbouring row groups, in frames of `batch_rows` rows. `path` is the open file's, if it is local.

        Columns go by the names of `fields.StoredFields`, and have its `taken_dtype`.
        Strings may come dictionary-encoded. Such a column can be counted, looked up, digested, sliced and taken from.
        """

    def parse_text(self, block: Any, layout: TextLayout) -> ParsedText:
        """Parse a host buffer of whole rows that ends with a newline. Raises TextFault."""

    def parquet_writer(self, file: BinaryIO, schema: Schema) -> ParquetWriter:
        """Start a Parquet file of this schema in an open file."""

    def apply_steps(self, column: Column, dtype: str, steps: Sequence[Step]) -> tuple[Column, list[int]]:
        """Run a chain of steps. Gives the result, and the number of values that each step counted. Raises StepFault."""

    def is_null(self, column: Column) -> Column:
        """Give a boolean column that marks the null values. In a list column, it marks the elements."""

    def validity(self, column: Column) -> Integers:
        """Give an array that is true for each row that is not null."""

    def words(self, column: Column) -> Integers:
        """Give a column of fixed width as int64 words: an integer widened, a uint64 or a float64 as its bits."""

    def from_words(self, words: Integers, dtype: str, valid: Integers | None = None) -> Column:
        """Make an integer column from int64 words that fit its type. It is null where `valid` is false."""

    def from_reals(self, values: Reals, valid: Integers | None = None) -> Column:
        """Make a float64 column. It is null where `valid` is false, and must have no NaN elsewhere."""

    def transcendental(self, name: Literal["log", "log1p", "exp"], values: Reals) -> Reals:
        """Apply one of the functions whose last bit depends on the engine's library."""

    def are_equal(self, first: Column, second: Column) -> Integers:
        """Compare two columns of one type, without lists, row by row. Beside a null the result is arbitrary."""

    def choose(self, mask: Integers, chosen: Column, other: Column) -> Column:
        """Give the rows of `chosen` where the mask is true, and elsewhere those of `other`, which has its type."""

    def joined_keys(self, members: Sequence[Column]) -> Column:
        """Spell each row's members as one string, which is never null and sorts as their tuple does."""

    def reduce_segments(self, values: Any, edges: Integers, how: Literal["sum", "max"]) -> Any:
        """Reduce the int64 values between each two edges, which rise from 0 to their end. Sums wrap round.

        It also sums float64 values, strictly from the left.
        """

    def search_segments(self, rising: Integers, starts: Integers, stops: Integers, bounds: Integers) -> Integers:
        """For each bound, give the first offset from its start up to its stop whose int64 value is not below it."""

    def window_maxima(self, values: Integers, lows: Integers, highs: Integers) -> Integers:
        """Give the highest int64 value from each low offset up to its high one, and the lowest int64 if there is none.

        Neither the lows nor the highs ever fall.
        """

    def draw_items(self, draws: ItemDraws, count: int) -> Integers:
        """Draw so many distinct items for each row, and give them row after row. Each row must have as many left."""

    def random_words(self, seed: int, file: int, first_row: int, rows: int) -> Integers:
        """Give `scalars.hashing.row_key_hash` for each of these rows of a file, as uint64."""

    def seeded_words(self, seed: int, column: Column) -> Integers:
        """Give a random uint64 for each value: the seed, having absorbed the value as a digest does."""

    def hashes(self, column: Column) -> Integers:
        """Give each value's MurmurHash3, as int64. A null's is arbitrary."""

    def unlisted(self, column: Column) -> tuple[Column, Integers | None]:
        """Give the elements of a list column and the int64 offsets of its rows; or any other column, and None."""

    def listed(self, elements: Column, edges: Integers, valid: Integers) -> Column:
        """Make a list column from its elements, the offsets of its rows, and which rows are not null."""

    def list_rows(self, edges: Integers) -> Integers:
        """Give the row of each element of some lists, from the offsets of their rows."""

    def count_nulls(self, column: Column) -> tuple[int, int]:
        """Count the values that are present, and those that are null."""

    def count_at_least(self, column: Column, lowest: int) -> int:
        """Count the integers that are not below `lowest`."""

    def histogram(self, column: Column, dtype: str) -> Histogram:
        """Make the histogram of a column of fixed width. Times count as their integers."""

    def count_ranks(self, ids: Column, unknown: int, first: int, ranks: int) -> list[int]:
        """Count the ids from `unknown` to below `first`; then each of the `ranks` ids from there; then any higher."""

    def exact_sums(self, column: Column, dtype: str) -> tuple[Fraction, Fraction]:
        """Give the sum and the sum of squares of finite values, with no rounding."""

    def counter(self, dtype: str) -> Counter:
        """Make an empty counter for values of this type."""

    def summer(self, key_dtype: str, measures: Collection[int], folds: int) -> Summer:
        """Make an empty summer for keys of this type."""

    def combine_sums(self, frames: Sequence[Frame]) -> Frame:
        """Combine rows of summers into one for each key and slot, in no fixed order. A sum of zero has no row."""

    def build_lookup(self, batches: Iterable[tuple[Column, Column]], rows: int) -> Lookup:
        """Build a table from distinct values to ids that are at least 0.

        Each batch is a column of values and one of ids. There is at least one batch, and `rows` rows in all.
        """

    def sequence(self, start: int, length: int) -> Column:
        """Make a column of consecutive int64 numbers."""

    def sort_order(self, columns: Sequence[Column], descending: Sequence[bool]) -> Column:
        """Give the row ids in stable sorted order. The columns hold no nulls; strings go by their UTF-8 bytes."""

    def bucket_order(self, numbers: Integers, buckets: int) -> tuple[Column, list[int]]:
        """Group the row ids stably by their int64 bucket numbers, and give the `buckets` + 1 offsets of the groups."""

    def hash_order(self, column: Column, buckets: int) -> tuple[Column, list[int]]:
        """Give `bucket_order` for each value's hash mod `buckets`."""

    def random_order(self, seed: int, file: int, first_row: int, rows: int) -> Column:
        """Give the row ids of a batch in the order of `scalars.hashing.row_key_hash`."""

    def take(self, column: Column, rows: Column) -> Column:
        """Gather the values at these row ids."""

    def take_runs(self, column: Column, starts: Integers, edges: Integers) -> Column:
        """Gather runs of neighbouring values. Run n is from `starts[n]` on, and lands between edges n and n + 1."""

    def concat(self, columns: Sequence[Column]) -> Column:
        """Join columns of one type end to end."""

    def nbytes(self, column: Column) -> int:
        """Give a column's size in memory."""

    def digest(self, frame: Frame, schema: Schema) -> Digest:
        """Digest all the rows of a frame."""

    def digests(self, frame: Frame, schema: Schema, edges: Sequence[int]) -> list[Digest]:
        """Digest the rows between each two edges, which go from 0 to the frame's end."""

    def row_hashes(self, frame: Frame, schema: Schema) -> Integers:
        """Give the hashes that a digest adds up, as int64."""

    def digests_of_hashes(self, row_hashes: Integers, edges: Sequence[int]) -> list[Digest]:
        """Give what `digests` would, from the result of `row_hashes`."""


def frame_rows(frame: Frame) -> int:
    """Give the length of a frame that has at least one column."""
    return len(next(iter(frame.values())))


def frames_between(frame: Frame, edges: Sequence[int]) -> Iterator[Frame]:
    """Yield the rows between each two edges, which go from 0 to the frame's end."""
    if len(edges) == 2:
        return iter([frame])
    return (slice_frame(frame, start, stop) for start, stop in pairwise(edges))


def slice_frame(frame: Frame, start: int, stop: int) -> Frame:
    return {name: column[start:stop] for name, column in frame.items()}


def take_frame(engine: Engine, frame: Frame, rows: Column) -> Frame:
    return {name: engine.take(column, rows) for name, column in frame.items()}


def sort_order_of(engine: Engine, frame: Frame, keys: Sequence[SortKey]) -> Column:
    """Give the frame's row numbers in stable sorted order. The key columns hold no nulls."""
    return engine.sort_order([frame[key.column] for key in keys], [key.descending for key in keys])


def concat_frames(engine: Engine, frames: Sequence[Frame]) -> Frame:
    return {name: engine.concat([frame[name] for frame in frames]) for name in frames[0]}
