"""Each operator, on made-up rows, with its definition in plain Python."""

import math
import statistics
from collections import Counter, defaultdict
from datetime import UTC, datetime
from fractions import Fraction

import pyarrow as pa

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.tools.selftest.operators import Plus, doubled, is_large
from tests import reference as ref

INTS = [3, None, 0, 7, 3, 12, None, 3, 7, 1]
FLOATS = [0.5, None, math.nan, 2.25, 0.5, 9.0, 0.0, None, 1e-3, 4.0]
WORDS = ["b", None, "é", "a", "b", "", "é", None, "zebra crossing", "b"]
TABLE = pa.table(
    {
        "n": INTS,
        "x": FLOATS,
        "w": WORDS,
        "k": [2, 1, 2, None, 1, 2, 1, 2, 5, None],
        "t": [50, 10, 20, 5, 90, 20, None, 200, 86400 * 366, 7],
        "y": [1, 0, 0, 1, None, 1, 1, 0, 1, 0],
        "l": [[1, 2, 3, 4], [], None, [5], [None, 6], [7, 8, 9], [1], [2, 2], [], [3, 4, 5, 6, 7]],
    }
)
FEATURES = [[1.0, 0.0, 2.0], [0.0, 3.0, 1.0]]


class Case:
    """`definition(fitted rows, rows)` gives the output's rows. `before` is an operator that goes first."""

    def __init__(self, kind, options, columns, definition, *, table=TABLE, before=None, by_row=True, by_element=False):
        self.kind, self.options, self.columns, self.table, self.before = kind, options, columns, table, before
        self.definition, self.by_row, self.by_element = definition, by_row, by_element
        self.rows = [dict(zip(row, ref.nan_to_null(row.values()), strict=True)) for row in table.to_pylist()]
        self.expected = definition(self.rows, self.rows)

    def workflow(self):
        return ge.Workflow((self.columns >> self.before if self.before else self.columns) >> self.kind(**self.options))


def column(rows, name):
    return [row[name] for row in rows]


def present(values):
    return [value for value in values if value is not None]


def elementwise(kind, options, columns, definition, name="x", **rest):
    def of_rows(fitted, rows):
        return [{name: value} for value in definition(column(fitted, "x"), column(rows, "x"))]

    return [Case(kind, options, ["x"], of_rows, table=pa.table({"x": v}), by_element=True, **rest) for v in columns]


def each(function):
    return lambda _, values: [None if v is None else function(v) for v in values]


def each_row(function):
    return lambda _, rows: [function(**row) for row in rows]


def keeping(test, *names):
    return lambda _, rows: [{name: row[name] for name in names} for row in rows if test(**row)]


def spread_in_two(fitted, values):
    half = (len(set(fitted) - {None}) + 1) // 2
    return [None if id < 3 else (id - 3) % 2 * half + (id - 3) // 2 for id in ref.categorify(fitted, values)]


def fill_median(fitted, values):
    known = present(fitted) or [0]
    return ref.fill(values, (statistics.median if isinstance(known[0], float) else statistics.median_low)(known))


def min_max(fitted, values):
    low, high = min(present(fitted), default=0), max(present(fitted), default=1)
    return each(lambda v: (v - low) / (high - low))(fitted, values)


def thirds(fitted, values):
    rising = sorted(present(fitted))
    edges = {rising[len(rising) * k // 3] for k in (1, 2) if rising}
    return each(lambda v: sum(edge <= v for edge in edges))(fitted, values)


def row_hash(first, *others):
    """cuDF's."""
    state, *hashes = (2**32 - 1 if value is None else ref.murmur(value) for value in (first, *others))
    for word in hashes:
        state ^= (word + 0x9E3779B9 + (state << 6) + (state >> 2)) % 2**32
    return state


def combo(fitted, rows):
    def key(row):
        return row["w"], row["k"]

    counts = Counter(key(row) for row in fitted if key(row) != (None, None))
    ranked = sorted(counts, key=lambda pair: (-counts[pair], *((v is not None, v) for v in pair)))
    return [{"w_k": 1 if key(r) == (None, None) else 3 + ranked.index(key(r)) if key(r) in counts else 2} for r in rows]


def joined(table, is_inner):
    def definition(_, rows):
        found = [(row, [v for k, v in zip(*table.values(), strict=True) if k == row["k"]]) for row in rows]
        return [{"k": row["k"], "v": v} for row, some in found for v in some or [None] * (not is_inner)]

    return definition


def figures(values):
    known = present(values)
    found = dict.fromkeys(["sum", "mean", "median", "std", "var", "min", "max"])
    if known:
        found |= {"sum": sum(map(Fraction, known)), "min": min(known), "max": max(known)}
        found |= {"mean": ref.float32(statistics.mean(known)), "median": ref.float32(statistics.median(known))}
    if known[1:]:
        found |= {"std": ref.float32(statistics.stdev(known)), "var": ref.float32(statistics.variance(known))}
    return found


STATS = ["count", "sum", "mean", "std", "var", "min", "max"]


def join_groupby(fitted, rows):
    result = []
    for row in rows:
        own = [other for other in fitted if other["k"] == row["k"]]
        result.append({"k_count": len(own) or None})
        for name, kind in ("n", int), ("x", float):
            found = figures(column(own, name))
            found["sum"] = None if found["sum"] is None else kind(found["sum"])
            result[-1] |= {f"k_{name}_{stat}": found[stat] for stat in STATS[1:]}
    return result


def target_encoding(keys, folds):
    def fold(position):
        return ref.absorb(ref.absorb(ref.absorb(0, 42), 0), position) % folds

    def definition(fitted, rows):
        mean, result = statistics.mean(present(column(fitted, "y")) or [0]), []
        is_folded, by_key = rows == fitted and folds > 1, defaultdict(list)
        for position, row in enumerate(fitted):
            by_key[tuple(row[key] for key in keys)].append((fold(position), row["y"]))
        for position, row in enumerate(rows):
            left_out = fold(position) if is_folded else None
            own = present(y for its_fold, y in by_key[tuple(row[key] for key in keys)] if its_fold != left_out)
            result.append({f"TE_{'_'.join(keys)}_y": ref.float32((sum(own) + 2 * mean) / (len(own) + 2))})
        return result

    return definition


def groups_of(rows, sort=None):
    """Each row with its number."""
    for key in sorted(set(present(column(rows, "k")))):
        own = [(number, row) for number, row in enumerate(rows) if row["k"] == key]
        yield key, sorted(own, key=lambda pair: (pair[1][sort] is None, pair[1][sort] or 0)) if sort else own


AGGS = {"n": ["list", "first", "last", "count", "nunique", "sum", "median"], "x": ["mean", "std", "var"], "w": ["max"]}


def groupby(_, rows):
    result = []
    for key, own in groups_of(rows, "t"):
        n, x, w = (column([row for _, row in own], name) for name in "nxw")
        found = {"list": n, "first": n[0], "last": n[-1], "count": len(present(n)), "nunique": len(set(present(n)))}
        result.append({"k": key, **{f"n_{how}": (figures(n) | found)[how] for how in AGGS["n"]}})
        result[-1] |= {f"x_{how}": figures(x)[how] for how in AGGS["x"]} | {"w_max": max(present(w), default=None)}
    return result


def difference_lag(_, rows):
    result = [{"t_difference_lag_1": None, "t_difference_lag_-2": None} for _ in rows]
    for _, own in groups_of(rows):
        for place, (number, row) in enumerate(own):
            for shift in 1, -2:
                if 0 <= place - shift < len(own) and None not in (row["t"], own[place - shift][1]["t"]):
                    result[number][f"t_difference_lag_{shift}"] = row["t"] - own[place - shift][1]["t"]
    return result


def sessionize(_, rows):
    result, session = [{"n": row["n"], "session": None} for row in rows], -1
    for _, own in groups_of(rows, "t"):
        last = -math.inf
        for number, row in own:
            if row["t"] is not None:
                session, last = session + (row["t"] - last > 30), row["t"]
                result[number]["session"] = session
    return result


def past_of(row, rows, reach=math.inf):
    """List the rows of a row's key from before its time, in order of time."""
    if None in (row["k"], row["t"]):
        return []
    timed = (other for other in rows if other["k"] == row["k"] and other["t"] is not None)
    return sorted((other for other in timed if row["t"] - reach <= other["t"] < row["t"]), key=lambda own: own["t"])


def rolling(_, rows):
    result = []
    for row in rows:
        result.append({})
        for name, kind in ("n", int), ("x", ref.float32):
            for how in "count", "sum", "mean", "min", "max":
                for window, reach in ("30s", 30), ("all", math.inf):
                    values = present(column(past_of(row, rows, reach), name))
                    found = figures(values) | {"count": len(values), "sum": kind(sum(values))}
                    result[-1][f"k_{name}_{how}_{window}"] = found[how]
    return result


def history(_, rows):
    liked = [row for row in rows if row["y"] != 0 and row["y"] is not None]
    return [{f"{name}_history": column(past_of(row, liked), name)[-2:] for name in "wn"} for row in rows]


def time_since(_, rows):
    pasts = [past_of(row, rows) for row in rows]
    return [{"k_t_since": row["t"] - past[-1]["t"] if past else None} for row, past in zip(rows, pasts, strict=True)]


def date_parts(t, **_):
    time = None if t is None else datetime.fromtimestamp(t, UTC)
    return {"t_year": time and time.year, "t_weekday": time and time.weekday(), "t_minute": time and time.minute}


def last_three(**row):
    own = (row["l"] or [])[-3:]
    return {"l": [-1] * (3 - len(own)) + own}


def add(*values):
    return None if None in values else sum(values)


SAME = each(lambda v: v)
ON_IDS = {"before": ops.Categorify}
UNIQUE, REPEATED = {"k": [1, None, 2], "v": ["a", "none", "b"]}, {"k": [2, 1, 2], "v": [0.5, 1.5, 2.5]}
BY_TIME = {"key": "k", "time": "t"}
ROLLING = ["count", "sum", "mean", "min", "max"]
TAGGING = ops.TagAsUserID, ops.TagAsItemID, ops.TagAsUserFeatures, ops.TagAsItemFeatures
CASES = [
    *elementwise(ops.Categorify, {}, [INTS, FLOATS, WORDS], ref.categorify),
    *elementwise(
        ops.Categorify,
        {"max_size": 7, "num_buckets": 3, "dtype": "int32"},
        [INTS, WORDS],
        lambda fitted, values: ref.categorify(fitted, values, max_size=7, num_buckets=3),
    ),
    *elementwise(ops.Categorify, {"vocabs": {"x": ["é", "q", "b"]}}, [WORDS], lambda _, v: ref.categorify("éééqqb", v)),
    Case(ops.Categorify, {"encode_type": "combo"}, [["w", "k"]], combo),
    *elementwise(ops.FillMissing, {"fill_val": -1}, [INTS, FLOATS], lambda _, values: ref.fill(values, -1)),
    *elementwise(ops.FillMissing, {"fill_val": "?"}, [WORDS], lambda _, values: ref.fill(values, "?")),
    *elementwise(ops.FillMedian, {}, [INTS, FLOATS, [1.5, None, 2.0] * 2 + [9.0, 0.5] * 2], fill_median),
    *elementwise(ops.Clip, {"min_value": 1, "max_value": 7.5}, [INTS, FLOATS], each(lambda v: min(max(v, 1), 7.5))),
    *elementwise(ops.LogOp, {"offset": 2}, [INTS, FLOATS], each(lambda v: ref.float32(math.log(v + 2)))),
    *elementwise(ops.Normalize, {}, [INTS, FLOATS], ref.normalize),
    *elementwise(ops.NormalizeMinMax, {}, [INTS, FLOATS], min_max),
    *elementwise(ops.Bucketize, {"boundaries": [0.5, 3]}, [INTS, FLOATS], each(lambda v: (v >= 0.5) + (v >= 3))),
    *elementwise(ops.Bucketize, {"quantiles": 3}, [INTS, FLOATS], thirds),
    *elementwise(ops.HashBucket, {"num_buckets": 97}, [INTS, WORDS], lambda _, vs: [row_hash(v) % 97 for v in vs]),
    *elementwise(ops.Cast, {"dtype": "string"}, [INTS], each(str)),
    *elementwise(ops.Cast, {"dtype": "float32"}, [FLOATS], each(ref.float32)),
    *elementwise(ops.ReduceDtypeSize, {}, [INTS, FLOATS], each(ref.float32)),
    *elementwise(ops.AddMetadata, {"tags": ["item"], "properties": {"unit": "s"}}, [INTS, WORDS], SAME),
    *elementwise(ops.AddTags, {"tags": ["item"]}, [INTS], SAME),
    *elementwise(ops.AddProperties, {"properties": {"$code": "s"}}, [INTS], SAME),
    *(case for kind in TAGGING for case in elementwise(kind, {}, [INTS], SAME)),
    *elementwise(ops.Rename, {"postfix": "_new"}, [FLOATS, WORDS], SAME, "x_new"),
    *elementwise(ops.OffsetIds, {}, [WORDS], ref.categorify, **ON_IDS),
    *elementwise(ops.SpreadIds, {"partitions": 2}, [INTS], spread_in_two, **ON_IDS),
    *elementwise(ops.DropLowCardinality, {"min_cardinality": 2}, [WORDS], ref.categorify, **ON_IDS),
    Case(ops.HashedCross, {"num_buckets": 97}, ["w", "n"], each_row(lambda w, n, **_: {"w_X_n": row_hash(w, n) % 97})),
    Case(ops.Dropna, {}, ["w", "x", "l"], keeping(lambda **row: None not in map(row.get, "wxl"), "w", "x", "l")),
    Case(
        ops.Filter, {"f": "n != 3 or w == 'b'"}, ["x"], keeping(lambda n, w, **_: n not in (3, None) or w == "b", "x")
    ),
    Case(ops.Filter, {"f": is_large}, ["n", "w"], keeping(lambda n, **_: (n or 0) > 2, "n", "w")),
    Case(ops.LambdaOp, {"f": doubled}, ["n", "x"], each_row(lambda n, x, **_: {"n": add(n, n), "x": add(x, x)})),
    Case(ops.Expression, {"expression": "t + n", "name": "s"}, ["t"], each_row(lambda t, n, **_: {"s": add(t, n)})),
    Case(Plus, {"amount": 5}, ["n", "k"], each_row(lambda n, k, **_: {"total": add(n, k, 5)})),
    Case(ops.JoinExternal, {"df_ext": UNIQUE, "on": "k"}, ["k"], joined(UNIQUE, False)),
    Case(ops.JoinExternal, {"df_ext": UNIQUE, "on": "k", "how": "inner"}, ["k"], joined(UNIQUE, True)),
    Case(ops.JoinExternal, {"df_ext": REPEATED, "on": "k"}, ["k"], joined(REPEATED, False), by_row=False),
    Case(ops.JoinGroupby, {"cont_cols": ["n", "x"], "stats": STATS}, ["k"], join_groupby),
    Case(ops.TargetEncoding, {"target": "y", "p_smooth": 2}, ["k"], target_encoding(["k"], 3)),
    Case(ops.TargetEncoding, {"target": "y", "p_smooth": 2, "kfold": 1}, [["w", "k"]], target_encoding(["w", "k"], 1)),
    Case(ops.Groupby, {"groupby_cols": "k", "sort_cols": "t", "aggs": AGGS}, ["k", "n", "x", "w"], groupby),
    Case(ops.DifferenceLag, {"partition_cols": "k", "shift": [1, -2]}, ["t"], difference_lag),
    Case(ops.Sessionize, {"key": "k", "time": "t", "gap": "30s"}, ["n"], sessionize),
    Case(ops.Rolling, BY_TIME | {"windows": ["30s", "all"], "aggs": ROLLING}, ["n", "x"], rolling),
    Case(ops.History, BY_TIME | {"length": 2, "where": "y != 0"}, ["w", "n"], history),
    Case(ops.TimeSince, {"key": "k"}, ["t"], time_since),
    Case(ops.ListSlice, {"start": 1, "end": -1}, ["l"], each_row(lambda **row: {"l": row["l"] and row["l"][1:-1]})),
    Case(ops.ListSlice, {"start": -3, "pad": True, "pad_value": -1, "pad_side": "left"}, ["l"], each_row(last_three)),
    Case(ops.ValueCount, {}, ["l"], each_row(lambda **row: {"l": row["l"]})),
    Case(
        ops.Split, {"sep": "r"}, ["w"], each_row(lambda w, **_: {"w": w.split("r") if w else None if w is None else []})
    ),
    Case(ops.DateParts, {"parts": ["year", "weekday", "minute"]}, ["t"], each_row(date_parts)),
    Case(
        ops.ColumnSimilarity,
        {"left_features": FEATURES, "metric": "inner"},
        [["a", "b"]],
        each_row(lambda a, b: {"a_b_sim": None if None in (a, b) else [[5, 2], [2, 10]][a][b]}),
        table=pa.table({"a": [0, 0, 1, None, 1], "b": [0, 1, 1, 0, None]}),
    ),
]
