"""The Serve application of one model: the conversion actor (`converter`) and the replica group (`replica`).

Beside them are how a replica is placed and scaled, and what the application tells the ingress.
"""
