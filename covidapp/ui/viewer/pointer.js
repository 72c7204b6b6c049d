// Mouse, pen and touch input on one view. A drag handler has `move`, and optionally `end` and `cancel`.

// A wheel's notch is about 100, and a trackpad sends many small deltas.
const WHEEL_DELTA_PER_SLICE = 40;
const WHEEL_ZOOM_RATE = 0.002;
const MAX_TAP_DISTANCE_PX = 6;
const SWIPE_PX_PER_SLICE = 6;

export function addPointerListeners(plane, viewer) {
  const { canvas } = plane;
  const pointers = new Map();
  let dragHandler = null;
  let wheelDelta = 0;

  function createDragHandler(event, start) {
    if (event.button === 2) return createWindowHandler(viewer);
    if (event.button === 1 || event.shiftKey || viewer.tool === "pan") return { move: (_, delta) => plane.panBy(delta.x, delta.y) };
    if (viewer.tool === "window") return createWindowHandler(viewer);
    if (viewer.brush && plane.isLarge && plane.name === "axial") return createBrushHandler(plane, viewer, start);
    if (event.pointerType === "touch" && plane.isLarge) return createSwipeHandler(plane, viewer, start);
    viewer.moveCursor(plane.toVoxel(start));
    return { move: (point) => viewer.moveCursor(plane.toVoxel(point)) };
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (!viewer.view) return;
    const point = plane.getCanvasPoint(event);
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, point);
    // A second finger starts a pinch, which cancels what the first began.
    dragHandler?.cancel?.();
    dragHandler = pointers.size === 1 ? createDragHandler(event, point) : null;
    viewer.setHover(plane, point);
  });
  canvas.addEventListener("pointermove", (event) => {
    const [point, previous] = [plane.getCanvasPoint(event), pointers.get(event.pointerId)];
    if (previous && viewer.view) {
      pointers.set(event.pointerId, point);
      const otherPoint = [...pointers.values()].find((item) => item !== point);
      if (otherPoint) applyPinch(plane, previous, point, otherPoint);
      else dragHandler?.move(point, { x: point.x - previous.x, y: point.y - previous.y });
    }
    viewer.setHover(plane, point);
  });
  for (const [type, method] of [["pointerup", "end"], ["pointercancel", "cancel"]]) {
    canvas.addEventListener(type, (event) => {
      pointers.delete(event.pointerId);
      if (viewer.view) dragHandler?.[method]?.();
      dragHandler = null;
      viewer.requestDraw();
    });
  }
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || viewer.setHover(null));
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener(
    "wheel",
    (event) => {
      const isZoom = event.ctrlKey || event.metaKey;
      // Over a single image the wheel scrolls the page.
      if (!viewer.view || (!isZoom && !viewer.isVolume)) return;
      event.preventDefault();
      const delta = event.deltaMode ? event.deltaY * WHEEL_DELTA_PER_SLICE : event.deltaY;
      if (isZoom) {
        plane.zoomBy(Math.exp(-delta * WHEEL_ZOOM_RATE), plane.getCanvasPoint(event));
        viewer.requestDraw();
      } else if (!dragHandler && Math.abs((wheelDelta += delta)) >= WHEEL_DELTA_PER_SLICE) {
        viewer.stepCursor(plane, Math.sign(wheelDelta));
        wheelDelta = 0;
      }
    },
    { passive: false },
  );
}

function createWindowHandler(viewer) {
  return {
    move(_, delta) {
      const [black, white] = viewer.window;
      const speed = Math.max(white - black, 100) / 300;
      const [level, width] = [(black + white) / 2 + delta.y * speed, Math.max(white - black + delta.x * speed, 10)];
      viewer.setWindow([level - width / 2, level + width / 2]);
    },
  };
}

function createBrushHandler(plane, viewer, start) {
  const stroke = { ...viewer.brush, slice: viewer.cursor[0], width: viewer.brushSizePx / plane.computeTransform().a, points: [plane.toScanPoint(start)] };
  viewer.strokes.push(stroke);
  return {
    move: (point) => stroke.points.push(plane.toScanPoint(point)),
    end: () => viewer.sendEdit("paint", stroke),
    cancel: () => viewer.removeStroke(stroke),
  };
}

function createSwipeHandler(plane, viewer, start) {
  let [appliedStepCount, maxDistance] = [0, 0];
  return {
    move(point, delta) {
      maxDistance = Math.max(maxDistance, Math.hypot(point.x - start.x, point.y - start.y));
      const stepCount = Math.trunc((point.y - start.y) / SWIPE_PX_PER_SLICE);
      if (viewer.isVolume) viewer.stepCursor(plane, stepCount - appliedStepCount);
      else if (plane.zoom > 1) plane.panBy(delta.x, delta.y);
      else scrollBy(0, start.y - point.y);
      appliedStepCount = stepCount;
    },
    end: () => maxDistance < MAX_TAP_DISTANCE_PX && viewer.moveCursor(plane.toVoxel(start)),
  };
}

function applyPinch(plane, previous, point, otherPoint) {
  const getDistance = ({ x, y }) => Math.hypot(x - otherPoint.x, y - otherPoint.y) || 1;
  plane.panBy((point.x - previous.x) / 2, (point.y - previous.y) / 2);
  plane.zoomBy(getDistance(point) / getDistance(previous), { x: (point.x + otherPoint.x) / 2, y: (point.y + otherPoint.y) / 2 });
}
