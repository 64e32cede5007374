"""A join, genre lists, target encoding and sessions against DuckDB: on generated rows, and on the real ones if here."""

import os
import random
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref
from tests.jobs import TIGHT

REAL = Path(os.environ.get("GPU_ETL_SAMPLES", "absent"), "movielens").resolve()
QUERY = """
with ratings as (select *, row_number() over () - 1 as place from read_csv($ratings)),
movies as (select movieId, string_split(genres, '|') as genres from read_csv($movies)),
joined as (select ratings.*, genres, fold from ratings left join movies using (movieId) join folds using (place)),
genre_ids as (
    select genre, 2 + row_number() over (order by count(*) desc, genre) as id
    from (select unnest(genres) as genre from joined) group by genre
),
movie_ids as (select movieId, 2 + row_number() over (order by count(*) desc, movieId) as id from ratings group by 1),
encoded as (
    select userId, timestamp, place, id as movie,
        list_transform(genres, lambda g: known[g]) as genres,
        (sum(rating) over per_movie - sum(rating) over per_fold + 20 * avg(rating) over ())
            / (count(*) over per_movie - count(*) over per_fold + 20) as te,
        timestamp - lag(timestamp) over (partition by userId order by timestamp, place) as pause
    from joined join movie_ids using (movieId), (select map(list(genre), list(id)) as known from genre_ids)
    window per_movie as (partition by movieId), per_fold as (partition by movieId, fold)
),
numbered as (
    select *, sum((pause is null or pause > 1800)::int) over (order by userId, timestamp, place) - 1 as session
    from encoded
)
select session::bigint as session, list(movie order by timestamp, place)[-20:] as movieId_list,
    list(te::float order by timestamp, place)[-20:] as te_list,
    list(pause order by timestamp, place)[-20:] as pause_list,
    last(genres order by timestamp, place) as genres_last, min(userId) as userId_first
from numbered group by session order by session
"""


def check(folder, part_size, **shape):
    ratings, movies = str(folder / "ratings.csv"), str(folder / "movies.csv")
    genres = ["movieId"] >> ops.JoinExternal(movies, on="movieId", columns_ext=["genres"])
    events = (
        (["userId"] >> ops.Sessionize("userId", "timestamp", "30m"))
        + ((genres["genres"] >> ops.Split("|")) + "movieId" >> ops.Categorify())
        + (["movieId"] >> ops.TargetEncoding("rating", out_col="te"))
        + (
            ["timestamp"]
            >> ops.DifferenceLag("userId", sort_cols="timestamp", out_dtype="float64")
            >> ops.Rename(name="pause")
        )
    )
    aggs = {"movieId": "list", "te": "list", "pause": "list", "genres": "last", "userId": "first"}
    sessions = events >> ops.Groupby("session", "timestamp", aggs)
    lists = sessions[["movieId_list", "te_list", "pause_list"]]
    workflow = ge.Workflow((lists >> ops.ListSlice(-20)) + (sessions - lists))
    with ge.cluster(**shape):
        workflow.fit_transform(ge.Dataset(ratings, part_size=part_size)).to_parquet("out", output_files=3)

    db, count = duckdb.connect(), len(Path(ratings).read_text().splitlines()) - 1
    numbers = [ref.absorb(ref.absorb(ref.absorb(0, 42), 0), place) % 3 for place in range(count)]
    db.register("folds", pa.table({"place": range(count), "fold": numbers}))
    expected = db.sql(QUERY, params={"ratings": ratings, "movies": movies}).to_arrow_table().to_pylist()
    assert len(expected) > 200
    assert ge.Dataset("out").to_arrow().to_pylist() == expected


@pytest.mark.parametrize("where", ["threads", pytest.param("tight", marks=pytest.mark.slow), "cluster"])
def test_generated_ratings(here, scheduler, where):
    rng = random.Random(0)
    movies = [f"{n},{'|'.join(rng.sample('ABCDEFG', rng.randint(1, 3)))}\n" for n in range(190)]
    ratings = [
        f"{rng.randrange(40)},{rng.randrange(200)},{rng.randint(1, 10) / 2},{rng.randrange(100) * 300}\n"
        for _ in range(1000)
    ]
    (here / "movies.csv").write_text("".join(["movieId,genres\n", *movies]))
    (here / "ratings.csv").write_text("".join(["userId,movieId,rating,timestamp\n", *ratings]))
    check(here, 4000, **{"threads": {}, "tight": TIGHT, "cluster": {"scheduler": scheduler}}[where])


@pytest.mark.slow
@pytest.mark.skipif(not REAL.exists(), reason="GPU_ETL_SAMPLES names no copy of MovieLens")
def test_the_real_ratings(here):
    check(REAL, "300kB", memory_limit="20MB")
