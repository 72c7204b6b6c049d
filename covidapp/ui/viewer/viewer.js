// Three views of one volume, linked by a cursor. It draws from memory, and reports moves and edits to the server.

import { callServer, enqueue, requestRedraw } from "../scripts/connection.js";
import { addControlListeners } from "./controls.js";
import { Plane } from "./plane.js";
import { addPointerListeners } from "./pointer.js";
import { Volume, decodeLabel } from "./volume.js";

// A move is reported once the cursor has rested this long.
const DEBOUNCE_MS = 150;

/** `props.value` is as component.py describes it. `onMove` is called with the cursor's position. */
export function createViewer(element, props, watch, server, onMove) {
  const viewer = new Viewer(element.querySelector("#viewer"), server, onMove);
  const showValue = () => props.value && viewer.showView(props.value.view, props.value.uploadId);
  watch("value", showValue);
  addEventListener("measurements-rendered", () => viewer.requestDraw());
  showValue();
}

class Viewer {
  constructor(root, server, onMove) {
    Object.assign(this, { root, server, onMove, view: null, tool: "point", strokes: [], showsOverlays: true, editCount: 0, pendingEditCount: 0 });
    this.planes = [...root.querySelectorAll(".plane")].map((element) => new Plane(element, this));
    this.largePlane = this.planes[0];
    for (const plane of this.planes) addPointerListeners(plane, this);
    addControlListeners(this);
    new ResizeObserver(() => this.requestDraw()).observe(this.query("#planes"));
  }

  query(selector) {
    return this.root.querySelector(selector);
  }

  get isVolume() {
    return this.view.shape[0] > 1;
  }

  get brush() {
    const [map, label] = this.tool.split(":");
    const button = label && this.query(`[data-tool="${this.tool}"]`);
    return button ? { map, label: Number(label), color: button.dataset.color } : null;
  }

  get brushSizePx() {
    return this.query("#brush-size").valueAsNumber;
  }

  get position() {
    return { analysis_id: this.view.analysisId, cursor: this.cursor };
  }

  /** `view` is null while no scan is open. The last scan's slices are kept until `uploadId` changes. */
  showView(view, uploadId) {
    if (uploadId !== this.uploadId) {
      this.volume?.close();
      Object.assign(this, { uploadId, volume: null });
    }
    const previousView = this.volume?.view;
    this.view = view;
    if (!view) return Object.assign(this, { strokes: [], hover: null });
    // The toolbar holds the user's settings, so it is replaced only if it differs.
    if (view.toolbarHtml !== this.toolbarHtml) this.query("#tools").innerHTML = this.toolbarHtml = view.toolbarHtml;
    if (view.editsHtml !== this.editsHtml) this.query("#edits").innerHTML = this.editsHtml = view.editsHtml;
    for (const [id, isEnabled] of Object.entries(view.enabledEdits)) this.query(`#${id}`).disabled = !isEnabled;
    if (view.pixelsId !== previousView?.pixelsId) {
      this.openVolume(view);
    } else {
      if (view.cursorRevision !== previousView.cursorRevision) this.moveCursor(view.cursor);
      if (!this.query(`[data-tool="${this.tool}"]`)) this.tool = "point";
      this.volume.update(view);
    }
    this.requestDraw();
  }

  openVolume(view) {
    this.volume?.close();
    Object.assign(this, { cursor: view.cursor, window: view.window, strokes: [], hover: null, tool: "point", showsOverlays: true });
    this.volume = new Volume(view, this.server, () => this.cursor[0], () => this.requestDraw());
    for (const plane of this.planes) plane.resetZoom();
    this.root.classList.toggle("volume", this.isVolume);
    this.query("#slice").max = this.query("#slice-range").max = view.shape[0];
    this.query("#viewer-message").value = "";
    this.enlargePlane("axial");
  }

  /** An axis that `voxel` omits keeps its index. */
  moveCursor(voxel) {
    this.cursor = this.cursor.map((index, axis) => Math.min(Math.max(voxel[axis] ?? index, 0), this.view.shape[axis] - 1));
    clearTimeout(this.moveTimer);
    this.moveTimer = setTimeout(this.onMove, DEBOUNCE_MS, this.position);
    this.requestDraw();
  }

  stepCursor(plane, count) {
    this.moveCursor(Object.assign([], { [plane.normalAxis]: this.cursor[plane.normalAxis] + count }));
  }

  /** Move the cursor from elsewhere on the page, and scroll the viewer into view. */
  revealVoxel(voxel) {
    if (voxel.length > 1) for (const plane of this.planes) plane.resetZoom();
    this.moveCursor(voxel);
    this.root.classList.toggle("shows-crosshair", voxel.length > 1);
    this.query("#planes").scrollIntoView({ block: "nearest" });
  }

  enlargePlane(name) {
    this.largePlane = this.planes.find((plane) => plane.name === (this.isVolume ? name : "axial"));
    if (this.largePlane.name !== "axial" && this.brush) this.tool = "point";
    for (const plane of this.planes) {
      if (plane.element.classList.contains("large") !== plane.isLarge) plane.resetZoom();
      plane.element.classList.toggle("large", plane.isLarge);
    }
    this.requestDraw();
  }

  selectTool(tool) {
    this.tool = tool;
    if (this.brush) {
      // The layer that is painted must be visible.
      this.showsOverlays = this.query(`[data-layer=${this.brush.map}]`).checked = true;
      this.enlargePlane("axial");
    }
    this.requestDraw();
  }

  /** A factor of 0 resets the zoom of all views. */
  zoomBy(factor) {
    if (factor) this.largePlane.zoomBy(factor);
    else for (const plane of this.planes) plane.resetZoom();
    this.requestDraw();
  }

  setWindow(window) {
    this.window = window;
    this.requestDraw();
  }

  toggleOverlays() {
    this.showsOverlays = !this.showsOverlays;
    this.requestDraw();
  }

  setHover(plane, point) {
    this.hover = plane && { plane, point };
    this.requestDraw();
  }

  /** Edits reach the server in order. A stroke stays drawn until the masks that include it have arrived. */
  async sendEdit(action, stroke = null) {
    const request = { ...this.position, action, stroke, number: ++this.editCount };
    if (stroke) stroke.editNumber = request.number;
    // An earlier move must not arrive after this edit, which carries the cursor.
    clearTimeout(this.moveTimer);
    document.body.dataset.hasPendingEdits = ++this.pendingEditCount > 0;
    this.query("#viewer-message").value = await enqueue(() => callServer(this.server.edit_masks, request)).catch((error) => {
      this.removeStroke(stroke);
      return error.message;
    });
    document.body.dataset.hasPendingEdits = --this.pendingEditCount > 0;
    requestRedraw();
  }

  removeStroke(stroke) {
    this.strokes = this.strokes.filter((item) => item !== stroke);
    this.requestDraw();
  }

  requestDraw() {
    this.frameRequest ??= requestAnimationFrame(() => {
      this.frameRequest = null;
      if (this.view) this.draw();
    });
  }

  draw() {
    const checkedLayers = [...this.root.querySelectorAll("[data-layer]:checked")].map((box) => box.dataset.layer);
    this.style = { window: this.window, opacity: this.query("#opacity").valueAsNumber, layers: this.showsOverlays ? checkedLayers : [] };
    this.strokes = this.strokes.filter((stroke) => !(stroke.editNumber <= this.view.editNumber && this.volume.isCurrent(stroke.slice)));
    for (const plane of this.planes) plane.draw();
    this.drawControls();
    this.drawProbe();
  }

  drawControls() {
    for (const button of this.root.querySelectorAll("[data-tool]")) button.setAttribute("aria-pressed", button.dataset.tool === this.tool);
    this.query("#overlays").setAttribute("aria-pressed", this.showsOverlays);
    Object.assign(this.root.dataset, { mode: this.brush ? "brush" : this.tool, overlays: this.showsOverlays });
    const [presets, window] = [this.query("#window"), String(this.window)];
    if (presets.value !== window) presets.value = [...presets.options].some((option) => option.value === window) ? window : "";
    this.query("#slice-range").value = this.cursor[0] + 1;
    if (document.activeElement !== this.query("#slice")) this.query("#slice").value = this.cursor[0] + 1;
    this.drawProfileCursor();
  }

  /** A custom property on an ancestor would survive a new profile, but restyle the whole tab at each slice. */
  drawProfileCursor() {
    document.getElementById("profile-cursor")?.style.setProperty("left", `${(100 * (this.cursor[0] + 0.5)) / this.view.shape[0]}%`);
  }

  drawProbe() {
    const { plane, point } = this.hover ?? {};
    const [black, white] = this.window;
    const texts = this.view.hasHu ? [`L ${Math.round((black + white) / 2)} W ${Math.round(white - black)}`] : [];
    const voxel = plane?.toVoxel(point);
    if (voxel?.every((index, axis) => index >= 0 && index < this.view.shape[axis]) && this.volume.isCurrent(voxel[0])) {
      const names = this.view.layers.map((layer) => layer.names[decodeLabel(this.volume.getValue("codes", voxel), layer)]);
      texts.unshift(...(this.view.hasHu ? [`${this.volume.getValue("pixels", voxel)} HU`] : []), ...names.filter(Boolean).slice(0, 2));
    }
    this.query("#probe").value = texts.join(" · ");
    const brushStyle = this.brush && plane?.isLarge ? `display:block;left:${point.x}px;top:${point.y}px;width:${this.brushSizePx}px` : "";
    this.largePlane.element.querySelector(".brush").style.cssText = brushStyle;
  }
}
