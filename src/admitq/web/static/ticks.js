// Which jobs are ticked. They are kept by id, since an update can move a row or take it off the page.
const ticked = new Set();

export function showTicks() {
  for (const box of document.querySelectorAll(".tick")) box.checked = ticked.has(box.value);
  for (const all of document.querySelectorAll(".tick-all")) {
    all.checked = !all.closest("table").querySelector(".tick:not(:checked)");
  }
  const count = document.getElementById("ticked");
  if (count) count.textContent = ticked.size || "";
  document.body.classList.toggle("ticking", ticked.size > 0);
}

export function addTicks(body) {
  body.delete("target");
  for (const job of ticked) body.append("target", job);
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches(".tick, .tick-all")) return;
  for (const box of target.matches(".tick") ? [target] : target.closest("table").querySelectorAll(".tick")) {
    ticked[target.checked ? "add" : "delete"](box.value);
  }
  document.querySelector("[name=scope][value=ticked]").checked = true;
  showTicks();
});
document.addEventListener("reset", ({ target }) => {
  if (target.id !== "selection") return;
  ticked.clear();
  showTicks();
});
// The browser may have put ticks back, as after its Back button.
addEventListener("pageshow", () => {
  for (const box of document.querySelectorAll(".tick:checked")) ticked.add(box.value);
  showTicks();
});
