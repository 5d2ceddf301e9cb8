import csv
import gzip
import io
import unicodedata

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers.train import TripleTable, read_triples

TRIPLES = [("007", "lives_in", "Zürich"), ("NA", "knows", "1e3"), ("null", "knows", "007")]
HEADER = ("Head", "RELATION", "tail")


def text(rows, delimiter="\t", **options):
    csv.writer(
        file := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options
    ).writerows(rows)
    return file.getvalue()


def read(tmp_path, content, **options):
    path = tmp_path / "train.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_triples(path, TripleTable(**options))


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
    "a source column": lambda d: text([(*HEADER, "source"), *[(*t, "w") for t in TRIPLES]], d),
    "joined files": lambda d: "\ufeff".join(text([HEADER, t], d) for t in TRIPLES),
    "a late comment": lambda d: text(TRIPLES[:2], d) + "# more of them\n" + text(TRIPLES[2:], d),
    "a late long row": lambda d: text(TRIPLES, d).strip() + d * 9,
    "decomposed": lambda d: unicodedata.normalize("NFD", text(TRIPLES, d)),
    "invisible": lambda d: text(TRIPLES, d).replace("007", "007\u200b").replace("NA", "\xa0NA"),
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
    for encode in (str.encode, *ENCODINGS.values()) if delimiter == "," else [str.encode]:
        assert read(tmp_path, encode(LAYOUTS[layout](delimiter))) == TRIPLES


def is_a_name(name):
    """Between spaces, a lone # begins a comment."""
    return name == name.strip() and name != "#"


@given(
    st.lists(
        st.tuples(*[st.text('ab ,;"\t\n#é', min_size=1, max_size=5).filter(is_a_name)] * 3),
        max_size=5,
    ),
    st.sampled_from("\t,; "),
)
def test_any_names_that_a_csv_writer_has_written(tmp_path, triples, delimiter):
    assert read(tmp_path, text([HEADER, *triples], delimiter), quotes=True) == triples


@pytest.mark.parametrize(
    ("content", "triple"),
    [
        ("New York,in,United States", ("New York", "in", "United States")),
        ("Paris, Texas\tin\tTexas, USA", ("Paris, Texas", "in", "Texas, USA")),
        ('"Weird_Al"_Yankovic\tis\t5\'9"', ('"Weird_Al"_Yankovic', "is", "5'9\"")),
        ('"Weird_Al"_Yankovic\tis\ttall', ('"Weird_Al"_Yankovic', "is", "tall")),
        ("s r t", ("s", "r", "t")),
        ("#1\tis\t5'9\"", ("#1", "is", "5'9\"")),
    ],
)
def test_names_may_hold_other_delimiters(tmp_path, content, triple):
    assert read(tmp_path, content) == [triple]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tr\tb\n\na r b", "line 3: the relation is missing.* other rows have tabs"),
        ("a\tr\tb\n\na\tr", "line 3: the tail is missing, got 'a', 'r'$"),
        ("a\tr\tb\n\na\t\tb", "line 3: the relation is missing"),
        ("a,r,b\n\na,r,b,,c", "line 3: this row has more than the 3 cells"),
        ('h,r,t\n"a\n\na",r,b\nc,r', "line 5: the tail is missing"),
        ("a,b\nc,d", "line 1: a column is missing: expected head, relation and tail"),
        ("a,r,b,1\nc,r,d,2", "line 1: no column .* the head; set --data.triples.head"),
        ('a,r,b\n"c,r,d\ne,r,f', "line 2: a quote is not closed"),
        ('a,r,"b\nc,r,d\n"e, f",r,g', "line 1: a quote is not closed"),
        ('a,r,b\na,says,"hi\nc,r,d\ne,is,6"', "line 2: a quote joins lines"),
        ("a,b;c,d;e", "line 1: commas and semicolons both fit.*--data.triples.delimiter"),
        ("My triples\na,r,b", "line 1: the relation is missing"),
        ("subject,verb,object\na,r,b", "line 1: if this is a header"),
        ("drug1,drug2,type\na,b,r\nb,c,r", "line 1: if this is a header"),
        ("#my graph v2\na r b", "line 1: if this is a comment"),
        ("2\n0 1 0\n1 2 0", "line 1: this is a count"),
        ("a,r,b\nhead,relation,tail\nc,r,d", "line 1: this could be a row or a title"),
        ("a r b\nc r d\n\nhead relation tail", "line 1: this could be a row or a title"),
        ("head_id,head_name,relation,tail\na,a,r,b", "line 1: several columns could be the head"),
        (
            "a,r,b\nZürich,r,b".encode("latin-1"),
            "line 2: this is not text in UTF-8.*--data.triples.encoding",
        ),
        (b"PK\3\4\24\0\0\0", "line 1: this is not text"),
        (gzip.compress(b"a,r,b\n" * 9, mtime=0)[:-12], "this gzip file is damaged"),
    ],
)
def test_what_is_broken_or_ambiguous_is_located(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"train\.txt[,:] {message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("drug1,drug2,type\nZoë,b,r", {"head": "Drug 1", "tail": "drug2"}),
        ("Zoë,b,r", {"header": ["head", "tail", "relation"]}),
        ("Zoë,1,2,r,b", {"header": ["head", "...", "relation", "tail"]}),
        ("Zoë,r,b".encode("cp1252"), {"encoding": "cp1252"}),
        ("Zoë:r:b", {"delimiter": ":"}),
        ('head,relation,tail,note\nZoë,r,b,"hi', {"quotes": False}),
    ],
)
def test_the_user_can_say_what_a_file_does_not(tmp_path, content, options):
    assert read(tmp_path, content, **options) == [("Zoë", "r", "b")]


def test_a_no_break_space_is_a_space(tmp_path):
    assert read(tmp_path, "New\xa0York,in,New York") == [("New York", "in", "New York")]


def test_parquet_and_workbooks(tmp_path):
    frame = pd.DataFrame(TRIPLES, columns=HEADER)
    frame.to_parquet("kg.parquet")
    with pd.ExcelWriter("kg.xlsx") as book:
        pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Facts", startrow=2, startcol=1, index=False)
    assert read_triples("kg.parquet") == TRIPLES
    assert read_triples("kg.xlsx", TripleTable(sheet="Facts")) == TRIPLES
    with pytest.raises(ValueError, match=r"set --data\.triples\.sheet to one of 'About', 'Facts'"):
        read_triples("kg.xlsx")


def test_rdf_gives_its_links_in_order_with_steady_names(tmp_path):
    (tmp_path / "kg.ttl").write_text('@prefix : <urn:> . :b :r :a; :age "7" . :a :s [] .')
    (tmp_path / "kg.nt").write_text("<urn:b> <urn:r> <urn:a> .\n<urn:a> <urn:s> _:x .\n")
    expected = [("urn:b", "urn:r", "urn:a"), ("urn:a", "urn:s", "_:b0")]
    assert read_triples("kg.ttl") == read_triples("kg.nt") == expected


@pytest.mark.parametrize("name", ["kg.parquet", "kg.xlsx", "kg.nt", "kg.ttl", "kg.rdf", "kg.mtx"])
def test_a_file_of_another_format_than_its_name_says(tmp_path, name):
    (tmp_path / name).write_text("a,r,b\n")
    with pytest.raises(ValueError, match=f"{name}: this (cannot be read as|is damaged)"):
        read_triples(name)
