"""Settings of Megatron Core 0.5 to 0.21 that the converter does not read. They apply to every training stack.

They are the fields of its parallel, transformer, latent attention and heterogeneous configs, and the arguments of its
GPT, Mamba and hybrid models that the stacks record beside those.

HARMLESS maps a reason, which users see, to keys that change the forward pass at inference by rounding at most.
NEUTRAL maps a key that can change the model to the values, besides null, at which it does not.
"""

from itertools import permutations

_PLAIN_TOP_K = ("aux_loss", "global_aux_loss", "none", "seq_aux_loss")

HARMLESS: dict[str, str] = {
    "batching and packing of sequences": """
        gdn_conv_pad_alignment max_seq_length_per_sample max_seqlen_per_dp_cp_rank pad_packed_seq_alignment
        sequence_packing_scheduler variable_seq_lengths
    """,
    "CUDA graphs": """
        cuda_graph_impl cuda_graph_modules cuda_graph_pair_hybrid_layers cuda_graph_retain_backward_graph
        cuda_graph_scope cuda_graph_thd_max_packed_sequences cuda_graph_use_single_mempool cuda_graph_warmup_steps
        enable_cuda_graph external_cuda_graph inference_cuda_graph_scope moe_pad_experts_for_cuda_graph_inference
    """,
    "detail of a feature that is refused when it is on": """
        csa_compress_ratios csa_compress_rotary_base csa_dense_mode csa_window_size dsa_fwd_use_dense_attn
        dsa_indexer_head_dim dsa_indexer_k_norm_epsilon dsa_indexer_k_norm_fp32 dsa_indexer_kpool
        dsa_indexer_kpool_always_select_tail dsa_indexer_kpool_use_quantization dsa_indexer_loss_coeff dsa_indexer_mode
        dsa_indexer_n_heads dsa_indexer_qk_proj_use_quantization dsa_indexer_rope_interleaved
        dsa_indexer_rotate_activation dsa_indexer_scoring_relu dsa_indexer_skip_topk_offset dsa_indexer_topk
        dsa_indexer_topk_freq dsa_indexer_use_sparse_loss dsa_indexer_weights_proj_output_dtype
        dsa_indexer_weights_proj_use_quantization dsa_kernel_backend dsa_reset_indexer_on_load gdp_cutedsl_kernel
        gdp_g_clamp_value gdp_num_chunk_states_to_recompute gdp_num_householder hash_moe_vocab_size mhc_fused_backend
        mhc_init_gating_factor mhc_keep_mappings_in_fp32 mhc_learned_output_contract mhc_norm_eps_inside_sqrt
        mhc_num_residual_streams mhc_recompute_attn_cuda_graph_split mhc_recompute_layer_num mhc_sinkhorn_iterations
        moe_megakernel_backend_config moe_router_qb_num_bins moe_router_quantile_balancing_ema
        moe_router_quantile_balancing_estimation_scope moe_shortcut_disable_mtp moe_shortcut_parallel
        moe_shortcut_post_norm moe_use_norm_before_up_proj mup_attn_scale_power mup_base_head_dim mup_base_hidden_size
        mup_embedding_mult mup_output_mult mup_width_mult output_projection_groups output_projection_lora_rank
        residual_stream_recompute_num_layers use_fused_mhc
    """,
    "dropout and losses, which act only in training": """
        attention_dropout calculate_per_token_loss cross_entropy_fusion_impl cross_entropy_loss_fusion
        cross_entropy_mxfp8_grad experimental_attention_variant_loss_scale_func fp16_lm_cross_entropy hidden_dropout
        moe_aux_loss_coeff moe_input_jitter_eps moe_router_aux_loss_fusion moe_z_loss_coeff
    """,
    # qk_clip rescales the weights themselves after a step, so the checkpoint already holds its effect.
    "gradients and weight updates": """
        defer_embedding_wgrad_compute delay_wgrad_compute finalize_model_grads_func grad_scale_func grad_sync_func
        gradient_accumulation_fusion moe_enable_routing_replay moe_grad_scale_func moe_router_bias_update_rate
        moe_router_skip_muon no_sync_func param_sync_func qk_clip qk_clip_alpha qk_clip_threshold wgrad_deferral_limit
    """,
    "how Megatron's own inference engine runs": """
        cache_mla_latents flash_decode inference_disable_triton_nvls_kernels inference_flashinfer_mxfp8_token_capacity
        inference_fuse_tp_communication inference_grouped_gemm_backend inference_moe_disable_fused_quant_kernels
        inference_moe_nvfp4_recipe inference_moe_router_backend inference_moe_token_dispatcher_type
        nccl_all_reduce_for_prefill use_inference_optimized_layers
    """,
    "initialisation": """
        embedding_init_method embedding_init_method_std init_method init_method_std init_model_with_meta_device
        output_layer_init_method perform_initialization use_cpu_initialization
    """,
    # apply_query_key_layer_scaling divides the scores by the layer number, and the softmax multiplies it back.
    # Saving splits the weights that moe_single_grouped_weight and mla_down_proj_fusion join.
    "kernels and precision": """
        activation_func_fp8_input_store apply_query_key_layer_scaling apply_rope_fusion attention_backend
        attention_softmax_in_fp32 autocast_dtype batch_invariant_backend batch_invariant_collective batch_invariant_mode
        batch_invariant_peer_tp_size bf16 bias_dropout_fusion deterministic_mode disable_bf16_reduced_precision_matmul
        enable_autocast first_last_layers_bf16 flash_attention_version fp16 fp32_residual_connection fp4 fp4_param
        fp4_quantizer_factory fp4_recipe fp4_recipe_attrs fp8 fp8_amax_compute_algo fp8_amax_history_len
        fp8_dot_product_attention fp8_interval fp8_margin fp8_multi_head_attention fp8_output_proj fp8_param
        fp8_quantizer_factory fp8_recipe fp8_recipe_attrs fp8_wgrad fused_residual_rmsnorm fused_single_qkv_rope
        gdn_gated_output_norm_fusion gdn_kernel_backend gdn_pre_gated_delta_rule_fusion kitchen_attention_backend
        logit_dtype mamba_kernel_backend mamba_training_ssm_states_dtype masked_softmax_fusion
        memory_efficient_layer_norm mla_down_proj_fusion mla_proj_use_quantization moe_ep_invariant_combine
        moe_grouped_gemm moe_permute_fusion moe_router_dtype moe_router_fusion moe_router_padding_for_fp8
        moe_router_padding_for_quantization moe_single_grouped_bias moe_single_grouped_weight
        moe_training_matches_inference moe_use_grouped_tensor moe_use_legacy_grouped_gemm num_layers_at_end_in_bf16
        num_layers_at_start_in_bf16 params_dtype persist_layer_norm pipeline_dtype quant_recipe rmsnorm_impl
        tp_only_amax_red transformer_impl use_fused_mla_kv_rope_quant use_fused_mla_q_uproj
        use_fused_weighted_squared_relu use_grouped_gemm_for_shared_expert use_kitchen use_kitchen_attention
        use_mamba_mem_eff_path
    """,
    "limits on the tokens an expert takes, which serving does not apply": """
        moe_expert_rank_capacity_factor moe_pad_expert_input_to_capacity moe_token_drop_policy moe_token_dropping
    """,
    "logging, checks and random seeds": """
        barrier_with_L1_time config_logger_dir inference_rng_tracker inference_sampling_seed log_max_attention_logit
        moe_per_layer_logging test_mode timers use_te_rng_tracker
    """,
    "multi-token prediction, whose layers are dropped": """
        freeze_base_model_for_mtp keep_mtp_in_bf16 mtp_block_spec mtp_ce_loss_weight mtp_detach_heads
        mtp_grad_scale_func mtp_hsm mtp_hybrid_override_pattern mtp_kd_logit_temperature mtp_kd_loss_scale
        mtp_kl_loss_weight mtp_loss_early_backward mtp_loss_scaling_factor mtp_normalize_loss_by_main_tokens
        mtp_num_layers mtp_standalone mtp_use_repeated_layer
    """,
    "naming of the saved layers, which is taken from the weights": """
        hetereogenous_dist_checkpoint
    """,
    "parallelism and communication": """
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split async_tensor_model_parallel_allreduce
        attention_cp_layout batch_p2p_comm batch_p2p_sync context_parallel_size cp_comm_type dynamic_context_parallel
        expert_gtp_weight_remat_size expert_model_parallel_size expert_tensor_parallel_num_weight_shards
        expert_tensor_parallel_size first_pipeline_num_layers gtp_expert_remat_nccl_ub gtp_remat_nccl_ub
        gtp_remat_opt_in_modules gtp_weight_remat_size hierarchical_context_parallel_sizes high_priority_a2a_comm_stream
        hybrid_context_parallel last_pipeline_num_layers linear_cp_layout linear_cp_mode
        microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size moe_combine_bwd_dtype moe_deepep_num_sms
        moe_dispatch_fwd_dtype moe_enable_deepep moe_extended_tp moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms
        moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
        moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_routing_map_mode
        moe_ncclep_static_shape moe_ncclep_zero_copy moe_permute_fusion_into_hybridep moe_shared_expert_overlap
        moe_token_dispatcher_type moe_virtual_expert_load_balance num_layers_in_first_pipeline_stage
        num_layers_in_last_pipeline_stage overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm
        overlap_p2p_comm overlap_p2p_comm_warmup_flush parallel_output pipeline_model_parallel_comm_backend
        pipeline_model_parallel_layout pipeline_model_parallel_size pipeline_model_parallel_split_rank
        scatter_embedding_sequence_parallel sequence_parallel symmetric_ar_type tensor_model_parallel_size
        tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards tp_comm_atomic_ag tp_comm_atomic_rs
        tp_comm_bootstrap_backend tp_comm_bulk_dgrad tp_comm_bulk_wgrad tp_comm_overlap tp_comm_overlap_ag
        tp_comm_overlap_disable_fc1 tp_comm_overlap_disable_qkv tp_comm_overlap_rs tp_comm_overlap_rs_dgrad
        tp_comm_split_ag tp_comm_split_rs use_ring_exchange_p2p virtual_pipeline_model_parallel_size
    """,
    "recomputation and offloading, which save memory": """
        _cpu_offloading_context activation_offload_fraction clone_scatter_output_in_embedding cpu_offloading
        cpu_offloading_activations cpu_offloading_double_buffering cpu_offloading_num_layers
        cpu_offloading_retain_pinned_cpu_buffers cpu_offloading_weights deallocate_pipeline_outputs
        delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks disable_parameter_transpose_cache
        distribute_saved_activations ep_overlap_early_attn_memory_release fine_grained_activation_offloading
        fine_grained_offloading_buffer_size_gib fine_grained_offloading_max_inflight_offloads min_offloaded_tensor_size
        mlp_chunks_for_prefill mlp_chunks_for_training moe_layer_recompute moe_paged_stash
        moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
        num_microbatches_with_partial_activation_checkpoints offload_modules recompute_granularity recompute_method
        recompute_modules recompute_num_layers
    """,
    "size of the vocabulary, which is taken from the weights": """
        make_vocab_size_divisible_by vocab_size
    """,
}

NEUTRAL: dict[str, tuple[object, ...]] = {
    "activation_func_tanh_clamp_scale": (),
    "activation_func_tanh_clamp_scale_linear": (),
    "apply_residual_connection_post_layernorm": (False,),
    "enable_mhc_connections": (False,),
    "heterogeneous_block_specs": (False,),
    "heterogeneous_layers_config_path": ("",),
    "hybrid_layer_config_list": (),
    "moe_apply_probs_on_input": (False,),
    "moe_latent_size": (),
    # Hands the whole expert computation to code outside Megatron.
    "moe_megakernel_backend": (),
    # Gate and up rows alternate in blocks, under the usual name and shape. Bridge 0.8 restores the order as it saves.
    # Megatron-LM does not, and Bridge 0.5 and 0.6 try to but pass over the kind of entry that holds these weights.
    "moe_mlp_glu_interleave_size": (),
    "moe_num_hash_layers": (0,),
    "moe_router_force_biased": (),
    "moe_router_force_load_balancing": (False,),
    # Sinkhorn and quantile balancing change the scores or the choice at inference too. Losses may come as a list.
    "moe_router_load_balancing_type": (
        *_PLAIN_TOP_K,
        *(list(names) for count in range(1, len(_PLAIN_TOP_K) + 1) for names in permutations(_PLAIN_TOP_K, count)),
    ),
    # An old way to ask for grouped routing, with as many groups as there were expert-parallel ranks.
    "moe_router_topk_limited_devices": (),
    "moe_shared_expert_glu_interleave_size": (),
    "moe_shortcut_connection": (False,),
    "per_block_parameters": ([],),
    "qk_l2_norm": (False,),
    # Its kernel reads the gate and up rows of a dense MLP as alternating blocks of 32.
    "use_grouped_gemm_for_dense_mlp": (False,),
    "use_mup": (False,),
    "wide_residual": (),
}
