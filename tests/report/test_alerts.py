"""One trouble is one alert. 100 minutes of the service's own metrics go through promtool, with all of the rules."""

import json
import re
from collections import defaultdict
from itertools import groupby, product

import pytest

from gridmanager.report.metrics import Metrics
from gridmanager.report.samples import FeedSample, ResourceSample, SiteSample, Snapshot
from tests.report.test_metrics import ALERTS, promtool

MINUTES, FAR_OFF = 100, 10**6
SITES, OWNERS = [f"ce{number}" for number in range(7)], ("ann", "bob", "cy")


def at(*sites, owners=OWNERS, **changes):
    """From the tenth minute on."""
    return lambda minute, site, owner: changes if minute >= 10 and site in sites and owner in owners else {}


def token(expiry):
    def story(minute, site, owner):
        state = "up" if expiry(minute) > minute else "denied"
        return {"credential_expiry": 60 * expiry(minute), "state": state} if owner == "ann" else {}

    return story


ALL_WRONG = {"state": "down", "verdict": "stalled", "degraded_groups": 1}
# What each minute does to an owner's resources at a site, and every alert that fires with its first minute.
STORIES = {
    "all is well": (at(), {}),
    "a token expires at seven sites": (token(lambda minute: 90), {'CredentialExpiring", owner="ann': 77}),
    "tokens live 20 minutes, renewed after 10": (token(lambda minute: minute // 10 * 10 + 20), {}),
    "tokens live 20 minutes, renewed after 18": (token(lambda minute: minute // 18 * 18 + 20), {}),
    "their renewal stops": (token(lambda m: min(m // 15 * 15 + 20, 65)), {'CredentialExpiring", owner="ann': 64}),
    "a token is no good anywhere": (at(*SITES, owners=["ann"], state="denied"), {'ResourceDenied", owner="ann': 20}),
    "a site refuses everyone": (at("ce1", state="denied"), {'SiteDeniesAll", schedd="ce1': 20}),
    "a site is down, and so stalled": (at("ce1", **ALL_WRONG), {'SiteDown", schedd="ce1': 15}),
    "a drained site is down": (at("ce1", drained=True, **ALL_WRONG | {"degraded_groups": 0}), {}),
    "a drained site is a black hole": (at("ce1", drained=True, verdict="black_hole"), {}),
    "a black hole": (
        at("ce1", verdict="black_hole", degraded_groups=2),
        {'SiteDegraded", schedd="ce1", verdict="black_hole': 15},
    ),
    "a flaky site whose resources have no verdict": (
        at("ce1", site_verdict="flaky"),
        {'SiteDegraded", schedd="ce1", verdict="flaky': 15},
    ),
    "a good site fails two owners": (
        at("ce1", owners=["ann", "bob"], verdict="failing"),
        {'SiteDegraded", schedd="ce1", verdict="failing': 15},
    ),
    "a feed fails": (at("ce1", feed_up=False), {'FeedFailing", format="gocdb': 70}),
}


def snapshot(story, minute):
    resources, sites, feed_up = [], [], True
    for site in SITES:
        for owner in OWNERS:
            values = {"state": "up", "drained": False, "credential_expiry": FAR_OFF} | story(minute, site, owner)
            verdict = values.pop("site_verdict", values.get("verdict", "good"))  # The last owner's is the site's.
            feed_up &= values.pop("feed_up", True)
            resources += [ResourceSample(site, "", owner, jobs={("found", "IDLE"): 1}, orphans=0, **values)] * 4
        polled = any(each.state == "up" for each in resources if each.schedd == site)
        sites.append(SiteSample(site, "", FAR_OFF if polled else 9 * 60, 60, verdict))
    return Snapshot("observe", True, True, 0, resources, sites, [FeedSample("gocdb", "", feed_up)])


def input_series(story):
    """As two instances on one host give them."""
    metrics, series, rules = Metrics(), defaultdict(lambda: ["_"] * MINUTES), ALERTS.read_text()
    for state, minutes in groupby(range(MINUTES), lambda minute: snapshot(story, minute)):
        samples = re.findall(r"(?m)^(gridmanager_\w+)\{(.*)\} (.*)", metrics.render(state).decode())
        for minute, (name, labels, value) in product(minutes, [each for each in samples if each[0] in rules]):
            series[name, labels][minute] = str(int(float(value)))
    return [
        {"series": f'{name}{{{labels},instance="{each}"}}', "values": " ".join(values)}
        for (name, labels), values in series.items()
        for each in ("one", "two")
    ]


@pytest.mark.parametrize(("story", "alerts"), STORIES.values(), ids=STORIES)
def test_one_trouble_is_one_alert(tmp_path, story, alerts):
    """Each alert fires from its minute to the end, and no other ever does."""
    expected = [
        {"labels": f'{{alertname="Gridmanager{labels}"}}', "value": MINUTES - minute}
        for labels, minute in alerts.items()
    ]
    firing = 'sum without (alertstate, severity) (count_over_time(ALERTS{alertstate="firing"}[3h]))'
    check = {"expr": firing, "eval_time": f"{MINUTES - 1}m", "exp_samples": expected}
    test = {"interval": "1m", "input_series": input_series(story), "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    status, output = promtool("test", "rules", tmp_path / "test.yml")
    assert status == 0, output
