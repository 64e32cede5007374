"""Following one value through a chain of steps, to word an error."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.steps import Step


def value_after(value: Any, dtype: str, steps: Sequence[Step]) -> Any:
    """Give what these steps make of one value of this type."""
    return host_engine().apply_steps(pa.array([value], arrow_type(dtype)), dtype, steps)[0][0].as_py()
