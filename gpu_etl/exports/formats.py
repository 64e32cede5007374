"""The output formats by name, and the settings that choose one."""

from dataclasses import dataclass
from typing import Annotated, Any

from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.validation import one_of
from gpu_etl.execution.sinks.parquet import WriteOptions
from gpu_etl.exports.base import Trainer
from gpu_etl.exports.dlrm import Dlrm
from gpu_etl.exports.hugectr import HugeCtr
from gpu_etl.exports.marius import Marius
from gpu_etl.exports.oneflow import OneFlow
from gpu_etl.exports.torchrec import TorchRec

PARQUET = "parquet"
TRAINERS: dict[str, type[Trainer]] = {kind.name: kind for kind in (TorchRec, Dlrm, OneFlow, HugeCtr, Marius)}


@dataclass(frozen=True)
class ExportOptions(WriteOptions):
    """How to write an output: its format, that format's own `options`, and the options of any write."""

    format: Annotated[str, one_of(PARQUET, *TRAINERS)] = PARQUET
    options: dict[str, Any] | None = None

    @classmethod
    def with_default_shuffle(cls, given: Any, owner: str) -> Any:
        """Build the options from a mapping. If it names no shuffle, a trainer's format has its own default."""
        if isinstance(given, dict) and given.get("shuffle") is None and str(given.get("format")) in TRAINERS:
            given = given | {"shuffle": TRAINERS[given["format"]].shuffle}
        return cls.from_mapping(given, owner)

    def check(self) -> None:
        super().check()
        trainer = self.trainer
        if trainer is None:
            if self.options:
                raise OptionError(f"the parquet format has no option '{next(iter(self.options))}'.", ("options",))
        elif self.partition_by:
            raise OptionError(
                f"the {self.format} format fixes its folders, so leave out partition_by.", ("partition_by",)
            )
        elif self.dtypes:
            raise OptionError(f"the {self.format} format fixes its columns' types, so leave out dtypes.", ("dtypes",))
        elif self.files and not trainer.is_parquet:
            raise OptionError(f"the {self.format} format fixes its files, so leave out files.", ("files",))
        elif self.files and self.files < trainer.least_files:
            problem = f"files is {self.files}, and each of {trainer.least_files} ranks or GPUs needs one."
            raise OptionError(f"{problem} Raise it, or say in `options` that there are fewer.", ("files",))

    @property
    def trainer(self) -> Trainer | None:
        """The trainer's format with its options, or None for plain Parquet."""
        if self.format == PARQUET:
            return None
        try:
            return TRAINERS[self.format].from_mapping(self.options or {}, self.format)
        except WorkflowError as error:
            raise OptionError(str(error), ("options", *getattr(error, "path", ()))) from None
