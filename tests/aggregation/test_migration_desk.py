from concurrent.futures import ThreadPoolExecutor

import pytest

from raygrad import ConfigurationError, MigrationError, MigrationReport, Run
from raygrad.aggregation.messages import MigrationPost
from raygrad.aggregation.migration_desk import MigrationDesk
from tests.aggregation.steps import begin
from tests.programs import wait_for


def test_a_request_becomes_one_order_and_the_ranks_reports_one_answer_across_a_restart(tmp_path):
    run = begin(tmp_path, 2, takes_orders=True)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(Run(tmp_path).migrate, "Lion", lr=0.1, timeout=60)
        [order] = wait_for(lambda: MigrationDesk().post(MigrationPost(run, 0, 2, {})).orders)
        assert (order.to, order.options) == ("lion", {"lr": 0.1})

        posts = [MigrationPost(run, rank, 2, {order.id: MigrationReport(step=5, seconds=rank)}) for rank in range(2)]
        assert MigrationDesk().post(posts[1]).combined == {}
        desk = MigrationDesk()
        assert desk.post(posts[0]).orders == [order]
        combined = desk.post(posts[1]).combined[order.id]
        assert (combined.ranks, combined.seconds) == (2, 1)
        assert answer.result() == combined
    news = MigrationDesk().post(posts[0])
    assert (news.orders, news.combined, Run(tmp_path).migrations()) == ([], {order.id: combined}, [combined])


def test_a_request_that_times_out_is_withdrawn(tmp_path):
    run = begin(tmp_path, takes_orders=True)
    with pytest.raises(MigrationError, match="withdrawn"):
        Run(tmp_path).migrate("lion", timeout=0.1)
    assert MigrationDesk().post(MigrationPost(run, 0, 1, {})).orders == []


def test_a_damaged_request_is_refused_and_harms_nothing(tmp_path):
    run = begin(tmp_path, takes_orders=True)
    (tmp_path / "requests").mkdir()
    (tmp_path / "requests/1.asked").write_text('{"to": "lion"')
    assert MigrationDesk().post(MigrationPost(run, 0, 1, {})).orders == []
    assert [report.status for report in Run(tmp_path).migrations()] == ["aborted"]


def test_requests_that_cannot_be_made(tmp_path):
    begin(tmp_path / "a")
    with pytest.raises(MigrationError, match="OptimizerMigration"):
        Run(tmp_path / "a").migrate("lion")
    begin(tmp_path / "b", takes_orders=True)
    with pytest.raises(ConfigurationError, match="cannot be sent"):
        Run(tmp_path / "b").migrate("lion", lr=object())
