"""Turn a checkpoint into a Hugging Face folder: plan it, write it and verify it. The cache of converted models is here.

A plan is made without reading a weight. Writing and verifying take any plan, be it a model's or an adapter's.
"""
