"""`/openapi.json` agrees with the routes."""

import pytest

from tests.ingress.helpers import PROBE_PATHS, client_of_app, two_model_app


@pytest.fixture
def app():
    return two_model_app()


async def documented_paths(app):
    response = await client_of_app(app).get("/openapi.json")
    return response.json()["paths"]


async def test_the_document_has_every_route(app):
    paths = await documented_paths(app)
    documented = {(method.upper(), path) for path, operations in paths.items() for method in operations}
    routed = {(method, route.path_format) for route in app.routes for method in route.methods - {"HEAD"}}
    assert documented == routed


async def test_the_document_says_that_only_the_probes_need_no_key(app):
    paths = await documented_paths(app)
    without_key = {path for path, operations in paths.items() if operations.get("get", {}).get("security") == []}
    assert without_key == PROBE_PATHS
