"""The channel between an ingress and a replica: one TCP connection that all their requests share. It needs no Ray."""
