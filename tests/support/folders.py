"""A folder that holds only a tokenizer and its settings, as a model."""

from pathlib import Path

from pipeline.sources.files import ModelFiles


def model_files(folder: Path, config=None, generation_config=None):
    return ModelFiles(
        name=folder.name,
        folder=folder,
        graph=folder / "absent.xml",
        weights=folder / "absent.bin",
        tokenizer=folder / "openvino_tokenizer.xml",
        detokenizer=folder / "openvino_detokenizer.xml",
        config=config or {},
        generation_config=generation_config or {},
    )
