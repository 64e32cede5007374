"""The lock that a thread holds while it has Python's own parser read some text.

Some releases of Python, such as 3.11.7, keep the depth of the tree being built in one counter for all threads. If a
garbage collection lets a second thread parse in the meantime, the first raises a SystemError (CPython's gh-106905).
"""

import threading

PARSER_LOCK = threading.Lock()
