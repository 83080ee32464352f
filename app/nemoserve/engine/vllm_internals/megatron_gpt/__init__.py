"""Megatron's GPT as a vLLM model, for checkpoints that no standard class computes exactly.

It is made of vLLM's own parallel layers, which have no public interface. It takes its settings from `config.json`, as
`nemoserve.families.megatron_gpt` writes it, and runs no code from a checkpoint.
"""
