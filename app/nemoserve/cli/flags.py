"""The subcommands of `nemoserve`, and the flags of each.

They are declared apart from the commands themselves, so that `--help` imports nothing heavy.
"""

from argparse import Action, ArgumentParser, ArgumentTypeError

from nemoserve.versions import installed_versions

_CHECKPOINT_HELP = "a .nemo file, a NeMo 2 or Megatron folder, a Hub id, or an hf://, s3://, gs:// or az:// address"
_DEVICES = ("cuda", "cpu", "neuron")


def build_parser() -> ArgumentParser:
    """Make the parser of the whole command line. It stores the subcommand's name as `command`."""
    parser = ArgumentParser(prog="nemoserve", description="Serve NVIDIA NeMo checkpoints as they are.")
    parser.add_argument(
        "--version", action=_PrintVersions, nargs=0, help="show the versions of nemoserve, Ray and vLLM"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=name)
        return subparser

    _add_inspect_flags(add_command("inspect", "say what a checkpoint is and whether it converts"))
    _add_convert_flags(add_command("convert", "write a folder that transformers and vLLM load"))
    _add_verify_flags(add_command("verify", "check that a converted folder is the checkpoint's model"))
    _add_cache_flags(add_command("cache", "list or prune the conversion cache"))
    _add_check_flags(add_command("check", "find the mistakes in a serve config before anything starts"))
    _add_serve_flags(add_command("serve", "serve one model with no YAML, or check and serve a config"))
    _add_batch_flags(add_command("batch", "answer a table of rows, or a file of requests in OpenAI's batch format"))
    _add_manifest_flags(add_command("manifest", "print a RayService, or a RayJob, for KubeRay"))
    _add_deploy_triton_flags(add_command("deploy-triton", "serve one model, with deploy_vllm_triton.py's flags"))
    _add_selftest_flags(add_command("selftest", "prove that serving works on this hardware"))
    _add_status_flags(add_command("status", "show the models of a running service"))
    add_command("key", "make an API key, and print its entry for the keys file").add_argument("name", metavar="NAME")
    _add_model_flags(add_command("versions", "list the versions of a model in a running service"))
    _add_model_flags(add_command("rollback", "serve a model's previous version, and pin it"))
    _add_pin_flags(add_command("pin", "hold a model on one version, or let it follow its run again"))
    return parser


class _PrintVersions(Action):
    """Unlike argparse's own `version` action, this looks the versions up only if the flag is given."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        for name, version in installed_versions().items():
            print(name, version or "is not installed")
        parser.exit()


def _add_inspect_flags(parser: ArgumentParser) -> None:
    _add_checkpoint_flags(parser)
    _add_json_flag(parser)
    _add_base_flag(parser)


def _add_convert_flags(parser: ArgumentParser) -> None:
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "out", metavar="OUT", help="a folder or an address in a bucket: new, empty or an earlier conversion"
    )
    parser.add_argument("--address", help="a Ray cluster whose nodes are to do the work")
    _add_base_flag(parser)
    _add_merge_flag(parser)


def _add_verify_flags(parser: ArgumentParser) -> None:
    _add_checkpoint_flags(parser)
    parser.add_argument("out", metavar="OUT", help="the converted folder")
    _add_base_flag(parser)
    _add_merge_flag(parser)


def _add_cache_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list")
    add("--cache-dir", help="default: $NEMOSERVE_CACHE_DIR, else ~/.cache/nemoserve")
    add("--older-than", type=float, default=0, metavar="DAYS", help="prune only what was unused so long")


def _add_check_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", default="serve_config.yaml", metavar="CONFIG")
    add("--address", help="a Ray cluster to compare with (default: $RAY_ADDRESS, else this machine)")
    add("--for-cluster", action="store_true", help="the config runs elsewhere: skip what this machine cannot tell")
    add(
        "--device",
        choices=_DEVICES,
        help="what `device: auto` becomes (default: cuda with --for-cluster, else that of the installed vLLM)",
    )


def _add_serve_flags(parser: ArgumentParser) -> None:
    """`serve.py` applies the defaults itself, so that it can tell which flags were given beside a serve config."""
    _add_checkpoint_flags(parser, f"{_CHECKPOINT_HELP}; or a serve config, which takes no flags")
    add = parser.add_argument
    add("--name", help="what clients send as `model` (default: from the checkpoint's name)")
    add("--lora", action="append", default=[], type=_parse_adapter, metavar="NAME=PATH", help="may be repeated")
    add("--adapter-dir", metavar="FOLDER", help="serve whatever adapter lands here")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 8000")
    add("--grpc-port", type=int, help="for Triton's clients (default: 8001)")
    add("--allow-anonymous", action="store_true", help="beyond loopback, serve with no API key")
    add("--device", help="auto, cuda, cpu or neuron")
    add("--tensor-parallel-size", type=int, metavar="N")
    add("--pipeline-parallel-size", type=int, metavar="N")
    add("--max-model-len", type=int, metavar="N")
    add("--cpus-per-worker", type=int, metavar="N")


def _add_batch_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="JSON lines, each with a custom_id, a url and a body; with --model, a table")
    add("output", metavar="OUTPUT", help="gets a record for each line; an unfinished one is continued")
    add("--config", default="serve_config.yaml", help="names the models (default: %(default)s)")
    add("--address", help="a Ray cluster to run on (default: $RAY_ADDRESS, else a local one)")
    add("--restart", action="store_true", help="discard what OUTPUT holds")
    _add_table_flags(parser)


def _add_table_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="answer each row of a Parquet, CSV or JSONL table with this model")
    add("--column", help="the column that holds a row's text or chat messages (default: prompt)")
    add(
        "--set",
        action="append",
        default=[],
        type=_parse_override,
        dest="request_fields",
        metavar="KEY=VALUE",
        help="a field of each row's request, such as max_tokens=64; may be repeated",
    )


def _add_manifest_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument

    def add_repeatable(flag: str, metavar: str, summary: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{summary}; may be repeated")

    add("config", nargs="?", metavar="CONFIG", help="default: serve_config.yaml")
    add("--name", help="default: nemoserve")
    add("--namespace")
    add("--image", help="one built from cluster/Dockerfile (default: nemoserve:VERSION)")
    add("--device", choices=_DEVICES, help="what `device: auto` becomes (default: cuda)")
    add("--service-account")
    add("--keys-secret", help="holds NEMOSERVE_API_KEYS and NEMOSERVE_ADMIN_KEYS (default: nemoserve-keys)")
    add("--secret", action="append", dest="secrets", metavar="NAME", help="each key becomes a variable, as HF_TOKEN")
    add_repeatable("--volume", "CLAIM:PATH[:ro]", "a claim to mount, in place of a default one if PATH is the same")
    add_repeatable("--node-selector", "LABEL=VALUE", "for the workers")
    add_repeatable("--toleration", "KEY[=VALUE][:EFFECT]", "for the workers")
    add_repeatable("--resource", "NAME=AMOUNT", "of each worker pod, such as memory=200Gi or vpc.amazonaws.com/efa=4")
    add("--redis", metavar="HOST:PORT", help="keep Ray's state there, so that replicas outlive the head")
    add("--in-place", action="store_true", help="start no second cluster for an upgrade; you patch the running one")
    add("--deployed", metavar="FILE", help="the RayService as it runs now, whose worker groups are to keep their order")

    _add_table_flags(parser)  # For --batch.

    add_job = parser.add_mutually_exclusive_group().add_argument
    add_job("--batch", nargs=2, metavar=("INPUT", "OUTPUT"), help="print a RayJob that runs this batch")
    add_job("--selftest", nargs=2, type=int, metavar=("TP", "PP"), help="print a RayJob that runs `nemoserve selftest`")


def _add_deploy_triton_flags(parser: ArgumentParser) -> None:
    """These are spelled as in NeMo's `deploy_vllm_triton.py`, so that a command line written for it still works."""
    add = parser.add_argument
    add("-nc", "--nemo_checkpoint", required=True, help=_CHECKPOINT_HELP)
    add("-mt", "--model_type", help="the family, such as llama (default: detected)")
    add("-tmn", "--triton_model_name", required=True, help="what clients call the model")
    add("-tmv", "--triton_model_version", type=int, default=1)
    add("-trp", "--triton_port", type=int, default=8000, help="for HTTP")
    add("--grpc_port", type=int, default=8001)
    add("-tha", "--triton_http_address", default="0.0.0.0")
    add("-tmr", "--triton_model_repository", help="where to convert to (default: the cache)")
    add("-tps", "--tensor_parallelism_size", type=int, default=1)
    add("-dt", "--dtype", default="bfloat16")
    add("-mml", "--max_model_len", type=int, default=512)
    add("-mbs", "--max_batch_size", type=int, help="the most prompts that run at once (default: vLLM's)")
    add("-lc", "--lora_ckpt", nargs="+", action="extend", default=[], help="adapters, which clients call 0, 1, ...")
    add("-es", "--enable_streaming", action="store_true", help="for query_llm_streaming")
    add("-dm", "--debug_mode", action="store_true", help="have vLLM log more")
    add("-ws", "--weight_storage", default="auto", help="auto, cache, file or memory")
    add("-gmu", "--gpu_memory_utilization", type=float, default=0.9)
    add("-q", "--quantization", help="fp8")


def _add_selftest_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tensor-parallel-size", type=int, default=1, metavar="N")
    add("--pipeline-parallel-size", type=int, default=1, metavar="N")
    add("--prefill", action="store_true", help="compute the prompts on a second replica, which takes twice the devices")
    add("--address", help="a Ray cluster to test on (default: $RAY_ADDRESS, else a local one)")
    _add_json_flag(parser)


def _add_status_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    _add_json_flag(parser)


def _add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    _add_status_flags(parser)


def _add_pin_flags(parser: ArgumentParser) -> None:
    _add_model_flags(parser)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("version", metavar="VERSION", nargs="?", help="default: the one that is served")
    choice.add_argument("--off", action="store_true", help="follow the run again")


def _add_checkpoint_flags(parser: ArgumentParser, checkpoint_help: str = _CHECKPOINT_HELP) -> None:
    """Add the CHECKPOINT argument, and the flags that say how to convert it."""
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=checkpoint_help)
    add("--dtype", help="auto (as stored), bfloat16, float16 or float32")
    add("--model-type", help="the family, such as llama (default: detected)")
    add("--tokenizer", help="a folder, file or Hub id, for a checkpoint that only names its tokenizer")
    add("--training-config", metavar="YAML", help="for weights that have no config beside them")
    add(
        "--set",
        action="append",
        default=[],
        type=_parse_override,
        dest="overrides",
        metavar="KEY=VALUE",
        help="correct a recorded setting, such as seq_length=8192; may be repeated",
    )
    add(
        "--harmless",
        action="append",
        default=[],
        metavar="KEY",
        help="vouch that a setting which nemoserve refuses does not change the model; may be repeated",
    )
    add("--image-processor", help="a folder or Hub id with preprocessor_config.json, for a model that takes images")


def _add_base_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--base", metavar="CHECKPOINT", help="the model of which CHECKPOINT is a LoRA adapter")


def _add_merge_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--merge", metavar="ADAPTER", help="a LoRA adapter to fold into the model")


def _add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _parse_adapter(text: str) -> tuple[str, str]:
    """Read the NAME=PATH of `--lora`."""
    name, _, path = text.partition("=")
    if not name or not path:
        raise ArgumentTypeError(f"{text!r} is not NAME=PATH, such as support=/adapters/support.nemo")
    return name, path


def _parse_override(text: str) -> tuple[str, object]:
    """Read the KEY=VALUE of `--set`. The value is YAML, so that numbers, booleans and lists keep their types."""
    import yaml

    key, equals_sign, value = text.partition("=")
    key = key.strip()
    try:
        if key and equals_sign:
            return key, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise ArgumentTypeError(f"{text!r} is not KEY=VALUE with a YAML value, such as seq_length=8192")
