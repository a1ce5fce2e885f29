import re

import pytest
from typer.testing import CliRunner

import rath
from rath.cli import app
from rath.cli.target import load_target
from rath.routing import Classifier
from rath.testing import route, scripted
from tests.support.hashing_encoder import HashingEncoder

APP = """
import rath
from rath.routing import Classifier
from tests.support.hashing_encoder import HashingEncoder
print("loading")
topics = {"refund invoice": "billing", "printer crash": "tech"}
examples = [(f"{text} {word}", label) for text, label in topics.items() for word in "abcde"]
fitted = Classifier.fit(examples, encoder=HashingEncoder())
fitted.save("old.rath")
team = [rath.Agent(name="billing"), rath.Agent(name="tech")]
desk = rath.Router(team, name="desk", classifier=fitted)
old = Classifier.load("old.rath", encoder=HashingEncoder())
loaded = rath.Router(team, name="desk", classifier=old)
idle = rath.Router(team, name="idle", classifier=fitted)
"""


def run(line):
    return CliRunner().invoke(app, ["routes", *line.split()])


@pytest.fixture
def used(project):
    (project / "app.py").write_text(APP)
    desk = load_target("app:desk", rath.Router)
    texts = {f"r{n}": (f"money back n{n}", f"screen black n{n}")[n % 2] for n in range(30)}
    with rath.open_store("rath.db") as store:
        for n, (id, text) in enumerate((texts | {"sure": "refund invoice \x1b[2J"}).items()):
            model = scripted(route(("billing", "tech")[n % 2]), "Done.")
            rath.Runner(desk, store=store, provider=model).run(text, id=id)
    return project


def test_list_shows_the_least_sure_first_and_a_correction_last(used):
    _, *rows = run("list --limit 40").stdout.splitlines()
    confidences = [float(row.split()[3]) for row in rows]
    assert (len(rows), confidences) == (31, sorted(confidences))
    assert rows[-1].startswith("sure") and rows[-1].isprintable()
    first = rows[0].split()[0]
    assert "belongs to (none)" in run(f"correct {first} none").stdout
    assert re.match(
        rf"{first} .*\(none\) +correction", run("list --limit 40").stdout.splitlines()[-1]
    )
    assert run("list --router idle").stdout == "No routing decisions.\n"


def test_learn_writes_a_classifier_and_compares_on_held_out_traffic(used):
    result = run("learn app:desk")
    assert result.exit_code == 0, result.output
    assert "10 examples" in result.stdout and "On the latest 6," in result.stdout
    assert re.search(r"Before +\S+ +100\.0%.*\nAfter +100\.0% +0\.0% +100\.0%", result.stdout)
    assert Classifier.load("desk.rath", encoder=HashingEncoder()).predict("screen").label == "tech"
    assert "pass --out desk.rath" in run("learn app:desk").stderr
    (used / "examples.csv").write_text("text,label\nmy bill,billing\n")
    again = run("learn app:loaded --out desk.rath --examples examples.csv --accuracy 80%")
    assert "Its threshold(0.8) is 0." in again.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learn app:desk --out app.py", "is no classifier"),
        ("learn app:desk --out rath.db", "is no classifier"),
        ("learn app:desk --out absent/new.rath", "folder that exists"),
        ("learn app:loaded", "Pass --examples"),
        ("learn app:idle", "no labelled traffic of 'idle'"),
        ("learn app:desk --store absent.db", "no store"),
        ("correct r1 teck", "nearest is 'tech'"),
        ("correct absent tech", "no run 'absent'"),
    ],
)
def test_mistakes_are_named(used, line, message):
    result = run(line)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
    assert (used / "app.py").read_text() == APP
