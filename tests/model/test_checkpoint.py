import json
import subprocess
import sys
from pathlib import Path

import pytest

from model.checkpoint import Checkpoint
from tests.scripted import SIZE, write_vocabulary

SHARDS = ["model-1.safetensors", "model-2.safetensors"]


def test_a_model_that_needs_transformers_is_described_without_it_or_torch(tmp_path):
    write_vocabulary(tmp_path, model_type="olmo2")
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from model.checkpoint import Checkpoint; from model.vocabulary import Vocabulary\n"
        "checkpoint = Checkpoint(sys.argv[1]); print(checkpoint.architecture.family, Vocabulary(checkpoint).size)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2])
    assert printed.decode().split() == ["transformers", str(SIZE)]


@pytest.mark.parametrize(
    ("on_the_hub", "fetched"), [(SHARDS, SHARDS), (["model.safetensors", *SHARDS], ["model.safetensors"])]
)
def test_shards_are_fetched_only_if_the_hub_has_no_single_file(tmp_path, monkeypatch, on_the_hub, fetched):
    def download(name, revision, allow_patterns):
        for file in set(on_the_hub) & set(allow_patterns):
            (tmp_path / file).touch()
        return tmp_path

    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    monkeypatch.setattr("model.checkpoint.snapshot_download", download)
    assert [file.name for file in Checkpoint("someone/model").weight_files()] == fetched
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == fetched
