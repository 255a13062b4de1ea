"""Imports point one way, and knowledge stays in its own package."""

import ast
import re
from pathlib import Path

import jaxops

ROOT = Path(jaxops.__file__).parent
# Each imports only those before it.
ORDER = ["_text", "_core", "_quant", "_ops", "_tuning", "_files", "_models", "_engine"]
ORDER += ["_server", "_cli"]


def imports(folder):
    """Pairs of a file and a name that it imports, anywhere in it."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, prefix + alias.name) for alias in node.names)


def matching(folder, pattern):
    found = list(imports(folder))
    assert found
    return [pair for pair in found if re.match(pattern, pair[1])]


def test_imports_point_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)
    for index, package in enumerate(ORDER[:-1]):
        assert not matching(package, rf"jaxops\.({'|'.join(ORDER[index + 1 :])})\b")


def test_text_knows_no_jax():
    assert not matching("_text", r"jax\b|jaxops(?!\._text\.)")


def test_the_scheduler_knows_no_jax():
    assert not matching("_engine/scheduling", r"jax\b|numpy|jaxops(?!\._engine\.scheduling\.)")


def test_the_runner_uses_only_the_public_ops():
    assert not matching("_models", r"jaxops\._ops") + matching("_engine", r"jaxops\._ops")


def test_blocks_know_no_files_and_no_families():
    assert not matching("_models/blocks", r"jaxops\.(_files|_models\.(families|gguf|huggingface))")


def test_only_a_familys_own_folder_names_it():
    from jaxops._models import families

    families.of_model_type("llama")  # Imports them all.
    found = list(families._descendants(families.Family))
    names = {name for family in found for name in (*family.model_types, *family.architectures)}
    # GGUF also has a kind of tokenizer, and rules for splitting text, that are called so.
    others = {f"gguf/{x}.py" for x in ("tokenizer", "vocabulary", "token_ids", "pretokenizers")}
    for path in ROOT.rglob("*.py"):
        if path.parent.name != "families" and f"{path.parent.name}/{path.name}" not in others:
            nodes = ast.walk(ast.parse(path.read_text("utf-8")))
            assert not names & {x.value for x in nodes if isinstance(x, ast.Constant)}, path


def test_only_the_hosting_of_the_server_needs_the_web_framework():
    users = {name for name, _ in matching("_server", r"starlette|uvicorn|prometheus")}
    assert users == {"app.py", "hosting.py", "metrics.py"}
