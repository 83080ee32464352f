# Prometheus rules. Scrape the port `metrics` of every pod.
groups:
  - name: nemoserve
    rules:
      - alert: NemoserveAbsent
        expr: absent(ray_nemoserve_model_ready)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No ingress reports any model."}
      - alert: NemoserveModelNotReady
        expr: max by (model) (ray_nemoserve_model_ready) == 0
        for: 20m  # A conversion and a start fit in this.
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} cannot answer. `nemoserve status` has the cause."}
      - alert: NemoserveErrors
        expr: |
          sum by (model) (rate(ray_nemoserve_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(ray_nemoserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests to {{ $labels.model }} fail."}
      - alert: NemoserveShedding
        expr: sum by (model) (rate(ray_nemoserve_shed_requests_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The queue of {{ $labels.model }} is full. Raise its max_replicas."}
      - alert: NemoserveSlowFirstToken
        expr: histogram_quantile(0.99, sum by (model, le) (rate(ray_nemoserve_first_token_seconds_bucket[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "1% of the streams of {{ $labels.model }} wait over 10 s for their first token."}
      - alert: NemoserveLosingReplicas
        expr: sum by (model) (increase(ray_nemoserve_resumptions_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.model }} keep losing their replica."}
      - alert: NemoserveKvCacheFull
        expr: avg by (model_name) (ray_vllm_kv_cache_usage_perc) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The KV cache of {{ $labels.model_name }} is full. Lower its target_ongoing_requests."}
      - alert: NemoserveAdapterRefused
        expr: sum by (model) (increase(ray_nemoserve_conversions_total{outcome="refused"}[15m])) > 0
        labels: {severity: info}
        annotations: {summary: "An adapter of {{ $labels.model }} was refused. `nemoserve status` has the cause."}
