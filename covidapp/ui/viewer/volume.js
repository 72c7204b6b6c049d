// The scan in the browser. All chunks are fetched in the background, those nearest to the cursor first.

import { callServer, fetchFile } from "../scripts/connection.js";

// A browser opens six connections to a host, and Gradio needs some of them.
const MAX_CONCURRENT_FETCHES = 3;

export const decodeLabel = (code, layer) => Math.floor(code / layer.stride) % layer.valueCount;

const decompress = (response) => new Response(response.body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();

export class Volume {
  /** `view` is as volume.py describes it. `getSliceIndex` returns the slice in view, and `onChunk` is called after each chunk. */
  constructor(view, server, getSliceIndex, onChunk) {
    Object.assign(this, { server, getSliceIndex, onChunk, pixels: [], codes: [], loadedChecksums: [], version: 0 });
    Object.assign(this, { pendingChunks: new Set(), abortController: new AbortController() });
    this.update(view);
  }

  update(view) {
    const encoding = `${view.analysisId} ${JSON.stringify(view.layers)}`;
    // The codes of another analysis, or of other layers, would be decoded wrongly.
    if (encoding !== this.encoding) Object.assign(this, { codes: [], loadedChecksums: [], version: this.version + 1 });
    Object.assign(this, { view, encoding });
    this.fetchMissingChunks();
  }

  close() {
    this.abortController.abort();
  }

  /** Whether a slice and its latest masks have arrived. */
  isCurrent(index) {
    const chunk = Math.floor(index / this.view.slicesPerChunk);
    return this.loadedChecksums[chunk] === this.getChecksum(chunk);
  }

  get isComplete() {
    return this.view.chunkChecksums.every((_, chunk) => this.pixels[chunk * this.view.slicesPerChunk]);
  }

  getChecksum(chunk) {
    return `${this.encoding} ${this.view.chunkChecksums[chunk]}`;
  }

  fetchMissingChunks() {
    const position = this.getSliceIndex() / this.view.slicesPerChunk - 0.5;
    const missingChunks = [...this.view.chunkChecksums.keys()]
      .filter((chunk) => this.loadedChecksums[chunk] !== this.getChecksum(chunk) && !this.pendingChunks.has(chunk))
      .sort((first, second) => Math.abs(first - position) - Math.abs(second - position));
    for (const chunk of missingChunks.slice(0, MAX_CONCURRENT_FETCHES - this.pendingChunks.size)) this.fetchChunk(chunk);
  }

  async fetchChunk(chunk) {
    const [view, checksum, firstIndex] = [this.view, this.getChecksum(chunk), chunk * this.view.slicesPerChunk];
    const request = { analysis_id: view.analysisId, chunk, include_pixels: !this.pixels[firstIndex] };
    this.pendingChunks.add(chunk);
    // It fails if the scan has been deleted, which the page shows anyway.
    const buffer = await callServer(this.server.write_chunk, request)
      .then((path) => fetchFile(path, decompress, this.abortController.signal))
      .catch(() => null);
    this.pendingChunks.delete(chunk);
    if (!buffer) return;
    const [sliceCount, rowCount, columnCount] = view.displayShape;
    const [area, chunkSliceCount] = [rowCount * columnCount, Math.min(view.slicesPerChunk, sliceCount - firstIndex)];
    const pixels = new Int16Array(buffer, 0, request.include_pixels ? area * chunkSliceCount : 0);
    const codes = new (view.codeBytes === 1 ? Uint8Array : Uint16Array)(buffer, pixels.byteLength);
    const isCurrent = checksum === this.getChecksum(chunk);
    for (let offset = 0; offset < chunkSliceCount; offset++) {
      if (request.include_pixels) this.pixels[firstIndex + offset] = pixels.subarray(offset * area, (offset + 1) * area);
      if (isCurrent) this.codes[firstIndex + offset] = codes.subarray(offset * area, (offset + 1) * area);
    }
    if (isCurrent) this.loadedChecksums[chunk] = checksum;
    this.version++;
    this.onChunk();
    this.fetchMissingChunks();
  }

  /** Convert an index along `axis` from the scan's resolution to the displayed one. */
  toDisplayIndex(axis, index) {
    return Math.floor(((index + 0.5) * this.view.displayShape[axis]) / this.view.shape[axis]);
  }

  /** `kind` is "pixels" or "codes". */
  getValue(kind, [slice, row, column]) {
    return this[kind][slice]?.[this.toDisplayIndex(1, row) * this.view.displayShape[2] + this.toDisplayIndex(2, column)];
  }

  /** Return the plane at `index` along `axis`, row by row. What has not arrived is `fillValue`. */
  extractPlane(kind, axis, index, fillValue) {
    const [sliceCount, rowCount, columnCount] = this.view.displayShape;
    if (axis === 0) return this[kind][index] ?? new Int16Array(rowCount * columnCount).fill(fillValue);
    const displayIndex = this.toDisplayIndex(axis, index);
    const [width, start, stride] = axis === 1 ? [columnCount, displayIndex * columnCount, 1] : [rowCount, displayIndex, columnCount];
    const plane = new Int16Array(sliceCount * width).fill(fillValue);
    this[kind].forEach((values, slice) => {
      for (let x = 0; x < width; x++) plane[slice * width + x] = values[start + x * stride];
    });
    return plane;
  }
}
