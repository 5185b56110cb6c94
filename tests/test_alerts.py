"""The alert rules and the dashboard's queries, as Prometheus's own `promtool` reads and runs them."""

import json
import re
import shutil
import subprocess

import pytest

from jobrelay.schemas import stats
from jobrelay.telemetry.gauges import MEANINGS, Gauges
from tests.support.debian import fetch_debian
from tests.support.metrics import ALERTS, Page, dashboard_queries

# conda-forge's Prometheus has no promtool. Debian 13 moved it into a package of its own.
PACKAGES = "?and(?not(?virtual), ?or(?name(^prometheus$), ?name(^promtool$)))"
A = {"provider": "a"}
# For each alert: the series that it reads, each with a healthy and a bad value; its labels; its summary.
CASES = {
    "Halted": (
        {"halted{}": (0, 1)},
        {"severity": "critical"},
        "Nothing is sent or published, because the ledger and Kafka do not fit. See `jobrelay recover`.",
    ),
    "FileNearExpiry": (
        {'nearest_file_expiry_seconds{provider="a",}': (3000, 700)},
        {"severity": "critical", **A},
        "a may remove a file within 20 minutes that is not yet copied. Check the finalizer, the store and the reviews.",
    ),
    "ConsumerLag": (
        {"consumer_lag_seconds{}": (40, 90)},
        {"severity": "critical"},
        "A provider event has waited 1m 30s for the processor. Check that one runs and reaches PostgreSQL.",
    ),
    "OutboxOld": (
        {"outbox_age_seconds{}": (40, 90)},
        {"severity": "critical"},
        "An event has waited 1m 30s for the publisher. Check that one runs and reaches Kafka.",
    ),
    "TransactionHanging": (
        {'hanging_transaction_age_seconds{topic="t",partition="1",offset="7",}': (0, 90)},
        {"severity": "critical", "topic": "t", "partition": "1", "offset": "7"},
        "A transaction blocks subscribers. "
        "Run `kafka-transactions.sh --bootstrap-server BROKER abort --topic t --partition 1 --start-offset 7`.",
    ),
    "CompletionsWaiting": (
        {'waiting_completions_age_seconds{topic="t",}': (40, 90)},
        {"severity": "critical", "topic": "t"},
        "Completions have waited 1m 30s for t. See `jobrelay doctor`.",
    ),
    "ServerDown": (
        {'server_up{server="kafka",}': (1, 0)},
        {"severity": "critical", "server": "kafka"},
        "No process can read figures from kafka, so the alerts on them are blind. See /readyz and the log.",
    ),
    "StoreDown": (
        {"store_up{}": (1, 0)},
        {"severity": "critical"},
        "No process reaches the store, so no file is copied or served, and providers may remove theirs. "
        "See `jobrelay doctor`.",
    ),
    "JobsLost": (
        {"lost_jobs{}": (0, 2)},
        {"severity": "warning"},
        "Paid provider jobs that a failover lost: 2. See `jobrelay audit`.",
    ),
    "OldOpenJob": (
        {'oldest_open_job_age_seconds{provider="a",}': (3000, 7200)},
        {"severity": "warning", **A},
        "A job of a has been open for 2h 0m 0s. See `jobrelay jobs show`.",
    ),
    "TasksOverdue": (
        {
            'task_lag_seconds{provider="a",kind="poll",}': (200, 600),
            'task_lag_seconds{provider="a",kind="submit",}': (900, 900),
        },
        {"severity": "warning", "kind": "poll", **A},
        "A poll task of a is 10m 0s overdue. Add workers, or for polls check reads_per_second.",
    ),
    "ReviewsWaiting": (
        {"open_reviews{}": (3, 3), "oldest_review_age_seconds{}": (400, 900)},
        {"severity": "warning"},
        "Open reviews: 3. See `jobrelay review list`.",
    ),
    "AccountStopped": (
        {'account_stopped{provider="a",status="paused",}': (0, 1)},
        {"severity": "warning", "status": "paused", **A},
        "a is paused, so its jobs are not sent. See `jobrelay providers list`.",
    ),
    "ProviderDown": (
        {
            'account_stopped{provider="a",status="held",}': (0, 1),
            'open_jobs{provider="a",state="creating",}': (200, 200),
        },
        {"severity": "critical", **A},
        "a accepts no creates, and jobs wait. See `jobrelay providers list`.",
    ),
    "BudgetNearlyUsed": (
        {'budget_used{scope="tenant",name="a",}': (79, 85), 'budget_amount{scope="tenant",name="a",}': (100, 100)},
        {"severity": "warning", "scope": "tenant", "name": "a"},
        "The tenant a has used 85% of its budget. See `jobrelay usage`.",
    ),
    "SettingsRefused": (
        {"settings_refused{}": (0, 1)},
        {"severity": "critical"},
        "The changed settings are refused, so old ones are in use and a restart may fail. The log says why.",
    ),
    "RestartNeeded": (
        {"settings_needing_restart{}": (0, 2)},
        {"severity": "warning"},
        "Changed settings that wait for a restart: 2. The log names them.",
    ),
    "DeadLetters": (
        {"dead_letters{}": (0, 2)},
        {"severity": "warning"},
        "Dead letters: 2. See `jobrelay dead-letters list`.",
    ),
    "ForwardsWaiting": (
        {"forward_age_seconds{}": (400, 900)},
        {"severity": "warning"},
        "A webhook has waited 15m 0s for forward_url. It is given up after a day. The log says why.",
    ),
    "NotScraped": (
        {'server_up{server="kafka",}': (1, None)},
        {"severity": "critical", "job": ""},
        "No process with a database answers /metrics, so every other alert is blind. "
        "Check the targets and metrics_token.",
    ),
}


@pytest.fixture
def promtool(tmp_path):
    program = shutil.which("promtool") or fetch_debian("promtool", PACKAGES) / "usr/bin/promtool"

    def run(*command, document=None):
        if document:
            (tmp_path / "input.yml").write_text(json.dumps(document))
        done = subprocess.run([program, *command, tmp_path / "input.yml" if document else ALERTS], capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()

    return run


def rule_test(name, series, labels, summary):
    """Two processes report the same: healthy for 20 minutes, then not. A rule that added them up would fail."""
    inputs = [
        {
            "series": f'jobrelay_{selector[:-1]}job="relay",instance="{instance}"}}',
            "values": f"{healthy}+0x20 " + ("stale" if bad is None else f"{bad}+0x20"),
        }
        for selector, (healthy, bad) in series.items()
        for instance in ("one", "two")
    ]
    labels = {key: value for key, value in ({"job": "relay"} | labels).items() if value}
    firing = [{"exp_labels": labels, "exp_annotations": {"summary": summary}}]
    checks = [
        {"eval_time": at, "alertname": f"Jobrelay{name}", "exp_alerts": alerts}
        for at, alerts in (("20m", []), ("35m", firing))
    ]
    return {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}


def test_each_alert_is_quiet_in_health_and_fires_once_for_all_processes(promtool):
    promtool("check", "rules")
    assert set(re.findall(r"alert: Jobrelay(\w+)", ALERTS.read_text())) == set(CASES)
    tests = [rule_test(name, *case) for name, case in CASES.items()]
    promtool("test", "rules", document={"rule_files": [str(ALERTS)], "tests": tests})


def test_each_alert_on_a_gauge_fires_on_the_page_of_an_installation_in_trouble(promtool):
    """The series here are those that a process writes, so a rule that names a wrong label stays silent."""
    account = stats.ProviderStats(
        provider="a",
        open_jobs={"creating": 1},
        oldest_open=stats.JobTime("job_1", 7200),
        nearest_expiry=stats.JobTime("job_1", 60),
        task_lag_seconds={"poll": 600},
        status="held",
    )
    backlogs = stats.Backlogs(
        outbox_age_seconds=90,
        dead_letters=1,
        unmatched_events=0,
        halted="for a test",
        lost_jobs=1,
        forward_age_seconds=900,
        waiting=(stats.WaitingCompletions("t", 1, 90),),
    )
    snapshot = stats.Snapshot(
        ledger=stats.LedgerStats(providers=[account], open_reviews=1, oldest_review_seconds=900, backlogs=backlogs),
        consumer_lag=stats.ConsumerLag(1, 90),
        hanging=[stats.HangingTransaction("t", 1, 7, 8, 90)],
        unavailable=("kafka",),
        store_is_up=False,
        budgets=(stats.BudgetUse("tenant", "a", 100, 85),),
    )
    inputs = [
        {"series": it.name + selector_of(it.labels | {"job": "relay"}), "values": f"{it.value}+0x20"}
        for it in Page(Gauges(snapshot).render().decode()).samples
    ]
    on_gauges = [name for name, (series, *_) in CASES.items() if {it.split("{")[0] for it in series} <= set(MEANINGS)]
    firing = [
        {"labels": selector_of({"alertname": f"Jobrelay{it}"}), "value": 1} for it in on_gauges if it != "NotScraped"
    ]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "15m", "exp_samples": firing}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    promtool("test", "rules", document={"rule_files": [str(ALERTS)], "tests": [test]})


def selector_of(labels):
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def test_a_recovery_that_ends_within_a_minute_pages_nobody(promtool):
    series = [{"series": 'jobrelay_halted{job="relay"}', "values": "0 0 1 1 1 1 0 0"}]
    checks = [{"eval_time": f"{15 * step}s", "alertname": "JobrelayHalted", "exp_alerts": []} for step in range(8)]
    tests = [{"interval": "15s", "input_series": series, "alert_rule_test": checks}]
    promtool("test", "rules", document={"rule_files": [str(ALERTS)], "evaluation_interval": "15s", "tests": tests})


@pytest.mark.parametrize(("accepted", "fires"), [("0+10x8 80+0x8", True), ("0+10x17", False)])
def test_an_outage_of_one_minute_fires_and_a_throttled_account_does_not(promtool, accepted, fires):
    series = {
        'account_stopped{status="held",': "0+0x8 1+0x8",
        'open_jobs{state="creating",': "200+0x17",
        'tasks_total{kind="submit",outcome="create_accepted",': accepted,
    }
    inputs = [{"series": f'jobrelay_{it}job="relay",provider="a"}}', "values": values} for it, values in series.items()]
    _, labels, summary = CASES["ProviderDown"]
    firing = [{"exp_labels": {"job": "relay", **labels}, "exp_annotations": {"summary": summary}}]
    check = {"eval_time": "3m", "alertname": "JobrelayProviderDown", "exp_alerts": firing if fires else []}
    test = {"interval": "15s", "input_series": inputs, "alert_rule_test": [check]}
    promtool("test", "rules", document={"rule_files": [str(ALERTS)], "evaluation_interval": "15s", "tests": [test]})


def test_the_dashboards_queries_parse_and_add_up_no_gauge(promtool):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    promtool("check", "rules", document={"groups": [{"name": "dashboard", "rules": rules}]})
    for query in queries:
        function, name = re.search(r"(\w+)(?: by \([^)]*\) )?\((jobrelay_\w+)", query).groups()
        assert function in (("rate",) if name.endswith(("_total", "_bucket")) else ("max", "min")), query
