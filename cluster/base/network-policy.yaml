# Ray's and Serve's own ports go round the API keys, so only the two that take keys are open to everyone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nemoserve}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: nemoserve}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
    # Among our own pods any port is open, since the replicas' channels, NCCL and NIXL choose theirs as they start.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: nemoserve}
    # KubeRay deploys the config through the dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: 8080}]
