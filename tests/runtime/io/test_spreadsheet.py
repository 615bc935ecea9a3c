import numpy as np
import pytest

from hecompile import InputError
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.readers import read_rows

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
        "1.5e0 -2 1300.25\n  0   4 0.125\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == {"x": ROWS}


def test_a_header_in_a_windows_code_page_does_no_harm(read):
    assert read("Größe;b;c\n1,5;-2;1300,25\n0;4;0,125", encoding="cp1252") == {"x": ROWS}


def test_a_single_column(read):
    assert read("Title\n\nvalue\n1,5\n\n2\n", 1) == {"x": [[1.5], [2]]}
    np.testing.assert_array_equal(read('1.5\n""\nNA\n', 1)["x"], [[1.5], [np.nan], [np.nan]])


def test_inputs_are_found_by_column_name(read):
    inputs = [ModelInput(name, (1,), "float32") for name in ("age", "net_pay")]
    text = "id,Net pay,age\nno.,EUR,years\nann,5,30\nbo,6,40\n"
    assert read(text, inputs) == {"age": [[30], [40]], "net_pay": [[5], [6]]}
    assert read("age\n30\n", inputs, partial=True) == {"age": [[30]]}
    with pytest.raises(InputError, match=r"but not \['net_pay'\]"):
        read("pay,age\n5,30\n", inputs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5,x,3\n1,2,3\n", "line 1, column 2 holds 'x'"),
        ("a,b,c\n#REF!,#REF!,#REF!\n1,2,3\n", "line 2, column 1"),
        ("a,b,c\n1,2,3\n1,2\n", "line 3 has 2 columns"),
        ("a,b,c\n1,2,3\n1,2,3,4\n", "line 3 has 4 columns"),
        ("a,b,c,label\n1,2,3,4\n", "has 4 columns, but the model takes 3"),
        ("1;1.234;3\n", "decimal or a thousand"),
        ("1,5;2;3\n1.5;2;3\n", "line 2, column 1"),
        ("1_0,2,3\n", "line 1, column 1"),
        ("0,1,2\n4,5,6\n", "header or a row"),
        ("a,b,c\n", "no rows"),
        ("", "no rows"),
        ("1,2," + "3" * 200_000, "not valid CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_doubtful_tables_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_utf16_is_refused_with_the_way_out(read):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read("1,2,3\n", encoding="utf-16")
