// The page's link to its session on the server: the key, retries, and the order of requests.

const RETRY_INTERVAL_MS = 700;
const STORAGE_NAME = "covidapp-session";
// What a relay or a proxy answers while it cannot reach the server. The server's own answers are JSON.
const GATEWAY_STATUSES = [404, 502, 503, 504];

export const ROOT_URL = import.meta.url.split("gradio_api/file=")[0];
// Dispatches "online", "offline" and "redraw".
export const connectionEvents = new EventTarget();

export const createId = () => [...crypto.getRandomValues(new Uint32Array(4))].map((value) => value.toString(16).padStart(8, "0")).join("");
export const buildFileUrl = (path) => `${ROOT_URL}gradio_api/file=${path.split("/").map(encodeURIComponent).join("/")}`;

/** The server refused a request, for the reason in the message. */
export class ServerError extends Error {}

const key = createId();
let resolveConnection;
// Resolves when the session is connected and all edits so far have reached it.
let pendingRequests = new Promise((resolve) => (resolveConnection = resolve));
let isClosing = false;

// Gradio has no retry: it would show a relay's error page, or drop the event. All requests of this app can be repeated.
const fetchOnce = window.fetch.bind(window);
window.fetch = async (resource, options) => {
  if (!String(resource?.url ?? resource).includes("/gradio_api/")) return fetchOnce(resource, options);
  for (;;) {
    try {
      const response = await fetchOnce(resource.clone?.() ?? resource, isClosing ? { ...options, keepalive: true } : options);
      // The login has ended.
      if (response.status === 401) location.reload();
      if (!GATEWAY_STATUSES.includes(response.status) || response.headers.get("content-type")?.includes("json")) {
        connectionEvents.dispatchEvent(new Event("online"));
        return response;
      }
    } catch (error) {
      if (error.name === "AbortError") throw error;
    }
    connectionEvents.dispatchEvent(new Event("offline"));
    await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
  }
};

// In a cross-site iframe the browser may deny access to storage. The history entry also survives a reload.
function loadTabState() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_NAME)) ?? {};
  } catch {
    return history.state?.[STORAGE_NAME] ?? {};
  }
}

export function updateTabState(changes) {
  const state = { ...loadTabState(), ...changes };
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify(state));
  } catch {
    history.replaceState({ ...history.state, [STORAGE_NAME]: state }, "");
  }
}

/** The tabs of one browser share it, so that logging out deletes the uploads of all. */
function getBrowserId() {
  try {
    return (localStorage["covidapp-browser"] ??= createId());
  } catch {
    return key;
  }
}

/** Return the `ConnectionRequest` of store.py. */
export function createConnectionRequest() {
  const { keys = [], isClosed = false, hasUpload = false } = loadTabState();
  // The previous keys are kept until the server has the new one.
  updateTabState({ keys: [key, ...keys].slice(0, 8), isClosed: false });
  return { key, previous_keys: keys, was_closed: isClosed, had_upload: hasUpload, browser_id: getBrowserId() };
}

export function confirmConnection() {
  updateTabState({ keys: [key] });
  resolveConnection();
  requestRedraw();
}

/** Requests from now on outlive the page. */
export function markClosing() {
  isClosing = true;
  updateTabState({ isClosed: true });
}

export async function waitForKey() {
  await pendingRequests;
  return key;
}

export function requestRedraw() {
  connectionEvents.dispatchEvent(new Event("redraw"));
}

/** Call one of a component's `server` functions. Throws `ServerError`. */
export async function callServer(serverFunction, message = {}) {
  const response = (await serverFunction({ key, message })) ?? { error: "The server could not handle the request." };
  if ("error" in response) throw new ServerError(response.error);
  return response.result;
}

/** Run the asynchronous `request` after all earlier ones. Gradio's events wait for it too. */
export function enqueue(request) {
  const result = pendingRequests.then(request);
  pendingRequests = result.catch(() => {});
  return result;
}

/** Fetch a file that the server has written, and return the result of `read(response)`. Throws `ServerError`. */
export async function fetchFile(path, read, signal) {
  for (;;) {
    const response = await fetch(buildFileUrl(path), { cache: "no-store", signal });
    if (!response.ok) throw new ServerError("That file is no longer on the server.");
    try {
      return await read(response);
    } catch (error) {
      // Otherwise the connection was lost within the body.
      if (signal?.aborted) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
    }
  }
}
