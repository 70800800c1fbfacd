import shutil

import pytest

from model.errors import ModelError
from model.training.folder import open_folder


def test_model_is_not_overwritten_unasked(finished):
    with open_folder(finished) as folder, pytest.raises(ModelError, match=r"already holds a model.*--overwrite"):
        folder.claim(overwrite=False)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "pytorch_model.bin"])
def test_files_of_other_programs_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"model_type": "llama"}')
    with open_folder(tmp_path) as folder, pytest.raises(ModelError, match=f"{name} that Bridle did not write"):
        folder.claim(overwrite=True)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("asked", ["resume", "overwrite"])
def test_model_copied_over_a_run_is_not_overwritten(train, finished, tmp_path, name, asked):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").write_text("theirs")
    with pytest.raises(ModelError, match="that Bridle did not write"):
        train(tmp_path, **{asked: True})
    assert (tmp_path / "model.safetensors").read_text() == "theirs"


def test_overwriting_drops_the_old_run_and_spares_other_files(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("mine")
    with open_folder(tmp_path) as folder:
        folder.claim(overwrite=True)
        folder.write({"config.json": b"{}", "model.safetensors": b"new"})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "config.json": b"{}",
        "model.safetensors": b"new",
        "notes.txt": b"mine",
    }


def test_second_writer_is_refused(tmp_path):
    with open_folder(tmp_path), pytest.raises(ModelError, match="another process"), open_folder(tmp_path):
        pass
