import dataclasses
import pkgutil
from importlib import import_module

import msgspec
import numpy as np
import pytest

from hecompile.errors import FileError
from hecompile.runtime.formats import migrations, schema
from hecompile.runtime.formats.records import Stored, restore, store
from hecompile.runtime.formats.stored_file import Header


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


def test_a_file_keeps_its_declared_names_when_the_code_changes_its_own():
    @dataclasses.dataclass
    class Renamed:
        new_name: int

    @schema.stores(Renamed)
    class Declared(schema.Record):
        new_name: int = msgspec.field(name="old_name")

    stored = store(Renamed(np.int64(3)))
    assert stored.meta == {"is": "Declared", "old_name": 3, "version": 2}
    assert restore(Renamed, stored) == Renamed(3)


@pytest.mark.parametrize(
    "change", [{"rows": "3"}, {"rows": 1.5}, {"is": "Report"}, {"extra": 1}, {"version": 99}]
)
def test_a_record_that_departs_from_the_schema_is_refused(change):
    meta = store(Header("request", "abc")).meta | change
    with pytest.raises(FileError, match="valid Header"):
        restore(Header, Stored(meta, {}))
