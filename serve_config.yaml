# Ray Serve's own schema; nemoserve's settings are under `args`. docs/configuration.md lists them all.
# Check this file with `nemoserve check serve_config.yaml`, and run it with `make run` or `serve run serve_config.yaml`.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:  # For Triton's gRPC clients.
  port: 8001
  grpc_servicer_functions: [nemoserve_ray.triton_servicer.add_to_server]

controller_options:
  runtime_env:
    env_vars:
      # Serve's fast path. Without these two it loses most of the throughput of a token stream.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # HAProxy reloads whenever the deployments change, and cuts the requests that it began before after this long.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # On a busy machine HAProxy starts slowly. Serve would kill it after 15 s, and `serve run` would fail.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S: "60"
      # Serve replaces a dead HAProxy after three failed checks, which would be 10 s apart.
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      # Drops headers that are not UTF-8, for which Serve would answer 500.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: nemoserve_ray.ingress.headers.middleware
      # Lets Ctrl-C end at once. Remove it behind a load balancer, which needs the time to stop sending.
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "0"

applications:
  # The one endpoint. It finds the models below by itself.
  - name: nemoserve
    import_path: nemoserve_ray:build_ingress

  # A tiny chat model, trained and saved by NeMo, that knows the capitals of 100 countries.
  - name: atlas
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args:
      checkpoint: examples/atlas.nemo
      adapters:  # NeMo LoRA adapters, which clients call `atlas:json` and `atlas:pirate`.
        json: examples/adapters/json.nemo
        pirate: examples/adapters/pirate.nemo
      lora_uids: [json, pirate]  # Triton's clients may call them "0" and "1".
      gpu_fraction: 0.3  # Where there is a GPU, both models share one.

  # A Hugging Face model, at zero replicas until its first request.
  - name: chat
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args:
      checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
      gpu_fraction: 0.3
      autoscaling: {min_replicas: 0, max_replicas: 1}

  # Your own checkpoint: remove the `#`s, and the models above if you do not want them.
  # - name: my-model                        # what clients send as `model`
  #   import_path: nemoserve_ray:build_model
  #   route_prefix: null
  #   args:
  #     checkpoint: /checkpoints/my.nemo    # or a NeMo 2, Megatron-Bridge or Hugging Face folder, a Hub id, or s3://
  #     adapter_dir: /adapters/my-model     # a LoRA adapter that lands here is served as `my-model:its-name`
  #     tensor_parallel_size: 1
  #     pipeline_parallel_size: 1
  #     cpus_per_worker: 1                  # without a GPU: the cores that each worker computes on
  #     autoscaling: {min_replicas: 1, max_replicas: 1}
  #     engine: {max_num_seqs: 64}          # any other option of `vllm serve`
