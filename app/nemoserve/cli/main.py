"""The `nemoserve` command. A command's module is imported only when it runs, so that `--help` answers at once."""

import argparse
import os
import select
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from nemoserve.cli.manifest_flags import add_manifest_flags
from nemoserve.errors import NemoserveError
from nemoserve.versions import installed_versions, require_pinned_versions

_CHECKPOINT_HELP = "a .nemo file, a NeMo 2 or Megatron-Bridge folder, a Hub id, or an hf:// or s3:// address"
# Another release of Ray or vLLM could break these modules as they are imported.
_NEED_PINNED_VERSIONS = ("check", "serve", "deploy_triton", "batch")
_OUTPUTS = (1, 2)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(build_parser().parse_args(argv))
        finally:
            print(end="", flush=True)  # Else a closed pipe would be met only as Python exits.
    except BrokenPipeError:
        if not (closed := _closed_outputs()):
            raise  # It was some other pipe, which is a real fault.
        for descriptor in closed:  # What is still buffered goes nowhere.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return 128 + signal.SIGPIPE  # As a shell reports any other command whose reader has left.


def _closed_outputs() -> list[int]:
    watched = select.poll()
    for descriptor in _OUTPUTS:
        watched.register(descriptor, select.POLLERR | select.POLLHUP)
    return [descriptor for descriptor, _ in watched.poll(0)]


def _run(arguments: argparse.Namespace) -> int:
    module, function = arguments.handler.split(":")
    try:
        if module in _NEED_PINNED_VERSIONS:
            require_pinned_versions()
        getattr(import_module(f"nemoserve.cli.{module}"), function)(arguments)
    except NemoserveError as error:
        print(f"nemoserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _PrintVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        for name, version in installed_versions().items():
            print(name, version or "is not installed")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemoserve", description="Serve NVIDIA NeMo checkpoints as they are.")
    parser.add_argument(
        "--version", action=_PrintVersions, nargs=0, help="show the versions of nemoserve, Ray and vLLM"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        return subparser

    inspect = command("inspect", "inspect:run", "say what a checkpoint is and whether it converts")
    _add_checkpoint(inspect)
    inspect.add_argument("--json", action="store_true", help="print JSON")

    convert = command("convert", "convert:run_convert", "write a folder that transformers and vLLM load")
    _add_checkpoint(convert)
    convert.add_argument("out", metavar="OUT", help="a new or empty folder, or an earlier conversion to replace")

    verify = command("verify", "convert:run_verify", "check that a converted folder is the checkpoint's model")
    _add_checkpoint(verify)
    verify.add_argument("out", metavar="OUT", help="the converted folder")

    for subparser in (inspect, convert, verify):
        subparser.add_argument("--base", metavar="CHECKPOINT", help="the model of which CHECKPOINT is a LoRA adapter")
    for subparser in (convert, verify):
        subparser.add_argument("--merge", metavar="ADAPTER", help="a LoRA adapter to fold into the model")

    cache = command("cache", "cache:run", "list or prune the conversion cache")
    cache.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    cache.add_argument("--cache-dir", help="default: $NEMOSERVE_CACHE_DIR, else ~/.cache/nemoserve")
    cache.add_argument("--older-than", type=float, default=0, metavar="DAYS", help="prune only what was unused so long")

    check = command("check", "check:run", "find the mistakes in a serve config before anything starts")
    check.add_argument("config", nargs="?", default="serve_config.yaml", metavar="CONFIG")
    check.add_argument("--address", help="a Ray cluster to compare with (default: $RAY_ADDRESS, else this machine)")
    check.add_argument(
        "--for-cluster", action="store_true", help="the config runs elsewhere: skip what this machine cannot tell"
    )
    check.add_argument(
        "--device",
        choices=("cuda", "cpu", "neuron"),
        help="what `device: auto` becomes (default: cuda with --for-cluster, else that of the installed vLLM)",
    )

    serve = command("serve", "serve:run", "serve one model with no YAML, or check and serve a config")
    _add_checkpoint(serve, f"{_CHECKPOINT_HELP}; or a serve config, which takes no flags")
    serve.add_argument("--name", help="what clients send as `model` (default: from the checkpoint's name)")
    serve.add_argument(
        "--lora", action="append", default=[], type=_adapter, metavar="NAME=PATH", help="may be repeated"
    )
    serve.add_argument("--adapter-dir", metavar="FOLDER", help="serve whatever adapter lands here")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: 8000")
    serve.add_argument("--grpc-port", type=int, help="for Triton's clients (default: 8001)")
    serve.add_argument("--allow-anonymous", action="store_true", help="beyond loopback, serve with no API key")
    serve.add_argument("--device", help="auto, cuda, cpu or neuron")
    for option in ("tensor-parallel-size", "pipeline-parallel-size", "max-model-len", "cpus-per-worker"):
        serve.add_argument(f"--{option}", type=int, metavar="N")

    batch = command("batch", "batch:run", "answer a file of requests in OpenAI's batch format")
    batch.add_argument("input", metavar="INPUT", help="JSON lines, each with a custom_id, a url and a body")
    batch.add_argument("output", metavar="OUTPUT", help="gets a record for each line; an unfinished one is continued")
    batch.add_argument("--config", default="serve_config.yaml", help="names the models (default: %(default)s)")
    batch.add_argument("--address", help="a Ray cluster to run on (default: $RAY_ADDRESS, else a local one)")
    batch.add_argument("--restart", action="store_true", help="discard what OUTPUT holds")

    add_manifest_flags(command("manifest", "manifest:run", "print a RayService, or a RayJob, for KubeRay"))
    _add_nemo_flags(
        command("deploy-triton", "deploy_triton:run", "serve one model, with deploy_vllm_triton.py's flags")
    )

    selftest = command("selftest", "selftest:run", "prove that serving works on this hardware")
    selftest.add_argument("--tensor-parallel-size", type=int, default=1, metavar="N")
    selftest.add_argument("--pipeline-parallel-size", type=int, default=1, metavar="N")
    selftest.add_argument("--address", help="a Ray cluster to test on (default: $RAY_ADDRESS, else a local one)")
    selftest.add_argument("--json", action="store_true", help="print JSON")

    status = command("status", "status:run", "show the models of a running service")
    status.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    status.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_checkpoint(parser: argparse.ArgumentParser, summary: str = _CHECKPOINT_HELP) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=summary)
    parser.add_argument("--dtype", help="auto (as stored), bfloat16, float16 or float32")
    parser.add_argument("--model-type", help="the family, such as llama (default: detected)")
    parser.add_argument("--tokenizer", help="a folder, file or Hub id, for a checkpoint that only names its tokenizer")
    parser.add_argument("--training-config", metavar="YAML", help="for weights that have no config beside them")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_setting,
        dest="overrides",
        metavar="KEY=VALUE",
        help="correct a recorded setting, such as seq_length=8192; may be repeated",
    )


def _add_nemo_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("-nc", "--nemo_checkpoint", required=True, help=_CHECKPOINT_HELP)
    flag("-mt", "--model_type", help="the family, such as llama (default: detected)")
    flag("-tmn", "--triton_model_name", required=True, help="what clients call the model")
    flag("-tmv", "--triton_model_version", type=int, default=1)
    flag("-trp", "--triton_port", type=int, default=8000, help="for HTTP")
    flag("--grpc_port", type=int, default=8001)
    flag("-tha", "--triton_http_address", default="0.0.0.0")
    flag("-tmr", "--triton_model_repository", help="where to convert to (default: the cache)")
    flag("-tps", "--tensor_parallelism_size", type=int, default=1)
    flag("-dt", "--dtype", default="bfloat16")
    flag("-mml", "--max_model_len", type=int, default=512)
    flag("-mbs", "--max_batch_size", type=int, help="the most prompts that run at once (default: vLLM's)")
    flag("-lc", "--lora_ckpt", nargs="+", action="extend", default=[], help="adapters, which clients call 0, 1, ...")
    flag("-es", "--enable_streaming", action="store_true", help="for query_llm_streaming")
    flag("-dm", "--debug_mode", action="store_true", help="have vLLM log more")
    flag("-ws", "--weight_storage", default="auto", help="auto, cache, file or memory")
    flag("-gmu", "--gpu_memory_utilization", type=float, default=0.9)
    flag("-q", "--quantization", help="fp8")


def _adapter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH, such as support=/adapters/support.nemo")
    return name, path


def _setting(text: str) -> tuple[str, object]:
    import yaml

    key, equals, value = text.partition("=")
    try:
        if key.strip() and equals:
            return key.strip(), yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE with a YAML value, such as seq_length=8192")
