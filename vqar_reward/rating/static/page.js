// An answer counts only once the pair has been on the screen for a moment. The second tap of a double tap, which can
// come 450 ms after the first, would otherwise land on the next pair.
const PAUSE_MS = 500;
const page = document.documentElement;
const find = (selector) => document.querySelector(selector);
const words = () => [...document.querySelectorAll("[name=word]")];
let hasSeenAll = false;

page.dataset.state = "waiting";
history.scrollRestoration = "manual";

addEventListener("load", () => {
  const broken = find("img") && !find("img").naturalWidth;
  if (broken) find("#no-photo").hidden = false;
  find("#caption")?.focus({ preventScroll: true });
  showWhetherThereIsMore();
  offerTheAnswerThatFits();
  forgetNotice();
  setTimeout(() => (page.dataset.state = broken ? "broken" : "ready"), PAUSE_MS);
});
addEventListener("pageshow", (event) => event.persisted && location.reload()); // Back can revive an answered pair.
addEventListener("scroll", showWhetherThereIsMore);
addEventListener("resize", showWhetherThereIsMore);
addEventListener("click", (event) => event.target.id === "more" && showMore());
addEventListener("change", offerTheAnswerThatFits);

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  const state = page.dataset.state;
  const judges = event.submitter?.classList.contains("judges");
  if (state === "waiting" || (judges && state === "broken")) return event.preventDefault();
  if (judges && !hasSeenAll) {
    showMore(); // A key would otherwise answer for text that was never on the screen.
    return event.preventDefault();
  }
  page.dataset.state = "waiting";
  setTimeout(() => (page.dataset.state = state), 10 * PAUSE_MS); // Still here, so the request was lost.
});

addEventListener("keydown", (event) => {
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
