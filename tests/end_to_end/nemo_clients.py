"""Run by the Python of NeMo's clients: MODEL, the HTTP and gRPC addresses, and prompts as JSON. Prints the answers."""

import json
import sys

from nemo.deploy.nlp import NemoQueryLLM
from nemo_deploy.llm import NemoQueryLLM as NewerQueryLLM
from nemo_deploy.llm import NemoQueryvLLM

model, http, grpc, prompts_json = sys.argv[1:]
prompts = json.loads(prompts_json)


def column(array):
    return array[:, 0].tolist()


plain = NemoQueryLLM(http, model)
streaming = NemoQueryLLM(grpc, model)
scored = NemoQueryvLLM(http, model).query_llm(prompts, n_log_probs=2, n_prompt_log_probs=1)
answers = {
    "plain": column(plain.query_llm(prompts, max_output_len=16, random_seed=1, no_repeat_ngram_size=0)),
    "adapter": column(plain.query_llm(prompts, max_output_len=16, lora_uids=["0"])),
    "stopped": column(plain.query_llm(prompts, stop_words_list=["never", "\n"])),
    "newer": column(NewerQueryLLM(http, model).query_llm(prompts, max_output_len=16)),
    "streamed": [
        column(each) for each in streaming.query_llm_streaming(prompts, max_output_len=16, lora_uids=["0", "-1"])
    ],
    "streamed by default": [column(each) for each in streaming.query_llm_streaming(prompts)][-1],
    "vllm": column(scored["choices"][0]["text"]),
    "shape of log_probs": scored["log_probs"].shape,
    "first log_probs": json.loads(scored["log_probs"][0, 0]),
}
print(json.dumps(answers))
