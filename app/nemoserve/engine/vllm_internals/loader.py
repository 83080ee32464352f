"""nemoserve's vLLM plugin, which vLLM runs in each of its processes.

It adds nemoserve's own model class, and the load format for `weight_storage: memory`, which converts the weights from
the checkpoint as they load.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemoserve.engine.vllm_internals.kv_zeroing import zero_kv_blocks_where_asked
from nemoserve.engine.vllm_internals.resumed_grammars import let_grammars_resume

if TYPE_CHECKING:
    from vllm.config import ModelConfig

LOAD_FORMAT = "nemoserve"


def register() -> None:
    """The plugin's entry point, which `pyproject.toml` names."""
    zero_kv_blocks_where_asked()
    let_grammars_resume()
    _register_load_format()
    _register_model_class()


def _register_model_class() -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from nemoserve.engine.vllm_internals.megatron_gpt.config import MegatronGPTConfig
    from nemoserve.families.megatron_gpt.config import CLASS_NAME, MODEL_TYPE

    AutoConfig.register(MODEL_TYPE, MegatronGPTConfig, exist_ok=True)
    # It is named and not imported, since importing vLLM's layers would start CUDA in this process.
    ModelRegistry.register_model(CLASS_NAME, f"nemoserve.engine.vllm_internals.megatron_gpt.model:{CLASS_NAME}")


def _register_load_format() -> None:
    import torch
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    @register_model_loader(LOAD_FORMAT)
    class CheckpointLoader(DefaultModelLoader):
        """Changes only where the weights come from. vLLM still checks that every parameter was filled."""

        def download_model(self, model_config: "ModelConfig") -> None:
            pass

        def get_all_weights(
            self, model_config: "ModelConfig", model: torch.nn.Module
        ) -> Iterator[tuple[str, torch.Tensor]]:
            from nemoserve.conversion.in_memory import read_tensors

            def is_on_this_stage(name: str) -> bool:
                return ".layers." not in name or not is_pp_missing_parameter(name, model)

            for target, data in read_tensors(Path(model_config.model), is_on_this_stage):
                dtype = getattr(torch, target.dtype)
                yield target.name, torch.frombuffer(data, dtype=dtype).view(target.shape)
