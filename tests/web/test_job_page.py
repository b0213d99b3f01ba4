from support import jobs
from support.dashboards import waiting
from support.pool import wait_for


def test_the_training_options_are_shown_only_where_they_are_set(live, http):
    plain, both = waiting(live, "other"), waiting(live, "other", resumable=True, torchrun=True)
    live.client.cancel(gone := waiting(live, "other", torchrun=True))

    pages = [http.get(f"/jobs/{job}").text for job in (plain, both, gone)]

    shown = [("<dt>Resumable" in page, "<dt>Torchrun" in page) for page in pages]
    assert shown == [(False, False), (True, True), (False, True)]


def test_a_failures_cause_stays_text(live, http):
    job = live.queue("other").enqueue(jobs.fail, "<b>bad</b> `shape`")
    wait_for(lambda: "job_released" in live.story(job.id))

    assert "Cause: ValueError: &lt;b&gt;bad&lt;/b&gt; `shape`</p>" in http.get(f"/jobs/{job.id}").text


def test_the_log_names_the_training_options(live, http):
    job = waiting(live, "other", resumable=True, torchrun=True)

    assert "resumable · torchrun" in http.get("/log", params={"job": job}).text
