"""The load format of `weight_storage: memory`. vLLM calls `register` in each process, through an entry point."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

LOAD_FORMAT = "nemoserve"


def register() -> None:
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
            from nemoserve.conversion.direct import read_tensors

            def on_this_stage(name: str) -> bool:
                return ".layers." not in name or not is_pp_missing_parameter(name, model)

            for target, data in read_tensors(Path(model_config.model), on_this_stage):
                yield target.name, torch.frombuffer(data, dtype=getattr(torch, target.dtype)).view(target.shape)
