"""Sentences as vectors, computed in process."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rath._base.extras import needs_extra
from rath._base.jsonvalue import well_formed
from rath._base.native import native_call
from rath.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

SEARCH_ENCODER = "Xenova/all-MiniLM-L6-v2"

_QUANTIZED, _FULL = "onnx/model_quantized.onnx", "onnx/model.onnx"
_SAFETENSORS, _CONFIG, _POOLING = "model.safetensors", "config.json", "1_Pooling/config.json"
_TOKENIZER = "tokenizer.json"
_BATCH = 32
_THREADS = min(os.cpu_count() or 1, 4)
_MIDDLE_WEIGHT = 0.8
_MAX_TOKENS = 256
_MAX_CHARS = 16 * _MAX_TOKENS
_Done = Callable[[int], object]


def clipped(text: str) -> str:
    """Shorten a text before tokenising, because a tokenizer reads all of it before truncating."""
    return well_formed(text[:_MAX_CHARS])


def is_clipped(text: str) -> bool:
    """Whether `clipped` leaves any of the text out."""
    return len(text.rstrip()) > _MAX_CHARS


def unit_vectors(
    embed: Callable[[Sequence[str]], ArrayLike], texts: Sequence[str]
) -> NDArray[np.float32]:
    """What an encoder's `embed` makes of the texts, with each row scaled to length 1.

    Raises:
        ConfigError: It did not give a row of finite numbers for each text.
    """
    import numpy as np

    answer = embed(texts)
    try:
        rows = np.asarray(answer, np.float32)
    except (TypeError, ValueError, OverflowError):
        rows = np.empty(0, np.float32)
    if not (rows.ndim == 2 and len(rows) == len(texts) and rows.size and np.isfinite(rows).all()):
        raise ConfigError("The encoder must return one row of finite numbers for each text.")
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


class OnnxEncoder:
    """A sentence encoder. Get one from `load_encoder`, which shares it.

    Attributes:
        name: Its Hugging Face id, or its folder's full path.
    """

    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports its use to Microsoft.
        with needs_extra("routing", "The sentence encoder"):
            import onnxruntime
            from tokenizers import Tokenizer

        self.name = name
        tokenizer, weights = _fetch(name, _TOKENIZER), _weights(name)
        self._built = weights.endswith(_SAFETENSORS)
        options = onnxruntime.SessionOptions()
        # Use one thread for each batch. With a short text, extra threads would spin idle for ten
        # times as long as the work takes.
        options.intra_op_num_threads = 1
        if self._built:
            with needs_extra("routing", "The sentence encoder"):
                from rath.encoders.graph import bert_graph
        try:
            self._tokenizer = Tokenizer.from_file(tokenizer)
            pooling = _cached_file(name, _POOLING)
            self._first_token = pooling and _read(pooling).get("pooling_mode_cls_token")
            model = bert_graph(_read(_fetch(name, _CONFIG)), weights) if self._built else weights
            with native_call():
                self._model = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # Neither library has an error class of its own to catch.
            raise ConfigError(
                f"The encoder {name!r} is damaged ({error}). "
                f"Delete {Path(tokenizer).parent} and get it again."
            ) from error
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.enable_padding()
        self._inputs = [each.name for each in self._model.get_inputs()]

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each text, from its first 256 tokens."""
        return self._layers(texts)[:, 0]

    def embed_singly(self, texts: Sequence[str]) -> list[NDArray[np.float32]]:
        """Embed each text separately, because a quantised model's rounding depends on the batch."""
        if len(texts) == 1:
            return list(self.embed(texts))
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(lambda text: self.embed([text])[0], texts))

    def features(self, texts: Sequence[str], done: _Done | None = None) -> NDArray[np.float32]:
        """Return longer vectors for training a classifier, from the last and the middle layer.

        The last layer keeps a text's topic. The middle one, where the model gives it, also keeps
        the wording, which tells "book a table" from "cancel my table".

        `done` is called with the size of each batch as it is finished.
        """
        # E5 was trained with this prefix.
        prefix = "query: " if re.search(r"\be5-", Path(self.name).name) else ""
        layers = self._layers([prefix + text for text in texts], done)
        layers[:, 1:] *= _MIDDLE_WEIGHT
        return layers.reshape(len(texts), layers.shape[1] * layers.shape[2])

    def cuts(self, text: str) -> bool:
        """Whether the text is too long to be read to its end."""
        if len(text) < _MAX_TOKENS // 4:  # No character makes more than four tokens.
            return False
        return is_clipped(text) or bool(self._tokenizer.encode(clipped(text)).overflowing)

    def _layers(self, texts: Sequence[str], done: _Done | None = None) -> NDArray[np.float32]:
        import numpy as np

        if not texts:
            return np.empty((0, 1, 0), np.float32)
        cut = [clipped(text) for text in texts]
        if len(cut) == 1:
            return self._batch(cut)
        # Texts of like length share a batch, so that little time goes on padding.
        order = sorted(range(len(cut)), key=lambda index: len(self._tokenizer.encode(cut[index])))
        batches = [[cut[i] for i in order[at : at + _BATCH]] for at in range(0, len(cut), _BATCH)]
        with ThreadPoolExecutor(_THREADS) as pool:
            rows = []
            for batch in pool.map(self._batch, batches):
                rows.append(batch)
                if done:
                    done(len(batch))
        return np.concatenate(rows)[np.argsort(order)]

    @native_call()
    def _batch(self, texts: list[str]) -> NDArray[np.float32]:
        import numpy as np

        rows = self._tokenizer.encode_batch(texts)
        ids = np.array([row.ids for row in rows], np.int64)
        mask = np.array([row.attention_mask for row in rows], np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        outputs = self._model.run(None, {name: feed[name] for name in self._inputs})
        pooled = [
            tokens[:, 0] if self._first_token and not n else (tokens * mask[:, :, None]).sum(axis=1)
            for n, tokens in enumerate(outputs[: 2 if self._built else 1])
        ]
        sums = np.stack(pooled, axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=2, keepdims=True), np.float32)


_loaded: dict[str, OnnxEncoder] = {}
_loading = threading.Lock()


def load_encoder(name: str = SEARCH_ENCODER) -> OnnxEncoder:
    """The encoder with this Hugging Face id, or in this folder. A process loads each once.

    The first use of an id downloads it. Later uses need no network.

    Raises:
        ConfigError: The `routing` extra is missing, or the encoder cannot be downloaded or loaded.
    """
    if os.path.isdir(name):  # A relative path means another folder after a `chdir`.
        name = str(Path(name).absolute())
    if name not in _loaded:
        with _loading:
            if name not in _loaded:
                _loaded[name] = OnnxEncoder(name)
    return _loaded[name]


def _read(path: str) -> dict[str, Any]:
    return dict(json.loads(Path(path).read_bytes()))


def _is_bert(config_file: str | None) -> bool:
    usual = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
    try:
        config = _read(config_file or "")
    except (OSError, ValueError, TypeError):
        return False
    return "model_type" in config and all(config.get(k, v) == v for k, v in usual.items())


def _weights(name: str) -> str:
    """Pick the fastest form of the model that can run. A cached file avoids all requests."""
    for get in (_cached_file, _optional_file):
        if path := get(name, _QUANTIZED):
            return path
        get(name, _POOLING)  # First, so that cached weights always have this file too.
        if path := (_is_bert(get(name, _CONFIG)) and get(name, _SAFETENSORS)) or get(name, _FULL):
            return path
    raise ConfigError(
        f"Cannot get the weights of the encoder {name!r}. Check the network, and that it has "
        f"{_QUANTIZED} or {_FULL}, or is a BERT model with {_CONFIG} and {_SAFETENSORS}."
    )


def _cached_file(name: str, file: str) -> str | None:
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file)).is_file() else None
    with needs_extra("routing", "The sentence encoder"):
        from huggingface_hub import try_to_load_from_cache
    try:
        cached = try_to_load_from_cache(name, file)
    except ValueError:  # The name is not a valid id. The download will report that.
        return None
    return cached if isinstance(cached, str) else None


def _optional_file(name: str, file: str) -> str | None:
    try:
        return _fetch(name, file)
    except ConfigError:
        return None


def _fetch(name: str, file: str) -> str:
    if path := _cached_file(name, file):
        return path
    if Path(name).is_dir():
        raise ConfigError(f"The folder {name!r} is not an encoder: it has no {file}.")
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, file))
    except Exception as error:  # The hub lets its HTTP library's errors through.
        raise ConfigError(
            f"Cannot get {file} of the encoder {name!r} ({type(error).__name__}). Check the "
            f"network, and that it is a folder or a Hugging Face id like {SEARCH_ENCODER!r}."
        ) from error
