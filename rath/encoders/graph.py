"""An ONNX graph for a BERT encoder that is published only as safetensors."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

_MICROSOFT = "com.microsoft"
_STEPS = 63  # Not 127: without VNNI, a processor overflows on sums of 8-bit products.


def bert_graph(config: dict[str, Any], weights_file: str) -> bytes:
    """The model with 8-bit weights. It gives the tokens of its last and of its middle layer."""
    graph = _Graph(config, load_file(weights_file))
    layers = [graph.embeddings()]
    mask = graph.op("Cast", "attention_mask", to=TensorProto.INT32)
    for number in range(config["num_hidden_layers"]):
        layers.append(graph.layer(layers[-1], mask, f"encoder.layer.{number}"))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "tokens"])
        for name in ("input_ids", "attention_mask")
    ]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in (layers[-1], layers[len(layers) // 2])
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bert", inputs, outputs, graph.constants),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)],
    )
    return bytes(model.SerializeToString())


class _Graph:
    """Each method adds nodes, and gives the name of their result."""

    def __init__(self, config: dict[str, Any], weights: dict[str, Any]) -> None:
        self._config = config
        self._weights = {
            name.removeprefix("bert."): np.asarray(value, np.float32)
            for name, value in weights.items()
        }
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, kind: str, *inputs: Any, **options: Any) -> str:
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"c{len(self.constants)}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, names[-1]))
        result = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [result], **options))
        return result

    def embeddings(self) -> str:
        words, places, kinds = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        length = self.op("Shape", "input_ids", start=1)
        placed = self.op("Slice", places + kinds[0], np.zeros(1, np.int64), length)
        return self._norm(self.op("Gather", words, "input_ids"), placed, "embeddings")

    def layer(self, tokens: str, mask: str, name: str) -> str:
        parts = [
            self._dense(tokens, f"{name}.attention.self.{p}") for p in ("query", "key", "value")
        ]
        heads = self._config["num_attention_heads"]
        mixed = self.op("MultiHeadAttention", *parts, "", mask, num_heads=heads, domain=_MICROSOFT)
        mixed = self._dense(mixed, f"{name}.attention.output.dense")
        tokens = self._norm(mixed, tokens, f"{name}.attention.output")
        wide = self.op("Gelu", self._dense(tokens, f"{name}.intermediate.dense"), domain=_MICROSOFT)
        return self._norm(self._dense(wide, f"{name}.output.dense"), tokens, f"{name}.output")

    def _dense(self, tokens: str, name: str) -> str:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        scale = (np.abs(weight).max(axis=1) / _STEPS).clip(1e-12)
        steps = np.rint(weight.T / scale).astype(np.int8)
        return self.op("DynamicQuantizeMatMul", tokens, steps, scale, "", bias, domain=_MICROSOFT)

    def _norm(self, tokens: str, added: str, name: str) -> str:
        weight, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        total, epsilon = self.op("Add", tokens, added), self._config.get("layer_norm_eps", 1e-12)
        return self.op("LayerNormalization", total, weight, bias, epsilon=epsilon)
