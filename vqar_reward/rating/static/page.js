// An answer counts only once the pair has been on the screen for a moment. The second tap of a double tap, which can
// come 450 ms after the first, would otherwise land on the next pair.
const PAUSE_MS = 500;
const page = document.documentElement;
page.dataset.state = "waiting";

addEventListener("load", () => {
  const photo = document.querySelector("img");
  const broken = photo && !photo.naturalWidth;
  if (broken) document.getElementById("no-photo").hidden = false;
  setTimeout(() => (page.dataset.state = broken ? "broken" : "ready"), PAUSE_MS);
});

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  const judgesThePhoto = ["yes", "no"].includes(event.submitter?.value);
  const allowed = page.dataset.state === "ready" || (page.dataset.state === "broken" && !judgesThePhoto);
  if (!allowed) return event.preventDefault();
  const state = page.dataset.state;
  page.dataset.state = "waiting";
  setTimeout(() => (page.dataset.state = state), 10 * PAUSE_MS); // Still here, so the request was lost.
});

addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  for (const button of document.querySelectorAll("button[aria-keyshortcuts]")) {
    if (button.getAttribute("aria-keyshortcuts") === event.key.toLowerCase()) button.click();
  }
});
