import numpy as np
import pytest

from hecompile import InputError
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.interface.vocabulary import Vocabulary
from hecompile.runtime.io.readers import headings, read_rows

ROWS = [[1.5, -2, 1300.25], [0, 4, 0.125]]


@pytest.fixture
def read(tmp_path):
    def read(text, inputs=3, encoding="utf-8", **options):
        (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
        if isinstance(inputs, int):
            inputs = [ModelInput("x", (inputs,), "float32")]
        rows = read_rows(tmp_path / "rows.csv", inputs, **options)
        return {name: array.tolist() for name, array in rows.items()}

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,1300.25\n0,4,0.125",
        "\ufeff1.5,-2,1300.25\r\n0,4,0.125\r\n",
        "a,b,c\r1.5,-2,1300.25\r0,4,1.25e-1\r",
        "Sales, 2024,,\n\n,,\na,b,c\n1.5,-2,1300.25\n  \n0,4,0.125\n,,\n",
        "Rows:,2\na,b,c\n1.5, -2, 1300.25\n0, 4, 0.125\n",
        "A title\n1.5,-2,1300.25,\n0,4,0.125,\n",
        "sep=;\na;b;c\n1,5;-2;1.300,25\n0;4;0,125\n",
        "a;b;c\n1.5;-2;1300.25\n0;4;0.125\n",
        "a\tb\tc\n1,5\t\N{MINUS SIGN}2\t1\xa0300,25\nFALSE\t4\t0,125\n",
        '"a, in m","b\nc",d\n"1,5",-2,"1300,25"\n0,4,"0,125"\n',
        'a,b,c\n1.5,-2,"1,300.25"\n0,4,.125\n',
        ",a,b,c\n0,1.5,-2,1300.25\n1,0,4,0.125\n",
        ",0,1,2\n0,1.5,-2,1300.25\n1,0,4,0.125\n",
        "0,1,2\n1.5,-2,1300.25\n0,4,0.125\n",
        "Unnamed: 0,a,b,c\n0,1.5,-2,1300.25\n1,0,4,0.125\n",
        "a,b,c\nkg,%,1/s\n1.5,-2,1300.25\n0,4,0.125\n",
        "a,b,c\n,[m],\n1.5,-2,1300.25\n0,4,0.125\n",
        "Body,,Heart\na,b,c\n1.5,-2,1300.25\n0,4,0.125\n",
        "\uff11\uff0e\uff15,\uff0d2,1300.25\n0,4,0.125\n",
        "1.5e0 -2 1300.25\n  0   4 0.125\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == {"x": ROWS}


def test_a_single_column(read):
    assert read("Title\n\nvalue\n1,5\n\n2\n", 1) == {"x": [[1.5], [2]]}
    np.testing.assert_array_equal(read('1.5\n""\nNA\n', 1)["x"], [[1.5], [np.nan], [np.nan]])


def test_inputs_are_found_by_column_name(read):
    inputs = [ModelInput(name, (1,), "float32") for name in ("age", "net_pay")]
    text = "id,Net pay,age\nno.,EUR,years\nann,5,30\nbo,6,40\n"
    assert read(text, inputs) == {"age": [[30], [40]], "net_pay": [[5], [6]]}
    assert read("age\n30\n", inputs, partial=True) == {"age": [[30]]}
    with pytest.raises(InputError, match=r"\['net_pay'\] are missing"):
        read("pay,age\n5,30\n", inputs)


THREE = [ModelInput("x", (3,), "float32")]


def saved(tmp_path, text, name="rows.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("text", "row", "message"),
    [
        ("1.5,x,3\n1,2,3\n1,2,3\n", 0, "line 1, column 2 holds 'x'"),
        ("a,b,c\n#REF!,#REF!,#REF!\n1,2,3\n1,2,3\n", 0, "line 2, column 1 (a)"),
        ("a,b,c\n1,2,3\n1,2\n1,2,3\n", 1, "line 3 has 2 columns"),
        ("1,2,3\n1,2,3\n1,2,3,4\n", 2, "line 3 has 4 columns"),
        ("a,b,c\n1,2,3\n1,2,3\nSource: us\n", 2, "footer"),
        ("a,b,c\n1,2,3\na,b,c\n1,2,3\n", 1, "line 3 repeats the header"),
        ("1.5;2;3\n1,0;2,0;3\n1;2;3,0\n", 0, "with ',' as its decimal mark"),
        (",a,b,c\nx,1,2,3\nTotal,1,2,3\nTotal,2,4,6\n", 2, "line 4 holds totals"),
        ("1,2,3\n1_0,2,3\n1,2,3\n", 1, "line 2, column 1"),
    ],
)
def test_a_bad_line_costs_only_its_row(tmp_path, text, row, message):
    rows = read_rows(saved(tmp_path, text), THREE)
    assert np.delete(rows["x"], row, 0).tolist() == [[1, 2, 3]] * 2
    assert np.isinf(rows["x"][row]).any()
    assert rows.unreadable["x"].rows.tolist() == [row]
    assert message in rows.unreadable["x"].cause and "rows.csv" in rows.unreadable["x"].cause


def test_bad_rows_keep_their_numbers_across_blocks_and_files(tmp_path):
    lines = ["1,2,3"] * 50_000
    lines[7] = lines[45_000] = "1,2,three"
    path = saved(tmp_path, "\n".join(lines))
    rows = read_rows([path, path], THREE, divisor=2)
    assert rows.unreadable["x"].rows.tolist() == [7, 45_000, 50_007, 95_000]
    assert np.isinf(rows["x"]).sum() == 4 and rows["x"][-1].tolist() == [0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,label\n1,2,3,4\n", "has 4 columns, but the model takes 3"),
        ("1;1.234;3\n", "decimal or a thousand"),
        ("1,5;2,5;3\n1.234;2.5;3\n", "'2.5' has the other mark"),
        ("0,1,2\n4,5,6\n", "header or a row"),
        ("id,size,2024\n4,5,6\n", "header or a row"),
        ("a,b,c\n1,2,3\nb,a,c\n2,1,3\n", "line 3 repeats the header in another order"),
        ('a,b,c\n1,2,3\n1,2,"3\n1,2,3\n1,2,3\n', "line 3 .* stray quote"),
        ('a,b,c\n1,2,3\n1,2,"3\n1,2,3"\n1,2,3\n', "line 3, .* stray quote"),
        ("a,b,c\n", "no rows"),
        ("", "no rows"),
        ("1,2," + "3" * 200_000, "not valid CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_doubtful_tables_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252", "mac-roman"])
@pytest.mark.parametrize("rows_before", [0, 5000])
def test_what_is_not_utf8_is_refused_by_name(read, encoding, rows_before):
    with pytest.raises(InputError, match=r"rows.csv: .* 'CSV UTF-8'"):
        read("1,2,3\n" * rows_before + "Größe,b,c\n1,2,3\n", encoding=encoding)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\nkg,cm,years\n1,2,3\n",
        "a,b,c\n(kg),(kg),%\n1,2,3\n",
        "Patients, north, final\n\na,b,c\nkg,cm,years\n1,2,3\n",
        "Body,,Heart\na,b,c\n1,2,3\n",
    ],
)
def test_neither_units_nor_titles_are_taken_for_names(tmp_path, text):
    assert headings(saved(tmp_path, text), THREE) == {"x": ["a", "b", "c"]}


def text_input(name, *words, gap=""):
    return ModelInput(name, (1,), "object", vocabularies=(Vocabulary(words, gap),))


MIXED = [
    text_input("home_type", " rent", "NA", "nan", "own, flat", gap="nan"),
    text_input("code", "007", "1.50"),
    ModelInput("pay", (1,), "float32"),
]


@pytest.mark.parametrize(
    "text",
    [
        'home-type,code,pay\n rent,007,1.5\n"own, flat",1.50,2\n,7,3\nNA,N/A,4\n',
        "Loans; all\n\nPay;Label;Code;Home type\nEUR;;;\n1,5;a;007;rent\n2;b;1.50;own,\xa0flat\n"
        "3;c;7;NULL\n4;d;;NA\n",
        'rent, 007, 1.5\n"own, flat", "1.50", 2\nN/A , 7 , 3\nNA, , 4\n',
    ],
)
def test_text_columns_keep_their_spelling_and_gaps_take_the_models(read, text):
    assert read(text, MIXED) == {
        "home_type": [[" rent"], ["own, flat"], ["nan"], ["NA"]],
        "code": [["007"], ["1.50"], ["7"], [""]],
        "pay": [[1.5], [2], [3], [4]],
    }


def test_a_first_row_of_unknown_words_is_a_row(read):
    rows = read("home_type;code\nboat;new\nrent;007\n", MIXED[:2])
    assert rows == {"home_type": [["boat"], [" rent"]], "code": [["new"], ["007"]]}


DOCUMENTS = ["Good; very, very good", '"Bad" film', "NA", "1,5"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(DOCUMENTS)),
        ("a.csv", 'review\nGood; very, very good\n"""Bad"" film"\nNA\n"1,5"\n'),
        ("a.csv", 'y,Review\n1,"Good; very, very good"\n0,"""Bad"" film"\n1,NA\n0,"1,5"\n'),
        (
            "a.tsv",
            'review\ty\n\tstars\nGood; very, very good\t1\n"""Bad"" film"\t0\nNA\t1\n1,5\t0\n',
        ),
    ],
)
def test_documents_are_read_as_they_are(tmp_path, name, text):
    rows = read_rows(saved(tmp_path, text, name), [text_input("review")])
    assert rows["review"].ravel().tolist() == DOCUMENTS


def test_a_first_document_is_never_dropped_as_a_header(tmp_path):
    with pytest.raises(InputError, match="head the column 'review'"):
        read_rows(saved(tmp_path, "A good film\nA bad one\n"), [text_input("review")])
