"""Files that change while they are read, and files that only stand in for the real ones."""

import os
import re
import shutil

import jax
import pytest

import jaxops
from jaxops._models.saving import save_gguf
from tests.files import samples
from tests.models import scripted
from tests.models.test_loading import write_shards

FOLDER = ["config.json", "model.safetensors.index.json", "part-2.safetensors", "tokenizer.json"]
SPLIT = ["m-00001-of-00003.gguf", "m-00003-of-00003.gguf"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def model_with(folder, name):
    """A model, of which this is one file."""
    if name in SPLIT:
        samples.write(folder / "m.gguf", split_max_tensors=8)
        return folder / SPLIT[0]
    if name == "model.safetensors":
        return scripted.write(folder)
    scripted.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return write_shards(folder, "llama")


def once(action):
    """A `progress` that acts when the first weights have been read."""
    pending = [action]
    return lambda fraction: pending and pending.pop()()


def replace(path):
    os.replace(shutil.copy2(path, path.with_name("new")), path)


def overwrite(path):
    """Keeps the size and the date, as `rsync --inplace --times` can."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b" ")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [replace, overwrite, os.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", *FOLDER, *SPLIT])
def test_a_file_that_changes_during_a_load_is_named(tmp_path, name, change):
    source = model_with(tmp_path, name)
    with pytest.raises(ValueError, match=f"{re.escape(name)} changed while it was read"):
        jaxops.load(source, progress=once(lambda: change(tmp_path / name)))


def test_a_file_that_appears_counts_but_a_log_beside_the_model_does_not(tmp_path):
    def load_while_writing(name):
        return jaxops.load(tmp_path, progress=once(lambda: (tmp_path / name).write_text("{}")))

    write_shards(tmp_path, "llama")
    assert len(load_while_writing("trainer_state.json").config.layers) == 2
    with pytest.raises(ValueError, match=r"generation_config\.json changed"):
        load_while_writing("generation_config.json")


def test_a_link_that_moves_to_the_next_checkpoint_is_a_change(tmp_path):
    def move():
        link.unlink()
        link.symlink_to(second)

    first, second = (write_shards(tmp_path / name, "llama") for name in "ab")
    (link := tmp_path / "latest").symlink_to(first)
    mesh = jax.make_mesh((2,), ("model",))
    with pytest.raises(ValueError, match="changed while it was read"):
        jaxops.load(link, mesh=mesh, progress=once(move))


def test_a_source_that_changes_is_not_converted(tmp_path):
    source, path = samples.write(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    with pytest.raises(ValueError, match=r"in\.gguf changed"):
        save_gguf(source, path, "f32", once(lambda: overwrite(source)))
    assert not path.exists()


@pytest.mark.parametrize("name", ["model.safetensors", SPLIT[-1]])
def test_a_load_stops_at_a_short_read(tmp_path, name):
    def progress(fraction):
        fractions.append(fraction)
        os.truncate(tmp_path / name, size - 4)

    source, fractions = model_with(tmp_path, name), []
    size = (tmp_path / name).stat().st_size
    with pytest.raises(ValueError, match=re.escape(name)):
        jaxops.load(source, progress=progress)
    assert max(fractions) < 1


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja", *FOLDER, *SPLIT])
def test_a_git_lfs_pointer_is_named_with_its_cure(tmp_path, name):
    source = model_with(tmp_path, name)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(ValueError, match=f"{re.escape(name)} is a Git LFS pointer.*git lfs pull"):
        jaxops.load(source)


def test_a_broken_link_is_not_taken_for_a_file_that_the_model_lacks(tmp_path):
    (write_shards(tmp_path, "llama") / "generation_config.json").symlink_to("../blobs/1")
    with pytest.raises(FileNotFoundError, match=r"config\.json is a link to \.\./blobs/1"):
        jaxops.load(tmp_path)
