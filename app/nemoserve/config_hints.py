"""What a user most likely meant by a wrong key or value, where it is more than a misspelling."""

import re

from nemoserve.errors import did_you_mean

# Each of our keys and values, with what vLLM, Ray Serve LLM, NeMo and common speech call it.
_SYNONYMS = {
    "checkpoint": ("model", "model_id", "model_path", "model_source", "nemo_checkpoint", "path", "ckpt", "weights"),
    "adapters": ("adapter", "lora", "loras", "lora_ckpt", "lora_checkpoints", "lora_modules"),
    "adapter_dir": ("lora_dir",),
    "engine": ("engine_args", "engine_kwargs", "vllm", "vllm_args"),
    "autoscaling": ("autoscaling_config", "replicas", "num_replicas"),
    "tensor_parallel_size": ("tp", "tp_size", "gpus", "num_gpus"),
    "pipeline_parallel_size": ("pp", "pp_size"),
    "cpus_per_worker": ("cpus", "num_cpus"),
    "accelerator_type": ("gpu_type",),
    "max_model_len": ("context_length", "max_seq_len", "seq_length"),
    "cuda": ("gpu", "gpus", "nvidia", "cuda:0"),
    "neuron": ("inferentia", "inf2", "trainium", "trn1", "trn2"),
    "bfloat16": ("bf16",),
    "float16": ("fp16",),
    "float32": ("fp32",),
}
_OUR_NAME_BY_SYNONYM = {synonym: our_name for our_name, synonyms in _SYNONYMS.items() for synonym in synonyms}

# The options of `vllm serve` that most configs have. Only vLLM knows them all, and it takes seconds to import.
COMMON_ENGINE_OPTIONS = frozenset(
    """
    additional_config block_size chat_template compilation_config convert cpu_offload_gb enable_auto_tool_choice
    enable_chunked_prefill enable_expert_parallel enable_prefix_caching enforce_eager generation_config
    gpu_memory_utilization hf_overrides kv_cache_dtype kv_cache_memory_bytes limit_mm_per_prompt load_format
    max_cpu_loras max_logprobs max_lora_rank max_loras max_num_batched_tokens max_num_seqs pooler_config
    reasoning_parser runner scheduling_policy seed speculative_config tokenizer_mode tool_call_parser trust_remote_code
    """.split()
)

# Those in which prefillers may differ from their decoders, since they change neither a block's values nor its layout.
PREFILL_ENGINE_OPTIONS = frozenset(
    """
    compilation_config cpu_offload_gb enable_chunked_prefill enable_expert_parallel enable_prefix_caching enforce_eager
    gpu_memory_utilization kv_cache_memory_bytes long_prefill_token_threshold max_cpu_loras max_loras
    max_num_batched_tokens max_num_seqs
    """.split()
)

# The options of `vllm serve` that nemoserve sets itself, each with what the user can do instead.
RESERVED_ENGINE_OPTIONS = {
    "model": "use `checkpoint`",
    "enable_lora": "use `adapters` or `adapter_dir`",
    "lora_modules": "use `adapters` or `adapter_dir`",
    "lora_target_modules": "it would leave part of an adapter out in silence",
    "served_model_name": "clients send the application's `name`",
    "host": "replicas open no port; see `http_options`",
    "port": "replicas open no port; see `http_options`",
    "uds": "replicas open no port; see `http_options`",
    "api_key": "replicas open no port; see `http_options`",
    "root_path": "replicas open no port; see `http_options`",
    "distributed_executor_backend": "nemoserve places and guards the workers",
    "worker_extension_cls": "nemoserve places and guards the workers",
    "data_parallel_size": "use `autoscaling` for more replicas",
    "api_server_count": "use `autoscaling` for more replicas",
    "nnodes": "use `autoscaling` for more replicas",
    "tensor_parallel_size": "write `tensor_parallel_size` beside `checkpoint`",
    "pipeline_parallel_size": "write `pipeline_parallel_size` beside `checkpoint`",
    "dtype": "write `dtype` beside `checkpoint`",
    "max_model_len": "write `max_model_len` beside `checkpoint`",
    "quantization": "write `quantization` beside `checkpoint`",
    "tokenizer": "write `tokenizer` beside `checkpoint`",
}

# What pasting from a web page can leave in a line, as a pattern, and what to say about it.
_PASTING_MISTAKES = {
    "\u00a0": "has a no-break space; type a plain one in its place",
    "^ *\t": "is indented with a tab; use spaces",
    "^```": "is Markdown's code fence; remove it",
}


def our_name_for(word: str) -> str:
    """Translate a synonym, or a flag such as `--max-model-len`, into the name that a serve config uses."""
    normalized = word.strip().lower().lstrip("-").replace("-", "_")
    return _OUR_NAME_BY_SYNONYM.get(normalized, normalized)


def likely_meant(word: str, known: list[str]) -> str:
    """Like `did_you_mean`, but a word of the same meaning is offered before one of a similar spelling."""
    our_name = our_name_for(word)
    return did_you_mean(our_name if our_name in known else word, known)


def pasting_hint(content: bytes) -> str:
    """Name the first line that pasting has damaged. YAML's message does not, and an editor hides spaces and tabs."""
    for line_number, line in enumerate(content.decode("utf-8-sig", "replace").split("\n"), start=1):
        without_comment = line.partition("#")[0]
        for pattern, advice in _PASTING_MISTAKES.items():
            if re.search(pattern, without_comment):
                return f". Line {line_number} {advice}."
    return ""
