"""The package works once installed, whichever way it came and wherever it is run."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORIGINS = ["git", *(pytest.param(name, marks=pytest.mark.slow) for name in ("wheel", "sdist"))]
PROBE = """
import kvcopy, numpy
src, dst = numpy.arange(6).reshape(2, 3), numpy.zeros((2, 5), int)
print(kvcopy.copy_tokens(src, dst, axis=1, src_start=1, dst_start=3, count=2))
assert dst.tolist() == [[0, 0, 0, 1, 2], [0, 0, 0, 4, 5]]
print(kvcopy.__file__)
"""


def run(*command, cwd, **variables):
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, "KVCOPY_BACKEND": "", "PYTHONIOENCODING": "utf-8", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def fresh_clone(folder):
    """The tree as it is now, committed or not, without anything built."""
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    for name in "kvcopy", "pipeline", "models", "scripts", "tests":
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for pattern in "setup.*", "pyproject.toml", "MANIFEST.in", "LICENSE", "*.md":
        for file in ROOT.glob(pattern):
            shutil.copy(file, folder)
    return folder


def package(origin, clone):
    if origin == "git":
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        run("git", "init", cwd=clone)
        run("git", "add", ".", cwd=clone)
        run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=clone)
        return f"git+{clone.as_uri()}"
    if origin in ("wheel", "sdist"):
        run(sys.executable, "-m", "build", "--no-isolation", f"--{origin}", cwd=clone)
        (built,) = (clone / "dist").iterdir()
        return built
    return clone


class Installation:
    def __init__(self, origin, folder):
        self.clone = fresh_clone(folder / "clone")
        self.site, self.project = folder / "site", folder / "user's project"
        self.project.mkdir()
        (self.project / "models.py").write_text(
            "raise SystemExit('wrong models')", encoding="utf-8"
        )
        compiler = {"CC": str(folder / "missing")} if origin == "no compiler" else {}
        offline = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
        pip = sys.executable, "-m", "pip", "install", *offline, "--no-compile"
        run(*pip, "--target", self.site, package(origin, self.clone), cwd=folder, **compiler)

    def python(self, *arguments, cwd=None):
        # -S leaves out .pth files: an editable install's hook would supply the tree's extension.
        libraries = dict.fromkeys(map(sysconfig.get_path, ("purelib", "platlib")))
        path = os.pathsep.join([str(self.site), *libraries])
        return run(sys.executable, "-S", *arguments, cwd=cwd or self.project, PYTHONPATH=path)

    def probe(self, cwd=None):
        path, file = self.python("-c", PROBE, cwd=cwd).stdout.splitlines()
        return path, Path(file).parents[1]

    def chat(self, model):
        options = "--prompt", "hi", "--max-new-tokens", "4", "--temperature", "0"
        return self.python("-m", "pipeline", "chat", model, *options)


@pytest.fixture(scope="module")
def installed(request, tmp_path_factory):
    if request.param == "no compiler" and sys.platform == "win32":
        pytest.skip("setuptools finds MSVC whatever CC says")
    return Installation(request.param, tmp_path_factory.mktemp("install"))


def installed_from(*origins):
    return pytest.mark.parametrize("installed", origins, indirect=True)


def files_in(root):
    found = (file for name in ("kvcopy", "pipeline") for file in (root / name).rglob("*"))
    skipped = {".c", ".h", ".so", ".pyd", ".pyc"}
    return {
        file.relative_to(root) for file in found if file.is_file() and file.suffix not in skipped
    }


@installed_from(*ORIGINS)
class TestWithACompiler:
    def test_it_is_on_the_c_path(self, installed):
        assert installed.probe() == ("native", installed.site)

    def test_it_holds_the_command_and_the_two_packages_with_their_data(self, installed):
        names = {entry.name for entry in installed.site.iterdir() if entry.suffix != ".dist-info"}
        assert names == {"bin", "kvcopy", "pipeline"}
        assert [file.stem for file in (installed.site / "bin").iterdir()] == ["static-llm"]
        assert files_in(installed.site) == files_in(installed.clone)

    def test_it_knows_its_version_and_how_to_add_an_extra(self, installed):
        assert installed.python("-m", "pipeline", "--version").stdout.startswith("static-llm 0.")
        advice = installed.python("-c", "import pipeline; print(pipeline.MissingExtra('', 'plot'))")
        assert re.search(r'install.* "matplotlib[<>=\d.,]+"$', advice.stdout)

    def test_it_chats(self, installed, tiny):
        result = installed.chat(tiny("llama").ir)
        assert result.stdout.strip()
        assert "copy_to" not in result.stderr


@installed_from("no compiler")
class TestWithoutACompiler:
    def test_it_is_on_the_fallback(self, installed):
        assert installed.probe() == ("copy_to", installed.site)

    def test_it_chats_and_says_so(self, installed, tiny):
        result = installed.chat(tiny("llama").ir)
        assert result.stdout.strip()
        assert "copy_to" in result.stderr


@installed_from("folder")
def test_a_plain_install_leaves_the_clone_on_the_c_path(installed):
    assert installed.probe(cwd=installed.clone) == ("native", installed.clone)
