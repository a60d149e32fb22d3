"""Models on the Hugging Face Hub. They are kept in its cache, which other tools share."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from pipeline.errors import ModelUnavailable, PipelineError, StorageError
from pipeline.sources import files
from pipeline.sources.gguf import names as gguf
from pipeline.store import Store, is_disk_full

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)
_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<id>[^/:?#]+/[^/:?#]+)(?::(?P<type>[^/?#]+))?"
    r"(?:/(?P<view>blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?)?/?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?"
)
_LISTING_SECONDS = 30

_may_download = ContextVar("may_download", default=True)


def downloading(allowed: bool) -> AbstractContextManager[object]:
    """Unless ``allowed``, any request to the Hub within this block raises ``ModelUnavailable``."""
    return _may_download.set(allowed)


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


@dataclass(frozen=True)
class Address:
    hub_id: str
    gguf: str | None = None  # a file's name, its folder or its type
    revision: str = "main"

    @classmethod
    def parse(cls, text: str) -> Address | None:
        """From an id, ``owner/name:Q4_K_M``, or the URL of a model or of one of its files."""
        if not (url := _URL.fullmatch(text.strip())):
            hub_id, _, tag = text.partition(":")
            is_path = tag.startswith("/") or "\\" in tag  # with a drive, or another site's URL
            return cls(hub_id, tag or None) if is_hub_id(hub_id) and not is_path else None
        file = unquote(url["file"] or parse_qs(url["query"] or "").get("show_file_info", [""])[0])
        wanted = url["type"] or (file if file.lower().endswith(".gguf") else None)
        if url["view"] == "tree" and file:
            wanted = f"{file.rstrip('/')}/"
        revision = unquote(url["revision"] or "main")
        is_plain = is_hub_id(url["id"]) and ".." not in revision
        return cls(url["id"], wanted, revision) if is_plain else None


class OnlyGguf(ModelUnavailable):
    """The repository has GGUF files, and no checkpoint or IR."""


def find_gguf(address: Address) -> Path | None:
    """The first file of a whole download."""
    if not (folder := _snapshot(address.hub_id, address.revision)):
        return None
    names = names_under(folder)
    found = gguf.matching(gguf.models_among(names), address.gguf)
    is_whole = len(found) == 1 and names.issuperset(gguf.parts_of(found[0]))
    return folder / found[0] if is_whole else None


def names_under(folder: Path) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def downloads() -> Iterator[tuple[str, Path]]:
    """Each repository of which something is on disk, and its folder."""
    for repository in _cache_folder().glob("models--*"):
        hub_id = repository.name.removeprefix("models--").replace("--", "/")
        if folder := _snapshot(hub_id):
            yield hub_id, folder


def remove(weights: Iterable[Path]) -> int:
    """Deletes a download's weights, and leaves its small files. Returns the bytes freed.

    A file is a link to its repository's blob, which may link to one that repositories share.
    """
    cache, freed = _cache_folder(), 0
    try:
        for file in weights:
            content, size = file.resolve(), file.stat().st_size
            blob = file.parent / file.readlink() if file.is_symlink() else file
            file.unlink()
            users = [link for link in cache.glob("*/snapshots/**/*") if link.resolve() == content]
            if not users and content.is_relative_to(cache.resolve()):
                blob.unlink(missing_ok=True)
                content.unlink(missing_ok=True)
                freed += size
    except OSError as error:
        raise StorageError(f"Cannot remove {error.filename} ({error.strerror}).") from error
    return freed


def url_of(hub_id: str) -> str:
    """The model's URL, which unlike its id cannot be mistaken for a folder."""
    return f"https://huggingface.co/{hub_id}" if "/" in hub_id else hub_id


def download_gguf(address: Address) -> Path:
    """Fetches the files of that one model, and returns the first."""
    from huggingface_hub import model_info

    hub_id, revision = address.hub_id, None if address.revision == "main" else address.revision
    with _explaining(hub_id):
        info = model_info(hub_id, revision=revision, timeout=_LISTING_SECONDS)
        models = gguf.models_among(file.rfilename for file in info.siblings or [])
        chosen = gguf.choose(hub_id, models, address.gguf)
        gguf.check_type(chosen)
        # The Hub describes one of the files, which may be a projector for images.
        if (architecture := (info.gguf or {}).get("architecture", "clip")) != "clip":
            gguf.check_architecture(hub_id, architecture)
        log.info("Downloading %s from %s...", chosen, hub_id)
        parts = [_fetch(hub_id, part, revision) for part in gguf.parts_of(chosen)]
    return parts[0]


def _snapshot(hub_id: str, revision: str = "main") -> Path | None:
    """A revision's folder, found by the cache's documented layout: the client is slow to import."""
    repository = _cache_folder() / f"models--{hub_id.replace('/', '--')}"
    with suppress(OSError):
        revision = (repository / "refs" / revision).read_text(encoding="utf-8").strip()
    folder = repository / "snapshots" / revision
    return folder if os.access(folder, os.R_OK) else None


def find_on_disk(hub_id: str) -> Path | None:
    """A complete download of a checkpoint or an IR."""
    if not (folder := _snapshot(hub_id)):
        return None
    names = files.names_in(folder)
    weights = files.weight_files(folder, names)
    has_tokenizer = not names.isdisjoint([*files.VOCABULARIES, files.TOKENIZER])
    return folder if weights and has_tokenizer and names >= {files.CONFIG, *weights} else None


def download(
    hub_id: str,
    vet: Callable[[Path, set[str]], None] = lambda *_: None,
    *,
    with_weights: bool = True,
    also: re.Pattern[str] | None = None,
) -> Path:
    """Fetch what is needed. ``vet(folder, names)`` may refuse the model before its weights come.

    The weights come last, so a folder that has them all is complete.
    """
    with _explaining(hub_id):
        names = _listing(hub_id)
        if gguf.models_among(names) and not files.has_weights(names):
            raise OnlyGguf(f"{hub_id} has only GGUF files.")
        if files.CONFIG not in names:
            raise ModelUnavailable(
                f"{hub_id} has no {files.CONFIG}. Choose a transformers checkpoint, an OpenVINO "
                "IR or a GGUF file; adapters do not run here."
            )
        folder = _fetch(hub_id, files.CONFIG).parent  # named after the commit
        for name in [
            *files.description_files(names),
            *(filter(also.fullmatch, names) if also else ()),
        ]:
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

    try:  # the listing is cached, so that a model without a template needs the network only once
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
    """Wraps every use of the network: refuses if downloads are off, and explains failures."""
    if not _may_download.get():
        raise ModelUnavailable(f"{hub_id} is not wholly on disk, and downloads are turned off.")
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
            + ("" if "/" in hub_id else f"\nIf it is Ollama's, run: ollama pull {hub_id}")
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
