"""Convert into a folder that the user names. It ends up whole, or as it was."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nemoserve.conversion.manifest import MANIFEST_FILE, read_manifest
from nemoserve.conversion.model_plan import resolve_options
from nemoserve.conversion.writing import Progress, write_plan, writing_to
from nemoserve.errors import OutputError
from nemoserve.local.conversion_job import ConversionJob
from nemoserve.storage.addresses import is_address

# Staged inside the folder, because the folder may be a mount point, which cannot be renamed over.
_STAGING, _PUBLISHING = ".nemoserve-partial", ".nemoserve-publishing"
_CONFIGS = ("config.json", "adapter_config.json")
_OUR_FILES = re.compile(
    r"model-\d+-of-\d+\.safetensors|model\.safetensors\.index\.json|chat_template\.jinja"
    r"|(config|config_sentence_transformers|generation_config|tokenizer|tokenizer_config|nemoserve)\.json"
    r"|adapter_model\.safetensors|(adapter_config|prompt_format)\.json"
)


def convert(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    model_type: str | None = None,
    tokenizer: str | Path | None = None,
    training_config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    base: str | Path | None = None,
    merge: str | Path | None = None,
    progress: Progress | None = None,
) -> Path:
    """Convert a NeMo or Megatron-Bridge checkpoint into a folder that transformers and vLLM load, and return it.

    With `base`, `checkpoint` is a LoRA adapter of that model, and the folder is one that PEFT and vLLM load. With
    `merge`, that adapter is folded into the model.

    `out` must be new, empty or an earlier conversion, which is replaced. Raises a `NemoserveError` that names the
    cause and the remedy for whatever cannot be converted exactly.
    """
    if is_address(os.fspath(out)):
        raise OutputError(f"{out} is not a local folder. Convert into one, then upload it.")
    folder = Path(out).expanduser().absolute()
    options = resolve_options(
        dtype=dtype, model_type=model_type, tokenizer=tokenizer, training_config=training_config, overrides=overrides
    )
    job = ConversionJob.of(os.fspath(checkpoint), base, merge)
    if any(each and Path(each.name).resolve() == folder.resolve() for each in (job.source, job.base, job.merge)):
        raise OutputError(f"{folder} is also an input, and would be replaced. Choose another folder.")
    with writing_to(folder), _staged(folder) as staging:
        write_plan(job.plan(options, scratch=staging), staging, progress)
        job.refuse_if_changed()
    return folder


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(
                f"Another conversion is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        _refuse_foreign(folder)
        staging = folder / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                for path in created:
                    path.rmdir()
            raise
        _publish(staging, folder)
        os.fsync(descriptor)


def _refuse_foreign(folder: Path) -> None:
    names = set(os.listdir(folder)) - {_STAGING, "lost+found"}
    if names and _PUBLISHING not in names and read_manifest(folder) is None:
        raise OutputError(f"{folder} is not empty, and nemoserve did not write it. Choose a new or empty folder.")


def _publish(staging: Path, folder: Path) -> None:
    """Nothing loads without its config, so that goes first and comes last: a kill never leaves a mixed model."""
    (folder / _PUBLISHING).touch()
    for name in sorted(filter(_OUR_FILES.fullmatch, os.listdir(folder)), key=lambda name: name not in _CONFIGS):
        (folder / name).unlink()
    for name in sorted(os.listdir(staging), key=lambda name: (name in _CONFIGS, name == MANIFEST_FILE)):
        (staging / name).rename(folder / name)
    staging.rmdir()
    (folder / _PUBLISHING).unlink()
