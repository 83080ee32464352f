# This serves an embedder, a reranker and a chat model behind one endpoint.
# Run it with `make run CONFIG=examples/retrieval/serve_config.yaml`, and then run ask.py.
# You can replace each `checkpoint` with a NeMo checkpoint. nemoserve detects what kind of model it is.
http_options:
  host: 127.0.0.1
  port: 8000

controller_options:  # The serve_config.yaml at the root of the repository explains these.
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S: "60"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: nemoserve_ray.ingress.headers.middleware
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"

applications:
  - name: nemoserve
    import_path: nemoserve_ray:build_ingress

  - name: embedder
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args: {checkpoint: sentence-transformers/all-MiniLM-L6-v2, dtype: float32, cpus_per_worker: 0.5, gpu_fraction: 0.1}

  - name: reranker
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args: {checkpoint: cross-encoder/ms-marco-MiniLM-L6-v2, dtype: float32, cpus_per_worker: 0.5, gpu_fraction: 0.1}

  - name: generator
    import_path: nemoserve_ray:build_model
    route_prefix: null
    args: {checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct, gpu_fraction: 0.3}
