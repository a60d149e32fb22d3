"""The work of the exporting child process. It needs the 'export' extra."""

import gc
import shutil
from contextlib import suppress
from pathlib import Path

from pipeline.sources.architecture import is_multimodal
from pipeline.sources.files import (
    CONFIG,
    DETOKENIZER,
    GRAPH,
    TOKENIZER,
    TOKENIZER_FILE,
    WEIGHTS,
    copy_text_files,
    read_settings,
)
from pipeline.sources.tokenizer_file import read_tokenizer


def convert_model(checkpoint: Path, output: Path, weights: str, group: int | None = None) -> None:
    """Write an IR and its tokenizer. ``weights`` is "int4", "int8", "fp16" or "fp32"."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig, OVWeightQuantizationConfig

    from pipeline.sources import lfm2
    from pipeline.sources.quantisation import quantise

    tokenizer = read_tokenizer(checkpoint)  # first, so that a bad one costs no export
    quantised = weights in ("int4", "int8")
    # With a quantisation config, the exporter keeps 16-bit weights as they are: half the memory.
    settings = (
        OVConfig(quantization_config=OVWeightQuantizationConfig())
        if quantised
        else OVConfig(dtype=weights)
    )
    source = checkpoint
    if is_multimodal(read_settings(checkpoint / CONFIG)):
        _save_text_model(checkpoint, source := output / "text model")
    config, shapes = read_settings(source / CONFIG), {}
    if config["model_type"] == "lfm2":
        lfm2.register()
    if "num_kv_shared_layers" in config:  # the exporter's example for Gemma 4 fits no other length
        shapes["sequence_length"] = config["sliding_window"]
    main_export(
        str(source),
        output,
        task="text-generation-with-past",
        library_name="transformers",
        ov_config=settings,
        local_files_only=True,
        trust_remote_code=False,
        model_loading_kwargs={"weights_only": True},
        **shapes,
    )
    gc.collect()  # Windows cannot remove weights that are still mapped
    if source != checkpoint:
        shutil.rmtree(source)
    copy_text_files(checkpoint, output)
    if tokenizer and not (output / TOKENIZER_FILE).exists():
        tokenizer.save(str(output / TOKENIZER_FILE))
    convert_tokenizer(output)
    if quantised:
        staging = output / "quantised"
        quantise(output / GRAPH, staging / GRAPH, group if weights == "int4" else None)
        gc.collect()
        for name in (GRAPH, WEIGHTS):
            (staging / name).replace(output / name)
        shutil.rmtree(staging)


def convert_encoder(checkpoint: Path, output: Path) -> None:
    """Write an IR, with fp16 weights, that gives each token's last hidden state."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        str(checkpoint),
        output,
        task="feature-extraction",
        library_name="transformers",
        ov_config=OVConfig(dtype="fp16"),
        local_files_only=True,
        trust_remote_code=False,
        model_loading_kwargs={"weights_only": True},
    )


def _save_text_model(checkpoint: Path, folder: Path) -> None:
    """Saves a multimodal checkpoint's text model alone, so that only that is exported."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_pretrained(checkpoint, trust_remote_code=False)
    config = whole.config.get_text_config()
    config.dtype, head = whole.dtype, whole.get_output_embeddings()
    config.tie_word_embeddings = head.weight is whole.get_input_embeddings().weight
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model, model.lm_head = whole.get_decoder(), head
    model.save_pretrained(folder)


def convert_tokenizer(folder: Path, padding_side: str = "left") -> None:
    """Adds the IRs of the folder's tokenizer.json, if openvino-tokenizers knows its steps."""
    import openvino
    import openvino_tokenizers
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer replaces the file's steps

    pair: tuple[openvino.Model, ...] = ()
    with suppress(Exception):  # the converter can fail in any way, and the file itself then serves
        # On the left as in optimum-intel, so that other runtimes can use it too.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side=padding_side)
        pair = openvino_tokenizers.convert_tokenizer(tokenizer, with_detokenizer=True)
    for model, name in zip(pair, (TOKENIZER, DETOKENIZER), strict=False):
        openvino.save_model(model, folder / name)
