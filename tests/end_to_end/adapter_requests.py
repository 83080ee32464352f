"""What the tests of adapters ask of a service, and PEFT's word on whether the answers are right."""

from concurrent.futures import ThreadPoolExecutor

import torch

from nemoserve import convert
from tests.support.references import ZARR, logits

ADMIN = {"Authorization": "Bearer second-key"}
INGRESS = {
    "runtime_env": {"env_vars": {"NEMOSERVE_ADMIN_KEYS": "first-key, second-key"}},
    "args": {"autoscaling": {"min_replicas": 2}},
}
LOGIT_TOLERANCE = 1e-3


def upload(cluster, name, path, headers=ADMIN):
    """Add or replace an adapter of the model `llama`."""
    return cluster.http.put(f"/v1/models/llama/adapters/{name}", content=path.read_bytes(), headers=headers)


def generate(cluster, name, prompt):
    """The body of a greedy completion of 16 tokens, with their ids."""
    response = cluster.complete(name, prompt, max_tokens=16, ignore_eos=True, return_token_ids=True)
    assert response.status_code == 200, response.text
    return response.json()


def assert_greedy_at_once(cluster, references):
    """`references` has the reference for each name to ask. All are asked together, so that they share batches."""
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda name: cluster.assert_greedy(name, references[name]), list(references) * 4))


class PeftJudge:
    """Runs adapters for the reference ZARR in PEFT."""

    def __init__(self, tmp_path_factory):
        self._new_folder = tmp_path_factory.mktemp
        self._base = convert(ZARR.path, self._new_folder("base"))

    def are_greedy(self, adapter, prompt, tokens):
        """Whether each token is the adapter's most likely one after the prompt and the tokens before it."""
        converted = convert(adapter, self._new_folder("lora"), base=self._base)
        all_logits = logits(self._base, torch.tensor([[*prompt, *tokens]]), converted)
        scores = all_logits[0, len(prompt) - 1 : -1]
        shortfall = scores.max(1).values - scores[range(len(tokens)), list(tokens)]
        return bool((shortfall < LOGIT_TOLERANCE).all())
