import subprocess
import sys

import pytest

import rath
from rath.serve import create_app
from tests.support.chat_server import ChatServer
from tests.support.serving import serving

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


@pytest.fixture
def store(tmp_path):
    with rath.open_store(tmp_path / "runs.db") as opened:
        yield opened


@pytest.mark.service
@pytest.mark.timeout(300)
def test_schemathesis_finds_no_500_and_no_answer_outside_the_document(tmp_path, store):
    with ChatServer(lambda _: "Hello.", strict=False) as model:
        provider = rath.Provider("openai/m", base_url=model.url)
        app = create_app(rath.Agent(), provider=provider, store=store)
        with serving(app) as url:
            command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json"]
            command += ["--checks", CHECKS, "--seed", "1", "--max-examples", "15"]
            command += ["--phases", "coverage,fuzzing"]
            command += ["--exclude-path", "/runs/{id}/events"]  # It stays open while a run does.
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    kinds = {run.id.partition("/")[2][:5] for run in store.list_runs(limit=1000)}
    assert {"resp_", "ag-ui"} <= kinds, "No request was valid, so the runs went untested."
