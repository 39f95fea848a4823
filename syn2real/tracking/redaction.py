"""Removal of the tracking URI's password from messages. MLflow's errors and log records quote whole URLs."""

import logging
import os
import re
import traceback
from urllib.parse import quote, unquote

URI_VARIABLES = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"
MASK = "***"
MIN_BARE_LENGTH = 4  # a shorter password is masked only inside a URL, since it would match ordinary words
URL_PASSWORD_PATTERN = re.compile(r"(://[^/:\s]*:)[^/\s]+(?=@)|([?&;](?:password|pwd)=)[^&;\s'\"]+", re.I)


def get_uri_password(uri: str) -> str:
    """Return the password of a URI, or "". Unlike `urlsplit`, this accepts reserved characters that are not escaped.

    Args:
        uri: Any text.
    """
    match = re.match(r"[\w+.-]+://[^/:]*:(.*)@", uri, re.S)
    return match[1] if match else ""


def redact_passwords(text: str) -> str:
    """Mask the configured passwords, escaped or not, and the password of any URL.

    Args:
        text: A whole message. Shortening it first could leave part of a password unrecognized.
    """
    passwords = [get_uri_password(os.environ.get(name, "")) for name in URI_VARIABLES]
    forms = {form for password in passwords for form in (password, unquote(password), quote(unquote(password), ""))}
    for form in sorted(filter(None, forms), key=len, reverse=True):
        text = text.replace(form, MASK) if len(form) >= MIN_BARE_LENGTH else text.replace(f":{form}@", f":{MASK}@")
    return URL_PASSWORD_PATTERN.sub(lambda match: (match[1] or match[2]) + MASK, text)


def reveals_password(error: BaseException) -> bool:
    """Return whether an exception, or one that it is chained to, would print a password.

    Args:
        error: Of any type.
    """
    while True:  # only the messages, since a traceback's source lines may contain any word
        message = "".join(traceback.format_exception_only(error)).partition(":")[2]
        if redact_passwords(message) != message:
            return True
        if not (cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__)):
            return False
        error = cause


def redact_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that masks passwords, and keeps every record.

    Args:
        record: Modified in place.
    """
    record.msg, record.args = redact_passwords(record.getMessage()), None
    if record.exc_info:
        record.exc_text = redact_passwords(logging.Formatter().formatException(record.exc_info))
    return True
