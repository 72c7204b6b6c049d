// The viewer's buttons, fields and keys.

const ZOOM_STEP = 1.4;
const SLICES_PER_PAGE = 10;
const BRUSH_STEP_PX = 4;
export const TEXT_FIELD_SELECTOR = "textarea, input:not([readonly], [type=checkbox], [type=radio], [type=range])";
const ARROW_CONTROL_SELECTOR = "select, input:not([type=checkbox]), [role=tab], #cases *";

export function addControlListeners(viewer) {
  const { root } = viewer;
  root.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    const { tool, zoom, enlarge, edit } = button?.dataset ?? {};
    if (!viewer.view) return;
    if (tool) viewer.selectTool(tool);
    if (zoom) viewer.zoomBy(Number(zoom));
    if (enlarge) viewer.enlargePlane(enlarge);
    if (edit) viewer.sendEdit(edit);
    if (button?.id === "overlays") viewer.toggleOverlays();
  });
  root.addEventListener("input", ({ target }) => {
    if (target.id === "window") viewer.setWindow(target.value.split(",").map(Number));
    // An empty or half-typed number is no slice yet.
    if (target.id.startsWith("slice") && Number.isFinite(target.valueAsNumber)) viewer.moveCursor([Math.round(target.valueAsNumber) - 1]);
    viewer.requestDraw();
  });
  root.addEventListener("focusout", () => viewer.requestDraw());
  root.addEventListener("change", ({ target }) => target.id === "slice" && (target.value = viewer.cursor[0] + 1));
  document.addEventListener("click", ({ target }) => {
    const voxel = target.closest?.("[data-voxel]")?.dataset.voxel;
    if (voxel && viewer.view) viewer.revealVoxel(JSON.parse(voxel));
  });
  addKeyListener(viewer);
}

/** A menu or a slider keeps the keys only if the user reached it by keyboard. A text field always keeps them. */
function addKeyListener(viewer) {
  let isKeyboardNavigating = false;
  addEventListener("pointerdown", () => (isKeyboardNavigating = false), { capture: true });
  function handleKey(event) {
    isKeyboardNavigating ||= event.key === "Tab";
    const hasModifier = event.ctrlKey || event.metaKey;
    if (!viewer.view || !viewer.root.checkVisibility() || event.altKey || event.target.matches(TEXT_FIELD_SELECTOR)) return;
    const isStageOpen = event.target.closest(".stage-gallery")?.querySelector(".stage-details")?.checkVisibility();
    if (!hasModifier && (isStageOpen || (isKeyboardNavigating && event.target.matches(ARROW_CONTROL_SELECTOR)))) return;
    const actions = hasModifier ? listModifierActions(viewer, event) : listPlainActions(viewer, event);
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    // An open menu closes on Escape too.
    if (event.key !== "Escape") event.stopPropagation();
    event.preventDefault();
    action();
  }
  addEventListener("keydown", handleKey, { capture: true });
}

function listModifierActions(viewer, event) {
  return { z: () => viewer.sendEdit(event.shiftKey ? "redo" : "undo"), y: () => viewer.sendEdit("redo") };
}

function listPlainActions(viewer, event) {
  const stepBy = (count) => () => viewer.stepCursor(viewer.largePlane, count);
  const resizeBrushBy = (pixels) => () => {
    viewer.query("#brush-size").valueAsNumber += pixels;
    viewer.requestDraw();
  };
  // Outside the viewer these keys scroll the page.
  const scrollActions = {
    ArrowUp: stepBy(-1),
    ArrowDown: stepBy(1),
    PageUp: stepBy(-SLICES_PER_PAGE),
    PageDown: stepBy(SLICES_PER_PAGE),
    Home: stepBy(-Infinity),
    End: stepBy(Infinity),
  };
  return {
    ...(viewer.isVolume && viewer.root.contains(event.target) && scrollActions),
    ArrowLeft: stepBy(-1),
    ArrowRight: stepBy(1),
    "+": () => viewer.zoomBy(ZOOM_STEP),
    "=": () => viewer.zoomBy(ZOOM_STEP),
    "-": () => viewer.zoomBy(1 / ZOOM_STEP),
    0: () => viewer.zoomBy(0),
    o: () => viewer.toggleOverlays(),
    a: () => viewer.enlargePlane("axial"),
    c: () => viewer.enlargePlane("coronal"),
    s: () => viewer.enlargePlane("sagittal"),
    "[": resizeBrushBy(-BRUSH_STEP_PX),
    "]": resizeBrushBy(BRUSH_STEP_PX),
    Escape: () => viewer.selectTool("point"),
  };
}
