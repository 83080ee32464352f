"""What a user most likely meant by a key or a value that is not a mere misspelling."""

from nemoserve.errors import did_you_mean

# Names from vLLM, Ray Serve LLM, NeMo and common speech, by the name that they have here.
_OTHER_NAMES = {
    "checkpoint": "model model_id model_path model_source nemo_checkpoint path ckpt weights",
    "adapters": "adapter lora loras lora_ckpt lora_checkpoints lora_modules",
    "adapter_dir": "lora_dir",
    "engine": "engine_args engine_kwargs vllm vllm_args",
    "autoscaling": "autoscaling_config replicas num_replicas",
    "tensor_parallel_size": "tp tp_size gpus num_gpus",
    "pipeline_parallel_size": "pp pp_size",
    "cpus_per_worker": "cpus num_cpus",
    "accelerator_type": "gpu_type",
    "max_model_len": "context_length max_seq_len seq_length",
    "cuda": "gpu gpus nvidia cuda:0",
    "neuron": "inferentia inf2 trainium trn1 trn2",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
}
_OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}

# Only vLLM knows them all, and it takes seconds to import. These are the ones that most configs have.
COMMON_ENGINE_OPTIONS = frozenset(
    """
    additional_config block_size chat_template compilation_config convert cpu_offload_gb enable_auto_tool_choice
    enable_chunked_prefill enable_expert_parallel enable_prefix_caching enforce_eager generation_config
    gpu_memory_utilization hf_overrides kv_cache_dtype kv_cache_memory_bytes limit_mm_per_prompt load_format
    max_cpu_loras max_logprobs max_lora_rank max_loras max_num_batched_tokens max_num_seqs pooler_config
    reasoning_parser runner scheduling_policy seed speculative_config tokenizer_mode tool_call_parser trust_remote_code
    """.split()
)


def our_name_for(word: str) -> str:
    spelled = word.strip().lower().lstrip("-").replace("-", "_")
    return _OUR_NAME.get(spelled, spelled)


def likely_meant(word: str, known: list[str]) -> str:
    """As `did_you_mean`, but a word of the same meaning goes before one of a like spelling."""
    ours = our_name_for(word)
    return did_you_mean(ours if ours in known else word, known)
