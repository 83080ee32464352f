"""From a model's settings to the folder that its engine loads."""

from nemoserve.config import ModelArgs, cache_root
from nemoserve.conversion.cache import Cache, Prepared
from nemoserve.conversion.planning import Options, resolve_options
from nemoserve.conversion.writing import Progress


def conversion_options(args: ModelArgs) -> Options:
    # `dtype` is left to the engine, so that one conversion serves in any.
    return resolve_options(
        model_type=args.model_type,
        tokenizer=args.tokenizer,
        training_config=args.training_config,
        overrides=args.overrides,
    )


def prepare_folder(args: ModelArgs, progress: Progress | None = None) -> Prepared:
    """The folder is reserved, so that no pruning takes it before its lease is taken."""
    cache = Cache(cache_root(args.cache_dir))
    prepared = cache.prepare(args.checkpoint, conversion_options(args), progress, args.weight_storage)
    cache.reserve(prepared.folder)
    return prepared
