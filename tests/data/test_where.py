import datetime
import decimal
import random
import re
import sqlite3

import pyarrow as pa
import pytest

from headrace.pipeline.config.load import load_recipe
from headrace.pipeline.config.where import parse_where
from headrace.pipeline.data.curation.where import WrongType, compile_where
from headrace.pipeline.errors import UserError
from tests.data.curated import SAVERS, save_records
from tests.data.savers import parquet
from tests.data.streams import read_back, recipe_for, refusal, write
from tests.fuzzing import fuzz

RECORD = {
    "score": 3,
    "ratio": 0.5,
    "spelt": " 10 ",
    "nine": "9",
    "nan": float("nan"),
    "nothing": None,
    "ok": True,
    "text": "Naïve 水\nline",
    "stored": "Naïve 水\nline".encode(),
    "broken": "a\ud800b",
    "tags": ["a", "b"],
    "meta": {"lang": "en", "deep": {"n": 1}},
    "json": '{"lang": "de"}',
    "Odd Name-1": 1,
    "len": 2,
    "day": datetime.date(2021, 3, 4),
    "at": "2021-03-04 10:00:00",
    "day_first": "04/03/2021",
    "price": decimal.Decimal("0.7"),
}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score >= 3 and meta.lang == 'en'", True),
        ("score > 3 OR NOT ok", False),
        ("0 < ratio <= .5 < score", True),
        ("score == 3 or score == 4 and score == 5", True),
        ("not score == 3 or ok", True),
        ("spelt > 9 and spelt > nine and score == '3' and spelt in [10, -1e3]", True),
        ("meta.lang in ['en', 'de'] and meta.lang not in ('fr')", True),
        ("'a' in tags and 'c' not in tags and 'ïv' in text and 'lang' in meta", True),
        ("len(text) == 12 and len(stored) == 12 and len(tags) == 2 and len == 2", True),
        (r"text == 'Naïve 水\nline' and stored == text and stored > 'Naïvd'", True),
        (r"text matches '(?i)^naÏ\w+\s\p{Han}' and stored not matches '^line'", True),
        ("broken matches 'a.b'", True),
        ("meta['deep'].n == 1 and tags[1] == 'b' and tags.0 == 'a' and json.lang == 'de'", True),
        ("`Odd Name-1` == 1 and META.Lang == 'en'", True),
        ("day >= '2021-03-04' and day < '2021-04' and price == 0.7", True),
        ("spelt > '9' and '2021-03-04 09:00' < at < '2021-03-04T11:00' and '2022' > day", True),
        ("nothing is null and nan == null and absent == None and meta.absent is null", True),
        ("score is not null and nothing in [1, null] and tags[5] is null", True),
        ("nothing != 1", None),
        ("not nan < 1", None),
        ("absent not in [1] or len(absent) == 0 or absent matches '' or absent", None),
        ("nothing > 1 or ok", True),
        ("nothing > 1 and not ok", False),
    ],
)
def test_what_a_condition_gives(where, expected):
    assert compile_where(where)(RECORD) is expected


@pytest.mark.parametrize(
    "where",
    ["text > 3", "score == 'high'", "len(score) > 1", "score matches '3'", "tags == 'a'", "text",
     "score", "3 in text", "meta in ['a']", "text in [1]", "score in ['a']",
     "day_first > '2020'", "'2020-06' < score"],
)  # fmt: skip
def test_a_value_of_another_type_is_not_quietly_false(where):
    with pytest.raises(WrongType):
        compile_where(where)(RECORD)


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("score = 3", "Write =="),
        ("a > 1 && b > 1", "Write and"),
        ("lang == 'en", "never closed"),
        ("lang == ‘en’", "straight quotes"),
        ("url like '%.edu'", "Write matches"),
        ("warc-date > '2020'", "backticks"),
        ("(a > 1", r"ends where it needs \)"),
        ("a < null", "is null"),
        ("'score' > 3", "goes without quotes"),
        ("a in [1, 'b']", "only numbers"),
        ("__import__('os').system('true')", "only function is len"),
        ("text.startswith('a')", "only function is len"),
        ("[a for a in b]", "not expected"),
        ("a matches '(?<=x)y'", "look-around"),
        ("a matches '((a{999}){999}){999}'", "size limit"),
        ("(" * 5000 + "a" + ")" * 5000, "nested more than"),
        ("not " * 5000 + "a", "nested more than"),
        ("a or " * 30_000 + "a", "longer than"),
        (" or ".join(["a matches 'b'"] * 65), "over 64 patterns"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_refused_with_the_recipe(where, advice):
    with pytest.raises(UserError, match=rf"(?s)data\.sources\.0\.where.*{advice}"):
        recipe_for({"path": "a", "where": where})


@pytest.mark.timeout(60)
def test_a_pattern_cannot_run_away():
    assert compile_where("text matches '^(a+)+$'")({"text": "a" * 100_000 + "b"}) is False


def random_condition(draw, depth):
    """The same condition in our language and in SQL."""
    if depth and draw.random() < 0.7:
        word = draw.choice(["and", "or", "not"])
        (a, a_sql), (b, b_sql) = (random_condition(draw, depth - 1) for _ in range(2))
        if word == "not":
            return f"not {a}", f"not {a_sql}"
        form = draw.choice(["({} {} {})", "{} {} {}"])
        return form.format(a, word, b), form.format(a_sql, word, b_sql)
    sign, no = draw.choice(["==", "!=", "<", "<=", ">", ">="]), draw.choice(["", "not"])
    number, text = draw.choice([-1, 0, 2, 2.5]), repr(draw.choice(["", "a", "ab", "é"]))
    return draw.choice(
        [
            (f"x {sign} {number}",) * 2,
            (f"{number} {sign} x",) * 2,
            (f"x {sign} meta.y", f"x {sign} y"),
            (f"s {sign} {text}",) * 2,
            (f"len(s) {sign} x", f"length(s) {sign} x"),
            (f"len(s) {sign} {number}", f"length(s) {sign} {number}"),
            (f"x {no} in [{number}, 1]", f"x {no} in ({number}, 1)"),
            (f"s {no} in ({text}, 'b')",) * 2,
            (f"{text} in s", f"instr(s, {text}) > 0"),
            (f"s {no} matches '^a.'", f"s {no} like 'a_%'"),
            (f"meta.y is {no} null", f"y is {no} null"),
        ]
    )


def test_random_conditions_agree_with_sqlite():
    draw, numbers = random.Random(0), [None, -1, 0, 1, 2, 2.5]
    rows = [(x, y, s) for x in numbers for y in numbers for s in [None, "", "a", "ab", "éa", "b"]]
    database = sqlite3.connect(":memory:")
    database.execute("create table t (x, y, s)")
    database.executemany("insert into t values (?, ?, ?)", rows)
    as_json = [{"x": x, "meta": y if y is None else {"y": y}, "s": s} for x, y, s in rows]
    as_table = [{"x": x, "meta.y": y, "s": s if s is None else s.encode()} for x, y, s in rows]
    for _ in range(400):
        where, sql = random_condition(draw, 4)
        expected = [value for (value,) in database.execute(f"select {sql} from t")]
        for stored in (as_json, as_table):
            assert list(map(compile_where(where), stored)) == expected, where
    database.close()


def test_fuzzed_conditions():
    pieces = [*"()[],.'\"`\\-=<!\0\ud800", "len", "in", "not", "null", "1e999", "9" * 5000, *RECORD]

    def case(draw):
        parts = re.split(r"(\W)", random_condition(draw, 2)[0])
        for _ in range(draw.randint(1, 3)):
            parts[draw.randrange(len(parts))] = draw.choice([*pieces, "", ""])
        where = re.sub(r"\b[xs]\b", lambda _: draw.choice(list(RECORD)), "".join(parts))
        try:
            parse_where(where)
        except ValueError as error:  # what a recipe's validator reports
            raise UserError(f"where: {error}") from None
        try:
            assert compile_where(where)(RECORD) in (True, False, None)
        except WrongType as error:
            raise UserError(f"A record: {error}") from None

    outcomes = fuzz("where", 5000, case)
    assert min(outcomes["result"], outcomes["refusal"]) > outcomes.total() / 50


@pytest.mark.parametrize("extension", SAVERS)
@pytest.mark.parametrize(
    ("keys", "wrong", "real"),
    [
        ({"where": "scroe > 1 or score > 1"}, "scroe", "'score'"),
        ({"where": "meta.lnag != 'de'"}, "meta.lnag", "'meta.lang'"),
        ({"text": "{titel} {text}"}, "titel", "'score'"),
        ({"text": "{titel}"}, "titel", "'score'"),
    ],
)
def test_a_misspelt_field_lists_the_real_ones(tmp_path, extension, keys, wrong, real):
    rows = [{"text": "a", "score": 2, "meta": meta} for meta in (None, {"lang": "en"}) * 2]
    message = refusal({"path": save_records(tmp_path, extension, rows), **keys})
    assert f"no column {wrong}" in message
    assert real in message


def test_a_field_that_few_records_have_is_not_misspelt(tmp_path):
    rows = [{"text": f"{n}", "flagged": True if n == 300 else None} for n in range(400)]
    source = {"path": save_records(tmp_path, "jsonl", rows), "where": "flagged is null"}
    assert len(read_back(source, block_bytes=1000)[0]) == 399


def test_a_wrong_type_names_the_record_and_counts_as_malformed(tmp_path):
    path = write(tmp_path / "a.csv", "text,score\na,4\nb,\nc,high\nd,NaN\ne,1\n")
    source = {"path": path, "where": "score >= 3"}
    assert 'a.csv, line 4: its score is "high", and where compares it with 3' in refusal(source)
    documents, stats = read_back(source | {"max_malformed": 0.5})
    assert (documents, stats["malformed"], stats["dropped_by_where"]) == (["a"], 1, 3)
    assert read_back({"path": path, "where": "score is null"})[0] == ["b"]


def test_the_types_of_parquet(tmp_path):
    columns = {
        "text": ["a", "b"],
        "p": pa.array([0.7, 0.6], pa.float32()),
        "lang": pa.array(["en", "de"]).dictionary_encode(),
        "ids": [[1, 2], []],
        "at": [datetime.datetime(2021, 5, 1), datetime.datetime(2019, 1, 1)],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    path = write(tmp_path / "a.parquet", parquet(None, **columns))
    for where in (
        "p >= 0.7",
        "lang in ['en']",
        "2 in ids",
        "len(ids) > 0",
        "at > '2020'",
        "map.k == 1",
    ):
        assert read_back({"path": path, "where": where})[0] == ["a"], where


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "where=meta.lang == 'en' and url matches '#: \\d'",
            "meta.lang == 'en' and url matches '#: \\d'",
        ),
        ("where='a' in tags or b == 'c'", "'a' in tags or b == 'c'"),
        ('where="score > 1"', "score > 1"),
        ("where=null", None),
        (r"text={title}\n\n{body} \\n", "{title}\n\n{body} \\n"),
        (r'text="{title}\n"', "{title}\n"),
    ],
)
def test_an_override_is_taken_as_typed(override, expected):
    recipe = load_recipe({"data": {"sources": [{"path": "a"}]}}, [f"data.sources.0.{override}"])
    assert getattr(recipe.data.sources[0], override.partition("=")[0]) == expected
