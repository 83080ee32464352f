"""The status page at `GET /`. The page holds no data: it asks the API, with the key that its reader types."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse

from nemoserve_ray.ingress.openapi import DescribedRoute

_PAGE = files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _allow_only_inline(tag: str) -> str:
    """A directive that lets a browser use the page's own `<script>` or `<style>`, known by its hash, and no other."""
    (source,) = re.findall(rf"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    digest = hashlib.sha256(source.encode()).digest()
    return f"{tag}-src 'sha256-{base64.b64encode(digest).decode()}'"


_CONTENT_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        _allow_only_inline("script"),
        _allow_only_inline("style"),
    ]
)


def page_response(status: int = 200) -> HTMLResponse:
    return HTMLResponse(_PAGE, status, {"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


def page_route() -> DescribedRoute:
    async def show_page(request: Request) -> HTMLResponse:
        return page_response()

    return DescribedRoute("GET", "/", show_page, "A page with the status, and a box to try a prompt")
