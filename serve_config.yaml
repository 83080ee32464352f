# This file describes a service: one endpoint, and the models behind it. It follows Ray Serve's own schema.
# nemoserve's settings are under `args`, and docs/configuration.md lists them all.
# Check this file with `nemoserve check serve_config.yaml`, and run it with `make run` or `serve run serve_config.yaml`.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:  # For Triton's gRPC clients.
  port: 8001
  grpc_servicer_functions: [nemoserve_ray.triton_servicer.add_to_server]

# Settings for Ray Serve itself, and for HAProxy, the proxy that it runs in front. Keep them in your own config.
controller_options:
  runtime_env:
    env_vars:
      # These two turn on Ray Serve's fast path. Without them, token streams lose most of their throughput.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # HAProxy reloads on every deploy. Requests that began before the reload are cut after this many seconds.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # On a busy machine HAProxy starts slowly. By default it is killed after 15 s, and `serve run` then fails.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S: "60"
      # A dead HAProxy is replaced after three failed health checks. By default those are 10 s apart.
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      # This drops request headers that are not UTF-8, to which Ray Serve would answer with a 500.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: nemoserve_ray.ingress.headers.middleware
      # An ingress that stops takes requests for this long, until HAProxy sends no more. Ctrl-C takes as long, and the
      # default is 30. Remove it behind a load balancer, which needs more time.
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"

applications:
  # The ingress: it receives every request, and passes it to the right model. It finds the models below by itself.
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
      gpu_fraction: 0.3  # If there is a GPU, the two models share it.

  # A Hugging Face model. With `min_replicas: 0`, no engine runs for it until its first request.
  - name: chat
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args:
      checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
      gpu_fraction: 0.3
      autoscaling: {min_replicas: 0, max_replicas: 1}

  # To serve your own checkpoint, uncomment the lines below. Remove the models above if you do not want them.
  # - name: my-model                        # what clients send as `model`
  #   import_path: nemoserve_ray:build_model
  #   route_prefix: null
  #   args:
  #     checkpoint: /checkpoints/my.nemo    # or a NeMo 2, Megatron-Bridge or Hugging Face folder, a Hub id, or a bucket
  #     adapter_dir: /adapters/my-model     # a LoRA adapter that you put here is served as `my-model:its-name`
  #     tensor_parallel_size: 1
  #     pipeline_parallel_size: 1
  #     cpus_per_worker: 1                  # without a GPU: the cores that each worker computes on
  #     autoscaling: {min_replicas: 1, max_replicas: 1}   # how many copies of the engine run
  #     engine: {max_num_seqs: 64}          # any other option of `vllm serve`
