"""Arrays on the dashboard."""

from support.dashboards import act


def test_an_array_has_one_row_a_page_and_a_list_of_its_jobs(live, http):
    array = live.client.run(["true"], queue="many", array="1-60%4", resources={"tpu": 1}, name="<b>sweep")
    live.client.cancel(f"{array}_7")
    listed = http.get("/jobs").text
    assert (listed.count(f'<tr id="job-{array}'), "59 waiting" in listed) == (1, True)
    page = http.get(f"/jobs/{array[:8]}", follow_redirects=True).text
    for text in ("at most 4", "1 cancelled", "&lt;b&gt;sweep", f'href="/jobs/{array}_7"', f">{array[:8]}_7<"):
        assert text in page
    for after, count in (("0-0", 50), ("0-50", 9)):
        singles = http.get("/jobs", params={"array": array, "state": "waiting", "after": after}).text
        assert singles.count(f'<tr id="job-{array}_') == count
    assert f'href="/jobs/{array}"' in http.get(f"/jobs/{array}_1").text
    assert "no job to retry" in act(http, "retry", array).text
    assert "Cancelled 59 jobs." in act(http, "cancel", array).text
    assert "60 cancelled" in http.get("/jobs", params={"state": "cancelled"}).text
