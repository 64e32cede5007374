"""The operators whose arguments differ in NVTabular. Calling one gives the operator of `gpu_etl.ops`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_etl import ops
from gpu_etl.core.errors import WorkflowError
from gpu_etl.ops.base import OperatorType

# These say where and how NVTabular computes its statistics, and change no value.
_TUNING = "out_path cat_cache on_host split_out split_every tree_width"


@dataclass(frozen=True)
class Signature:
    """How NVTabular's scripts call an operator. Names are separated by spaces."""

    positional: str
    ignored: str
    refused: Mapping[str, str] = field(default_factory=dict)  # with what to do instead


class _AdapterType(OperatorType):
    """Translates a call by the class's `nvtabular_signature`."""

    nvtabular_signature: Signature

    @property
    def _is_adapter(cls) -> bool:
        """Whether this is one of the classes below, and not a user's subclass of one."""
        return "nvtabular_signature" in vars(cls)

    def __call__(cls, *args: Any, **options: Any) -> Any:
        signature = cls.nvtabular_signature
        by_position = dict(zip(signature.positional.split(), args, strict=False))
        # Too many arguments, or one given twice, are passed on as they are, for the operator to refuse.
        if len(by_position) == len(args) and by_position.keys().isdisjoint(options):
            args = ()
            options = by_position | options
        for name, advice in signature.refused.items():
            if name in options:
                raise WorkflowError(f"{cls.__name__} has no option '{name}'. {advice}")
        for name in signature.ignored.split():
            options.pop(name, None)
        if cls._is_adapter:
            return cls.__bases__[0](*args, **options)
        return super().__call__(*args, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls._is_adapter:
            return isinstance(instance, cls.__bases__[0])
        return super().__instancecheck__(instance)


class Categorify(ops.Categorify, metaclass=_AdapterType):
    """`gpu_etl.ops.Categorify`, with NVTabular's arguments."""

    nvtabular_signature = Signature(
        positional=(
            "freq_threshold out_path cat_cache dtype on_host encode_type name_sep search_sorted num_buckets vocabs "
            "max_size single_table cardinality_memory_limit tree_width split_out split_every"
        ),
        ignored=f"{_TUNING} search_sorted cardinality_memory_limit",
        refused=dict.fromkeys(("start_index", "na_sentinel"), "Padding is always 0 and null 1, so leave it out."),
    )


class JoinGroupby(ops.JoinGroupby, metaclass=_AdapterType):
    """`gpu_etl.ops.JoinGroupby`, with NVTabular's arguments."""

    nvtabular_signature = Signature(
        positional="cont_cols stats split_out split_every cat_cache out_path on_host name_sep tree_width",
        ignored=_TUNING,
    )


class TargetEncoding(ops.TargetEncoding, metaclass=_AdapterType):
    """`gpu_etl.ops.TargetEncoding`, with NVTabular's arguments."""

    nvtabular_signature = Signature(
        positional=(
            "target target_mean kfold fold_seed p_smooth out_col out_dtype split_out split_every cat_cache out_path "
            "on_host name_sep drop_folds tree_width"
        ),
        ignored=_TUNING,
    )


class JoinExternal(ops.JoinExternal, metaclass=_AdapterType):
    """`gpu_etl.ops.JoinExternal`, with NVTabular's arguments."""

    nvtabular_signature = Signature(
        positional="df_ext on how on_ext columns_ext drop_duplicates_ext kind_ext cache",
        ignored="kind_ext cache",
    )


class ColumnSimilarity(ops.ColumnSimilarity, metaclass=_AdapterType):
    """`gpu_etl.ops.ColumnSimilarity`, with NVTabular's arguments."""

    nvtabular_signature = Signature(positional="left_features right_features metric on_device", ignored="on_device")
