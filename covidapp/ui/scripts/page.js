// What concerns the whole page: connecting, polling, focus, announcements and leaving.

import { ROOT_URL, callServer, connectionEvents, createConnectionRequest, markClosing, requestRedraw, updateTabState } from "./connection.js";

// A redraw this often shows what the server has done by itself, such as the expiry warning.
const POLL_INTERVAL_MS = 10_000;
// Looking around postpones the expiry too, and is reported this often.
const ACTIVITY_INTERVAL_MS = 60_000;

/** `props.value` is the state that panels/connection.py describes, and `triggers` fire the component's Gradio events. */
export function initializePage(element, props, watch, server, triggers) {
  let redrawTimer;
  // Gradio would run two events at once if they were triggered in the same task.
  connectionEvents.addEventListener("redraw", () => {
    clearTimeout(redrawTimer);
    redrawTimer = setTimeout(triggers.redraw);
  });
  setInterval(requestRedraw, POLL_INTERVAL_MS);
  reportActivity(triggers.activity);
  showConnectionStatus();
  let previousState = {};
  watch("value", () => {
    applyState(element, props.value, previousState);
    previousState = props.value;
  });

  addEventListener("beforeunload", (event) => {
    if (props.value?.hasUnsavedEdits || document.body.dataset.hasPendingEdits === "true") event.preventDefault();
  });
  addEventListener("pagehide", () => {
    markClosing();
    callServer(server.close_page).catch(() => {});
  });
  // A page from the back-forward cache must connect again.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  triggers.connect(createConnectionRequest());
}

function applyState(element, state, previousState) {
  if (state.isLoggedOut) return logOut();
  const hadFocusInProgress = document.activeElement?.closest("#working");
  document.body.dataset.phase = state.phase;
  updateTabState({ hasUpload: state.hasUpload });
  if (state.announcement !== previousState.announcement) element.querySelector("#announcement").textContent = state.announcement;
  // The control that had the focus has just been hidden.
  if (hadFocusInProgress || (previousState.isConfirming && !state.isConfirming)) {
    if (state.phase !== "working" && state.phase !== "uploading") {
      document.getElementById(state.phase === "result" ? "planes" : "choose-files")?.focus({ preventScroll: true });
    }
  }
  if (state.isConfirming && !previousState.isConfirming) focusWhenMounted("decline");
}

function focusWhenMounted(id, attemptCount = 60) {
  const element = document.getElementById(id);
  if (element?.checkVisibility()) element.focus();
  else if (attemptCount) requestAnimationFrame(() => focusWhenMounted(id, attemptCount - 1));
}

async function logOut() {
  updateTabState({ keys: [], hasUpload: false });
  // Without all_session=false, everyone who shares the password would be logged out.
  await fetch(`${ROOT_URL}logout?all_session=false`, { redirect: "manual" });
  location.reload();
}

function reportActivity(trigger) {
  let reportedAt = Date.now();
  function reportIfDue() {
    if (Date.now() - reportedAt < ACTIVITY_INTERVAL_MS) return;
    reportedAt = Date.now();
    trigger();
  }
  for (const type of ["pointerdown", "keydown", "wheel"]) addEventListener(type, reportIfDue, { passive: true, capture: true });
}

function showConnectionStatus() {
  for (const type of ["online", "offline"]) {
    connectionEvents.addEventListener(type, () => {
      const notice = document.getElementById("offline");
      if (!notice || notice.hidden === (type === "online")) return;
      notice.hidden = type === "online";
      // An image that failed to load meanwhile is not requested again by itself.
      if (notice.hidden) for (const image of document.images) if (image.complete && !image.naturalWidth) image.src = image.src;
    });
  }
}
