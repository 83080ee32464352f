"""`GET /`. The page holds no data: it asks the API, with the key that its reader types."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import HTMLResponse

_PAGE = files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _only(tag: str) -> str:
    (source,) = re.findall(rf"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = f"default-src 'none'; connect-src 'self'; img-src data:; {_only('script')}; {_only('style')}"


def page(status: int = 200) -> HTMLResponse:
    return HTMLResponse(_PAGE, status, {"Content-Security-Policy": _POLICY})
