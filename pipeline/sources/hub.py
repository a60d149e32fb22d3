"""Models on the Hugging Face Hub. They are kept in its cache, which other tools share."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import ModelUnavailable, PipelineError, StorageError
from pipeline.sources import files
from pipeline.store import Store, is_disk_full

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


def download(
    hub_id: str,
    vet: Callable[[Path, set[str]], None] = lambda *_: None,
    *,
    with_weights: bool = True,
) -> Path:
    """Fetch what is needed. ``vet(folder, names)`` may refuse the model before its weights come.

    The weights come last, so a folder that has them all is complete.
    """
    with _explaining(hub_id):
        names = _listing(hub_id)
        if files.CONFIG not in names:
            raise ModelUnavailable(
                f"{hub_id} has no {files.CONFIG}. Choose a transformers checkpoint or an OpenVINO "
                "IR; GGUF files and adapters do not run here."
            )
        folder = _fetch(hub_id, files.CONFIG).parent  # named after the commit
        for name in files.description_files(names):
            _fetch(hub_id, name, folder.name)
        vet(folder, names)
        if with_weights:
            log.info("Downloading %s...", hub_id)
            for name in files.weight_files(folder, names):
                _fetch(hub_id, name, folder.name)
    return folder


def complete(hub_id: str, folder: Path, store: Store) -> None:
    """Fetches the text files that another tool's download has left out."""
    if not _may_lack_files(folder):
        return

    def ask() -> bytes:
        return json.dumps(sorted(_listing(hub_id, folder.name))).encode()

    try:  # kept, so that a model that never had a template needs no network
        label = f"{hub_id}: the names of its files"
        names = json.loads(store.remember("listings", [hub_id, folder.name], ask, label=label))
        for name in sorted(set(files.text_files(names)) - files.names_in(folder)):
            with _explaining(hub_id):
                _fetch(hub_id, name, folder.name)
    except PipelineError:
        log.warning(
            "The download of %s may lack its chat template or settings, which cannot be fetched "
            "now.",
            hub_id,
        )


def _may_lack_files(folder: Path) -> bool:
    names, settings = files.names_in(folder), files.read_settings(folder / files.TOKENIZER_CONFIG)
    has_template = "chat_template" in settings or not names.isdisjoint(files.TEMPLATES)
    return not (
        settings and has_template and names >= {files.TOKENIZER_FILE, files.GENERATION_CONFIG}
    )


def _listing(hub_id: str, commit: str | None = None) -> set[str]:
    from huggingface_hub import model_info

    with _explaining(hub_id):
        info = model_info(hub_id, timeout=_LISTING_SECONDS)
        if commit and commit != info.sha:
            info = model_info(hub_id, revision=commit, timeout=_LISTING_SECONDS)
    return {file.rfilename for file in info.siblings or []}


def _fetch(hub_id: str, name: str, commit: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(hub_id, name, revision=commit, cache_dir=_cache_folder()))


@contextmanager
def _explaining(hub_id: str) -> Iterator[None]:
    import httpx

    try:
        yield
    except PipelineError:
        raise
    except (OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
        raise _explain(hub_id, error) from error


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
