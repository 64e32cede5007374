"""Keeping credentials out of what is shown or stored."""

import re

_SECRET = (
    r"[\w-]*(?:secret|password|passwd|token|signature|credential|access[_-]?key|account[_-]?key|api[_-]?key)[\w-]*"
)
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s:]*:(?!\d+/)\S*(?=@)",  # a URL's user and password
        r"(https?://)[^/\s]+(?=@)",  # or its token
        rf"([?&](?:{_SECRET}|sig|key)=)[^&\s'\"]+",  # a signed URL
        rf"('(?:{_SECRET}|authorization|connection_string|key)': ['\"]?)[^'\",}}]+",  # storage options, quoted back
        r"(\b\w*(?:secret|password|access_key)\w*[:=])[^\s'\",}&]+",  # or mistyped
    )
]


def redacted(text: str) -> str:
    """Replace whatever looks like a credential by `***`.

    >>> redacted("Cannot read ftp://me:hunter2@host/a.csv or https://host/a.csv?day=1&X-Amz-Signature=f00")
    'Cannot read ftp://***@host/a.csv or https://host/a.csv?day=1&X-Amz-Signature=***'
    >>> redacted("got [{'secret': 'hunter2', 'anon': False}]")
    "got [{'secret': '***', 'anon': False}]"
    """
    for pattern in _PATTERNS:
        text = pattern.sub(r"\1***", text)
    return text
