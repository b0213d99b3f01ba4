import pytest
from playwright.sync_api import expect

from support.dashboards import ended, running, start_dashboard, waiting
from support.pool import wait_for


def row_of(page, queue):
    return page.locator(f'[id="queue-{queue}"]')


def test_the_tree_follows_the_pool_and_draws_use_against_quota_and_max(live, page):
    page.goto("/")
    running(live, "lab/vision", resources={"gpu": 2})
    row = row_of(page, "lab/vision")
    expect(row).to_contain_text("2 of 1 · 1 borrowed · max 3")
    expect(page.locator("#loans")).to_contain_text("lab/vision borrows from lab/speech")
    track, used, borrowed, most = (
        row.locator(f"[data-label=gpu] .{part}").bounding_box()
        for part in ("track", "used", "borrowed", "max")
    )
    marks = (used["width"], borrowed["x"] + borrowed["width"] - track["x"], most["x"] - track["x"])
    assert [mark / track["width"] for mark in marks] == pytest.approx([1 / 4, 2 / 4, 3 / 4], abs=0.01)


def test_updates_leave_typing_focus_and_selection_alone(live, page):
    first = waiting(live, "typed")
    page.goto("/jobs?state=waiting")
    page.get_by_label("User").fill("ana")
    search = page.get_by_placeholder("Id, name")
    search.press_sequentially("half")
    search.press("ArrowLeft")
    expect(page.locator(f"#job-{waiting(live, 'typed')}")).to_be_visible()
    page.keyboard.type("X")
    expect(search).to_have_value("halXf")
    expect(page.get_by_label("User")).to_have_value("ana")

    button = page.get_by_label(f"Cancel {first}")
    button.focus()
    expect(page.locator(f"#job-{waiting(live, 'typed', priority=5)}")).to_be_visible()
    expect(button).to_be_focused()

    page.clock.install()
    page.reload()
    page.locator(f"#job-{first} .id").select_text()
    live.client.cancel(first)
    page.clock.run_for(10_000)
    page.wait_for_load_state("networkidle")
    assert page.evaluate("getSelection().toString()").strip() == first
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator(f"#job-{first}")).to_have_count(0)


def test_buttons_ask_first_and_then_act(live, page):
    job = running(live, "clicked", "echo hello; exec sleep 600")
    page.goto(f"/jobs/{job}")
    expect(page.locator("#output pre")).to_have_text("hello")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_label("Cancel").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Evict").click()
    expect(page.locator("#story")).to_contain_text("attempt 2")
    page.get_by_label("Cancel").click()
    expect(page.locator("#story")).to_contain_text("job_cancelled")

    page.get_by_role("link", name="Queues").click()
    page.get_by_label("Pause clicked").click()
    expect(page.locator("#result")).to_contain_text("Paused clicked")
    page.get_by_label("Resume clicked").click()
    expect(row_of(page, "clicked")).not_to_contain_text("paused")

    page.get_by_role("link", name="Nodes").click()
    page.get_by_label("Drain n1", exact=True).click()
    expect(page.locator("#node-n1")).to_contain_text("draining")
    page.get_by_label("Undrain n1").click()
    wait_for(lambda: not live.client.nodes()["n1"].draining)
    for label, value in (("Node", "n1"), ("Only these GPUs", "1"), ("Reason", "<b>ECC</b>")):
        page.get_by_label(label, exact=True).fill(value)
    page.locator("#maintenance button").click()
    expect(page.locator("#node-n1")).to_contain_text("GPU 1 out: <b>ECC</b>")
    page.get_by_label("Put back GPU 1 n1").click()
    wait_for(lambda: not live.client.nodes()["n1"].closures)


def test_the_slider_shows_the_past_and_stays_where_it_was_put(live, page):
    job = running(live, "lab/speech", resources={"gpu": 3})
    admitted = live.events(job)[1]["seq"]
    live.client.cancel(job)
    live.wait_idle()
    page.goto("/log")
    slider, row = page.locator("#slider"), row_of(page, "lab/speech")
    slider.fill(str(admitted))
    expect(row).to_contain_text("3 of 3")
    slider.press("ArrowLeft")
    expect(row).to_contain_text("0 of 3")
    expect(row.locator("[data-label=waiting]")).to_have_text("1")
    expect(page.locator("#events tbody tr").first).to_contain_text("job_enqueued")

    waiting(live, "later")
    expect(page.locator(".leader")).to_contain_text(f"event {live.client.status().seq:,}")
    expect(slider).to_be_focused()
    expect(slider).to_have_value(str(admitted - 1))
    page.get_by_role("link", name="Now").click()
    expect(page.locator("#past")).to_have_count(0)


def test_every_page_fits_a_phone_and_follows_the_colour_scheme(live, page):
    job = running(live, "lab/vision", resources={"gpu": 2})
    long = "a-long-name-" * 9
    waiting(live, long, name=long, tags={"key": long})
    ended(live, live.client.submit(["false"], name=long))
    page.set_viewport_size({"width": 360, "height": 740})
    for path in ("/", "/nodes", "/jobs", "/jobs?state=failed", f"/jobs/{job}", "/log?at=now"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_a_page_says_when_redis_is_away_and_comes_back_by_itself(pool, page):
    page.goto(start_dashboard(pool, "--token", "sesame").address + "/jobs?queue=kept")
    page.get_by_label("Token").fill("sesame")
    page.get_by_role("button").click()
    expect(page.get_by_label("Queue")).to_have_value("kept")
    page.get_by_label("Node").fill("typed")
    pool.server.stop()
    expect(page.locator("#outage")).to_contain_text("Cannot reach Redis")
    second = page.context.new_page()
    second.goto(page.url)
    expect(second.get_by_role("heading")).to_have_text("Redis is away")
    pool.server.start()
    expect(page.locator("#outage")).to_be_hidden()
    expect(page.get_by_label("Node")).to_have_value("typed")
    expect(second.get_by_role("heading", level=1)).to_have_text("Jobs")
