"""A converted Qwen2.5-VL answers about an image through the service, as it does in transformers."""

import base64
import io
import json

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from nemoserve import convert
from nemoserve.protocol.calls import CHAT_PATH, Call, Resumption
from tests.support.references import load_in_transformers
from tests.support.vision import QWEN_VL, write_image_processor

pytestmark = pytest.mark.slow

IMAGE_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
# The reference's own template knows only text.
TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '" + IMAGE_MARK + "' }}{% endfor %}<|im_end|>{% endfor %}"
)


def test_an_image_gives_the_tokens_that_transformers_gives(cluster, tmp_path):
    source = QWEN_VL.unpacked(tmp_path / "source")
    (source / "iter_0000000/tokenizer/chat_template.jinja").write_text(TEMPLATE)
    processor = write_image_processor(tmp_path / "processor")
    image = Image.effect_mandelbrot((48, 32), (-2, -1, 1, 1), 20).convert("RGB")
    folder = convert(source, tmp_path / "out", image_processor=processor)
    inputs = AutoProcessor.from_pretrained(folder)(
        text=f"{IMAGE_MARK}What?<|im_end|>", images=image, return_tensors="pt"
    )
    with torch.no_grad():
        generated = load_in_transformers(folder).generate(**inputs, max_new_tokens=8, do_sample=False)

    cluster.add_node(num_cpus=2, num_gpus=0)
    cluster.deploy(seeing={"checkpoint": str(source), "image_processor": str(processor), "dtype": "float32"})
    png = io.BytesIO()
    image.save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0}
    response = cluster.http.post("/v1/chat/completions", json=request | {"model": "seeing", "return_token_ids": True})

    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["token_ids"] == generated[0, inputs.input_ids.shape[1] :].tolist()

    answer = response.json()["choices"][0]["message"]["content"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, content[1]]
    message = cluster.http.post(
        "/v1/messages", json=request | {"model": "seeing", "messages": [{"role": "user", "content": blocks}]}
    )
    assert message.json()["content"][0]["text"] == answer

    def respond(image_url):
        parts = [
            {"type": "input_image", "image_url": image_url, "detail": "auto"},
            {"type": "input_text", "text": "What?"},
        ]
        body = {
            "model": "seeing",
            "input": [{"role": "user", "content": parts}],
            "max_output_tokens": 8,
            "temperature": 0,
        }
        return cluster.http.post("/v1/responses", json=body)

    assert respond(url).json()["output"][0]["content"][0]["text"] == answer
    assert "allowed domains" in respond(f"{cluster.url}/health").text

    body = json.dumps(request | {"model": "seeing", "stream": True, "return_token_ids": True}).encode()
    token_ids = response.json()["choices"][0]["token_ids"]
    frames = cluster.frames_of("seeing", Call(CHAT_PATH, body, "id"))
    resumption = Resumption(token_ids[:3], frames[0].head.engine_identity, [1, 1, 1], events=4, ids=[])
    frames = cluster.frames_of("seeing", Call(CHAT_PATH, body, "id", resumption=resumption))
    assert [token for frame in frames for token in frame.token_ids] == token_ids[3:]
