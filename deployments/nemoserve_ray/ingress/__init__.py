"""The ingress: the one Serve application that clients talk to. It checks each request and sends it to a replica.

`deployment` is the Serve deployment, and `http_app` assembles its HTTP API. The protocols are in `openai/` and
`triton/`, what the ingress knows of each model is in `models/`, and the way to a replica is in `routing/`.
"""
