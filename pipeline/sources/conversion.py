"""The work of the exporting child process. Only this module needs the 'export' extra."""

import gc
import shutil
from contextlib import suppress
from pathlib import Path

from pipeline.sources.files import DETOKENIZER, GRAPH, TOKENIZER, TOKENIZER_FILE, copy_text_files
from pipeline.sources.tokenizer_file import read_tokenizer


def convert_model(checkpoint: Path, output: Path, weights: str, group: int | None = None) -> None:
    """Write an IR and its tokenizer. ``weights`` is "int4", "int8", "fp16" or "fp32"."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig, OVWeightQuantizationConfig

    tokenizer = read_tokenizer(checkpoint)  # first, so that a bad one costs no export
    quantised = weights in ("int4", "int8")
    # Told that quantisation follows, the exporter leaves 16-bit weights so: half the memory.
    settings = (
        OVConfig(quantization_config=OVWeightQuantizationConfig())
        if quantised
        else OVConfig(dtype=weights)
    )
    main_export(
        str(checkpoint),
        output,
        task="text-generation-with-past",
        library_name="transformers",
        ov_config=settings,
        local_files_only=True,
        trust_remote_code=False,
        model_loading_kwargs={"weights_only": True},
    )
    copy_text_files(checkpoint, output)
    if tokenizer and not (output / TOKENIZER_FILE).exists():
        tokenizer.save(str(output / TOKENIZER_FILE))
    convert_tokenizer(output)
    if quantised:
        staging = output / "quantised"
        _quantise(output / GRAPH, staging / GRAPH, group if weights == "int4" else None)
        gc.collect()  # Windows cannot replace weights that are still mapped
        for file in staging.iterdir():
            file.replace(output / file.name)
        shutil.rmtree(staging)


def convert_tokenizer(folder: Path) -> None:
    """Adds the IRs of the folder's tokenizer.json, if openvino-tokenizers knows its steps."""
    import openvino
    import openvino_tokenizers
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer replaces the file's steps

    pair: tuple[openvino.Model, ...] = ()
    with suppress(Exception):  # the converter can fail in any way, and the file itself then serves
        # On the left as in optimum-intel, so that other runtimes can use it too.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
        pair = openvino_tokenizers.convert_tokenizer(tokenizer, with_detokenizer=True)
    for model, name in zip(pair, (TOKENIZER, DETOKENIZER), strict=False):
        openvino.save_model(model, folder / name)


def _quantise(graph: Path, target: Path, int4_group: int | None) -> None:
    """Symmetric, with every layer alike, as the NPU needs. Embeddings and head are always int8."""
    import nncf
    import openvino

    model = openvino.Core().read_model(graph)
    if int4_group is None:
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
    else:
        model = nncf.compress_weights(
            model,
            mode=nncf.CompressWeightsMode.INT4_SYM,
            group_size=int4_group,
            ratio=1.0,
            backup_mode=nncf.BackupMode.INT8_SYM,
        )
    openvino.save_model(model, target, compress_to_fp16=False)
