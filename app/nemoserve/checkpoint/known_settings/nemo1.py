"""Top-level settings of a NeMo 1 GPT model that the converter does not read, beyond those of Megatron Core.

They cover pretraining, fine-tuning and NeMo-Aligner, from 2021 to the last releases that write this format. A section,
such as `optim`, counts as one key. Keys that NeMo 1 never looks at but that seem to shape the model are left out, so
that they draw a warning.

HARMLESS maps a reason, which users see, to keys that change the forward pass at inference by rounding at most.
NEUTRAL maps a key that can change the model to the values, besides null, at which it does not.
NEUTRAL_BEFORE_MCORE does the same for keys that act only without `mcore_gpt`. There it comes before HARMLESS.
"""

HARMLESS: dict[str, str] = {
    "alignment and distillation, which act only in training": """
        dpo grpo kd_teacher_restore_from_path knowledge_distillation kto ppo reinforce rs spin steerlm2
    """,
    "detail of a feature that is refused when it is on": """
        existing_prompt_tags new_prompt_init_methods new_prompt_init_text new_prompt_tags num_prompt_tokens
    """,
    "dropout and losses, which act only in training": """
        answer_only_loss calc_loss_on_answer_only ffn_dropout use_loss_mask
    """,
    "gradients and weight updates": """
        async_grad_allreduce distributed_adam_bucket_merge_size do_layer_norm_weight_decay freeze_updates
        grad_allreduce_chunk_size_mb grad_div_ar_fusion gradient_as_bucket_view hysteresis native_amp_growth_interval
        native_amp_init_scale optim optim_param_groups reset_lr reset_lr_steps with_fp32_embedding_grads
    """,
    "how NeMo itself generates text": """
        inference
    """,
    "ignored by models built on Megatron Core": """
        megatron_legacy normalize_attention_scores onnx_safe
    """,
    # NeMo gives Megatron a fixed false for the first of these, and hands the second to a function that drops it.
    "ignored by NeMo 1": """
        apply_residual_connection_post_layernorm attention_type
    """,
    "initialisation": """
        init_from_nemo_model init_from_pretrained_model init_from_ptl_ckpt init_strict use_scaled_init_method
    """,
    "kernels and precision": """
        bias_dropout_add_fusion enable_vboost force_head_dtype fp8_e4m3 fp8_hybrid fp8_params fused_bf16 fused_fp16
        get_attention_mask_from_fusion megatron_amp_O2 precision reduce_amax transformer_engine use_emha
        use_flash_attention
    """,
    "logging, checks and random seeds": """
        apex_transformer_log_level chakra_profile dump_debug_info dump_debug_info_to_file enable_megatron_timers
        log_token_counts megatron_timer_kwargs memory_profile nsys_profile seed skip_train
    """,
    "parallelism and communication": """
        cluster_type ddp_overlap fsdp fsdp_cpu_offload fsdp_grad_reduce_dtype fsdp_limit_all_gathers
        fsdp_sharding_strategy fsdp_use_orig_params nccl_communicator_config_path sharp sync_batch_comm
        tensor_model_parallel_world_size ub_tp_comm_bootstrap_backend ub_tp_comm_overlap ub_tp_comm_overlap_cfg
        use_tp_pp_dp_mapping validation_param_sync_overlap
    """,
    "recomputation and offloading, which save memory": """
        activations_checkpoint_granularity activations_checkpoint_layers_per_pipeline activations_checkpoint_method
        activations_checkpoint_num_layers gc_interval num_micro_batches_with_partial_activation_checkpoints
        offload_adam_states
    """,
    "saving and loading of checkpoints": """
        ckpt_optim_fully_reshardable dist_ckpt_assume_constant_structure dist_ckpt_format dist_ckpt_load_on_device
        dist_ckpt_load_strictness dist_ckpt_parallel_dist_opt dist_ckpt_parallel_load dist_ckpt_parallel_save
        dist_ckpt_parallel_save_within_dp dist_ckpt_torch_dist_multiproc distrib_optim_fully_reshardable_mem_efficient
        fsdp_sharded_checkpoint nemo_path nemo_version overwrite_base_config restore_from_ckpt restore_from_path
        resume_from_checkpoint save_nemo_on_validation_end skip_fp8_attention_checkpoint_load
    """,
    "size of the vocabulary, which is taken from the weights": """
        override_vocab_size padded_vocab_size
    """,
    "the adapter, which is converted separately": """
        peft
    """,
    "the head of a reward model, which leaves the layers below it as they are": """
        regression reward_model_type
    """,
    "the tokenizer, which is converted separately": """
        tokenizer
    """,
    "training data and batching": """
        forward_micro_batch_size global_batch_size micro_batch_size rampup_batch_size sep_id test_ds
        train_ds valid_ds validation_ds
    """,
}

NEUTRAL: dict[str, tuple[object, ...]] = {
    "adapter_tuning": (),
    "drop_layers": ([],),
    "headscale": (False,),
    "hyena": (),
    "mcore_bert": (False,),
    "output_sequence": (False,),
    # False marks an embedding or reranking model, which has no output layer.
    "post_process": (True,),
    "pre_process": (True,),
    "reward_standardization": (),
    "transformer_block_type": ("pre_ln",),
    "use_avg_pool": (False,),
    "use_soft_prompts": (False,),
}

NEUTRAL_BEFORE_MCORE: dict[str, tuple[object, ...]] = {
    "megatron_legacy": (False,),
    "normalize_attention_scores": (True,),
    # It puts GELU in the place of SiLU, ReLU and squared ReLU.
    "onnx_safe": (False,),
    # Transformer Engine's whole layer has other tensor names, and is not told the activation or whether to use biases.
    "transformer_engine": (False,),
}
