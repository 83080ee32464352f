"""Our plugin, which vLLM runs in each of its processes, and the load format of `weight_storage: memory`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemoserve.engine.vllm_internals.kv_zeroing import zero_kv_blocks_where_asked

LOAD_FORMAT = "nemoserve"


def register() -> None:
    zero_kv_blocks_where_asked()
    _register_load_format()


def _register_load_format() -> None:
    import torch
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    @register_model_loader(LOAD_FORMAT)
    class CheckpointLoader(DefaultModelLoader):
        """All else is the default loader's, including its check that every parameter was filled."""

        def download_model(self, model_config: Any) -> None:
            pass

        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
            from nemoserve.conversion.in_memory import read_tensors

            def on_this_stage(name: str) -> bool:
                return ".layers." not in name or not is_pp_missing_parameter(name, model)

            for target, data in read_tensors(Path(model_config.model), on_this_stage):
                yield target.name, torch.frombuffer(data, dtype=getattr(torch, target.dtype)).view(target.shape)
