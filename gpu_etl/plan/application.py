"""Binding one operator: from what its outputs say, to expressions, statistics and a stage."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_etl.core.dtypes import FLOATS, HEX, INTEGERS, NUMBERS, value_bytes
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import internal_name, suggest
from gpu_etl.core.schema import ColumnSchema, type_label
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.functions import Applied
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.keyed.keys import joined, key_unless_null
from gpu_etl.ops.base import Operator, Output, Parent
from gpu_etl.ops.row_work import KEY, MATCHES, Folding, Grouping, Keyed, OverTime, RowWork, Selecting
from gpu_etl.plan import trials
from gpu_etl.plan.columns import Bound, Given, Origin
from gpu_etl.plan.expressions import Call, Expression, Read, extend, read_behind
from gpu_etl.plan.faults import Blame
from gpu_etl.plan.stages import GROUP_KEY, IS_EVENT, Aggregation, Product, Rows, Stage, StatisticKey, scheduled
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.base import Fitted, Statistic
from gpu_etl.stats.table import Matching

Groups = list[list[Bound]]


@dataclass(frozen=True)
class Setting:
    """What all the operators of one plan share while they are bound."""

    given: Given
    input: Callable[[str], Bound]
    fitted: dict[StatisticKey, Fitted]
    types: trials.Types
    out_of_fold: bool | None


def _needs(columns: Sequence[Bound]) -> frozenset[StatisticKey]:
    return frozenset().union(*(column.needs for column in columns))


def _sources(columns: Sequence[Bound]) -> frozenset[str]:
    return frozenset().union(*(column.sources for column in columns))


def _whole_sources(columns: Iterable[Bound]) -> frozenset[str]:
    return frozenset().union(*(column.whole_sources for column in columns))


class Application:
    """One operator, bound to its input. It is also the operator's `Inputs`."""

    def __init__(
        self, op: Operator, number: int, parents: Sequence[tuple[Groups, Rows]], first_rows: Rows, setting: Setting
    ) -> None:
        """Ask the operator for its outputs, plan their statistics and their stage, and bind them."""
        self._op = op
        self._parents = parents
        self._first_rows = first_rows
        self._setting = setting
        self.number = number
        self._groups, self.rows = parents[0]
        self._columns = {column.schema.name: column for group in self._groups for column in group}
        self._shared: dict[Hashable, Expression] = {}
        self._chosen: dict[str, Expression] = {}  # the reads of a Selecting's results, by their names
        self.aggregations: dict[StatisticKey, Aggregation] = {}
        # The dataset's columns that this operator cannot take with fractions, and those that it needs as fitted.
        self.whole_inputs: set[str] = set()
        self.exact_inputs: set[str] = set()
        outputs = op.outputs(self, self._result)
        self.dtypes = {name: column.schema.dtype for name, column in self._columns.items()}
        if not op.takes_fractions:
            self.whole_inputs |= _whole_sources(self._columns[name] for output in outputs for name in output.uses)
        for statistic in {id(output.statistic): output.statistic for output in outputs if output.statistic}.values():
            self._aggregation(statistic)
        self.monitors = [self._plan_aggregation(statistic) for statistic in op.monitors(self)]
        self._with: list[Bound] = []  # the columns that the stage takes, and so each of its products
        self._stage = next((self._stage_of(output.rows) for output in outputs if output.rows), None)

        self.groups = self._bind_outputs(outputs)
        if self._stage:
            self.rows = self.rows.after(self._stage, _needs(self._with), _sources(self._with))
        if self._stage and isinstance(self._stage.work, OverTime):
            for stage in self._stage.upstream():
                stage.feeds.add(self._stage.work.label)

    def _bind_outputs(self, outputs: Sequence[Output]) -> Groups:
        """Bind the outputs. A column's first output takes its place in its group, and the rest follow alone."""
        group_of = {column.schema.name: place for place, group in enumerate(self._groups) for column in group}
        groups: Groups = [[] for _ in self._groups]
        is_in_place = True
        for output in outputs:
            column = self._bound(output)
            is_in_place = is_in_place and output.source in group_of and not output.others
            is_in_place = is_in_place and not any(groups[group_of[output.source] + 1 :])
            if is_in_place:
                groups[group_of.pop(output.source)].append(column)
            else:
                groups.append([column])
        return [group for group in groups if group]

    @property
    def operands(self) -> dict[str, Bound]:
        """The operator's input, and the further columns that its options name."""
        return self._columns

    def __iter__(self) -> Iterator[list[ColumnSchema]]:
        return ([column.schema for column in group] for group in self._groups)

    def further(self, option: Any) -> list[ColumnSchema]:
        if not isinstance(option, Parent):
            return [self._further(name).schema for name in option]
        groups, rows = self._parents[option.number]
        self.rows |= rows
        columns = [column for group in groups for column in group]
        for column in columns:
            name = column.schema.name
            if self._columns.setdefault(name, column).expression is not column.expression:
                raise WorkflowError(f"{type(self._op).__name__} is given two columns named '{name}'. Rename one.")
        return [column.schema for column in columns]

    def _further(self, name: str) -> Bound:
        """Find a further column in the operator's input, or else in the dataset."""
        if name not in self._columns:
            is_grouped = self.rows.grouping is not self._first_rows.grouping
            raw = self._setting.given.columns
            if is_grouped or not self._setting.given.find(name):
                hint = suggest(name, [*self._columns, *(() if is_grouped else raw)])
                raise WorkflowError(f"{type(self._op).__name__} needs a column '{name}', and there is none. {hint}")
            self._columns[name] = self._setting.input(name)
        return self._columns[name]

    def is_absent(self, name: str) -> bool:
        return not self._columns[name].sources.isdisjoint(self._setting.given.absent)

    def is_hex(self, name: str) -> bool:
        return isinstance(read := self._columns[name].expression, Read) and read.type.dtype == HEX

    def use_as_keys(self, columns: Iterable[ColumnSchema]) -> None:
        keys = [self._columns[column.name] for column in columns]
        self.whole_inputs |= _whole_sources(keys)
        for key in keys:
            if (source := self._setting.given.source) and (read := self._read_behind(key.schema.name)):
                source.use_as_key(read.name, read.type)

    def text_order(self, name: str) -> TextOrder | None:
        if self._columns[name].schema.dtype != "string":
            return None
        source = self._setting.given.source
        read = self._read_behind(name)
        return source.text_order(read.name, read.type) if source and read else TextOrder(name)

    def first_numbers(self, name: str) -> list[float]:
        source = self._setting.given.source
        read = self._read_behind(name)
        return source.first_numbers(read.name) if source and read and read.type.dtype in NUMBERS else []

    def estimate_bytes(self, name: str) -> int:
        dtype = self._columns[name].schema.dtype
        source = self._setting.given.source
        read = self._read_behind(name)
        return source.estimate_bytes(read.name) if source and read and dtype == "string" else value_bytes(dtype)

    def _read_behind(self, name: str) -> Read | None:
        """Give the source's column whose values this one has, if there is one."""
        source = self._setting.given.source
        read = read_behind(self._columns[name].expression)
        return read if source and read and read.name in source.schema else None

    def fitted_dtype(self, name: str) -> str:
        return self._setting.given.fitted_dtypes.get(self.number, {}).get(name, self._columns[name].schema.dtype)

    def types_from(
        self, function: Applied, declared: str | None = None, *, per_partition: bool = False
    ) -> list[ColumnSchema]:
        """Implement `Inputs.types_from`. A function is tried once for each set of input types."""
        columns = [self._columns[name] for name in function.names]
        setting = self._setting
        self.exact_inputs |= _sources(columns)
        known = setting.types.setdefault(self.number, {})
        given = [type_label(column.schema) for column in columns]
        if (name := function.names[0]) not in known or (known[name].given != given and not setting.given.absent):
            real = trials.sample(setting.given.source, columns, self.rows, setting.fitted.keys())
            found = trials.tried(function, columns, real, declared)
            if name not in known and not (per_partition or setting.given.is_saved):
                trials.require_row_by_row(function, columns, real)
            known[name] = trials.Trial(given, found)
        return known[name].found

    def _key(self, statistic: Statistic) -> StatisticKey:
        return StatisticKey(self.number, statistic.kind, statistic.columns)

    def _result(self, statistic: Statistic) -> Fitted | None:
        if statistic.supplied:
            self._setting.fitted.setdefault(self._key(statistic), statistic.supplied)
        return self._setting.fitted.get(self._key(statistic))

    def _aggregation(self, statistic: Statistic) -> Aggregation:
        if (key := self._key(statistic)) not in self.aggregations:
            self.aggregations[key] = self._plan_aggregation(statistic)
        return self.aggregations[key]

    def _plan_aggregation(self, statistic: Statistic) -> Aggregation:
        columns = [self._columns[name] for name in statistic.columns]
        return aggregation(self._key(statistic), statistic, columns, self.rows, self._op)

    def _stage_of(self, work: RowWork) -> Stage | None:
        """Make the stage for work on whole rows. There is none where a label is absent, or folds make no difference."""
        names = list(work.sources)
        content = None
        known = None
        absent = list(filter(self.is_absent, names))
        if isinstance(work, Selecting) and absent and (work.is_lenient or absent == names):
            missing = _sources([self._columns[name] for name in absent]) & self._setting.given.absent
            self.rows = replace(self.rows, skipped=self.rows.skipped | missing)
            if not (names := [name for name in names if name not in absent]):
                return None
        if isinstance(work, Folding):
            choice = work.out_of_fold if self._setting.out_of_fold is None else self._setting.out_of_fold
            if work.folds == 1:
                return None
            work = replace(work, content=work.content.as_fitted(self.fitted_dtype))
            item = self._aggregation(work.content)  # it is fitted in any case, since a later call may choose otherwise
            self._with = [Bound(self._columns[names[0]].schema, item.inputs[0], item.needs | {item.key})]
            if choice is False:
                return None
            work = replace(work, out_of_fold=choice)
            names = [] if absent else names
            content = None if absent else item
            known = self._result(work.content)
        else:
            self._with = [self._columns[name] for name in names]
        inputs = {name: self._columns[name].expression for name in names}
        if isinstance(work, Selecting) and work.matching:
            inputs = _match(work.matching, [self._columns[name].expression for name in work.sources])
        if isinstance(work, Keyed):
            inputs |= {name: self._sort_key(work, name) for name in names if name not in work.sources[: work.keys]}
            inputs[GROUP_KEY] = self._group_key(work)
        if isinstance(work, OverTime):
            inputs |= self._choose_events(work)
        return Stage(
            work, inputs, self.rows.stages, {}, content, known.totals if known else {}, self._first_rows.stages
        )

    def _group_key(self, work: Keyed) -> Expression:
        """Give the one column that rows are grouped by. It is null for a row that has no group."""
        first, *others = [self._columns[name] for name in work.sources[: work.keys]]
        rest = tuple(column.expression for column in others)
        if isinstance(work, Grouping) and work.keeps_null_keys:
            return Call(first.expression, joined, rest)
        is_own_key = not others and first.schema.dtype not in FLOATS
        return first.expression if is_own_key else Call(first.expression, key_unless_null, rest)

    def _choose_events(self, work: OverTime) -> dict[str, Expression]:
        """Give the input that marks the events, if only some rows are."""
        if self.rows.skipped:
            raise WorkflowError(
                f"{work.label} follows a filter on {min(self.rows.skipped)}, which the data lacks, so it would see "
                "other events than it did in the fit. Choose its events with `where` in place of that filter."
            )
        if work.where is None:
            return {}
        first, *others = used = [self._columns[name] for name in work.where.columns]
        self._with += used
        return {IS_EVENT: Call(first.expression, work.where.compute, tuple(column.expression for column in others))}

    def _sort_key(self, work: Keyed, name: str) -> Expression:
        expression = self._columns[name].expression
        if isinstance(work, OverTime):
            return extend(expression, self._columns[name].schema.dtype, work.time_steps, Blame(name, self._op))
        order = self.text_order(name)
        return Call(expression, OnHost("the order of text", order)) if order else expression

    def _bound(self, output: Output) -> Bound:
        """Bind one output: its expression, and the statistics and the dataset's columns that it takes."""
        columns = [self._columns[name] for name in (output.source, *output.others)]
        source = columns[0]
        blame = Blame(output.source, self._op)
        is_computed_alike = self._op.takes_fractions and not output.is_always_whole
        follows_input = output.schema.dtype in INTEGERS and (is_computed_alike or not output.changes_values)
        whole_sources = _whole_sources(columns if follows_input else ())
        result_blame = Blame(output.schema.name, self._op)
        origins = frozenset().union(*(column.origins for column in columns))
        if output.from_table:
            origins = frozenset([Origin(output.schema.name, self.number)])
        is_padded = output.pads or (output.schema.is_list and source.is_padded)
        key = output.source, *output.others, id(output.compute), repr(output.steps)
        if key not in self._shared:
            self._shared[key] = extend(source.expression, source.schema.dtype, output.steps, blame)
            if output.compute:
                others = tuple(column.expression for column in columns[1:])
                self._shared[key] = Call(self._shared[key], output.compute, others, result_blame)
        expression = self._shared[key]
        item = self._aggregation(output.statistic) if output.statistic else None
        if output.gives is not None:
            expression = self._product(output, expression, item)
            columns = [*columns, *self._with]
        further = (self._chosen_column(output.then_also, "int64"),) if output.then_also and self._stage else ()
        for compute in output.then:
            expression = Call(expression, compute, further)
        expression = extend(expression, *output.last_steps, result_blame)
        needs = _needs(columns) | (item.needs | {item.key} if item else frozenset())
        decoder = output.decoder(source.decoder) if output.schema.table_size else None
        sources = _sources(columns)
        if isinstance(output.rows, OverTime):  # rows that lack what only events need still get their values
            sources = sources - self._setting.given.absent | _sources([self._columns[n] for n in output.rows.sources])
        is_pending = not self._setting.fitted.keys() >= needs
        return Bound(
            output.schema,
            expression,
            needs,
            sources,
            decoder,
            is_pending,
            whole_sources=whole_sources,
            origins=origins,
            is_padded=is_padded,
        )

    def _product(self, output: Output, expression: Expression, item: Aggregation | None) -> Expression:
        """Have the stage give this output as a further column of the rows, and give the expression that reads it."""
        if self._stage is None:  # there are no folds; or a join lacks its key, which is refused later
            return Call(expression, output.gives) if callable(output.gives) else expression
        dtype = output.last_steps.from_dtype or output.schema.dtype
        if isinstance(self._stage.work, Selecting):
            return self._chosen_column(output.gives, dtype)
        return self._add_product(Product(output.gives, expression, item), dtype)

    def _chosen_column(self, name: str, dtype: str) -> Expression:
        """Give the expression that reads one of a Selecting's results. All the outputs that take it share it."""
        if name not in self._chosen:
            self._chosen[name] = self._add_product(Product(name, self._with[0].expression), dtype)
        return self._chosen[name]

    def _add_product(self, product: Product, dtype: str) -> Expression:
        assert self._stage is not None
        place = self._setting.given.level, self.number, len(self._stage.products)
        name = internal_name(f"product {place}")
        self._stage.products[name] = product
        return Read(name, ReadType(dtype, "stored"), self._stage.work.label)


def _match(matching: Matching, members: Sequence[Expression]) -> dict[str, Expression]:
    """Give the expressions for a join's key, and for the number of the table's rows that match it."""
    first, *others = members
    key = Call(first, matching.make_key, tuple(others)) if matching.make_key else first
    return {KEY: key, MATCHES: Call(key, matching.count)}


def aggregation(
    key: StatisticKey, statistic: Statistic, columns: Sequence[Bound], rows: Rows, op: Operator | None
) -> Aggregation:
    """Bind a statistic to the columns and the rows that it is gathered from."""
    inputs = tuple(
        extend(c.expression, c.schema.dtype, statistic.steps(c.schema.name), Blame(c.schema.name, op, fitting=True))
        for c in columns
    )
    if statistic.matching:
        inputs = (_match(statistic.matching, inputs)[MATCHES], *inputs)
    if statistic.joint:
        inputs = (Call(inputs[0], statistic.joint, inputs[1:]),)
    needs = _needs(columns) | rows.needs
    sources = _sources(columns) | rows.sources
    return Aggregation(key, statistic, inputs, needs, type(op).__name__, sources, scheduled(rows.stages, inputs))
