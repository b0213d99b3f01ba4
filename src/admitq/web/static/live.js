// Keeps the page current by fetching it again, and sends the buttons' forms without leaving it.
import { morph } from "./morph.js";
import { addTicks, showTicks } from "./ticks.js";

const EVERY_MS = 2000;
const LONGEST_REST_MS = 15000;
const PATIENCE_MS = 60000;
const TOAST_MS = 6000;
const NO_ANSWER = "The dashboard's server does not answer.";

const page = document.getElementById("page");
const outage = document.getElementById("outage");
const result = document.getElementById("result");
let timer, toastTimer;
let fetching = false;
let again = false;
let pressed = false;

async function load(url, options) {
  try {
    const response = await fetch(url, options);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    const message = fresh.getElementById("message")?.textContent ?? NO_ANSWER;
    return { ok: response.ok && fresh.getElementById("page") !== null, fresh, message };
  } catch {
    return { ok: false, message: NO_ANSWER };
  }
}

const selecting = () => !getSelection().isCollapsed;

function show({ ok, fresh, message }) {
  // A page that has content keeps it through an outage, dimmed, with whatever was typed into it.
  const stale = !ok && !document.getElementById("notice");
  document.body.classList.toggle("stale", stale);
  outage.hidden = !stale;
  outage.textContent = stale ? `Not up to date. ${message}` : "";
  if (ok) {
    morph(page, fresh.getElementById("page"));
    showTicks();
    document.title = fresh.title;
  }
}

// `asked` is for an update that the reader caused, which nothing holds back.
async function refresh(asked) {
  if (fetching) {
    again ||= asked;
    return;
  }
  clearTimeout(timer);
  const began = performance.now();
  const held = () => !asked && (document.hidden || pressed || selecting());
  if (page.hasAttribute("data-live") && !held()) {
    fetching = true;
    const loaded = await load(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    fetching = false;
    if (!held()) show(loaded);
  }
  // A search that is slow to answer must not keep the server busy.
  const rest = Math.min(Math.max(EVERY_MS, 5 * (performance.now() - began)), LONGEST_REST_MS);
  timer = setTimeout(refresh, again ? 0 : rest, again);
  again = false;
}

function toast(message, bad) {
  result.textContent = message;
  result.classList.toggle("bad", bad);
  result.hidden = false;
  clearTimeout(toastTimer);
}

// A change to a selection is first answered with a question, which has the count and the form to send on a yes.
async function send(url, body) {
  toast("Working…", false);
  const answer = await load(url, { method: "POST", body });
  const question = answer.fresh?.getElementById("question");
  if (!question) return answer;
  result.hidden = true;
  return confirm(answer.message) && send(url, new URLSearchParams(new FormData(question)));
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (!form.matches(".action[method=post]")) return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, submitter));
  if (form.id === "selection") addTicks(body);
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const answer = await send(submitter?.getAttribute("formaction") ?? form.action, body);
  if (!answer) return;
  toast(answer.message, !answer.ok);
  toastTimer = setTimeout(() => (result.hidden = true), answer.ok ? TOAST_MS : 3 * TOAST_MS);
  if (answer.ok) form.reset();
  refresh(true);
});

document.addEventListener("input", ({ target }) => {
  if (target.id !== "slider") return;
  const url = new URL(location);
  url.searchParams.set("at", target.value);
  url.searchParams.delete("before");
  history.replaceState(null, "", url);
  refresh(true);
});

document.addEventListener("selectionchange", () => document.body.classList.toggle("holding", selecting()));
document.addEventListener("visibilitychange", () => refresh(false));
for (const name of ["pointerdown", "pointerup", "pointercancel", "pointermove"]) {
  document.addEventListener(name, (event) => (pressed = event.buttons > 0));
}
for (const pre of document.querySelectorAll("pre")) pre.scrollTop = pre.scrollHeight;
timer = setTimeout(refresh, EVERY_MS, false);
