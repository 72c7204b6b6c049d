// Sends chosen or dropped files to the server in chunks, with their paths within folders. See panels/uploader.py.

import { ROOT_URL, ServerError, callServer, createId, requestRedraw, waitForKey } from "./connection.js";

// The chunk size adapts, so that Cancel and the progress bar respond on any connection, and a relay does not time out.
const MIN_CHUNK_BYTES = 2 ** 16;
const FIRST_CHUNK_BYTES = 2 ** 20;
const MAX_CHUNK_BYTES = 2 ** 24;
const TARGET_CHUNK_MS = 1000;
// A quicker upload does not show its progress.
const PROGRESS_DELAY_MS = 200;

/** `props.value` is the id of the transfer that the server expects. */
export function initializeUploader(element, props, watch, server) {
  let unconfirmedTransfer = null;

  async function startTransfer(files, target) {
    const transfer = { id: createId(), content: new Blob(files.map(([, file]) => file)) };
    await reportFailure(server, transfer, async () => {
      await waitForKey();
      if (!files.length) throw new ServerError("There is no file in that folder.");
      const isAccepted = await callServer(server.start_transfer, {
        transfer_id: transfer.id,
        target,
        files: files.map(([path, file]) => [path, file.size]),
        is_result_hidden: !element.checkVisibility(),
      });
      unconfirmedTransfer = isAccepted ? null : transfer;
      if (isAccepted) await sendChunks(server, transfer);
    });
  }

  watch("value", () => {
    const transfer = unconfirmedTransfer;
    if (transfer?.id !== props.value) return;
    unconfirmedTransfer = null;
    reportFailure(server, transfer, () => sendChunks(server, transfer));
  });
  element.addEventListener("click", ({ target }) => document.getElementById(target.dataset.input)?.click());
  element.addEventListener("change", ({ target }) => {
    const files = listChosenFiles(target);
    // Choosing the same file again must count as a change.
    target.value = "";
    startTransfer(files, target.id === "reference-file" ? "reference" : "scan");
  });
  // By default the browser would open a dropped file in place of the page.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, async (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type !== "drop") return;
      const target = event.target.closest?.("#tab-reference") ? "reference" : "scan";
      startTransfer(await listDroppedFiles(event.dataTransfer).catch(() => []), target);
    });
  }
  element.dataset.ready = true;
}

async function reportFailure(server, transfer, send) {
  try {
    await send();
  } catch (error) {
    const message = error instanceof ServerError ? error.message : "A file was moved or changed before it was sent. Choose it again.";
    await callServer(server.fail_transfer, { transfer_id: transfer.id, message });
  }
  requestRedraw();
}

async function sendChunks(server, { id, content }) {
  const redrawTimer = setTimeout(requestRedraw, PROGRESS_DELAY_MS);
  let [offset, chunkBytes, isExpected] = [0, FIRST_CHUNK_BYTES, true];
  do {
    showProgress(offset, content.size);
    const startedAt = performance.now();
    // Read first: to `fetch`, a file that has been moved looks like a lost connection.
    const chunk = await content.slice(offset, offset + chunkBytes).arrayBuffer();
    const body = new FormData();
    body.append("files", new File([chunk], `covidapp-chunk-${id}-${offset}`));
    const response = await fetch(`${ROOT_URL}gradio_api/upload`, { method: "POST", body });
    if (!response.ok) throw new ServerError(await describeRejection(response));
    const [path] = await response.json();
    isExpected = await callServer(server.append_chunk, { transfer_id: id, offset, directory: path.split(/[\\/]/).at(-2) });
    offset += chunk.byteLength;
    const factor = Math.min(TARGET_CHUNK_MS / (performance.now() - startedAt), 4);
    chunkBytes = Math.round(Math.min(Math.max(chunkBytes * factor, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES));
  } while (isExpected && offset < content.size);
  clearTimeout(redrawTimer);
}

/** The server's own reasons are plain text. A proxy's are HTML. */
function describeRejection(response) {
  const isPlainText = response.headers.get("content-type")?.startsWith("text/plain");
  return isPlainText ? response.text() : `The upload was refused with status ${response.status}.`;
}

function showProgress(sentBytes, totalBytes) {
  const [label, bar] = document.getElementById("upload-progress")?.children ?? [];
  if (!bar) return;
  label.textContent = `Uploading ${(sentBytes / 1e6).toFixed(1)} of ${(totalBytes / 1e6).toFixed(1)} MB`;
  bar.value = sentBytes / (totalBytes || 1);
}

/** Return [path, File] for each file of an input or a drop. */
function listChosenFiles({ files }) {
  return [...files].map((file) => [file.webkitRelativePath || file.name, file]);
}

/** It must be called within the drop event, after which the items are gone. */
async function listDroppedFiles(dataTransfer) {
  const entries = [...dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return listChosenFiles(dataTransfer);
  const files = [];
  for (const entry of entries) {
    if (entry.isFile) {
      files.push([entry.fullPath, await new Promise((resolve, reject) => entry.file(resolve, reject))]);
      continue;
    }
    // A reader returns a directory's entries in batches.
    const reader = entry.createReader();
    for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) entries.push(...batch);
  }
  return files;
}
