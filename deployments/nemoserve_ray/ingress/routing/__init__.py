"""The way from the ingress to a replica: choosing one, calling it, and moving to another if it is lost."""
