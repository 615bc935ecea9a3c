import dataclasses
import pkgutil
from importlib import import_module

import numpy as np
import pytest

from hecompile.errors import FileError
from hecompile.runtime.formats import migrations, schema
from hecompile.runtime.formats.key_and_ciphertext_files import Header
from hecompile.runtime.formats.records import Stored, restore, store


def modules(package):
    return {module.name for module in pkgutil.iter_modules(package.__path__)}


def test_each_record_declares_every_field_of_its_class():
    for name in modules(schema):
        import_module(f"{schema.__name__}.{name}")
    assert len(schema.RECORD_OF) > 30
    for kind, record in schema.RECORD_OF.items():
        fields = {field.name for field in dataclasses.fields(kind) if field.init}
        assert set(record.__struct_fields__) == fields, kind


def test_each_family_of_records_has_its_migrations():
    assert modules(migrations) == modules(schema)


def test_a_renamed_class_is_stored_under_its_declared_tag(monkeypatch):
    header = Header("request", "abc", rows=np.int64(3))
    monkeypatch.setattr(Header, "__name__", "Renamed")
    stored = store(header)
    assert stored.meta["is"] == "Header"
    assert restore(Header, stored) == header


@pytest.mark.parametrize(
    "change", [{"rows": "3"}, {"rows": 1.5}, {"is": "Report"}, {"extra": 1}, {"version": 99}]
)
def test_a_record_that_departs_from_the_schema_is_refused(change):
    meta = store(Header("request", "abc")).meta | change
    with pytest.raises(FileError, match="valid Header"):
        restore(Header, Stored(meta, {}))
