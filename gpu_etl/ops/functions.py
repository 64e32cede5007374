"""Operators that users write: as an expression, a function or a class."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import DType, Words
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.formulas.evaluation import Formula, type_of
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.functions import Applied
from gpu_etl.engines.steps import Finite
from gpu_etl.ops.base import Further, Inputs, LastSteps, OnNonfinite, Operator, Output, Results, flatten
from gpu_etl.ops.convert import cast_steps
from gpu_etl.ops.graph import Node, PlainFunction, with_operators
from gpu_etl.ops.metadata import check_properties


@dataclass(frozen=True)
class Expression(Operator):
    """Compute one column from others. docs/operators.md describes the language.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["ts", "created"] >> Expression("ts - created", name="age")
    >>> ge.Workflow(graph).transform(pa.table({"ts": [9, 5], "created": [2, None]})).to_pydict()
    {'age': [7, None]}
    """

    takes_fractions = True

    expression: str
    name: str | None = None
    _: KW_ONLY
    dtype: DType | None = None
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        columns_in(self.expression)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        used = inputs.further(tuple(columns_in(self.expression)))
        used_names = [column.name for column in used]
        columns = flatten(inputs)
        # The result of an expression on one input column takes that column's name and tags.
        is_single = len(columns) == 1
        name = self.name or (columns[0].name if is_single else self.expression.strip())
        found = replace(type_of(self.expression, used), name=name)
        schema, casts = cast_steps(found, self.dtype or found.dtype)
        if is_single:
            schema = replace(schema, tags=columns[0].tags)
        compute = Formula(self.expression, tuple(used_names), "Expression", self.on_nonfinite)
        last_steps = LastSteps(found.dtype, casts)
        return [Output(schema, used_names[0], compute=compute, others=used_names[1:], last_steps=last_steps)]


@dataclass(frozen=True)
class LambdaOp(Operator):
    """Apply `f(column)` or `f(column, frame)` to each column, as pandas with Arrow-backed dtypes.

    It sees a part of the rows at a time, so each row's result must follow from that row alone.
    `per_partition=True` accepts a function that looks at the other rows of its part.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["x"] >> LambdaOp(lambda column: column * 2)).transform(pa.table({"x": [1, None]})).to_pydict()
    {'x': [2, None]}
    """

    f: Callable[..., Any]
    dependency: Further | None = None
    label: str | None = None
    dtype: DType | None = None
    tags: Words | None = None
    properties: dict[str, Any] | None = None
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"
    per_partition: bool = False

    def check(self) -> None:
        check_properties(self.properties)
        if _count_parameters(self.f) > 2:
            raise OptionError("f must take a column, or a column and a frame.", ("f",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        takes_frame = _count_parameters(self.f) == 2
        frame_names = [column.name for column in flatten(inputs) if not inputs.is_absent(column.name)]
        frame_names += [column.name for column in inputs.further(self.dependency or ())]
        label = self.label or getattr(self.f, "__name__", "of LambdaOp")
        outputs = []
        for column in flatten(inputs):
            names = list(dict.fromkeys([column.name, *frame_names])) if takes_frame else [column.name]
            owner = f"The function {label} on column {column.name}"
            function = Applied(owner, partial(_call_on_column, self.f, column.name, takes_frame), names)
            [found] = inputs.types_from(function, self.dtype, per_partition=self.per_partition)
            inherited = column.properties if found.is_list == column.is_list else {}
            properties = {**inherited, **(self.properties or {})}
            schema = replace(found, tags=column.tags, properties=properties).with_tags(self.tags or ())
            outputs += _describe_results(replace(function, expected=[schema]), self.on_nonfinite)
        return outputs

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        return "as the function's result", "Have it give a finite number or null"


def with_lambda_ops(graph: Node) -> Node:
    """Give the graph with a LambdaOp in place of each plain function."""
    return with_operators(graph, lambda op: LambdaOp(op.function) if isinstance(op, PlainFunction) else op)


def _count_parameters(function: Callable[..., Any]) -> int:
    """Count the positional arguments that a function requires. One with no signature is taken to require one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def _call_on_column(function: Callable[..., Any], name: str, takes_frame: bool, frame: Any) -> dict[str, Any]:
    return {name: function(frame[name], frame) if takes_frame else function(frame[name])}


@dataclass(frozen=True)
class _Pick:
    """Takes one column from the frame that a user's function gave."""

    name: str
    label = "pick"

    def __call__(self, engine: Engine, frame: Frame) -> Column:
        return frame[self.name]


def _describe_results(function: Applied, on_nonfinite: Any = "error") -> list[Output]:
    """Describe each column that a user's function gives. They share one call of it, and floats are checked."""
    compute = OnHost("users' functions", function)
    first, *others = function.names
    outputs = []
    for column in function.expected:
        checks = LastSteps(column.dtype, [Finite(on_nonfinite)] if column.dtype in FLOATS else [])
        outputs.append(
            Output(column, first, compute=compute, others=others, then=[_Pick(column.name)], last_steps=checks)
        )
    return outputs


@dataclass(frozen=True)
class UserOperator(Operator):
    """The base of your own operators. Its annotated attributes are its options, checked and saved like any other's.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> class Ratio(UserOperator):
    ...     smoothing: float = 1.0
    ...     def transform(self, frame):
    ...         return {"rate": frame["clicks"] / (frame["views"] + self.smoothing)}
    >>> ge.Workflow(["clicks", "views"] >> Ratio()).transform(pa.table({"clicks": [1], "views": [3]})).to_pydict()
    {'rate': [0.25]}
    """

    output_tags: ClassVar[Sequence[str]] = ()
    per_partition: ClassVar[bool] = False  # whether `transform` may look at the other rows of its part

    def __init_subclass__(cls) -> None:
        """Make each subclass a frozen dataclass, so that it needs no decorator. One that it has does no harm."""
        dataclass(frozen=True)(cls)
        for method in ("__setattr__", "__delattr__"):  # it inherits them, and the decorator refuses to replace its own
            delattr(cls, method)

    @abstractmethod
    def transform(self, frame: Any) -> Any:
        """Turn a pandas frame with a part of the rows into a frame, or a dict of columns, with as many rows."""

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        owner = type(self).__name__
        return frame_outputs(inputs, owner, self.transform, flatten(inputs), self.output_tags, self.per_partition)


def frame_outputs(
    inputs: Inputs,
    owner: str,
    transform: Callable[[Any], Any],
    used: Sequence[ColumnSchema],
    tags: Sequence[str],
    per_partition: bool,
) -> list[Output]:
    """Describe the columns that a function of a frame gives. A column that keeps its name keeps its tags."""
    given = {column.name: column for column in used}
    function = Applied(owner, transform, list(given))
    found = inputs.types_from(function, per_partition=per_partition)
    if not found:
        raise WorkflowError(f"{owner} gave no columns for {abbreviate(given)}.")
    expected = [replace(column, tags=given.get(column.name, column).tags).with_tags(tags) for column in found]
    return _describe_results(replace(function, expected=expected))
