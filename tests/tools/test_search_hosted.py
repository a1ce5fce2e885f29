import openai
import pytest

import rath
from rath.errors import ConfigError, ProviderError
from rath.events import FileSearchDone, FileSearchStarted, SearchResult
from rath.llm import Provider, ToolCall
from tests.support.chat_server import ChatServer
from tests.support.responses_server import ResponsesServer, Search, Think


def search(*ids, name="docs", limit=2):
    return rath.FileSearch(vector_store_ids=ids, name=name, limit=limit)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pay").mkdir()
    (tmp_path / "pay" / "Days.MD").write_text("Payday is the 25th.")
    return tmp_path


def test_an_upload_names_each_file_that_is_not_indexed(folder):
    files = {"a.pdf": "broken", "b.txt": "slow", "c.md": "rejected", "d.md": "", "e.png": "x"}
    for name, text in (files | {".env.txt": "x"}).items():
        (folder / name).write_text(text)
    with ResponsesServer() as server:
        upload = rath.FileSearch.upload(folder, provider=server.provider(), max_wait=0.2)
    assert upload.indexed == ("pay/Days.MD",)
    assert list(upload.failed) == list(files)
    reasons = ["could not be parsed", "still being indexed", "Invalid file", "empty", "this type"]
    assert all(map(str.__contains__, upload.failed.values(), reasons))
    [file_id] = server.stores[upload.vector_store_id]
    assert (server.files[file_id], len(server.files)) == (
        ("pay/Days.md", b"Payday is the 25th."),
        3,
    )


def test_an_upload_skips_linked_folders_and_lock_files_and_names_a_broken_link(folder):
    (folder / "linked").symlink_to(folder / "pay")
    (folder / "gone.md").symlink_to(folder / "nowhere")
    (folder / "~$a.docx").write_text("Word's lock")
    with ResponsesServer() as server:
        upload = rath.FileSearch.upload(folder, provider=server.provider())
    assert upload.indexed == ("pay/Days.MD",)
    assert upload.failed == {
        "gone.md": "It cannot be read (No such file or directory).",
        "linked": "It is not a regular file, and links to folders are skipped.",
    }


def test_an_upload_sends_no_file_from_outside_its_folder(folder, tmp_path_factory):
    (secret := tmp_path_factory.mktemp("private") / "secret.md").write_text("Made up.")
    (folder / "notes.md").symlink_to(secret)
    with ResponsesServer() as server:
        upload = rath.FileSearch.upload(folder, provider=server.provider())
    assert "notes.md" not in upload.indexed
    assert "leads out of the folder" in upload.failed["notes.md"]


def test_an_upload_adds_to_a_store_through_the_users_own_client(folder):
    with ResponsesServer() as server, openai.OpenAI(base_url=server.url, api_key="k") as client:
        provider = Provider(client=client)
        store = rath.FileSearch.upload(folder, provider=provider).vector_store_id
        rath.FileSearch.upload(folder, provider=provider, vector_store_id=store)
        with pytest.raises(ProviderError, match="No vector store"):
            rath.FileSearch.upload(folder, provider=provider, vector_store_id="vs_typo")
    assert (len(server.stores[store]), len(server.files)) == (2, 2)


def test_a_bad_upload_or_search_is_refused_at_once(folder):
    (folder / "empty").mkdir()
    with ResponsesServer() as server:
        here, other = server.provider(), Provider("anthropic/m", base_url=server.url)
        both = rath.Agent(tools=[search("a"), search("b", name="more")])
        for act, words in [
            (lambda: rath.FileSearch.upload(folder / "none", provider=here), "not a folder"),
            (lambda: rath.FileSearch.upload(folder / "empty", provider=here), "has 0 documents"),
            (lambda: rath.FileSearch.upload(folder, provider=other), "no vector stores"),
            (lambda: rath.FileSearch(vector_store_ids="vs_1"), "is a list"),
            (search, "is a list"),
            (lambda: search("a", limit=51), "from 1 to 50"),
            (lambda: both.run("Hi", provider=here), "to one FileSearch"),
        ]:
            with pytest.raises(ConfigError, match=words):
                act()
    assert (server.requests, server.stores) == ([], {})


@pytest.mark.parametrize("store", [None, False])
def test_a_search_reports_its_results_and_goes_on_beside_functions(folder, store):
    first = [Think("Hm"), Search("payday"), ToolCall("a", "today")]
    with ResponsesServer(first, "Soon.", "Yes.") as server:
        provider = server.provider(store=store, tool_choice="docs")
        tool = search(rath.FileSearch.upload(folder, provider=provider).vector_store_id)
        agent = rath.Agent(tools=[tool, rath.tool(lambda: 20, name="today")])
        *events, done = agent.stream("When?", provider=provider)
        server.expire()
        assert agent.run(done.session.user("Sure?")).text == "Yes."
    started, found = (e for e in events if isinstance(e, FileSearchStarted | FileSearchDone))
    assert (started.call_id, found.queries) == (found.call_id, ("payday",))
    assert found.results == (SearchResult("Payday is the 25th.", 0.5, "pay/Days.md"),)
    assert server.requests[0]["tool_choice"] == {"type": "file_search"}
    assert "the 25th" in str(server.seen[1])


def test_an_answer_after_a_failed_search_is_an_error():
    with ResponsesServer([Search("x", "failed"), "I guess."]) as server:
        server.stores["vs"] = []
        with pytest.raises(ProviderError, match="file search failed"):
            rath.Agent(tools=[search("vs")]).run("Hi", provider=server.provider(max_retries=0))


@pytest.mark.parametrize("model", ["openai/m", "anthropic/m", "local/missing"])
def test_other_clients_refuse_before_any_request_also_as_a_fallback(model):
    with ChatServer() as server:
        other = Provider(model, base_url=server.url)
        for provider in other, Provider("m", base_url=server.url, api="responses", fallback=other):
            with pytest.raises(ConfigError, match=f"'docs' is hosted, and '{model}' cannot"):
                rath.Agent(tools=[search("vs")]).run("Hi", provider=provider)
    assert server.requests == []
