# KubeRay makes its own Service only once every model runs. This one answers as soon as the ingress does.
# During an upgrade it sends to both clusters, so clients that stay should use KubeRay's, nemoserve-serve-svc.
apiVersion: v1
kind: Service
metadata: {name: nemoserve-early-svc}
spec:
  selector:
    app.kubernetes.io/instance: nemoserve  # The RayService's name.
    ray.io/serve: "true"  # KubeRay gives it to the workers, and to the head while its proxy answers.
  ports:
    - {name: serve, port: 8000}
    - {name: serve-grpc, port: 8001}
