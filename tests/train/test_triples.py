import pytest

from gnnlayers.train import read_triples


def test_names_survive_bom_crlf_and_blank_lines(tmp_path):
    path = tmp_path / "train.txt"
    path.write_bytes("\ufeff007\tlives in\tZürich\r\n\r\nNA\tr\tb".encode())
    assert read_triples(path) == [("007", "lives in", "Zürich"), ("NA", "r", "b")]


@pytest.mark.parametrize("line", ["a r b", "a\tr", "a\t\tb", "a\tr\tb\tc"])
def test_a_broken_line_is_located(tmp_path, line):
    path = tmp_path / "train.txt"
    path.write_text(f"a\tr\tb\n{line}\n")
    with pytest.raises(ValueError, match=r"train\.txt, line 2"):
        read_triples(path)
