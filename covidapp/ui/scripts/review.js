// The keys of `covidapp review`. Each clicks the button whose id is "review-" and its letter.

import { TEXT_FIELD_SELECTOR } from "../viewer/controls.js";

export function initializeReviewKeys() {
  function handleKey(event) {
    // A key that is held down must not decide one case after another.
    if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.matches(TEXT_FIELD_SELECTOR)) return;
    const button = document.getElementById(`review-${event.key.toLowerCase()}`);
    if (!button?.checkVisibility()) return;
    event.preventDefault();
    button.click();
  }
  addEventListener("keydown", handleKey, { capture: true });
}
