"""The bodies of Triton's HTTP routes, for `/openapi.json`."""

from nemoserve.protocol.triton.schema import INPUTS
from nemoserve_ray.ingress.openapi import BOOLEAN, INTEGER, NUMBER, STRING, RequestBody, Schema, array_of, object_with

_SCHEMA_OF_DATATYPE = {"BYTES": STRING, "INT64": INTEGER, "FP32": NUMBER, "BOOL": BOOLEAN}
_TENSOR_FIELDS: dict[str, Schema] = {
    "name": {"enum": list(INPUTS)},
    "datatype": {"enum": list(_SCHEMA_OF_DATATYPE)},
    "shape": array_of(INTEGER),
    "data": array_of({"anyOf": list(_SCHEMA_OF_DATATYPE.values())}),
}
_TENSOR = object_with(_TENSOR_FIELDS, required=list(_TENSOR_FIELDS))
_GENERATE_FIELDS = {name: _SCHEMA_OF_DATATYPE[datatype] for name, datatype in INPUTS.items()}

INFER_BODY = RequestBody(object_with({"inputs": array_of(_TENSOR)}, required=["inputs"]))
GENERATE_BODY = RequestBody(object_with(_GENERATE_FIELDS, required=["prompts"]))
