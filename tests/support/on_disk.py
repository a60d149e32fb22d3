"""Folders as the Hub's client and Ollama leave them."""

import json
import shutil


def downloaded(cache, hub_id, *files):
    """Each file is a link to its content."""
    repository = cache / f"models--{hub_id.replace('/', '--')}"
    snapshot = repository / "snapshots" / ("0" * 40)
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(snapshot.name, "utf-8")
    for file in files:
        (snapshot / file.name).symlink_to(
            shutil.copy(file, repository / "blobs" / f"{file.name}.0")
        )
    return repository


def pulled(root, name, tag, gguf):
    manifest = root / "manifests" / "ollama.test" / "library" / name / tag
    for folder in (manifest.parent, root / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'1' * 64}"}
    manifest.write_text(json.dumps({"layers": [layer]}), "utf-8")
    return shutil.copy(gguf, root / "blobs" / f"sha256-{'1' * 64}")
