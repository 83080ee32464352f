"""vLLM loads from a local folder, so a Hugging Face model in a bucket is copied into the cache."""

from nemoserve import convert
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.options import ConversionOptions
from tests.support.references import ZARR, contents


def test_a_hugging_face_folder_on_s3_is_copied_once(s3, tmp_path):
    original = convert(ZARR.path, tmp_path / "original")
    s3.put(str(original), "models/hf", recursive=True)
    first = Cache(tmp_path / "cache").prepare("s3://models/hf", ConversionOptions())
    second = Cache(tmp_path / "cache").prepare("s3://models/hf", ConversionOptions())
    assert first.converted
    assert not second.converted
    assert contents(second.folder) == contents(original)
