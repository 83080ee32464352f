"""The conversion, which runs on the head as the service's does. The service and the batch then find it in the cache."""

from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter, prepare_folder
from nemoserve.engine.options import lora_options
from nemoserve.engine.sizing.model_shape import ModelShape


def convert(args: ModelArgs) -> ModelShape:
    folder = prepare_folder(args).folder
    shape = ModelShape.from_folder(folder)
    for name in args.adapters:
        AdapterConverter(args, folder, lora_options(args, shape)["max_lora_rank"]).convert(name)
    return shape
