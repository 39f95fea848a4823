"""The exception for invalid user input."""

MAX_CAUSE_LENGTH = 200


class InputError(Exception):
    """An error that the user can correct. The message is one line that names the file or option, and the cause."""


def format_error(error: BaseException | str) -> str:
    """Shorten a library's error to one line, for use as the cause in an `InputError`.

    Args:
        error: An exception or its message. If the message is empty, the name of the type is returned.
    """
    return " ".join(str(error).split())[:MAX_CAUSE_LENGTH] or type(error).__name__
