"""Models on the Hugging Face Hub. They are kept in its cache, which other tools share."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from pipeline.errors import ModelUnavailable, PipelineError, StorageError
from pipeline.sources import files
from pipeline.store import is_disk_full

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)
_LISTING_SECONDS = 30


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


def find_on_disk(hub_id: str) -> Path | None:
    """A complete download, found by the cache's documented layout: the client is slow to import."""
    repository = _cache_folder() / f"models--{hub_id.replace('/', '--')}"
    try:
        commit = (repository / "refs" / "main").read_text(encoding="utf-8").strip()
        folder = repository / "snapshots" / commit
        names = files.names_in(folder)
    except OSError:
        return None
    weights = files.weight_files(folder, names)
    has_tokenizer = not names.isdisjoint([*files.VOCABULARIES, files.TOKENIZER])
    return folder if weights and has_tokenizer and names >= {files.CONFIG, *weights} else None


def download(hub_id: str, vet: Callable[[Path, set[str]], None] = lambda *_: None) -> Path:
    """Fetch what is needed. ``vet(folder, names)`` may refuse the model before its weights come.

    The weights come last, so a folder that has them all is complete.
    """
    import httpx
    from huggingface_hub import hf_hub_download, model_info

    def fetch(name: str, commit: str | None = None) -> Path:
        return Path(hf_hub_download(hub_id, name, revision=commit, cache_dir=_cache_folder()))

    try:
        listing = model_info(hub_id, timeout=_LISTING_SECONDS).siblings or []
        names = {file.rfilename for file in listing}
        if files.CONFIG not in names:
            raise ModelUnavailable(
                f"{hub_id} has no {files.CONFIG}. Choose a transformers checkpoint or an OpenVINO "
                "IR; GGUF files and adapters do not run here."
            )
        folder = fetch(files.CONFIG).parent  # named after the commit, which the rest must share
        for name in files.description_files(names):
            fetch(name, folder.name)
        vet(folder, names)
        log.info("Downloading %s...", hub_id)
        for name in files.weight_files(folder, names):
            fetch(name, folder.name)
    except PipelineError:
        raise
    except (OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
        raise _explain(hub_id, error) from error
    return folder


def _explain(hub_id: str, error: Exception) -> PipelineError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return ModelUnavailable(
            f"{hub_id} is gated. Accept its terms at {constants.ENDPOINT}/{hub_id}, "
            "then log in with: hf auth login"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelUnavailable(
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling. If the model is private, log in with: hf auth login"
        )
    if isinstance(error, errors.HfHubHTTPError):
        return ModelUnavailable(
            f"The Hugging Face Hub answered {error.response.status_code} for {hub_id}. "
            "Check the name and your access to it, or try again later."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ModelUnavailable(f"{hub_id} is not on disk. Unset HF_HUB_OFFLINE to download it.")
    elsewhere = "or choose another folder with HF_HOME."
    if is_disk_full(error, _cache_folder()):
        return StorageError(
            f"The disk that holds {_cache_folder()} is full. Free some space, {elsewhere}"
        )
    if isinstance(error, OSError) and error.filename:
        return StorageError(
            f"Cannot write {error.filename} ({error.strerror}). Check its permissions, {elsewhere}"
        )
    return ModelUnavailable(
        f"Cannot download {hub_id} from {constants.ENDPOINT} ({type(error).__name__}). Check the "
        "network connection and try again, or give a folder that holds the model."
    )


def _cache_folder() -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or Path(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()
