apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [claims.yaml, early-service.yaml, network-policy.yaml]
