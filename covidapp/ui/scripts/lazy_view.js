// Requests a drawing while a view is out of date. See lazy_view.py.

import { ROOT_URL } from "./connection.js";

const RETRY_DELAY_MS = 300;

/** `props.value` is the key of what the view should show, and `props.drawn_key` of what it shows. */
export function initializeLazyView(element, props, watch, draw) {
  function drawIfStale() {
    if (props.value && props.value !== props.drawn_key) draw({ root_url: ROOT_URL });
  }

  // The style sheet dims a stale view, and hides an empty one, which is of another scan.
  function showStatus() {
    const [requestedKey, drawnKey] = [props.value, props.drawn_key ?? ""];
    const isSameScan = requestedKey && requestedKey.split(" ")[0] === drawnKey.split(" ")[0];
    element.querySelector(".view-status").dataset.state = isSameScan ? (requestedKey === drawnKey ? "current" : "stale") : "empty";
    const message = (isSameScan && props.message) || "";
    Object.assign(element.querySelector("[role=status]"), { textContent: message, className: message && "notice" });
  }

  watch("value", drawIfStale);
  watch(["drawn_key", "attempt_id"], () => setTimeout(drawIfStale, RETRY_DELAY_MS));
  watch(["value", "drawn_key", "message"], showStatus);
  showStatus();
  drawIfStale();
}
