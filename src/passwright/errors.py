"""The errors that every part of passwright shares."""


class PasswrightError(Exception):
    """Base of every error that passwright raises on purpose."""


class InputError(PasswrightError, ValueError):
    """A model, table, pipeline, file or option can't be used. The message names the cause."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
