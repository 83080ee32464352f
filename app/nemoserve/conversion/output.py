"""The folder that a user names as the output of `convert`. It ends up whole, or as it was."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemoserve.conversion.manifest import MANIFEST_FILE, read_manifest
from nemoserve.storage.publishing import publishing_inside, writing_to

# Every file that a conversion may write. Those of an earlier one are removed, and the user's own files stay.
CONVERTED_FILES = re.compile(
    r"model-\d+-of-\d+\.safetensors|model\.safetensors\.index\.json|chat_template\.jinja"
    r"|(config|config_sentence_transformers|generation_config|tokenizer|tokenizer_config|nemoserve)\.json"
    r"|(video_)?preprocessor_config\.json"
    r"|adapter_model\.safetensors|(adapter_config|prompt_format)\.json"
)
# Nothing loads without its config, so that comes last: a kill never leaves a model of old and new files that loads.
PUBLISHED_LAST = (MANIFEST_FILE, "config.json", "adapter_config.json")


@contextmanager
def staged_output(folder: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield an empty folder to convert into. If the block succeeds, its files replace any conversion in `folder`."""
    publishing = publishing_inside(
        folder,
        is_earlier_output=_is_conversion,
        replaced_files=CONVERTED_FILES,
        published_last=PUBLISHED_LAST,
        resumable=resumable,
    )
    with writing_to(folder), publishing as staging:
        yield staging


def _is_conversion(folder: Path) -> bool:
    return read_manifest(folder) is not None
