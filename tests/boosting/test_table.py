import numpy as np
import pandas as pd
import pytest

from hecompile.boosting import read_table
from hecompile.errors import InputError
from tests.support.boosting import people


def test_every_way_of_saving_a_table_reads_the_same(tmp_path):
    frame = people(30)
    frame.to_csv(tmp_path / "indexed.csv")
    text = frame.to_csv(index=False, sep=";", decimal=",", na_rep="NA", lineterminator="\r\n")
    (tmp_path / "excel.csv").write_text("Export of May\r\n\r\n" + text, "utf-8-sig", newline="")
    frame[::-1][::-1].to_parquet(tmp_path / "table.parquet")
    for source in (*tmp_path.iterdir(), frame, frame.convert_dtypes(), frame.to_dict("list")):
        table = read_table(source, id="ID", label="fails", ignore=["cost"])
        assert (table.ids, table.labels.tolist()) == (frame.id.tolist(), frame.fails.tolist())
        assert list(table.columns) == ["age", "debt", "claims", "region"]
        assert table.columns["region"].tolist() == frame.region.fillna("").tolist()
        assert np.array_equal(table.columns["debt"], frame.debt.astype("f4"), equal_nan=True)


def test_ids_and_named_codes_stay_text(tmp_path):
    (tmp_path / "codes.csv").write_text("id,zip,late\n007,01234,\n7,1234,\n" + "8,4+,x\n")
    table = read_table(tmp_path / "codes.csv", id="id", text=["zip"])
    assert table.ids == ["007", "7", "8"]
    assert table.columns["zip"].tolist() == ["01234", "1234", "4+"]
    assert table.columns["late"].tolist() == ["", "", "x"]
    assert read_table(tmp_path / "codes.csv", id="id", columns={}).ids == table.ids
    assert read_table(pd.DataFrame({"id": [7.0], "x": [1]}), id="id").ids == ["7"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,y,x\na,0,1\nb,1,2\na,1,3\n", "'a' is a duplicate, in 2 rows"),
        ("id,y,x\na,0,1\n,1,2\n", "row 2 has no 'id'"),
        ("id,y,x\na,0,1\nb,,2\n", "'b' has no label"),
        ("id,y,x\na,0,1\nb,1,2\nc,1,3x\n", r"line 4, column 3 \(x\) holds '3x'"),
        ("id,y,x\na,0,1\nb,1\n", "line 3 has 2 columns"),
        ("id,y,x\na,0,1\nb,1,inf\n", "infinite"),
        ("id,y,x,x\na,0,1,1\n", "2 columns called 'x'"),
        ("name,y,x\na,0,1\n", "no column 'id'"),
        ("id,y,x\n", "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=f"bad.csv: .*{cause}"):
        read_table(tmp_path / "bad.csv", id="id", label="y")
