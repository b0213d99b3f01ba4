from support import jobs, telling_jobs
from support.dashboards import ended, waiting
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


def test_progress_is_in_the_list_and_on_the_page(live, http, tmp_path):
    job = live.queue("other").enqueue(telling_jobs.count, str(tmp_path / "gate"), 200_000)

    for path in ("/jobs", f"/jobs/{job.id}"):
        wait_for(lambda path=path: "100,000 of 200,000" in http.get(path).text, "its progress")
    (tmp_path / "gate").touch()
    ended(live, job.id)


def test_a_functions_output_is_shown_if_it_was_captured(live, http):
    kept, plain = (
        ended(
            live, live.queue("other").options(capture_output=capture).enqueue(telling_jobs.chatter, "<i>").id
        )
        for capture in (True, False)
    )

    assert "&lt;i&gt; print" in http.get(f"/jobs/{kept}").text
    assert "only with the option <code>capture_output" in http.get(f"/jobs/{plain}").text
