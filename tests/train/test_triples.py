import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers.train import read_triples

TRIPLES = [("007", "lives_in", "Zürich"), ("NA", "knows", "1e3"), ("null", "knows", "007")]
HEADER = ("Head", "RELATION", "tail")


def text(rows, delimiter="\t", **options):
    csv.writer(
        file := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options
    ).writerows(rows)
    return file.getvalue()


def read(tmp_path, content):
    path = tmp_path / "train.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_triples(path)


LAYOUTS = {
    "plain": lambda d: text(TRIPLES, d),
    "quoted": lambda d: text([HEADER, *TRIPLES], d, quoting=csv.QUOTE_ALL),
    "padded": lambda d: text(TRIPLES, d).replace(d, f" {d} ").replace("\n", f"{d}\n"),
    "blank lines": lambda d: "\n" + text(TRIPLES, d).replace("\n", f"\n \n{d}{d}\n"),
    "no last newline": lambda d: text(TRIPLES, d).strip(),
    "comments": lambda d: "# my triples\n# of 2020\n" + text(TRIPLES, d),
    "title": lambda d: "My knowledge graph\n" + text([HEADER, *TRIPLES], d),
    "initials": lambda d: (
        "Triples as head relation tail\n" * (d != " ") + text(["SPO", *TRIPLES], d)
    ),
    "titles": lambda d: "Export, by me, today\nv2\n\n" + text([HEADER, *TRIPLES], d),
    "columns in another order": lambda d: text(
        [("object", "Subject_ID", "predicate"), *[(t, h, r) for h, r, t in TRIPLES]], d
    ),
    "more columns": lambda d: text([("n", *HEADER, "w"), *[(1, *t, 2) for t in TRIPLES]], d),
}
ENCODINGS = {
    "CRLF": lambda t: t.replace("\n", "\r\n").encode(),
    "CR": lambda t: t.replace("\n", "\r").encode(),
    "BOM": lambda t: t.encode("utf-8-sig"),
    "UTF-16": lambda t: t.encode("utf-16"),
    "UTF-16 without a BOM": lambda t: t.encode("utf-16-be"),
    "gzip": lambda t: gzip.compress(t.encode("utf-16")),
}


@pytest.mark.parametrize("delimiter", "\t,; ")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_encoding_gives_the_same_triples(tmp_path, delimiter, layout):
    for encode in (str.encode, *ENCODINGS.values()):
        assert read(tmp_path, encode(LAYOUTS[layout](delimiter))) == TRIPLES


@given(
    st.lists(
        st.tuples(
            *[st.text('ab ,;"\t\n#é', min_size=1, max_size=5).filter(lambda s: s == s.strip())] * 3
        ),
        max_size=5,
    ),
    st.sampled_from("\t,; "),
)
def test_any_names_that_a_csv_writer_has_written(tmp_path, triples, delimiter):
    assert read(tmp_path, text([HEADER, *triples], delimiter)) == triples


@pytest.mark.parametrize(
    ("content", "triple"),
    [
        ("New York,in,United States", ("New York", "in", "United States")),
        ("Paris, Texas\tin\tTexas, USA", ("Paris, Texas", "in", "Texas, USA")),
        ('"Weird_Al"_Yankovic\tis\t5\'9"', None),
        ('"Weird_Al"_Yankovic\tis\ttall', ('"Weird_Al"_Yankovic', "is", "tall")),
        ("s r t", ("s", "r", "t")),
        ("#1\tis\t5'9\"", ("#1", "is", "5'9\"")),
    ],
)
def test_names_may_hold_other_delimiters(tmp_path, content, triple):
    if triple is None:
        with pytest.raises(ValueError, match="line 1: a quote is not closed"):
            read(tmp_path, content)
    else:
        assert read(tmp_path, content) == [triple]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *[
            (f"a\tr\tb\n\n{line}\n", "line 3: expected head, relation and tail, separated by tabs")
            for line in ("a r b", "a\tr", "a\t\tb", "a\tr\tb\tc")
        ],
        ('a,r,b\n"c,r,d\ne,r,f', "line 2: a quote is not closed"),
        ("a,b;c,d;e", "line 1: both commas and semicolons fit"),
        ("My triples\na,r,b", "line 1: expected head"),
        ("subject,verb,object\na,r,b", "line 1: this could be a row or a header"),
        ("a,r,b\nhead,relation,tail\nc,r,d", "line 1: this could be a row or a title"),
        ("a r b\nc r d\n\nhead relation tail", "line 1: this could be a row or a title"),
        ("head,source,relation,tail\na,a,r,b", "line 1: several columns could be the head"),
        ("h,r,t\na,r,b\nh,r,t\nc,r,d", "line 3: the header is repeated"),
        ("a,r,b\nZürich,r,b".encode("latin-1"), "line 2: this is not text in UTF-8"),
        (b"PK\3\4\24\0\0\0", "line 1: this is not text"),
        (gzip.compress(b"a,r,b\n" * 9, mtime=0)[:-12], r"line \d: Compressed file ended"),
    ],
)
def test_what_is_broken_or_ambiguous_is_located(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"train\.txt, {message}"):
        read(tmp_path, content)
