"""Settings of NeMo 2.0 to 2.7's language models that the converter does not read, beyond those of Megatron Core.

They are the fields that NeMo's config classes add. Recipes and callbacks record their changes in those same fields.

HARMLESS maps a reason, which users see, to keys that change the forward pass at inference by rounding at most.
NEUTRAL maps a key that can change the model to the values, besides null, at which it does not.
"""

_MODELS = "nemo.collections.llm.gpt.model"

HARMLESS: dict[str, str] = {
    "dropout and losses, which act only in training": """
        ce_loss_scale in_batch_negatives label_smoothing
    """,
    "how NeMo imports and exports the model": """
        exporter_cls importer_cls mapping_type
    """,
    "ignored by NeMo 2": """
        bias_dropout_add_fusion fp32_residual_connections get_attention_mask_from_fusion post_process pre_process
    """,
    "parallelism and communication": """
        tp_comm_overlap_cfg
    """,
    # Gemma 3 from 4B up has this set even when there is no vision tower.
    "the attention mask for images, which is causal for text": """
        is_vision_language
    """,
    "the tokenizer, which is converted separately": """
        generation_config tokenizer_library tokenizer_model_path tokenizer_name vocab_file
    """,
    "training data and batching": """
        data_step_fn negative_sample_strategy num_hard_negatives truncation_method
    """,
}

NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (),
    # Another function could give the model other masks or positions than it gets when served.
    "forward_step_fn": (
        f"{_MODELS}.base.gpt_forward_step",
        f"{_MODELS}.llama_embedding.nv_embedding_forward_step",
        f"{_MODELS}.reranker.reranker_forward_step",
        f"{_MODELS}.ssm.ssm_forward_step",
    ),
    "nope_layer_interval": (),
    # Transformer Engine's whole layer has other tensor names. It is not told the activation, the kind of norm, the
    # number of KV groups or the rotary positions.
    "use_transformer_engine_full_layer_spec": (False,),
}
