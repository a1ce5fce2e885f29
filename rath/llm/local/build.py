"""The process that downloads and quantises a model: `python -m rath.llm.local.build NAME TARGET`.

It reports progress on stderr and a failure on stdout. When its stdin closes, because the parent
cancelled or died, it removes TARGET and ends. The engine holds the GIL while it quantises, so that
step runs in one more process, which can be killed and which gives its memory back.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from rath.errors import ConfigError
from rath.llm.local.cache import gist, is_needed, lacking, say
from rath.llm.local.prompt import Template
from rath.llm.local.room import check_room, has_room_for_a_copy, needs
from rath.llm.local.shards import copy_in_shards

_QUANTISE = """
import sys, mistralrs
try:
    dtype = getattr(mistralrs.ModelDType, sys.argv[3])
    which = mistralrs.Which.Plain(sys.argv[1], write_uqff=sys.argv[2], dtype=dtype)
    mistralrs.Runner(which, in_situ_quant="Q4K", token_source="none")
except BaseException as error:
    sys.exit(str(error))
"""
_PROGRESS_SECONDS = 10
_LARGE_BYTES = 5e8
_workers: list[subprocess.Popen[bytes]] = []
_ending = threading.Lock()


def _already_downloaded(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    files = [file.name for file in folder.iterdir() if file.exists()]
    with suppress(ConfigError, OSError, ValueError, KeyError):
        Template.read(folder)
        shards = {"model.safetensors"}
        if "model.safetensors" not in files:
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            shards = set(index["weight_map"].values())
        if not lacking(files) and shards <= set(files):
            return folder
    return None


def _download(name: str, target: Path) -> Path:
    import huggingface_hub as hub

    info = hub.model_info(name, files_metadata=True, timeout=30)
    sizes = {f.rfilename: f.size for f in info.siblings or () if is_needed(f.rfilename)}
    if missing := lacking(list(sizes)):
        raise ConfigError(f"{name} has no {', '.join(missing)}. Choose a safetensors chat model.")
    total = sum(
        size or hub.get_hf_file_metadata(hub.hf_hub_url(name, file)).size or 0
        for file, size in sizes.items()
    )
    check_room(name, total, target, (Path(hub.constants.HF_HUB_CACHE), total))
    say(f"downloading {name} ({total / 1e9:.1f} GB). {needs(total)}")

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(name, file)).parent

    large = [file for file in sizes if file.endswith(".safetensors")]
    for file in sorted(sizes.keys() - large):
        folder = fetch(file)
    Template.read(folder)  # Refuses a model that cannot chat before its weights are fetched.
    for file in large:
        say(f"fetching {file}")
        fetch(file)
    return folder


def _locate(name: str, target: Path) -> Path:
    if os.path.isabs(name):
        return Path(name)
    try:
        return _already_downloaded(name) or _download(name, target)
    except ConfigError:
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise ConfigError(
                f"{name!r} is not a folder, and Hugging Face gave no such model (HTTP {status}). "
                "Check the name. For a gated or private model, set HF_TOKEN."
            ) from None
        # Not the error's own text: it can quote a token, or a signed address.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise ConfigError(
            f"{name!r} is not a folder, and downloading it failed ({reason}). "
            "Check the name, the network and the free disk space: the first load must be online."
        ) from None


def _half_precision(folder: Path) -> str:
    """The 16-bit type in which to load the weights. By itself, the engine would take 32 bits."""
    config = json.loads((folder / "config.json").read_bytes())
    return "F16" if "float16" in (config.get("dtype"), config.get("torch_dtype")) else "BF16"


def _lean_source(folder: Path, size: int, target: Path) -> Path:
    """The model as the engine loads it in the least memory."""
    if size < _LARGE_BYTES or not has_room_for_a_copy(size, target):
        return folder
    copy_in_shards(folder, target / "source")
    return target / "source"


def _quantise(name: str, folder: Path, target: Path) -> None:
    Template.read(folder)
    size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    check_room(name, size, target)
    say(f"quantising {name} ({size / 1e9:.1f} GB). {needs(size)}")
    try:
        source, dtype = _lean_source(folder, size, target), _half_precision(folder)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"The model files in {folder} are damaged: {gist(error)}") from None
    with _ending:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", _QUANTISE, source, target / "model.uqff", dtype],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={"RUST_LOG": "error", "MISTRALRS_NO_MMAP": "1", **os.environ},
        )
        _workers.append(worker)
    start = time.monotonic()
    while True:
        try:
            said = worker.communicate(timeout=_PROGRESS_SECONDS)[1].decode(errors="replace")
            break
        except subprocess.TimeoutExpired:
            say(f"still quantising ({time.monotonic() - start:.0f} s)")
    if source != folder:
        shutil.rmtree(source)
    if worker.returncode < 0:
        raise ConfigError(
            f"Quantising {name} was killed by signal {-worker.returncode}, perhaps for lack of "
            f"memory. {needs(size)} Free some, or choose a smaller model."
        )
    if worker.returncode or not any(target.glob("*.uqff")):
        raise ConfigError(
            f"The engine cannot quantise {name}: {gist(said)} "
            f"(check that the files in {folder} are whole, and that mistral.rs supports the model)"
        )
    for file in ("chat_template.jinja", "tokenizer_config.json", "tokenizer.json"):
        if (folder / file).exists():
            shutil.copyfile(folder / file, target / file)
    # rath renders the model's own template, so the engine's must pass the prompt through.
    (target / "verbatim.jinja").write_text("{{ messages[0]['content'] }}")
    say(f"quantised in {time.monotonic() - start:.0f} s; later loads use {target.parent}")


def _end_with_parent(target: Path) -> None:
    os.read(0, 1)
    with _ending:
        try:
            for worker in _workers:
                worker.kill()
                worker.wait()
            shutil.rmtree(target, ignore_errors=True)
        finally:
            os._exit(1)


def _main(name: str, target: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(target,), daemon=True).start()
    try:
        _quantise(name, _locate(name, target), target)
    except (ConfigError, OSError) as error:
        with _ending:
            shutil.rmtree(target, ignore_errors=True)
            sys.stdout.buffer.write(str(error).encode(errors="replace")[:2000])
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
