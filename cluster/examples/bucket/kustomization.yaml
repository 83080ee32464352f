apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
patches:
- patch: '{"$patch": "delete", "apiVersion": "v1", "kind": "PersistentVolumeClaim",
    "metadata": {"name": "any"}}'
  target:
    kind: PersistentVolumeClaim
resources:
- ../../base
- ray.yaml
- service-account.yaml
