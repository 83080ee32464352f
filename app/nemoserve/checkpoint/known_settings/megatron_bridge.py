"""Settings that Megatron-Bridge 0.2 to 0.8 adds to Megatron Core's, and that the converter does not read.

They are the further fields of its providers and nested model configs, the attributes that its recipes set on those,
and the fields of Megatron-LM's own GPT and hybrid model configs, on which the nested ones build.

HARMLESS and NEUTRAL mean the same as in megatron_core.
"""

HARMLESS: dict[str, str] = {
    "a record of where the model came from": """
        extra_checkpoint_metadata hf_model_id hf_model_revision hf_model_text_only
    """,
    "detail of a feature that is refused when it is on": """
        use_arbitrary_attention_mask
    """,
    "distillation, of which only the student is saved": """
        distill_submodule kd_config teacher
    """,
    "form of the model's output object": """
        return_dict
    """,
    "gradients and weight updates": """
        freeze_language_model freeze_vision_model freeze_vision_projection
    """,
    "kernels and precision": """
        bias_dropout_add_fusion fp8_param_gather mamba_chunk_size
    """,
    "multi-token prediction, whose layers are dropped": """
        keep_mtp_spec_in_bf16 mtp_enabled mtp_layer_spec mtp_layer_spec_transform
    """,
    "parallelism and communication": """
        _pg_collection average_in_collective moe_a2a_overlap tp_comm_overlap_cfg
    """,
    "size of the vocabulary, which is taken from the weights": """
        should_pad_vocab
    """,
    "token ids that the forward pass does not use": """
        bos_token_id eos_token_id generation_config vision_token_id
    """,
}

NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (),
    # Bridge's name for use_grouped_gemm_for_dense_mlp, which reorders the gate and up rows.
    "dense_grouped_gemm": (False,),
    # Gemma 3 then gives up its causal mask, and relies on the vision model around it to supply one.
    "is_vision_language": (False,),
    "nope_layer_interval": (),
    "post_wrap_hooks": ([],),
    "pre_wrap_hooks": ([],),
    # ModelOpt may have quantised or pruned the model, in ways that the weights alone do not show.
    "restore_modelopt_state": (False,),
    "transformations": (),
    # Transformer Engine's own layer, which ignores most settings, the norm and the activation among them.
    "use_transformer_engine_full_layer_spec": (False,),
}
