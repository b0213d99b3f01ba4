"""Changes to a selection, as a browser without JavaScript makes them."""

import html
import re

from support import jobs
from support.dashboards import SAME_ORIGIN, act, ended, running, waiting


def say_yes(http, question):
    fields = re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', question.text)
    to = html.unescape(re.search(r'method="post" action="(.*?)"', question.text)[1])
    return http.post(to, data=dict(fields), headers=SAME_ORIGIN)


def test_a_change_to_all_that_match_reaches_only_the_jobs_that_were_counted(live, http):
    counted = [waiting(live, "many", name="sweep.one") for _ in range(3)]
    other = waiting(live, "many", name="other")
    question = act(http, "cancel", other, params={"q": "SWEEP"}, scope="matching")
    assert "Cancel 3 matching jobs?" in question.text
    assert all(map(live.client.job, counted))
    late = waiting(live, "many", name="sweep.one")

    assert "Cancelled 3 jobs." in say_yes(http, question).text
    assert {job.id for job in live.client.jobs()} == {other, late}
    assert all(live.events(job)[-1]["actor"].startswith("web:") for job in counted)


def test_a_selection_of_nothing_or_of_everything_changes_nothing(live, http):
    job = waiting(live, "many")
    assert act(http, "cancel", scope="ticked").status_code == 400
    assert act(http, "cancel", scope="matching", asked_at=2**50).status_code == 400
    assert "no matching job" in act(http, "cancel", params={"name": "none"}, scope="matching").text
    assert live.client.job(job)


def test_the_jobs_that_refuse_a_change_are_counted_with_their_reasons(live, http):
    runs, waits = running(live, "many"), waiting(live, "many")
    done = act(http, "evict", [runs, waits])
    assert (done.status_code, "Asked 1 job to stop" in done.text) == (409, True)
    assert "1 could not be changed" in done.text
    assert waits in done.text


def test_an_update_is_checked_made_and_told_in_the_story(live, http):
    job = waiting(live, "many")
    for bad in ({}, {"priority": "high"}, {"time_limit": "soon"}, {"to_queue": "a//b"}):
        assert act(http, "update", job, **bad).status_code == 400, bad
    assert act(http, "update", job, priority="3", to_queue="moved", time_limit="2h", pause="yes").is_success
    page = http.get(f"/jobs/{job}").text
    assert "priority 3 · to queue moved · paused · time limit 2 h" in page
    assert f'aria-label="Resume {job}"' in page


def test_a_retry_says_when_rq_has_dropped_the_job(live, http):
    job = live.queue("many").enqueue(jobs.fail)
    ended(live, job.id)
    job.delete()
    refused = act(http, "retry", job.id)
    assert (refused.status_code, "expired" in refused.text) == (409, True), refused.text
