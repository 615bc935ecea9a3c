"""Every failure that a user can cause. A message names the cause and the way out."""


class Error(Exception):
    """The base of all of hecompile's errors."""


class OptionError(Error):
    """An option has a value that makes no sense."""


class ModelError(Error):
    """The model cannot be read, or needs something that cannot be computed under encryption."""


class AccuracyError(Error):
    """No program was found that stays within the tolerance."""


class InputError(Error):
    """Rows cannot be read, have the wrong shape, or lie outside the compiled range."""


class FileError(Error):
    """A file is missing, damaged, unwritable, or made for another program or key."""


class ResourceError(Error):
    """The machine lacks the memory, device or optional package that the job needs."""
