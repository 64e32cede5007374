"""What a column's name says about it."""

import re
from functools import cached_property

_RECBOLE_TYPES = ("token", "token_seq", "float", "float_seq")
_USERS = ("user", "uid", "reviewer", "customer", "visitor", "member", "session")
_ITEMS = (
    *("item", "iid", "movie", "product", "asin", "sku", "ad", "adgroup", "video", "song", "track", "article"),
    *("news", "book", "business"),
)
_ID_WORDS = {
    *_USERS,
    *_ITEMS,
    *("id", "ids", "key", "code", "zip", "hash", "type", "category", "categorical", "cat", "cate", "sparse", "c"),
    *("pos", "occupation", "site", "src", "dst", "brand", "campaign", "level", "gender", "city", "country", "ip"),
    *("app", "device", "os", "channel", "shop", "store", "author", "tag"),
}
_NOT_IDS = {"paid", "valid", "invalid", "bid", "grid", "void", "android", "hybrid", "liquid", "prepaid", "unpaid"}
_NUMBER_WORDS = {
    *("num", "numerical", "numeric", "dense", "count", "cnt", "total", "sum", "avg", "mean", "rate", "ratio", "score"),
    *("price", "cost", "amount", "quantity", "qty", "age", "duration", "length", "len", "size", "weight", "distance"),
    *("views", "clicks", "likes", "days", "hours", "minutes", "seconds", "ms", "bid", "income", "time", "timeframe"),
}
_TIME_WORDS = {
    *("time", "timestamp", "ts", "date", "datetime", "dt", "ds", "day", "hour", "at", "created", "updated", "epoch"),
    *("eventdate", "dat"),
}
_LIST_WORDS = {"seq", "sequence", "history", "hist", "list", "tags", "genres", "categories", "ids", "items"}
_EVENTS = ("row", "request", "impression", "event", "log", "transaction", "review")
_ROW_NUMBERS = {"id", "index", "row", "column 1", "unnamed 0", "index level 0", *(f"{own} id" for own in _EVENTS)}

RATINGS = ("rating", "overall", "stars", "star rating")
# The usual names of a label, from the likeliest down. Each that is not the label is another outcome.
LABELS = (
    *("label", "target", "y", "click", "clicked", "clk", *RATINGS, "conversion", "converted", "attributed"),
    *("purchase", "purchased", "buy", "bought", "ordered", "like", "liked", "finish", "read", "installed"),
)
_OUTCOMES = {
    *LABELS,
    *("nonclk", "noclk", "order", "cart", "add to cart", "follow", "forward", "share", "shared", "comment", "hate"),
    *("favorite", "fav", "collect", "long view", "profile enter", "revenue", "dwell", "dwell time", "watch time"),
    *("watch ratio", "play time", "play time ms", "play duration", "stay time", "install", "download"),
}
# A review is written with its rating, and voted on later.
_REVIEW_PARTS = {"summary", "review", "review text", "review title", "text", "vote", "helpful", "helpful vote"}


class Name:
    """A column's name as lower-case words, and the type that follows it in RecBole's atomic files."""

    def __init__(self, name: str) -> None:
        stem, _, suffix = name.rpartition(":")
        self.recbole_type = suffix if suffix in _RECBOLE_TYPES else None
        self._stem = stem if self.recbole_type else name
        self._words = _words_of(self._stem)

    @cached_property
    def subject(self) -> str:
        """The name of its own field, without the words that only make it a flag: `click` for `event.is_click`."""
        words = " ".join(_words_of(self._stem.rpartition(".")[2]))
        return re.sub(r"^(is|has|was|did|label|target) (?=\D)| (flag|label)$", "", words)

    @property
    def says_id(self) -> bool:
        last = next((word for word in reversed(self._words) if not word.isdecimal()), "")
        return last in _ID_WORDS or (last.endswith("id") and last not in _NOT_IDS)

    @property
    def says_number(self) -> bool:
        return not _NUMBER_WORDS.isdisjoint(self._words) or bool(re.fullmatch(r"[id] \d+", " ".join(self._words)))

    @property
    def says_time(self) -> bool:
        return not _TIME_WORDS.isdisjoint(self._words)

    @property
    def says_list(self) -> bool:
        return not _LIST_WORDS.isdisjoint(self._words)

    @property
    def says_row_number(self) -> bool:
        return " ".join(self._words) in _ROW_NUMBERS

    @property
    def says_user(self) -> bool:
        return self._is_id_of(_USERS)

    @property
    def says_item(self) -> bool:
        return self._is_id_of(_ITEMS)

    def _is_id_of(self, things: tuple[str, ...]) -> bool:
        joined = "".join(self._words)
        return joined in things or joined.removesuffix("id").removeprefix("parent") in things

    def is_outcome_beside(self, label: "Name") -> bool:
        """Tell whether it names something else that is known only once the label is."""
        is_numbered_label = bool(re.fullmatch(r"(label|target|y) \d+", self.subject))
        is_of_review = label.subject in RATINGS and self.subject in _REVIEW_PARTS
        return self.subject in _OUTCOMES or is_numbered_label or is_of_review


def _words_of(name: str) -> list[str]:
    """Split a name such as userId or user_id into lower-case words."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
