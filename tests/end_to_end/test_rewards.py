"""NeMo-Aligner's reward models through the running service, which the tests share."""

import ast
import json
import subprocess
import sys

import pytest

from tests.support.manual import code_blocks
from tests.support.references import edit_config
from tests.support.retrieval import assert_near
from tests.support.rewards import CHAT, RANKER, STEERLM, recorded_scores

pytestmark = pytest.mark.slow

MODELS = {"ranker": RANKER, "steerlm": STEERLM}
ROUTES = {"/classify": "probs", "/pooling": "data"}


@pytest.fixture(scope="module", autouse=True)
def deployed(cluster, tmp_path_factory):
    cluster.add_node(num_cpus=7, num_gpus=0)
    ranking_class = "nemo_aligner.models.nlp.gpt.megatron_gpt_reward_model.MegatronGPTRewardModel"
    no_template = edit_config(STEERLM.unpacked(tmp_path_factory.mktemp("bare") / "model"), target=ranking_class)
    common = {"dtype": "float32"}
    cluster.deploy(
        ranker={"checkpoint": str(RANKER.path), "tokenizer": str(RANKER.tokenizer), "pipeline_parallel_size": 2}
        | common,
        chat={},
        steerlm={"checkpoint": str(STEERLM.path), "tensor_parallel_size": 2} | common,
        bare={"checkpoint": str(no_template), "weight_storage": "memory"} | common,
    )
    for name in (*MODELS, "bare", "chat"):
        cluster.wait_for_phase(name, "ready")


def scores(cluster, path, model, **body):
    response = cluster.http.post(path, json={"model": model, **body})
    assert response.status_code == 200, response.text
    return [entry[ROUTES[path]] for entry in response.json()["data"]]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_aligners_scores_come_from_every_form_of_input(cluster, name, path):
    prompts, expected = MODELS[name].expected["prompts"], recorded_scores(MODELS[name])
    for key in ("prompt", "input_ids"):
        assert_near(scores(cluster, path, name, input=[prompt[key] for prompt in prompts]), expected)
        assert_near(scores(cluster, path, name, input=prompts[2][key]), expected[2:])
    assert_near(scores(cluster, path, name, messages=CHAT), expected[:1])
    assert_near(scores(cluster, path, name, messages=[CHAT, CHAT]), expected[[0, 0]])


def test_a_model_with_no_template_scores_texts_and_refuses_chats(cluster):
    text = STEERLM.expected["prompts"][0]["prompt"]
    assert_near(scores(cluster, "/classify", "bare", input=text), recorded_scores(STEERLM)[:1])
    refusal = cluster.http.post("/classify", json={"model": "bare", "messages": CHAT})
    assert refusal.status_code == 400
    assert "engine.chat_template" in refusal.text


@pytest.mark.parametrize("path", ["/v1/rerank", "/score", "/v1/completions"])
def test_other_routes_are_refused(cluster, path):
    body = {"model": "ranker", "query": "x", "queries": "x", "documents": ["y"], "prompt": "x"}
    refusal = cluster.http.post(path, json=body)
    assert refusal.status_code == 400
    assert "Its routes are: /pooling, /classify" in json.loads(refusal.text)["error"]["message"]


def test_the_manuals_best_of_n_example_runs(cluster):
    (example,) = code_blocks("docs/rewards.md", "python")
    program = example.replace("8000", str(cluster.port)).replace('"model": "reward"', '"model": "ranker"')
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reward, answer = ast.literal_eval(result.stdout)
    chat = [{"role": "user", "content": "What is the capital of France?"}, {"role": "assistant", "content": answer}]
    assert_near(scores(cluster, "/classify", "ranker", messages=chat), [[reward]])
