"""Steps on any column: numbers go to the fused kernel, and the few steps on text and times to Arrow."""

from collections.abc import Sequence

import pyarrow as pa

from gpu_etl.engines import times
from gpu_etl.engines.arrow_types import arrow_type, elements, first_refused, row_of_element, with_elements
from gpu_etl.engines.cpu import fused, text
from gpu_etl.engines.steps import Cast, Fill, Step, StepFault, dtype_after, number_steps


def apply_steps(column: pa.Array, dtype: str, steps: Sequence[Step]) -> tuple[pa.Array, list[int]]:
    """Implement `Engine.apply_steps`: each run of steps on numbers is fused, and any other step goes alone."""
    original = array = elements(column)
    counts: list[int] = []  # one for each step that has run
    while len(counts) < len(steps):
        run = number_steps(dtype, steps[len(counts) :])
        try:
            if run:
                array, counted = fused.run_steps(array, dtype, run)
            else:
                run = [steps[len(counts)]]
                counted = [0]
                array = _other_step(array, dtype, run[0])
        except StepFault as fault:
            row = row_of_element(column, fault.row)
            raise StepFault(len(counts) + fault.step, row, original[fault.row].as_py()) from None
        counts += counted
        dtype = dtype_after(dtype, run)
    return with_elements(column, array), counts


def _other_step(array: pa.Array, dtype: str, step: Step) -> pa.Array:
    """Run a step that does not go from numbers to numbers."""
    if isinstance(step, Fill):
        return array.fill_null(step.value)
    if not isinstance(step, Cast) or step.dtype == dtype:
        return array
    kind = arrow_type(step.dtype)
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if dtype == "string":
        converted, bad_row = text.convert_strings(array, step.dtype)
        if converted is None:
            raise StepFault(0, bad_row, None)
        return converted
    if step.dtype == "date" and pa.types.is_timestamp(array.type):
        array = times.to_clock(array, array.type.tz)
    elif dtype == "date" and pa.types.is_timestamp(kind):  # a day begins at midnight in the zone
        return times.from_clock(_cast(array, pa.timestamp(kind.unit)), kind.tz)
    return _cast(array, kind)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast with Arrow, and raise StepFault for the first row that it refuses."""
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        raise StepFault(0, first_refused(array, lambda part: part.cast(kind)), None) from None
