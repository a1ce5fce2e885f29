"""Stands in for `mistralrs`. A reply is the pieces in `script`, and weights must be JSON."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace as Record

script, requests = [], []
release = threading.Event()
Which = Record(Plain=lambda folder, **options: Record(folder=Path(folder), **options))
ModelDType = Record(F16="F16", BF16="BF16")


def ChatCompletionRequest(prompt, model, *, stream, **settings):
    return {"prompt": prompt, **settings}


class Runner:
    def __init__(self, which, **options):
        if hasattr(which, "write_uqff"):
            weights = json.loads((which.folder / "model.safetensors").read_text())
            Path(which.write_uqff).write_text(json.dumps(weights))

    def max_sequence_length(self):
        return 2000

    def tokenize_text(self, text, add_special_tokens, enable_thinking):
        return list(text)

    def send_chat_completion_request(self, request):
        requests.append(request)
        for piece in script:
            if piece == "stall":
                release.wait(60)
            elif isinstance(piece, BaseException):
                raise piece
            reason = piece if piece in ("stop", "length") else None
            choice = Record(delta=Record(content=None if reason else piece), finish_reason=reason)
            yield Record(choices=[choice], usage=Record(prompt_tokens=7, completion_tokens=3))
