// One of the three views: the scan's position on its canvas, and drawing it there.

import { locateRegionNames, renderPixels, traceOutlines } from "./drawing.js";

// The volume's axes along each view's x, y and normal, and the markers at its left and right.
const PLANES = {
  axial: { xAxis: 2, yAxis: 1, normalAxis: 0, title: "Axial", markers: "RL" },
  coronal: { xAxis: 2, yAxis: 0, normalAxis: 1, title: "Coronal", markers: "RL" },
  sagittal: { xAxis: 1, yAxis: 0, normalAxis: 2, title: "Sagittal", markers: "AP" },
};
const MIN_ZOOM = 0.5;
const MAX_ZOOM = 24;
const MIN_INT16 = -32768;

const haveSameItems = (first, second) => first.length === second?.length && first.every((item, index) => item === second[index]);

export class Plane {
  constructor(element, viewer) {
    Object.assign(this, PLANES[element.dataset.plane], { element, viewer, name: element.dataset.plane });
    this.canvas = element.querySelector("canvas");
    this.imageCanvas = document.createElement("canvas");
    this.resetZoom();
  }

  get isLarge() {
    return this.viewer.largePlane === this;
  }

  resetZoom() {
    Object.assign(this, { zoom: 1, pan: { x: 0, y: 0 } });
  }

  /** `point` of the canvas stays fixed. */
  zoomBy(factor, point = { x: this.canvas.clientWidth / 2, y: this.canvas.clientHeight / 2 }) {
    const scanPoint = this.computeTransform().inverse().transformPoint(point);
    this.zoom = Math.min(Math.max(this.zoom * factor, MIN_ZOOM), MAX_ZOOM);
    const movedPoint = this.computeTransform().transformPoint(scanPoint);
    this.panBy(point.x - movedPoint.x, point.y - movedPoint.y);
  }

  panBy(x, y) {
    this.pan = { x: this.pan.x + x, y: this.pan.y + y };
  }

  /** From the scan's voxels to the canvas, in true proportions and with the head at the top. */
  computeTransform() {
    const { shape, voxelMm, isApexFirst } = this.viewer.view;
    const { xAxis, yAxis } = this;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = this.zoom * Math.min(width / (shape[xAxis] * voxelMm[xAxis]), height / (shape[yAxis] * voxelMm[yAxis]));
    return new DOMMatrix()
      .translate(width / 2 + this.pan.x, height / 2 + this.pan.y)
      .scale(scale * voxelMm[xAxis], scale * voxelMm[yAxis] * (yAxis === 0 && !isApexFirst ? -1 : 1))
      .translate(-shape[xAxis] / 2, -shape[yAxis] / 2);
  }

  getCanvasPoint(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  /** Convert a point of the canvas to [x, y] in voxels. */
  toScanPoint(point) {
    const { x, y } = this.computeTransform().inverse().transformPoint(point);
    return [x, y];
  }

  toVoxel(point) {
    const voxel = [...this.viewer.cursor];
    [voxel[this.xAxis], voxel[this.yAxis]] = this.toScanPoint(point).map(Math.floor);
    return voxel;
  }

  draw() {
    if (!this.canvas.clientWidth) return;
    const { volume, cursor, style } = this.viewer;
    const [index, transform] = [cursor[this.normalAxis], this.computeTransform()];
    const size = [this.canvas.clientWidth, this.canvas.clientHeight].map((length) => Math.round(length * devicePixelRatio));
    const strokes = this.normalAxis ? [] : this.viewer.strokes.filter((stroke) => stroke.slice === index);
    // A view is not drawn again for a move of its crosshair, nor a slice for the arrival of others.
    const content = this.normalAxis ? [volume.version] : [volume.pixels[index], volume.codes[index]];
    const imageKey = [volume, index, JSON.stringify(style), ...content];
    const canvasKey = [...imageKey, `${transform} ${size}`, ...strokes.map((stroke) => stroke.points.length)];
    if (!haveSameItems(imageKey, this.imageKey)) this.renderImage(index);
    if (!haveSameItems(canvasKey, this.canvasKey)) this.paintCanvas(transform, size, strokes);
    Object.assign(this, { imageKey, canvasKey });
    this.updateAnnotations(index, transform);
  }

  renderImage(index) {
    const { volume, view, style } = this.viewer;
    const [width, height] = [view.displayShape[this.xAxis], view.displayShape[this.yAxis]];
    if (this.image?.width !== width || this.image.height !== height) {
      this.image = new ImageData(width, height);
      Object.assign(this.imageCanvas, { width, height });
    }
    const layers = view.layers.filter((layer) => style.layers.includes(layer.name));
    const codes = volume.extractPlane("codes", this.normalAxis, index, 0);
    renderPixels(this.image, volume.extractPlane("pixels", this.normalAxis, index, MIN_INT16), codes, style.window, layers, style.opacity);
    this.imageCanvas.getContext("2d").putImageData(this.image, 0, 0);
    this.outlines = traceOutlines(codes, width, layers);
    this.regionNames = locateRegionNames(codes, width, layers);
  }

  paintCanvas(transform, [width, height], strokes) {
    const { shape, displayShape } = this.viewer.view;
    const context = Object.assign(this.canvas, { width, height }).getContext("2d");
    const scanTransform = new DOMMatrix().scale(devicePixelRatio).multiply(transform);
    const imageTransform = scanTransform.scale(...[this.xAxis, this.yAxis].map((axis) => shape[axis] / displayShape[axis]));
    context.setTransform(imageTransform);
    context.drawImage(this.imageCanvas, 0, 0);
    context.resetTransform();
    context.lineWidth = devicePixelRatio * (this.isLarge ? 1.3 : 0.8);
    for (const [color, path] of this.outlines) {
      const canvasPath = new Path2D();
      canvasPath.addPath(path, imageTransform);
      context.strokeStyle = `rgb(${color})`;
      context.stroke(canvasPath);
    }
    Object.assign(context, { font: `600 ${12 * devicePixelRatio}px sans-serif`, textAlign: "center", fillStyle: "#fff", strokeStyle: "#000" });
    context.lineWidth = 3 * devicePixelRatio;
    for (const name of this.isLarge ? this.regionNames : []) {
      const { x, y } = imageTransform.transformPoint({ x: name.x, y: name.y });
      context.strokeText(name.text, x, y);
      context.fillText(name.text, x, y);
    }
    context.setTransform(scanTransform);
    for (const { color, width: lineWidth, points } of strokes) {
      Object.assign(context, { strokeStyle: color, lineWidth, lineCap: "round", lineJoin: "round", globalAlpha: 0.55 });
      context.stroke(new Path2D(`M${points[0]} L${points.join(" ")}`));
    }
  }

  updateAnnotations(index, transform) {
    const { view, cursor, volume } = this.viewer;
    const { x, y } = transform.transformPoint({ x: cursor[this.xAxis] + 0.5, y: cursor[this.yAxis] + 0.5 });
    this.element.style.setProperty("--x", `${x}px`);
    this.element.style.setProperty("--y", `${y}px`);
    const title = this.normalAxis ? this.title : `Slice ${index + 1} of ${view.shape[0]}`;
    const [left = "", right = ""] = view.isLateralityKnown ? this.markers : "";
    for (const [selector, text] of Object.entries({ ".title": title, ".left-marker": left, ".right-marker": right })) {
      const element = this.element.querySelector(selector);
      if (element.textContent !== text) element.textContent = text;
    }
    const isLoaded = this.normalAxis ? volume.isComplete : Boolean(volume.pixels[index]);
    this.element.classList.toggle("is-loading", !isLoaded);
    this.canvas.setAttribute("aria-label", title);
    this.canvas.setAttribute("aria-busy", !isLoaded || (!this.normalAxis && (!volume.isCurrent(index) || this.viewer.strokes.length > 0)));
  }
}
