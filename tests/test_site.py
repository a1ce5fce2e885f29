"""The manual's site, opened from disk in Chromium."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.service, pytest.mark.timeout(240)]

FIRST_RESULTS = {
    "Runner": "api/runs.html#rath.Runner",
    "Run": "api/runs.html#rath.Run",  # Many other names begin with it.
    "Agent": "api/workflows.html#rath.Agent",
    "rath.Session": "api/sessions.html#rath.Session",
    "Memory": "api/runs.html#rath.Memory",  # A guide has the same title.
    "TextDelta": "api/events.html#rath.events.TextDelta",
    "Runner.resume": "api/runs.html#rath.Runner.resume",
    "type checking": "reference/typing.html",
}


def test_search_finds_a_name_in_the_api_first_and_needs_no_network(tmp_path):
    from playwright.sync_api import expect

    from tests.support.browser import ROOT, chromium

    build = [sys.executable, "-m", "mkdocs", "build", "-f", "docs/config/mkdocs.yml"]
    subprocess.run([*build, "-d", tmp_path], cwd=ROOT, check=True)

    with chromium() as browser:
        page = browser.new_context(offline=True).new_page()
        requests, errors = [], []
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "guides/workflows.html").as_uri())
        box = page.get_by_role("textbox", name="Search")
        best = page.locator(".md-search-result__item").first.locator("> a")
        for query, location in FIRST_RESULTS.items():
            box.fill("")
            box.press_sequentially(query)
            # A result begins with its page, and its best section comes next.
            link = best.nth(1 if "#" in location else 0)
            expect(link).to_have_attribute("href", f"{tmp_path.as_uri()}/{location}")

        box.fill("")
        box.press_sequentially("Runner")
        runner = f"{tmp_path.as_uri()}/{FIRST_RESULTS['Runner']}"
        expect(best.nth(1)).to_have_attribute("href", runner)
        box.press("Enter")
        expect(page).to_have_url(runner)

    assert errors == []
    assert {url.partition(":")[0] for url in requests} - {"blob", "data"} == {"file"}
