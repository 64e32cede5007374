"""Users' operators in NVTabular's style, as operators of ours."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpu_etl.core.dtypes import parse_dtype
from gpu_etl.ops import base
from gpu_etl.ops.base import Further, Inputs, LastSteps, Output, Results, flatten
from gpu_etl.ops.convert import cast_steps
from gpu_etl.ops.functions import frame_outputs
from gpu_etl.ops.graph import Node


class Selector(list[str]):
    """What `transform` and `fit` are given as `col_selector`."""

    @property
    def names(self) -> list[str]:
        return list(self)

    grouped_names = names


class _OperatorType(type):
    def __rrshift__(cls, columns: object) -> Node:
        return cls().__rrshift__(columns)


class Operator(metaclass=_OperatorType):
    """Define `transform(col_selector, df)`. It sees pandas, a part of the rows at a time, and gives as many rows."""

    dependencies: Any = None
    output_dtype: Any = None
    output_tags: Any = ()
    per_partition: bool = False  # whether `transform` may look at the other rows of its part

    def transform(self, col_selector: Selector, df: Any) -> Any:
        return df

    def column_mapping(self, col_selector: Selector) -> dict[str, list[str]]:
        """Map the name of each output to those of its inputs."""
        names = self.output_column_names(col_selector)
        return {name: list(col_selector) for name in getattr(names, "names", names)}

    def output_column_names(self, col_selector: Selector) -> Any:
        """Name the outputs. It is NVTabular's older form of `column_mapping`."""
        return col_selector

    def __rrshift__(self, columns: object) -> Node:
        dependencies = self.dependencies() if callable(self.dependencies) else self.dependencies
        return Adapted(type(self), vars(self), dependencies or None).__rrshift__(columns)


class StatOperator(Operator):
    """`nvt.Workflow.fit` gives `fit` a Dask frame, computes what that returns, and hands it to `fit_finalize`."""

    def fit(self, col_selector: Selector, ddf: Any) -> Any:
        raise NotImplementedError

    def fit_finalize(self, dask_stats: Any) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        pass


@dataclass(frozen=True)
class Adapted(base.Operator):
    """Runs a user's NVTabular-style operator. `state` holds that object's attributes, so what it learns is saved."""

    kind: Any
    state: Any
    dependency: Further | None = None

    @property
    def instance(self) -> Any:
        """An object of the user's class whose attributes are `state` itself."""
        instance = object.__new__(self.kind)
        instance.__dict__ = self.state
        return instance

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        op = self.instance
        selector = Selector(column.name for column in flatten(inputs))
        used = [*flatten(inputs), *inputs.further(self.dependency or ())]
        output_names = list(op.column_mapping(selector))
        transform = partial(_call_transform, op, selector, output_names)
        outputs = []
        tags = op.output_tags or ()
        for output in frame_outputs(inputs, self.kind.__name__, transform, used, tags, op.per_partition):
            dtype, steps = output.last_steps
            schema, cast = cast_steps(output.schema, parse_dtype(op.output_dtype or dtype))
            outputs.append(replace(output, schema=schema, last_steps=LastSteps(dtype, [*steps, *cast])))
        return outputs


def _call_transform(op: Operator, selector: Selector, names: list[str], frame: Any) -> Any:
    return op.transform(selector, frame)[names]
