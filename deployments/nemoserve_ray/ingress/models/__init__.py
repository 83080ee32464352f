"""What the ingress knows of each model: its phase, replicas and adapters, and the requests that wait for it."""
