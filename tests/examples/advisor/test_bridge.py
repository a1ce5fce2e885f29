"""The child process and its protocol, against a stand-in for the engine."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rath.errors import ConfigError, DataError
from rath.examples.build_advisor import Engine, EngineError
from rath.examples.build_advisor.edit import equip, with_stats
from rath.examples.build_export import SAMPLE, Export
from tests.support.advisor import stand_in

BUILD = Export.read(SAMPLE)


def running(lua):
    return Export(
        BUILD.xml.replace("</PathOfBuilding2>", f"<Notes>{lua}</Notes></PathOfBuilding2>")
    )


def ring(cold):
    return equip(BUILD, "Ring 1", "É", "Frost Ring", [f"+{cold}% to Cold Resistance"])


def stats(computed):
    return computed.export.stats()["stats"]


@pytest.fixture
def engine(tmp_path):
    with Engine(stand_in(tmp_path)) as engine:
        yield engine


@pytest.mark.parametrize("version", ["", "LATER_VERSION = true"])
def test_an_edit_needs_no_load_with_either_form_of_constructor(tmp_path, version):
    with Engine(stand_in(tmp_path, version) / "src") as engine:
        after = engine.equip(BUILD, ring(7), "Ring 1")
        assert stats(after) == {"ColdResist": 25, "Loads": 1}
        saved = with_stats(ring(7), after.export)
        second = equip(saved, "Ring 2", "B", "Frost Ring", ["+1% to Cold Resistance"])
        assert stats(engine.equip(saved, second, "Ring 2")) == {"ColdResist": 26, "Loads": 1}
        assert stats(engine.compute(BUILD)) == {"ColdResist": 18, "Loads": 2}


@pytest.mark.slow
def test_threads_each_get_the_stats_of_their_own_build(engine):
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: stats(engine.compute(ring(n)))["ColdResist"], range(20))
        assert list(found) == list(range(18, 38))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (running("os.exit(3)"), EngineError, "crashed, with exit status 3"),
        (running("error('Broken')"), DataError, "did not load the build.*Broken"),
        (running("launch.promptMsg = '^1No class'"), DataError, r"build\. No class"),
        (running("main.popups[1] = {title = 'Old tree'}"), DataError, "dialog 'Old tree'"),
        (running("return true"), DataError, "computed no stats"),
        (Export(BUILD.xml.replace("targetVersion", "other")), DataError, "targetVersion"),
    ],
)
def test_a_failure_never_gives_the_previous_stats_and_the_next_call_works(
    engine, build, error, message
):
    engine.compute(BUILD)
    for _ in range(2):
        with pytest.raises(error, match=message):
            engine.compute(build)
    assert stats(engine.compute(ring(2)))["ColdResist"] == 20


@pytest.mark.slow
def test_a_hang_is_stopped(tmp_path):
    with Engine(stand_in(tmp_path), timeout=3) as engine:
        with pytest.raises(EngineError, match="over 3 s"):
            engine.compute(running("while true do end"))
        assert stats(engine.compute(BUILD))["ColdResist"] == 18


def test_a_process_that_has_grown_is_replaced_but_not_for_garbage(tmp_path):
    with Engine(stand_in(tmp_path), max_mib=20) as engine:
        engine.compute(running("local garbage = ('x'):rep(3e7)"))
        assert stats(engine.compute(running("KEPT = ('x'):rep(3e7)")))["Loads"] == 2
        assert stats(engine.compute(BUILD))["Loads"] == 1


@pytest.mark.parametrize(
    "way_out",
    [
        "pcall(require, 'ffi')",
        "python or package.loaded.python",
        "package.loaders[3] or select(2, package.loadlib('none', '*')):find('none')",
        "os.execute('exit 0')",
        "io.popen('exit 0')",
        "io.open('Settings.xml', 'w')",
        "os.remove('HeadlessWrapper.lua')",
        "os.getenv('TEST_API_KEY')",
        "io.read('*l')",
    ],
)
def test_the_engine_has_no_native_code_programs_writes_or_keys(tmp_path, monkeypatch, way_out):
    monkeypatch.setenv("TEST_API_KEY", "made-up")
    with Engine(stand_in(tmp_path)) as engine:
        assert stats(engine.compute(running(f"assert(not ({way_out}))")))["Loads"] == 1


def test_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="missing is not a folder"):
        Engine(tmp_path / "missing")
    with pytest.raises(ConfigError, match="an installed release lacks"):
        Engine(tmp_path)


@pytest.mark.parametrize(
    ("lua", "message"),
    [
        ("launch = {promptMsg = 'No data'} io.read('*l') do return end", "did not start: No data"),
        ("os.exit(1)", "did not start: .*crashed"),
        ("count +-= 1", "Upgrade lupa, or check out an earlier version"),
    ],
)
def test_an_engine_that_does_not_start_says_why(tmp_path, lua, message):
    with pytest.raises(ConfigError, match=message):
        Engine(stand_in(tmp_path, lua))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lupa.luajit21", None)
    with pytest.raises(ConfigError, match="'pob' extra"):
        Engine(stand_in(tmp_path))
