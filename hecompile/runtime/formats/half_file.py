"""The file that holds one party's half of a boosted model. `boosting.half` reads its contents."""

from hecompile.runtime.formats.stored_file import StoredFile


class HalfFile(StoredFile):
    kind = "half of a boosted model"
