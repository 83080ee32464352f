"""Attributes of Megatron-LM's `args` that the converter does not read, beyond the settings of Megatron Core.

`args` describes the whole run, so most of them have nothing to do with the model. They are those of 0.17 to 0.21, of
earlier releases back to 2023 as far as they are known, and those that the training scripts add when Model Optimizer is
installed.

HARMLESS maps a reason, which users see, to keys that change the forward pass at inference by rounding at most.
NEUTRAL maps a key that can change the model to the values, besides null, at which it does not.
"""

HARMLESS: dict[str, str] = {
    "a copy of another setting, or a flag that no longer acts": """
        cuda_graph_scope_deprecated deprecated_use_mcore_models encoder_num_layers encoder_seq_length
    """,
    "BERT, T5, retrieval and vision models, which share these arguments": """
        bert_binary_head bert_embedder_type bert_load biencoder_projection_dim biencoder_shared_query_context_model
        block_data_path classes_fraction data_per_class_fraction data_sharding decoder_seq_length dino_bottleneck_size
        dino_freeze_last_layer dino_head_hidden_size dino_local_crops_number dino_local_img_size dino_norm_last_layer
        dino_teacher_temp dino_warmup_teacher_temp dino_warmup_teacher_temp_epochs embedding_path evidence_data_path
        head_lr_mult ict_head_size ict_load img_h img_w indexer_batch_size indexer_log_interval iter_per_epoch
        mask_factor mask_prob mask_type num_channels num_classes output_bert_embeddings patch_dim query_in_block_prob
        relative_attention_max_distance relative_attention_num_buckets retriever_report_topk_accuracies
        retriever_score_scaling retriever_seq_length sample_rate short_seq_prob swin_backbone_type titles_data_path
        use_one_sent_docs vision_backbone_type vision_pretraining_type
    """,
    "bookkeeping of the training script": """
        enable_experimental model_type
    """,
    "detail of a feature that is refused when it is on": """
        export_default_te_spec export_draft_vocab_size export_eagle_algorithm export_force_local_attention
        export_freeze_mtp export_legacy_megatron export_model_type export_te_mcore_model retro_attention_gate
        retro_bert_tokenizer_type retro_bert_vocab_file retro_block_size retro_chunk_length retro_cyclic_train_iters
        retro_encoder_attention_dropout retro_encoder_hidden_dropout retro_encoder_layers retro_neighbor_dirs
        retro_num_neighbors retro_num_retrieved_chunks retro_project_dir retro_return_doc_ids retro_split_preprocessing
        retro_verify_neighbor_count retro_workdir wide_residual_learned_retention wide_residual_retention_init
        wide_residual_retention_max_forget wide_residual_streamwise_sigmoid_init_scale
    """,
    "dropout and losses, which act only in training": """
        eod_mask_loss sft_loss_log_mode
    """,
    "fault tolerance": """
        adlr_autoresume adlr_autoresume_interval calc_ft_timeouts disable_straggler_on_startup enable_ft_package
        error_injection_rate error_injection_type fault_injector_delay_start_iteration fault_injector_fault_delay
        fault_injector_fault_probabilities fault_injector_fault_types fault_injector_mtti_seconds
        fault_injector_num_ranks fault_injector_offset_seconds fault_injector_ranks fault_injector_seed
        flight_recorder_dump_on_timeout flight_recorder_dump_path flight_recorder_extra_dump_on_exec
        flight_recorder_include_only_active flight_recorder_include_stack_trace flight_recorder_trace_buffer_size
        ft_num_warmup_iters gpu_sniff_test_interval inprocess_active_world_size inprocess_barrier_timeout
        inprocess_completion_timeout inprocess_empty_cuda_cache inprocess_granularity inprocess_hard_timeout
        inprocess_heartbeat_interval inprocess_heartbeat_timeout inprocess_last_call_wait inprocess_max_iterations
        inprocess_monitor_process_interval inprocess_monitor_thread_interval inprocess_progress_watchdog_interval
        inprocess_restart inprocess_soft_timeout inprocess_termination_grace_time rerun_mode
        result_rejected_tracker_filename straggler_ctrlr_port straggler_minmax_count
    """,
    "gradients and weight updates": """
        accumulate_allreduce_grads_in_fp32 adam_beta1 adam_beta2 adam_eps apply_wd_to_qk_layernorm clip_grad
        decoupled_lr decoupled_min_lr embedding_min_norm end_weight_decay exp_avg_dtype exp_avg_sq_dtype
        freeze_all_layers grad_reduce_in_bf16 gradient_reduce_div_fusion hysteresis initial_loss_scale
        layer_wise_param_layout lion_beta1 lion_beta2 loss_scale loss_scale_window lr lr_decay_iters lr_decay_samples
        lr_decay_style lr_warmup_fraction lr_warmup_init lr_warmup_iters lr_warmup_samples lr_wsd_decay_iters
        lr_wsd_decay_samples lr_wsd_decay_style main_grads_dtype main_params_dtype min_loss_scale min_lr
        muon_coefficient_type muon_concurrent_groups muon_extra_scale_factor muon_fp32_matmul_prec muon_momentum
        muon_nesterov muon_ns_batch_size muon_num_ns_steps muon_scalar_optimizer muon_scale_mode muon_split_mla_qkv
        muon_split_qkv muon_split_qkv_per_head muon_tp_mode muon_use_nesterov muon_use_syrk no_weight_decay_cond_type
        optimizer optimizer_cpu_offload optimizer_cuda_graph optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d
        override_opt_param_scheduler rmsnorm_weight_decay_mult sgd_momentum skip_sync_grad_norm_across_mp
        start_weight_decay step_lr_rescale_schedule step_lr_rescale_warmup_samples use_layer_wise_distributed_optimizer
        use_layer_wise_param_layout use_precision_aware_optimizer use_torch_optimizer_for_cpu_offload warmup
        weight_decay weight_decay_incr_style
    """,
    "how Megatron's own inference engine runs": """
        coordinator_host decode_only_cuda_graphs disable_chunked_prefill disagg_kv_transport_backend
        enable_chunked_prefill host inference_batch_times_seqlen_threshold inference_coordinator_port
        inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens inference_disable_ep_consensus
        inference_dynamic_batching inference_dynamic_batching_allow_stale_multimodal_embeddings
        inference_dynamic_batching_async_sched_mode inference_dynamic_batching_block_size
        inference_dynamic_batching_buffer_guaranteed_fraction inference_dynamic_batching_buffer_overflow_factor
        inference_dynamic_batching_buffer_size_gb inference_dynamic_batching_chunk_size
        inference_dynamic_batching_cuda_graph_max_tokens inference_dynamic_batching_cuda_graph_mixed_prefill_count
        inference_dynamic_batching_cuda_graph_sizing_distribution inference_dynamic_batching_enable_prefix_caching
        inference_dynamic_batching_logprobs_mode inference_dynamic_batching_mamba_memory_ratio
        inference_dynamic_batching_max_requests inference_dynamic_batching_max_requests_override
        inference_dynamic_batching_max_tokens inference_dynamic_batching_max_tokens_override
        inference_dynamic_batching_media_cache_coordinator_policy inference_dynamic_batching_media_cache_routing_weight
        inference_dynamic_batching_num_cuda_graphs inference_dynamic_batching_paused_buffer_size_gb
        inference_dynamic_batching_prefix_cache_ttl_seconds inference_dynamic_batching_prefix_caching_coordinator_policy
        inference_dynamic_batching_prefix_caching_eviction_policy inference_dynamic_batching_prefix_caching_mamba_gb
        inference_dynamic_batching_prefix_caching_routing_alpha inference_dynamic_batching_sampling_backend
        inference_dynamic_batching_track_generated_token_events inference_dynamic_batching_track_paused_request_events
        inference_dynamic_batching_unified_memory_level inference_dynamic_batching_vision_embedding_cache_max_bytes
        inference_gc_mode inference_logging_step_interval inference_max_batch_size inference_max_requests
        inference_max_seq_length inference_shards inference_shortcut_moe_overlap inference_text_gen_server_logging
        inference_use_synchronous_zmq_collectives inference_wandb_logging inference_wandb_logging_step_interval
        initialize_socket_comms kv_cache_management_mode mamba_inference_conv_states_dtype
        mamba_inference_ssm_states_dtype mamba_replay_buffer_len mamba_replay_ssm max_tokens_to_oom
        num_speculative_tokens offset_sampling_seed_by_dp_rank static_kv_memory_pointers use_legacy_static_engine
    """,
    "initialisation": """
        data_parallel_random_init init_method_xavier_uniform moe_upcycling_granularity moe_use_upcycling
    """,
    "kernels and precision": """
        bias_swiglu_fusion disable_jit_fuser disable_mamba_mem_eff_path fallback_to_eager_attn fp4_param_gather fp8_e4m3
        fp8_hybrid fp8_param_gather keep_fp8_transpose_cache keep_fp8_transpose_cache_when_using_custom_fsdp
        kitchen_config_file kitchen_recipe_number no_persist_layer_norm te_precision_config_file
        triton_autotune_block_sizes triton_autotune_chaos triton_autotune_config_invariant
        triton_autotune_enumerate_autotuners triton_autotune_mode triton_autotune_modules triton_autotune_on_miss
        triton_autotune_record_path triton_autotune_table_path triton_autotune_verify_every
        triton_autotune_verify_strict use_flash_attn
    """,
    "length, evaluation and progress of the run": """
        consumed_train_bins consumed_train_samples consumed_valid_samples curr_iteration do_test do_train do_valid
        eval_interval eval_iters exit_duration_in_mins exit_interval exit_on_missing_checkpoint exit_signal
        exit_signal_handler exit_signal_handler_for_dataloader exit_signal_handler_for_training full_validation
        iteration iterations_to_skip max_steps multiple_validation_sets num_floating_point_operations_so_far skip_train
        skipped_train_samples start_eval_at_iter train_full_dataset train_iters train_samples train_sync_interval
        validation_set_names
    """,
    "logging, checks and random seeds": """
        app_tag_run_name app_tag_run_version check_for_large_grads check_for_nan_in_loss_and_grad check_for_spiky_loss
        check_optimizer_step_success check_weight_hash_across_dp_replicas_interval dump_param_to_param_group_map
        enable_one_logger log_batch_size_to_tensorboard log_device_memory_used log_energy log_interval
        log_learning_rate_to_tensorboard log_loss_scale_to_tensorboard log_memory_interval log_memory_to_tensorboard
        log_num_zeros_in_grad log_params_norm log_progress log_straggler log_throughput log_timers_to_tensorboard
        log_validation_ppl_to_tensorboard log_world_size_to_tensorboard logging_level memory_snapshot_path
        moe_routing_trace_capture_hidden_states moe_routing_trace_capture_logits moe_routing_trace_dump_weights
        moe_routing_trace_max_training_iters moe_routing_trace_path nvtx_ranges one_logger_async one_logger_entity
        one_logger_project one_logger_run_name otel_enabled otel_service_name otel_span_groups profile profile_ranks
        profile_step_end profile_step_start pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra
        pytorch_profiler_collect_shapes record_memory_history record_shapes run_workload_inspector_server
        save_activations_interval save_dgrads_interval save_params_interval save_tokens_per_expert_interval
        save_wgrads_interval seed spiky_loss_factor te_rng_tracker tensor_metrics tensorboard_dir
        tensorboard_log_interval tensorboard_queue_size timing_log_level timing_log_option use_pytorch_profiler
        wandb_entity wandb_exp_name wandb_project wandb_run_id wandb_save_dir
    """,
    "parallelism and communication": """
        DDP_impl align_grad_reduce align_param_gather batch_parallel_size create_all_gather_group
        create_separate_param_all_gather_groups data_parallel_sharding_strategy data_parallel_size
        ddp_average_in_collective ddp_bucket_size ddp_num_buckets ddp_pad_buckets_for_high_nccl_busbw
        ddp_param_name_patterns_for_fp32_local_accumulation ddp_reduce_scatter_with_fp32_accumulation
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers delay_grad_reduce delay_param_gather
        disable_symmetric_registration distributed_backend distributed_timeout_minutes
        distributed_timeout_seconds_after_init enable_full_sharding_in_hsdp enable_gloo_process_groups
        encoder_pipeline_model_parallel_size encoder_tensor_model_parallel_size expert_data_parallel_sharding_strategy
        expert_num_distributed_optimizer_instances expert_outer_dp_sharding_strategy expert_parallel
        external_gpu_device_mapping fake_process_group fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer
        fsdp_manual_registration gtp_remat_num_sequence_shards gtp_remat_reduce_scatter_with_fp32_accumulation
        hfsdp_param_gather_overlap high_priority_stream_groups lazy_mpu_init local_rank
        megatron_fsdp_enable_fine_grained_param_gather megatron_fsdp_grad_comm_dtype megatron_fsdp_main_grads_dtype
        megatron_fsdp_main_params_dtype megatron_fsdp_max_pool_double_buffer megatron_fsdp_padded_shards
        megatron_fsdp_version model_parallel_size nccl_communicator_config_path nccl_ub
        num_distributed_optimizer_instances num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
        outer_dp_sharding_strategy overlap_grad_reduce overlap_outer_communication overlap_param_gather
        overlap_param_gather_with_optimizer_step rank reuse_grad_buf_for_mxfp8_param_ag
        scatter_gather_tensors_in_pipeline sharp_enabled_group standalone_embedding_stage
        suggested_communication_unit_size torch_fsdp2_reshard_after_forward tp_comm_overlap_cfg
        transformer_pipeline_model_parallel_size use_contiguous_buffers_in_local_ddp use_custom_fsdp
        use_distributed_optimizer use_gloo_process_groups use_megatron_fsdp use_sharp use_torch_fsdp2
        use_tp_pp_dp_mapping world_size
    """,
    "recomputation and offloading, which save memory": """
        checkpoint_activations empty_unused_memory_level eval_empty_cuda_cache manual_gc manual_gc_eval
        manual_gc_interval pin_cpu_grads pin_cpu_params recompute_activations
    """,
    "reinforcement learning and distillation, which act only in training": """
        export_kd_cfg export_kd_finalize export_kd_teacher_ckpt_format export_kd_teacher_load
        export_kd_teacher_model_config grpo_clamp_eps_lower grpo_clamp_eps_upper grpo_default_temperature
        grpo_default_top_p grpo_entropy_term_weight grpo_filter_groups_with_same_reward grpo_group_size grpo_iterations
        grpo_kl_beta grpo_prompts_per_step grpo_samples_per_iteration langrl_env_config langrl_external_server
        langrl_inference_server_conversation_template langrl_inference_server_type logits_load_decode_threads
        logits_load_dir logits_load_directory logits_load_ignore_errors logits_load_ignore_hash
        logits_load_kd_loss_alpha logits_load_loss_alpha logits_load_msc_prefetch_depth logits_load_prefetch_factor
        logits_save_dir logits_save_directory logits_save_dtype logits_save_min_k logits_save_top_k logits_save_top_p
        logits_save_top_p_min_k perform_rl_step refit_execution_batch_bytes refit_method
        rl_calculate_intra_group_similarity rl_consumption_granularity rl_default_temperature rl_default_top_k
        rl_default_top_p rl_durable_rollout_bank rl_enforce_generation_order rl_generation_batch_size rl_generation_lag
        rl_importance_sampling_truncation_coef rl_inference_expert_model_parallel_size
        rl_inference_expert_tensor_model_parallel_size rl_inference_logprobs_is_correction
        rl_inference_model_unified_memory_level rl_inference_parsers rl_inference_pipeline_model_parallel_size
        rl_inference_tensor_model_parallel_size rl_kv_cache_management_mode rl_max_inflight_requests
        rl_num_parallel_generation_batches rl_num_parallel_generations rl_offload_inference_model_weights
        rl_offload_inference_model_weights_when_idle rl_offload_kv_cache_during_training
        rl_offload_optimizer_during_inference rl_parallel_generation_tasks rl_partial_rollouts rl_persist_cuda_graphs
        rl_profile rl_profile_dir rl_prompts_per_eval rl_remove_kv_cache_during_training rl_reset_cuda_graphs
        rl_rollout_bank_dir rl_rollout_bank_max_bytes rl_rollout_only rl_sequence_packing_algo
        rl_sequence_packing_bin_size rl_sequence_packing_max_sequences_per_bin rl_skip_bos_token
        rl_submission_granularity rl_training_cuda_graphs rl_use_sequence_packing rl_verify_model_weights_swap
    """,
    "saving and loading of checkpoints": """
        async_ckpt_cpu_priority async_ckpt_io_priority async_ckpt_use_cpu_shm async_save async_strategy
        async_write_results_mp_mode auto_detect_ckpt_format ckpt_assume_constant_structure ckpt_convert_format
        ckpt_convert_save ckpt_convert_update_legacy_dist_opt_format ckpt_drop_redundant_extra_state ckpt_format
        ckpt_fully_parallel_load ckpt_fully_parallel_load_exchange_algo ckpt_fully_parallel_load_per_rank_objects
        ckpt_fully_parallel_load_process_group ckpt_fully_parallel_save ckpt_fully_parallel_save_deprecated
        ckpt_fully_parallel_save_process_group ckpt_load_validate_sharding_integrity ckpt_pg_tensors_cache_create
        ckpt_pg_tensors_cache_path ckpt_step disable_msc_deprecated dist_ckpt_format dist_ckpt_format_deprecated
        dist_ckpt_optim_fully_reshardable dist_ckpt_save_pre_mcore_014 dist_ckpt_strictness dist_ckpt_workers
        distrib_optim_fully_reshardable_mem_efficient enable_msc finetune load load_main_params_from_ckpt
        load_model_opt_format no_load_optim no_load_rng no_save_optim no_save_rng non_persistent_ckpt_type
        non_persistent_global_ckpt_dir non_persistent_local_ckpt_algo non_persistent_local_ckpt_dir
        non_persistent_save_interval override_ckpt_iteration pretrained_checkpoint replication replication_factor
        replication_jump save save_interval save_retain_interval save_tokenizer_assets stream_ckpt_dequant
        strict_fsdp_dtensor_load use_checkpoint_args use_checkpoint_opt_param_scheduler use_dist_ckpt
        use_dist_ckpt_deprecated use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
        use_tokenizer_model_from_checkpoint_args verify_integrity
    """,
    "size of the vocabulary, which is taken from the weights": """
        pad_vocab_size padded_vocab_size
    """,
    "the tokenizer, which is converted separately": """
        chat_template legacy_tokenizer merge_file metadata_path null_tokenizer_eod_id null_tokenizer_pad_id
        special_tokens tiktoken_num_special_tokens tiktoken_pattern tiktoken_special_tokens
        tokenizer_hf_include_special_tokens tokenizer_hf_no_include_special_tokens tokenizer_hf_no_use_fast
        tokenizer_hf_use_fast tokenizer_metadata tokenizer_model tokenizer_sentencepiece_ignore_extra_whitespaces
        tokenizer_sentencepiece_legacy tokenizer_special_tokens tokenizer_type trust_remote_code use_gigatoken
        vocab_extra_ids vocab_file
    """,
    # The two reset_ keys keep packed documents apart. Each document is then seen as a prompt of its own would be.
    "training data and batching": """
        _is_global_batch_size_explicitly_specified allow_ambiguous_pad_tokens batch_size
        create_attention_mask_in_dataloader data_args_path data_cache_path data_impl data_path
        dataloader_defer_npy_index_mmap dataloader_fast_cache_load dataloader_inter_document_masking dataloader_type
        decrease_batch_size_if_needed eval_global_batch_size eval_micro_batch_size fim_data fim_eod_token
        fim_fragment_rate fim_middle_token fim_no_prefix fim_pad_token fim_prefix_token fim_rate fim_split_sample
        fim_spm_rate fim_suffix_token finetune_data_split finetune_hf_dataset global_batch_size micro_batch_size
        mid_level_dataset_surplus mmap_bin_files mmap_warmup mock_data num_dataset_builder_threads num_workers
        object_storage_cache_path per_dataset_sequences_path per_split_data_args_path persistent_workers
        phase_transition_iterations pin_memory rampup_batch_size renormalize_blend_weights reset_attention_mask
        reset_position_ids s3_cache_path sft sft_mock_dataset_config_json sft_tokenizer_prompt_format split
        step_batch_size_schedule test_data_path train_data_path use_varlen_dataset valid_data_path
        varlen_mock_dataset_config_json varlen_sbhd_validation
    """,
}

NEUTRAL: dict[str, tuple[object, ...]] = {
    "decoder_num_layers": (),
    "enable_gpt_oss": (False,),
    "export_kv_cache_quant": (False, "none"),
    "export_moe_apply_probs_on_input": (False,),
    "export_num_eagle_layers": (0,),
    "export_num_medusa_heads": (0,),
    "export_num_mtp": (0,),
    "export_offline_model": (False,),
    "export_qk_l2_norm": (False,),
    "export_quant_cfg": ("None",),
    "export_real_quant_cfg": ("None",),
    # An earlier name of experimental_attention_variant.
    "linear_attention_type": (),
    # Model Optimizer records what it did to the model in files of its own.
    "modelopt_enabled": (False,),
    # In the legacy model it puts GELU in the place of SwiGLU and squared ReLU.
    "onnx_safe": (False,),
    "retro_add_retriever": (False,),
    "vision_pretraining": (False,),
    "wide_residual_num_streams": (),
    # The model's settings then come from that file.
    "yaml_cfg": (),
}
