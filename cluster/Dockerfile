# docker build -f cluster/Dockerfile -t nemoserve:0.1.0 .
# For CPU or Neuron, give BASE an image of the same vLLM release for that device.
ARG BASE=vllm/vllm-openai:v0.32.0
FROM ${BASE}

USER root
COPY pyproject.toml README.md cluster/keep_base.py constraints/gpu.txt /src/
COPY app /src/app
COPY deployments /src/deployments
# With no `gpu` or `cpu` extra, the base keeps its own vLLM, torch and NCCL. keep_base.py makes sure.
RUN python3 -m pip install --no-cache-dir uv \
    && python3 /src/keep_base.py /src/gpu.txt \
        python3 -m uv pip install --system --python "$(command -v python3)" --no-cache --compile-bytecode '/src[s3,gcs,azure,prefill]' \
    && rm -r /src \
    && python3 -c "from importlib.metadata import version; assert version('vllm').startswith('0.32.0'), version('vllm')" \
    && (getent passwd 1000 || useradd --uid 1000 --no-create-home nemoserve) \
    && install -d -o 1000 /home/nemoserve

COPY examples /home/nemoserve/examples
ENV HOME=/home/nemoserve
WORKDIR /home/nemoserve
USER 1000
# KubeRay gives the command.
ENTRYPOINT []
