// Whenever the screen changes under the finger, taps count only after a moment. The second tap of a double tap, which
// can come 450 ms after the first, would otherwise land on whatever has taken the first one's place.
const PAUSE_MS = 500;
const page = document.documentElement;
const find = (selector) => document.querySelector(selector);
const words = () => [...document.querySelectorAll("[name=word]")];
const marksKey = () => `marks ${find("#answer [name=ticket]").value}`;
let hasSeenAll = false;
let isBroken = false;
let pauseTimer;

page.dataset.state = "waiting";
history.scrollRestoration = "manual";

addEventListener("DOMContentLoaded", restoreMarks);
addEventListener("load", () => {
  isBroken = find("img") && !find("img").naturalWidth;
  if (isBroken) find("#no-photo").hidden = false;
  find("#caption")?.focus({ preventScroll: true });
  showWhetherThereIsMore();
  offerTheAnswerThatFits();
  forgetNotice();
  pause(PAUSE_MS);
});
addEventListener("pageshow", (event) => event.persisted && location.reload()); // Back can revive an answered pair.
addEventListener("scroll", showWhetherThereIsMore);
addEventListener("resize", showWhetherThereIsMore);
addEventListener("change", offerTheAnswerThatFits);
addEventListener("change", saveMarks);

addEventListener("click", (event) => {
  if (!find("#answer")) return;
  if (page.dataset.state === "waiting") return event.preventDefault();
  if (event.target.closest("#more")) showMore();
  else if (event.target.closest("#enlarge")) enlargePhoto();
  else if (event.target.closest("dialog")) find("dialog").close();
  else return;
  pause(PAUSE_MS);
});

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  const state = page.dataset.state;
  const judges = event.submitter?.classList.contains("judges");
  if (state === "waiting" || (judges && state === "broken")) return event.preventDefault();
  if (judges && !hasSeenAll) {
    showMore(); // A key would otherwise answer for text that was never on the screen.
    return event.preventDefault();
  }
  pause(10 * PAUSE_MS); // If the page is still here by then, the request was lost.
});

addEventListener("keydown", (event) => {
  if (find("dialog")?.open) return;
  if (event.key === "Enter" && event.target.name === "word") {
    event.preventDefault(); // A browser would send the form.
    if (!event.repeat) event.target.click();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (step) return moveBetweenWords(step);
  if (event.repeat) return;
  // On a keyboard with another alphabet, a key goes by the Latin letter in its place.
  const letter = /^[ -~]$/.test(event.key) ? event.key : event.code.replace("Key", "");
  for (const button of document.querySelectorAll("button[aria-keyshortcuts]")) {
    if (button.getAttribute("aria-keyshortcuts") === letter.toLowerCase()) button.click();
  }
});

function pause(milliseconds) {
  page.dataset.state = "waiting";
  clearTimeout(pauseTimer);
  pauseTimer = setTimeout(() => (page.dataset.state = isBroken ? "broken" : "ready"), milliseconds);
}

function enlargePhoto() {
  const view = find("dialog");
  view.showModal();
  view.scrollTo((view.scrollWidth - view.clientWidth) / 2, (view.scrollHeight - view.clientHeight) / 2);
}

// Marks that are not yet sent outlast a reload, and an undo of the answer before.
function saveMarks() {
  if (words().length) sessionStorage.setItem(marksKey(), JSON.stringify(words().map((word) => word.checked)));
}

function restoreMarks() {
  const saved = words().length && JSON.parse(sessionStorage.getItem(marksKey()));
  if (saved) words().forEach((word, at) => (word.checked = saved[at]));
}

function showMore() {
  scrollBy(0, 0.4 * innerHeight); // A little less than what the photo leaves for the text.
}

function showWhetherThereIsMore() {
  if (!find("#more")) return;
  find("#more").hidden = find(".judges").getBoundingClientRect().bottom <= innerHeight;
  hasSeenAll ||= find("#more").hidden;
}

function offerTheAnswerThatFits() {
  if (!words().length) return;
  const someAreMarked = words().some((word) => word.checked);
  find("[value=false]").disabled = !someAreMarked;
  find("[value=true]").disabled = someAreMarked;
}

function moveBetweenWords(step) {
  const at = words().indexOf(document.activeElement);
  words()[at < 0 ? 0 : at + (find("#caption").dir === "rtl" ? -step : step)]?.focus();
}

// Or a reload, and Back, would say it again of a page that is up to date.
function forgetNotice() {
  const address = new URL(location);
  address.searchParams.delete("notice");
  history.replaceState(null, "", address);
}
