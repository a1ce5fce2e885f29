"""The bytes that long jobs send to the model, with and without each part that keeps them small.

`--write` updates the table in docs/explanation/performance.md, which has the method.
"""

import json
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import rath

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from rig import publish, table

Calls = list[tuple[str, dict[str, Any]]]
# A round's calls, or a function of the latest message's text that gives them.
Round = Calls | Callable[[str], Calls]
ROUNDS, RESULT_BYTES, TOOLS, ORDERS, FACTS, SKILLS = 200, 20_000, 2000, 50, 1000, 20
LATE = {7, 21, 40}


class Model(BaseHTTPRequestHandler):
    """Makes the server's `rounds` of calls, and then answers. A summary has 600 words."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.sizes.append(len(body))
        messages = json.loads(body)["messages"]
        delta: dict[str, Any] = {"content": "Done."}
        if messages[0]["content"].startswith("You summarise"):
            delta = {"content": "finding " * 600}
        elif calls := next(self.server.rounds, None):
            calls = calls(messages[-1]["content"]) if callable(calls) else calls
            functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
            delta = {"tool_calls": [{"index": n, "function": f} for n, f in enumerate(functions)]}
        choice = {"delta": delta, "finish_reason": "stop" if "content" in delta else "tool_calls"}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_: object) -> None:
        pass


def sent(rounds: Iterable[Round], expect: str, prompt: str = "", **options: Any) -> list[int]:
    """The size of each request of one run, in which some tool's result must hold `expect`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.sizes, server.rounds = [], iter(rounds)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        model = rath.Provider("openai/model", base_url=url, api_key="none")
        agent = rath.Agent(prompt, provider=model, max_tool_rounds=1000, **options)
        try:
            calls = agent.run("Do the job.").tool_calls
        finally:
            server.shutdown()
    if any(call.is_error for call in calls) or not any(expect in call.result for call in calls):
        sys.exit(f"The job that looks for {expect!r} went wrong: {calls!r:.500}")
    return server.sizes


Job = Iterator[tuple[str, list[int]]]


def reading() -> Job:
    def fetch(page: int) -> str:
        """Fetch a page of the report."""
        filler = "Some made-up words. " * (RESULT_BYTES // 40)
        return f"{filler}The total on page {page} is 42. {filler}"

    def search(start: str) -> Calls:
        handle = start.partition('handle="')[2].partition('"')[0]
        return [("read_result", {"handle": handle, "search": "The total"})]

    plain = [[("fetch", {"page": page})] for page in range(ROUNDS)]
    searching = [each for fetching in plain for each in (fetching, search)]
    compact, offload = {"compact": rath.Compact(30_000)}, {"middleware": [rath.Offload()]}
    for name, rounds, options in (
        ("none", plain, {}),
        ("`compact=`", plain, compact),
        ("`Offload`", searching, offload),
        ("both", searching, compact | offload),
    ):
        yield name, sent(rounds, f"page {ROUNDS - 1} is 42", tools=[fetch], **options)


def many_tools() -> Job:
    def look_up(id: str, fields: list[str] | None = None) -> str:
        return f"Record {id}."

    tools = [
        rath.tool(look_up, name=f"get_kind{n}", description=f"Get a record of kind{n} by its id.")
        for n in range(TOOLS)
    ]
    direct = [[(f"get_kind{n}", {"id": "a"})] for n in (5, 500, 1500)]
    yield "none", sent(direct, "Record a.", tools=tools)
    rounds: list[Round] = []
    for [(name, given)] in direct:
        rounds += [[("search_tools", {"query": f"record of {name[4:]}"})]]
        rounds += [[("call_tool", {"name": name, "arguments": given})]]
    yield "`ToolSearch`", sent(rounds, "Record a.", tools=[rath.ToolSearch(tools, encoder=None)])


def refunds() -> Job:
    def list_orders() -> list[int]:
        """The numbers of the open orders."""
        return list(range(ORDERS))

    def get_order(number: int) -> dict[str, Any]:
        """An order with its lines."""
        lines = [{"item": f"Made-up item {n}", "count": n, "price": 9.5} for n in range(20)]
        return {"late": number in LATE, "lines": lines}

    def refund(number: int) -> str:
        """Pay an order back."""
        return f"Refunded {number}."

    tools = [list_orders, get_order, refund]
    rounds: list[Round] = [[("list_orders", {})]]
    rounds += [[("get_order", {"number": n}) for n in range(ORDERS)]]
    rounds += [[("refund", {"number": n}) for n in sorted(LATE)]]
    yield "none", sent(rounds, "Refunded 40.", tools=tools)
    code = "[refund(n) for n in list_orders() if get_order(n)['late']]"
    rounds = [[("run_python", {"code": code})]]
    yield "`CodeMode`", sent(rounds, "Refunded 40.", tools=[rath.CodeMode(tools)])


def act() -> str:
    """Do what was asked."""
    return "Acted."


def facts() -> Job:
    known = [f"The user's made-up preference on topic{n} is option {n % 7}." for n in range(FACTS)]
    yield "none", sent([[("act", {})]], "Acted.", "\n".join(known), tools=[act])
    with rath.open_store(":memory:") as store:
        memory = rath.Memory(store, "someone", encoder=None)
        memory.add_all("someone", known)
        rounds = [[("recall", {"query": "topic77"})], [("act", {})]]
        yield "`Memory`", sent(rounds, "topic77 is", tools=[act, memory])


def procedures() -> Job:
    texts = {f"task-{n}": f"Take made-up step {n} with care. " * 160 for n in range(SKILLS)}
    yield "none", sent([[("act", {})]], "Acted.", "\n".join(texts.values()), tools=[act])
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).mkdir()
            head = f"---\nname: {name}\ndescription: How to do {name}, and when.\n---\n"
            Path(folder, name, "SKILL.md").write_text(head + text)
        rounds = [[("load_skill", {"name": "task-3"})], [("act", {})]]
        yield "`Skills`", sent(rounds, "step 3 with", tools=[act, rath.Skills(folder)])


JOBS = {
    f"Read {ROUNDS} results of {RESULT_BYTES // 1000} kB": reading,
    f"Use 3 of {TOOLS:,} tools": many_tools,
    f"Refund {len(LATE)} of {ORDERS} orders": refunds,
    f"Use 1 of {FACTS:,} facts": facts,
    f"Follow 1 of {SKILLS} procedures of 5 kB": procedures,
}


def main() -> None:
    rows = []
    for title, job in JOBS.items():
        for part, sizes in job():
            kilobytes = (f"{size / 1000:,.1f}" for size in (max(sizes), sum(sizes)))
            rows.append([title if part == "none" else "", part, str(len(sizes)), *kilobytes])
    print(text := table(["Job", "With", "Requests", "Largest, kB", "In all, kB"], rows))
    if "--write" in sys.argv:
        publish("context", text)


if __name__ == "__main__":
    main()
