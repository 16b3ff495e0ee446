"""Errors that the user can correct. A script prints one as a single line, without a traceback."""


class UserError(Exception):
    """The message names the cause, the file or flag, and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
