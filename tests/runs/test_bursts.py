"""A burst of new runs does not hold up the runs that are in progress."""

import threading

import rath


def test_on_sqlite_a_step_is_written_before_most_of_the_new_runs_that_came_first(tmp_path):
    order, busy, go_on = [], threading.Event(), threading.Event()
    with rath.open_store(tmp_path / "rath.db") as store:
        writer = store._runs.writer
        written = [writer.submit(lambda _: (busy.set(), go_on.wait(60)))]
        assert busy.wait(60)
        written += [writer.submit(lambda _, n=n: order.append(n), new_run=True) for n in range(50)]
        written.append(writer.submit(lambda _: order.append("step")))
        go_on.set()
        for each in written:
            each.result(60)
    assert order == ["step", *range(50)]
