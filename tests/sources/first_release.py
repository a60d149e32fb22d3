"""An export as release 0.1.0 cached it, of a checkpoint that names the wrong class of tokenizer."""

import hashlib
import json
import shutil

from transformers import AutoTokenizer

from pipeline.store import digest


def name_llamas_class(checkpoint):
    """As DeepSeek's distilled models do, beside a byte-level tokenizer.json."""
    file = checkpoint / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) | {"tokenizer_class": "LlamaTokenizerFast"}
    file.write_text(json.dumps(settings), encoding="utf-8")


def as_first_release(checkpoint, ir, store, origin):
    """Changes both folders, and puts a copy of ``ir`` into the store."""
    name_llamas_class(checkpoint)
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(ir)
    hashes = {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in checkpoint.iterdir()}
    entry = shutil.copytree(
        ir, store.root / "exports" / digest([1, digest(hashes), ["int8", None]])
    )
    record = {"origin": origin, "content_hash": digest(hashes), "parameters": 1, "widths": [64]}
    (entry / "checkpoint.json").write_text(json.dumps(record), encoding="utf-8")
    sizes = {file.name: file.stat().st_size for file in entry.iterdir()}
    (entry / ".entry.json").write_text(json.dumps({"label": origin, "sizes": sizes}), "utf-8")
