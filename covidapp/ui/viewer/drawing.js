// One plane as a tinted image, with the outlines and the names of its labels.

import { decodeLabel } from "./volume.js";

// Regions such as the lobes are tinted at this fraction of the lesions' opacity.
const REGION_OPACITY_FACTOR = 0.4;
// A region is named if it has this fraction of the plane's pixels. Centroids use every nth row and column.
const MIN_NAMED_FRACTION = 0.004;
const CENTROID_STRIDE = 4;

/** Fill the ImageData `image` with `values` in the window [black, white], tinted by the labels in `codes`. */
export function renderPixels(image, values, codes, [black, white], layers, opacity) {
  const tints = [];
  function findTint(code) {
    const hasLabel = (layer) => decodeLabel(code, layer) > 0;
    const layer = layers.findLast((item) => item.isFilled && hasLabel(item)) ?? layers.find((item) => item.abbreviations && hasLabel(item));
    if (!layer) return null;
    const alpha = layer.isFilled ? opacity : opacity * REGION_OPACITY_FACTOR;
    return [...layer.colors[decodeLabel(code, layer)].map((channel) => channel * alpha), 1 - alpha];
  }
  const [output, scale] = [new Uint32Array(image.data.buffer), 255 / (white - black)];
  for (let index = 0; index < values.length; index++) {
    const gray = Math.min(255, Math.max(0, (values[index] - black) * scale + 0.5)) | 0;
    const code = codes[index];
    if (code && tints[code] === undefined) tints[code] = findTint(code);
    const tint = code && tints[code];
    const base = tint ? gray * tint[3] : 0;
    output[index] = 0xff000000 | (tint ? ((base + tint[2]) << 16) | ((base + tint[1]) << 8) | (base + tint[0]) : gray * 0x010101);
  }
}

/** Return [color, Path2D] along the edges between pixels with different labels, in drawing order. */
export function traceOutlines(codes, width, layers) {
  const pathsByLayer = layers.map(() => new Map());
  function addEdge(code, neighborCode, x, y, endX, endY) {
    layers.forEach((layer, layerIndex) => {
      const labels = [decodeLabel(code, layer), decodeLabel(neighborCode, layer)];
      if (labels[0] === labels[1]) return;
      const [paths, color] = [pathsByLayer[layerIndex], layer.colors[Math.max(...labels)]];
      if (!paths.has(color)) paths.set(color, new Path2D());
      paths.get(color).moveTo(x, y);
      paths.get(color).lineTo(endX, endY);
    });
  }
  for (let y = 1; y * width < codes.length && layers.length; y++) {
    for (let x = 1, index = y * width + 1; x < width; x++, index++) {
      const code = codes[index];
      if (code !== codes[index - 1]) addEdge(code, codes[index - 1], x, y, x, y + 1);
      if (code !== codes[index - width]) addEdge(code, codes[index - width], x, y, x + 1, y);
    }
  }
  return pathsByLayer.flatMap((paths) => [...paths]);
}

/** Return {text, x, y} at the centroid of each region of the layers that have abbreviations. */
export function locateRegionNames(codes, width, layers) {
  return layers
    .filter((layer) => layer.abbreviations)
    .flatMap((layer) => {
      const sums = Array.from({ length: layer.valueCount }, () => ({ x: 0, y: 0, count: 0 }));
      for (let y = 0; y * width < codes.length; y += CENTROID_STRIDE) {
        for (let x = 0; x < width; x += CENTROID_STRIDE) {
          const sum = sums[decodeLabel(codes[y * width + x], layer)];
          sum.x += x;
          sum.y += y;
          sum.count++;
        }
      }
      const minCount = (MIN_NAMED_FRACTION * codes.length) / CENTROID_STRIDE ** 2;
      return sums.flatMap(({ x, y, count }, label) => (label && count > minCount ? { text: layer.abbreviations[label], x: x / count, y: y / count } : []));
    });
}
