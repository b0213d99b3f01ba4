"""What a new user comes to do, in a browser."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

import admitq
from support import jobs
from support.dashboards import ended, running, waiting
from support.pool import wait_for

LAPTOP, PHONE = {"width": 1280, "height": 640}, {"width": 360, "height": 640}


def search(page, text):
    page.goto("/jobs")
    page.get_by_role("searchbox").fill(text)
    page.get_by_role("searchbox").press("Enter")


def answer(page, *, yes):
    """Returns the list that the next question is put in."""
    asked = []
    page.once("dialog", lambda it: (asked.append(it.message), it.accept() if yes else it.dismiss()))
    return asked


def actors(live, job, kind):
    return [event["actor"].partition(":")[0] for event in live.events(job) if event["type"] == kind]


def test_a_failed_job_is_found_without_its_id_and_run_again(live, page):
    queue = live.queue("mended").options(name="brew")
    first, second = (ended(live, queue.enqueue(jobs.fail, "out of tea").id) for _ in range(2))
    other = ended(live, live.client.submit(["false"], name="brew"))
    page.goto("/jobs")
    page.get_by_role("link", name="Failed").click()
    expect(page.locator(f"#job-{first}")).to_contain_text("ValueError")

    live.client.pause("mended")
    asked = answer(page, yes=True)
    page.get_by_label("Retry all of brew with ValueError").click()
    expect(page.locator("#result")).to_have_text("Enqueued 2 jobs again.")
    assert asked == ["Retry 2 matching jobs?"]
    expect(page.locator(f"#job-{first}")).to_have_count(0)
    assert [actors(live, job, "job_retried") for job in (first, second, other)] == [["web"], ["web"], []]
    live.client.resume("mended")

    page.goto(f"/jobs/{ended(live, first)}")
    expect(page.locator("#failure")).to_contain_text("ValueError: out of tea")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#story").get_by_text("job_retried")).to_have_count(2)


def test_a_job_is_found_by_any_text_that_its_row_shows(live, page):
    stuck = live.queue("sought").options(labels={"zone": "nowhere"}, tags={"run": "Nightly"})
    job, other = stuck.enqueue(jobs.add, "resnet", "50").id, waiting(live, "sought")
    for text in ("jobs.add", "RESNET", "run=nightly"):
        search(page, text)
        expect(page.locator(f"#waiting #job-{job}")).to_contain_text("support.jobs.add('resnet', '50')")
        expect(page.locator(f"#job-{other}")).to_have_count(0)


def test_scheduled_and_deferred_jobs_are_found_and_cancelled(live, page):
    queue, parent = live.queue("later"), waiting(live, "later", name="parent")
    later = {
        "scheduled": (queue.enqueue_in(timedelta(hours=2), jobs.add, 1, 2).id, "UTC · in "),
        "deferred": (queue.enqueue(jobs.add, 1, 2, depends_on=parent).id, parent),
    }
    actor = live.client.job(parent).actor
    for state, (job, detail) in later.items():
        wait_for(lambda job=job: live.events(job))
        for text in (actor, job[:8]):
            search(page, text)
            expect(page.locator(f"#{state} #job-{job}")).to_contain_text(detail)
        page.locator(f"#job-{job}").get_by_role("link", name=job).click()
        expect(page.locator("#state")).to_have_text(state)
        expect(page.locator("#why dl")).to_contain_text(detail)
        answer(page, yes=True)
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#state")).to_have_text("cancelled")
        assert actors(live, job, "job_cancelled") == ["web"]


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_who_borrows_from_whom_is_on_the_first_screen(live, page, screen):
    running(live, "lab/vision", resources={"gpu": 2})
    for number in range(8):
        waiting(live, f"crowd/{number}")
    page.set_viewport_size(screen)
    page.goto("/")
    expect(page.locator("#loans")).to_contain_text("lab/vision borrows from lab/speech")
    expect(page.locator("#loans")).to_be_in_viewport(ratio=1)


def test_a_reservation_says_whose_it_is_and_a_parent_how_long_its_jobs_wait(live, page):
    running(live, "shop/small")
    with admitq.Client(live.url, actor="ana@box") as client:
        job = client.submit(["true"], queue="shop/big", resources={"cpu": 8}, name="bake")
    live.client.submit(["true"], queue="shop/big")  # room is reserved when a later job would pass
    wait_for(lambda: live.client.status().reservations, "a reservation")
    for path in ("/nodes", "/log?at=now", "/"):
        page.goto(path)
        expect(page.locator(f"#held-{job}").first).to_contain_text(
            f"bake {job} in shop/big by ana@box for cpu=8"
        )

    for leaf, kind in (("shop/big", "head"), ("shop/small", "mean")):
        cells = page.locator(f'#queue-shop, [id="queue-{leaf}"]').locator(f'[data-label="{kind} wait"]')
        parents, own = cells.all_inner_texts()
        assert parents == own != ""


def test_ticks_and_typing_outlast_updates_and_the_change_asks_first(live, page):
    first, second, third = (waiting(live, "ticked") for _ in range(3))
    page.goto("/jobs?state=waiting&queue=ticked")
    for job in (first, second):
        page.get_by_label(f"Tick {job}").check()
    page.get_by_label("New priority").fill("7")
    page.get_by_label("Ticked rows").focus()
    live.client.update([second], to_queue="elsewhere")
    expect(page.locator(f"#job-{second}")).to_have_count(0)
    expect(page.get_by_label(f"Tick {first}")).to_be_checked()

    with page.expect_event("dialog") as asked:
        answer(page, yes=False)
        page.get_by_role("button", name="Cancel", exact=True).click()
    assert asked.value.message == "Cancel 2 ticked jobs?"
    answer(page, yes=True)
    page.get_by_label("New priority").press("Enter")
    expect(page.locator("#result")).to_have_text("Updated 2 jobs.")
    assert [live.client.job(job).priority for job in (first, second, third)] == [7, 7, 0]
    expect(page.get_by_label(f"Tick {first}")).not_to_be_checked()

    page.get_by_label("All that match").check()
    answer(page, yes=True)
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#waiting").get_by_text("paused")).to_have_count(2)
    assert [live.client.job(job).paused for job in (first, second, third)] == [True, False, True]
