// Keys work once the photo has loaded, and a key that is held down answers only once.
addEventListener("load", () => {
  addEventListener("keydown", (event) => {
    if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    for (const button of document.querySelectorAll("button[aria-keyshortcuts]")) {
      if (button.getAttribute("aria-keyshortcuts") === event.key.toLowerCase()) button.click();
    }
  });
});
