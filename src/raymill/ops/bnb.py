"""bitsandbytes, which is an extra."""

import logging
from functools import cache
from typing import Any

from raymill.errors import needs_extra


@cache
def functional() -> Any:
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # advice on a kernel that is not used
    with needs_extra("bitsandbytes"):
        from bitsandbytes import functional
    return functional
