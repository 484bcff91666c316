// Turns a panel into Plotly traces. Plotly receives only the points of the visible period, downsampled.

const BUCKET_COUNT = 450; // each bucket keeps its minimum and maximum
const MAX_UNSAMPLED_POINTS = 1500; // per layer in the visible period
const MAX_RANGE_EXTENSION = 0.6; // fraction by which a layer without `setsScale` may extend the value range
const MIN_VALUE_SPAN = 10; // if all values are equal, and for whole-numbered ticks of sequence numbers
const LOG_AXIS_MIN_BYTES = 500;
// The palette's colours that need another shade on a dark background, and their CSS properties.
const COLOUR_PROPERTIES = { "#1A1A1A": "--text", "#666666": "--muted", "#E8E8E8": "--grid", "#0072B2": "--blue" };

const getCssProperty = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const getCssColour = (colour) => (colour in COLOUR_PROPERTIES ? `var(${COLOUR_PROPERTIES[colour]})` : colour);
const resolveColour = (colour) => (colour in COLOUR_PROPERTIES ? getCssProperty(COLOUR_PROPERTIES[colour]) : colour);
const getSeriesName = (label) => label.replace(/ \([\d,]+\)$| [\d.]+%$|: [\d.,]+ .*/, ""); // without its figures

function bisectLeft(times, time) {
  let [low, high] = [0, times.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (times[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

function selectVisibleRows({ time, value, shape }, [start, end]) {
  const extraRows = shape === "steps" || shape === "line" ? 1 : 0;
  const first = Math.max(0, bisectLeft(time, start) - extraRows);
  const last = Math.min(time.length, bisectLeft(time, end) + extraRows);
  if (last - first <= MAX_UNSAMPLED_POINTS) return Array.from({ length: last - first }, (_, index) => first + index);
  const rows = [];
  for (let row = first; row < last; ) {
    const bucketEnd = time[row] + (end - start) / BUCKET_COUNT;
    let [minRow, maxRow] = [row, row];
    for (row++; row < last && time[row] < bucketEnd; row++) {
      if (value[row] < value[minRow]) minRow = row;
      if (value[row] > value[maxRow]) maxRow = row;
    }
    rows.push(...new Set([Math.min(minRow, maxRow), Math.max(minRow, maxRow), ...(extraRows ? [row - 1] : [])]));
  }
  return rows;
}

function buildLayerTrace(layer, rows) {
  const mapRows = (getValue) => rows.flatMap((row) => (layer.length ? [getValue(row, 0), getValue(row, 1), null] : [getValue(row, 0)]));
  const color = resolveColour(layer.colour);
  return {
    x: mapRows((row) => layer.time[row]),
    y: mapRows((row, isTop) => layer.value[row] + (isTop && layer.length[row])),
    mode: layer.shape === "dots" || layer.shape === "marks" ? "markers" : "lines",
    line: { color, width: 1.4 * layer.size, shape: layer.shape === "steps" ? "hv" : "linear", dash: layer.dash },
    marker: { color, symbol: layer.marker, size: 1.5 * layer.size + 1 },
    meta: layer.setsScale,
  };
}

function buildLevelTrace({ value, colour, dash }, period) {
  return { x: period, y: [value, value], mode: "lines", line: { color: resolveColour(colour), dash, width: 1 }, meta: true };
}

// One polygon for all periods: separate shapes would each create a DOM element.
function buildShadeTrace({ colour, hatch, edges }, [start, end], [low, high], opacity) {
  const [x, y, fillcolor] = [[], [], resolveColour(colour)];
  for (let index = 0; index < edges.length; index += 2) {
    if (edges[index + 1] < start || edges[index] > end) continue;
    x.push(edges[index], edges[index], edges[index + 1], edges[index + 1]);
    y.push(low, high, high, low);
  }
  const fillpattern = { shape: hatch, bgcolor: fillcolor, fgcolor: getCssProperty("--background"), size: 6 };
  return { x, y, mode: "none", fill: "toself", fillcolor, fillpattern, opacity };
}

// Points after `end` only extend a line to the edge, so they are excluded.
function computeValueRange(panel, traces, [, end]) {
  const getValues = (items) => items.flatMap(({ x, y }) => y.filter((value, index) => value !== null && x[index] <= end));
  const [scaleValues, allValues] = [getValues(traces.filter((trace) => trace.meta)), getValues(traces)];
  if (!scaleValues.length) return panel.logarithmic ? [LOG_AXIS_MIN_BYTES, 10 * LOG_AXIS_MIN_BYTES] : [0, MIN_VALUE_SPAN];
  const low = panel.unit === "sequence" ? scaleValues.reduce((a, b) => Math.min(a, b)) : 0;
  const [high, overallMax] = [scaleValues, allValues].map((items) => items.reduce((a, b) => Math.max(a, b)));
  const extent = (overallMax - high <= MAX_RANGE_EXTENSION * (high - low) ? overallMax : high) - low;
  const span = panel.unit === "ms" ? extent || MIN_VALUE_SPAN : Math.max(extent, MIN_VALUE_SPAN);
  return panel.logarithmic ? [LOG_AXIS_MIN_BYTES, 1.5 * Math.max(span, LOG_AXIS_MIN_BYTES)] : [low - 0.04 * span, low + 1.06 * span];
}

function buildValueAxis(panel, range) {
  if (panel.unit === "band") return { range, fixedrange: true, visible: false };
  return {
    type: panel.logarithmic ? "log" : "linear",
    dtick: panel.logarithmic ? 1 : undefined,
    range: panel.logarithmic ? range.map(Math.log10) : [...range],
    tickformat: panel.unit === "ms" || (panel.unit === "sequence" && range[1] - range[0] < 2e6) ? ",~f" : "~s",
    fixedrange: panel.unit !== "sequence",
  };
}
