// Saves an archive, and tells the server once the browser has all of it.

import { callServer, fetchFile, requestRedraw } from "./connection.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

/** `props.value` is the archive's path on the server. */
export function initializeDownload(props, watch, server) {
  watch("value", async () => {
    const path = props.value;
    // The archive is deleted with its upload, which the page then shows.
    const blob = path && (await fetchFile(path, (response) => response.blob()).catch(() => null));
    if (!blob) return;
    await callServer(server.confirm_download);
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: path.split("/").at(-1) });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
    requestRedraw();
  });
}
