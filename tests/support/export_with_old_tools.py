"""Make tests/fixtures/exported-*, in an environment with the versions that its README names.

python -m tests.support.export_with_old_tools tests/fixtures/exported-2024
"""

import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.checkpoints import save_checkpoint
from tests.support.recipes import RECIPES

TOOLS = ["optimum-intel", "optimum", "transformers", "torch", "openvino", "openvino-tokenizers"]
SMALLER = {"hidden_size": 32, "intermediate_size": 64, "tie_word_embeddings": True}
TOKENIZER_LIMIT = 64  # tokenizer IRs of that time cut longer texts short


def main(output):
    sys.modules["openvino_telemetry"] = None
    import numpy as np
    import torch
    from optimum.exporters.openvino import main_export
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with tempfile.TemporaryDirectory() as checkpoint:
        save_checkpoint(checkpoint, "llama", RECIPES["llama"].tiny | SMALLER)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, model_max_length=TOKENIZER_LIMIT)
        tokenizer.save_pretrained(checkpoint)
        main_export(checkpoint, output, task="text-generation-with-past", convert_tokenizer=True)
        model = AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager")
        token_ids = np.random.default_rng(0).integers(3, len(tokenizer), 70)
        with torch.no_grad():
            logits = model(torch.tensor(token_ids)[None]).logits[0].numpy()
    np.savez_compressed(output / "reference.npz", token_ids=token_ids, logits=logits)
    (output / "README.md").write_text(
        "A tiny Llama with random f32 weights, made by `tests/support/export_with_old_tools.py`.\n"
        "`reference.npz` holds `token_ids`, and the f32 `logits` that transformers gave for them.\n"
        f"The tokenizer IR truncates at {TOKENIZER_LIMIT} tokens.\n\n"
        + "".join(f"- {tool} {version(tool)}\n" for tool in TOOLS),
        encoding="utf-8",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
