"""Write the KubeRay manifests that `nemoserve manifest` prints: a RayService from a serve config, or a RayJob.

`manifests` is the place to start. Only `draining` runs inside a pod, and nothing here talks to Kubernetes.
"""
