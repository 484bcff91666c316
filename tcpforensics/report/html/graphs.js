// A flow's panels, which share one period. Each has its own time axis, and a legend that the keyboard can reach.

const PANEL_HEIGHTS_PX = { band: 28, sequence: 300 };
const DEFAULT_PANEL_HEIGHT_PX = 150;
const MARGIN_PX = { r: 14, t: 6, b: 24 };
const DIGIT_WIDTH_PX = 7;
const MIN_TICK_DIGITS = 6;
const HOVER_RADIUS_PX = 20;
const MARK_RADIUS_PX = 7; // a mark this near is what the pointer means, even over a nearer line
const MIN_PERIOD_S = 1e-5;
const UNIT_LABELS = { sequence: "bytes", B: "bytes" };
const MARKER_GLYPHS = {
  circle: "●", "circle-open": "○", square: "■", "square-open": "□", diamond: "◆", "diamond-open": "◇", star: "★",
  cross: "✚", x: "✖", "x-thin-open": "×", "triangle-up-open": "△", "triangle-down": "▼", "triangle-right": "▶",
  "line-ns-open": "|",
};

function createLegendKey({ colour, shape, marker, dash, edges, hatch }) {
  if (edges) return createSwatch({ colour, hatch });
  const glyph = { dots: "•", marks: MARKER_GLYPHS[marker] ?? "●", bars: "┃" }[shape] ?? (dash === "solid" ? "━" : "╍");
  const key = createElement("span", { ariaHidden: "true" }, glyph);
  key.style.color = getCssColour(colour);
  return key;
}

const getHiddenSeries = (state) => new Set(state.hide?.split("|"));

function createLegendButton(series) {
  const name = getSeriesName(series.label);
  const onclick = () => updateState({ hide: [...getHiddenSeries(readState()).symmetricDifference(new Set([name]))].join("|") });
  const button = createElement("button", { value: name, onclick }, createLegendKey(series), series.label);
  const definition = findDefinition(series.label);
  if (definition) attachDefinition(button, definition);
  return button;
}

function describePoint(unit, layer, row) {
  const value = layer.value[row];
  const length = layer.length ? `, ${formatInteger(layer.length[row])} bytes` : "";
  const quantity = {
    sequence: `sequence number ${formatInteger(value)}${length}`,
    ms: `${formatNumber(value)} ms`,
    "bit/s": formatScaled(value, "bit/s"),
  }[unit];
  const frame = layer.frame ? `frame ${layer.frame[row]}, ` : "";
  return `${frame}${layer.time[row].toFixed(6)} s\n${quantity ?? `${formatInteger(value)} bytes`}`;
}

class PanelGraph {
  constructor(panel, leftMargin, onZoom) {
    Object.assign(this, { panel, leftMargin, onZoom, plot: createElement("div", { className: "plot" }) });
    this.height = PANEL_HEIGHTS_PX[panel.unit] ?? DEFAULT_PANEL_HEIGHT_PX;
    this.buttons = [...panel.layers, ...panel.levels, ...panel.shades].map(createLegendButton);
    const name = createElement("b", {}, panel.unit === "band" ? panel.name : `${panel.name} (${UNIT_LABELS[panel.unit] ?? panel.unit})`);
    const note = createElement("span", { className: "muted" }, panel.legendTitle);
    this.element = createElement("figure", {}, createElement("figcaption", {}, name, ...this.buttons, note), this.plot);
    this.plot.style.height = `${this.height + MARGIN_PX.t + MARGIN_PX.b}px`;
    this.plot.onpointermove = this.plot.onpointerdown = (event) => this.showNearestPoint(event);
    this.plot.onpointerleave = ({ pointerType }) => pointerType === "touch" || hideTooltip();
  }

  async render(period, state) {
    const { panel } = this;
    const hidden = getHiddenSeries(state);
    const isShown = ({ label }) => !hidden.has(getSeriesName(label));
    for (const button of this.buttons) button.ariaPressed = String(!hidden.has(button.value));
    this.visible = panel.layers.filter(isShown).map((layer) => [layer, selectVisibleRows(layer, period)]);
    const lines = [
      ...this.visible.map(([layer, rows]) => buildLayerTrace(layer, rows)),
      ...panel.levels.filter(isShown).map((level) => buildLevelTrace(level, period)),
    ];
    const selected = panel.unit === "sequence" && parseRange(state.low, state.high);
    const range = selected ? [selected[0], Math.max(selected[1], selected[0] + MIN_VALUE_SPAN)] : computeValueRange(panel, lines, period);
    const shades = panel.shades.filter(isShown).map((shade) => buildShadeTrace(shade, period, range, panel.unit === "band" ? 0.85 : 0.22));
    const isFirstRender = !this.layout;
    Object.assign(this, { period, layout: this.buildLayout(period, range, state) });
    await Plotly.react(this.plot, [...shades, ...lines], this.layout, { displayModeBar: false, doubleClick: false, showTips: false, responsive: true });
    if (isFirstRender) this.listenToPlotly();
  }

  listenToPlotly() {
    this.plot.on("plotly_doubleclick", () => updateState(NO_ZOOM));
    this.plot.on("plotly_relayout", (change) => {
      const getRange = (axis) => parseRange(change[`${axis}.range[0]`], change[`${axis}.range[1]`]);
      if (getRange("xaxis") || getRange("yaxis")) this.onZoom(getRange("xaxis") ?? this.period, getRange("yaxis"));
    });
  }

  buildLayout(period, range, { frame, at }) {
    const [color, gridcolor] = ["--text", "--grid"].map(getCssProperty);
    const text = this.panel.unit === "sequence" ? `frame ${Number.parseInt(frame)}` : "";
    const label = { text, textposition: "end", textangle: 0, xanchor: "left", yanchor: "top" };
    const line = { type: "line", x0: Number(at), x1: Number(at), y0: 0, y1: 1, yref: "paper", line: { color, width: 1, dash: "dot" }, label };
    return {
      margin: { ...MARGIN_PX, l: this.leftMargin },
      font: { family: "system-ui, sans-serif", size: 12, color },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      hovermode: false,
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
      xaxis: { range: [...period], gridcolor, zeroline: false, tickformat: "~f", ticksuffix: " s", tickangle: 0 },
      yaxis: { ...buildValueAxis(this.panel, range), gridcolor, zeroline: false },
      shapes: Number.isFinite(Number.parseInt(frame) + Number.parseFloat(at)) ? [line] : [],
    };
  }

  // Plotly's own tooltip would name a line that runs through a mark, and only one of several marks.
  showNearestPoint({ clientX, clientY }) {
    if (!this.layout) return;
    const box = this.plot.getBoundingClientRect();
    const [[start, end], [low, high]] = [this.period, this.layout.yaxis.range];
    const toX = (time) => box.left + this.leftMargin + ((time - start) / (end - start)) * (box.width - this.leftMargin - MARGIN_PX.r);
    const toY = (value) => box.top + MARGIN_PX.t + (this.height * (high - (this.panel.logarithmic ? Math.log10(value) : value))) / (high - low);
    const points = this.visible.flatMap(([layer, rows]) =>
      rows.map((row) => {
        const [bottom, top] = [toY(layer.value[row]), toY(layer.value[row] + (layer.length?.[row] ?? 0))];
        const distance = Math.hypot(toX(layer.time[row]) - clientX, Math.max(0, top - clientY, clientY - bottom));
        return { layer, row, distance, isMark: layer.shape === "marks" && distance <= MARK_RADIUS_PX };
      }),
    );
    const near = points.filter(({ distance }) => distance <= HOVER_RADIUS_PX).sort((a, b) => b.isMark - a.isMark || a.distance - b.distance);
    if (!near.length) return hideTooltip();
    const [{ layer, row }] = near;
    const marks = near.filter((point) => point.isMark && point.layer.frame?.[point.row] === layer.frame?.[row]);
    const names = new Set([layer, ...marks.map((point) => point.layer)].map(({ label }) => getSeriesName(label)));
    showTooltip(`${[...names].join(", ")}\n${describePoint(this.panel.unit, layer, row)}`, clientX, clientY);
  }
}

class FlowGraphs {
  constructor(container) {
    Object.assign(this, { container, graphs: [] });
  }

  showFlow(flow) {
    this.flow = flow;
    for (const graph of this.graphs) Plotly.purge(graph.plot);
    const sequenceLayers = flow.panels.filter(({ unit }) => unit === "sequence").flatMap(({ layers }) => layers);
    const digitCount = Math.max(MIN_TICK_DIGITS, ...sequenceLayers.map(({ value }) => formatInteger(value.at(-1)).length));
    this.graphs = flow.panels.map((panel) => new PanelGraph(panel, DIGIT_WIDTH_PX * digitCount + 6, (...ranges) => this.zoomTo(...ranges)));
    this.container.replaceChildren(...this.graphs.map(({ element }) => element));
  }

  // Shifts `period` into the flow's extent, and shortens it if it is longer.
  clampPeriod([start, end]) {
    const [first, last] = this.flow.extent;
    const duration = Math.min(last - first, Math.max(MIN_PERIOD_S, end - start));
    const clampedStart = Math.max(first, Math.min(start, last - duration));
    return [clampedStart, clampedStart + duration];
  }

  zoomTo(period, sequenceRange = null) {
    const [low, high] = sequenceRange?.map(Math.round) ?? [null, null];
    updateState({ flow: this.flow.id, ...serializePeriod(this.clampPeriod(period)), low, high });
  }

  // `offset` is a multiple of the current period's length, and `factor` scales that length.
  shiftView(offset, factor) {
    const [start, end] = this.getPeriod(readState());
    const [middle, half] = [(start + end) / 2 + offset * (end - start), (factor * (end - start)) / 2];
    this.zoomTo([middle - half, middle + half]);
  }

  getPeriod(state) {
    return this.clampPeriod(parseRange(state.from, state.to) ?? this.flow.period);
  }

  render(state) {
    return Promise.all(this.graphs.map((graph) => graph.render(this.getPeriod(state), state)));
  }
}
