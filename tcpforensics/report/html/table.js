// The flow table. It sorts and filters row indices, and creates elements only for the current page.

const PAGE_ROWS = 10;
const formatInteger = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

function formatScaled(value, unit) {
  const exponent = Math.max(0, Math.min(4, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${formatNumber(value / 1000 ** exponent)} ${["", "k", "M", "G", "T"][exponent]}${unit}`;
}

const COLUMN_FORMATS = {
  stream: ["Stream"],
  src: ["Sender"],
  dst: ["Receiver"],
  limit: ["Limited by"],
  bytes: ["Size", (value) => formatScaled(value, "B")],
  duration_s: ["Time", (value) => (value < 0.9995 ? `${formatNumber(1000 * value)} ms` : `${formatNumber(value)} s`)],
  goodput_bps: ["Goodput", (value) => formatScaled(value, "bit/s")],
  median_rtt_ms: ["Median RTT", (value) => `${formatNumber(value)} ms`],
  loss_rate: ["Loss", (value) => `${formatNumber(100 * value)}%`],
};
// "stream 5", "port=80", and Wireshark's "tcp.stream == 5" or "ip.addr eq ADDRESS"; or else any word.
const FILTER_TERM = /(?:(?:tcp\.|ip\.|ipv6\.)?(stream|port|addr)(?:\s*==?\s*|\s+eq\s+|\s+))?([^\s&]+)/g;

function createSwatch({ colour, hatch }) {
  const swatch = createElement("span", { className: hatch ? "swatch hatched" : "swatch" });
  swatch.style.backgroundColor = getCssColour(colour);
  return swatch;
}

// A narrow screen shows `label` in the cell, since the row wraps.
function createCell(label, className, ...content) {
  const cell = createElement("td", { className }, ...content);
  cell.dataset.label = label;
  return cell;
}

class FlowTable {
  constructor(index) {
    Object.assign(this, { index, columns: index.columns });
    getElement("headings").append(...Object.keys(COLUMN_FORMATS).map((name) => this.createHeading(name)), createElement("th", {}, "Graphs"));
    getElement("limits").append(...index.limits.map(([limit, count]) => this.createLimitButton(limit, count)));
    getElement("filter").oninput = ({ target }) => this.changeFilter({ filter: target.value }, "filter" in readState());
    getElement("previous").onclick = () => updateState({ page: this.page - 1 });
    getElement("next").onclick = () => updateState({ page: this.page + 1 });
  }

  // Numeric columns sort descending at first, and the others ascending.
  createHeading(name) {
    const [label, format] = COLUMN_FORMATS[name];
    const [first, second] = format ? [`-${name}`, name] : [name, `-${name}`];
    const onclick = () => updateState({ flow: this.selectedId, sort: readState().sort === first ? second : first, page: 0 });
    const cell = createElement("th", { className: format ? "number" : "" }, createElement("button", { onclick }, label));
    cell.dataset.column = name;
    return cell;
  }

  createCauseLabel(limit) {
    return [createSwatch(this.index.causes[limit]), this.index.causes[limit].label];
  }

  createLimitButton(limit, count) {
    const onclick = () => this.changeFilter({ limit: readState().limit === limit ? null : limit }, false);
    return createElement("button", { value: limit, onclick }, ...this.createCauseLabel(limit), ` (${formatInteger(count)})`);
  }

  // The selection moves to the first match, unless the selected flow still matches.
  changeFilter(changes, replace) {
    const isKept = this.findRows({ ...readState(), ...changes }).some((row) => this.columns.id[row] === this.selectedId);
    updateState({ ...changes, page: null, ...(isKept ? { flow: this.selectedId } : { flow: null, ...NO_ZOOM }) }, { replace });
  }

  matchesTerm(row, [, field, value]) {
    const { stream, src, dst, limit } = this.columns;
    const endpoints = [src[row], dst[row]];
    const isStream = String(stream[row]) === value;
    const isPort = endpoints.some((endpoint) => endpoint.endsWith(`:${value}`));
    const isAddress = endpoints.some((endpoint) => endpoint.replace(/^\[|\]?:\d+$/g, "") === value);
    if (field) return { stream: isStream, port: isPort, addr: isAddress }[field];
    if (/^\d+$/.test(value)) return isStream || isPort;
    return [...endpoints, limit[row], this.index.causes[limit[row]].label].join(" ").toLowerCase().includes(value);
  }

  // Returns the matching rows in display order. Null values always sort last.
  findRows({ filter, limit, sort }) {
    const terms = [...(filter ?? "").toLowerCase().replaceAll(/\band\b/g, " ").matchAll(FILTER_TERM)];
    const isMatch = (row) => (!limit || this.columns.limit[row] === limit) && terms.every((term) => this.matchesTerm(row, term));
    const rows = [...this.columns.id.keys()].filter(isMatch);
    const name = sort?.replace(/^-/, "");
    if (!Object.hasOwn(COLUMN_FORMATS, name)) return rows;
    const keys = this.columns[name].map((value) => (name === "limit" ? this.index.causes[value].label : value));
    const compare = (a, b) => (a === null) - (b === null) || ((a > b) - (a < b)) * (sort === name ? 1 : -1);
    return rows.sort((a, b) => compare(keys[a], keys[b]));
  }

  // Shows the table for `state`, and returns the selected row's index, or null.
  render(state) {
    const rows = this.findRows(state);
    const linkedRow = this.columns.id.indexOf(Number(state.flow));
    const selectedRow = linkedRow >= 0 ? linkedRow : (rows[0] ?? null);
    this.selectedId = this.columns.id[selectedRow] ?? null;
    const lastPage = Math.max(0, Math.ceil(rows.length / PAGE_ROWS) - 1);
    const page = "page" in state ? Number.parseInt(state.page) || 0 : Math.floor(rows.indexOf(selectedRow) / PAGE_ROWS);
    this.page = Math.max(0, Math.min(lastPage, page));
    this.renderControls(state, lastPage);
    this.renderRows(rows.slice(this.page * PAGE_ROWS, (this.page + 1) * PAGE_ROWS), selectedRow, rows.length);
    return selectedRow;
  }

  renderControls({ filter = "", limit, sort }, lastPage) {
    if (getElement("filter").value !== filter) getElement("filter").value = filter;
    for (const button of getElement("limits").children) button.ariaPressed = String(button.value === limit);
    for (const cell of getElement("headings").querySelectorAll("[data-column]")) {
      cell.ariaSort = sort === cell.dataset.column ? "ascending" : sort === `-${cell.dataset.column}` ? "descending" : null;
    }
    Object.assign(getElement("previous"), { disabled: this.page === 0, hidden: lastPage === 0 });
    Object.assign(getElement("next"), { disabled: this.page === lastPage, hidden: lastPage === 0 });
  }

  renderRows(rows, selectedRow, matchCount) {
    const body = getElement("rows");
    // Replacing unchanged rows would drop the keyboard focus.
    if (this.visibleRows?.join() !== rows.join()) body.replaceChildren(...rows.map((row) => this.createRow(row)));
    this.visibleRows = rows;
    rows.forEach((row, position) => (body.children[position].ariaCurrent = String(row === selectedRow)));
    const [first, { omittedCount }] = [this.page * PAGE_ROWS, this.index];
    const range = `${formatInteger(first + 1)} to ${formatInteger(first + rows.length)} of ${formatInteger(matchCount)} flows.`;
    const omissionNote = omittedCount ? ` ${formatInteger(omittedCount)} smaller ones are not listed; --format csv lists all.` : "";
    getElement("count").textContent = (rows.length ? range : "No flow to show.") + omissionNote;
  }

  createCellContent(name, row) {
    const value = this.columns[name][row];
    if (name === "stream") return [createElement("button", { ariaLabel: `Show stream ${value}` }, String(value))];
    if (name === "limit") return this.createCauseLabel(value);
    const prefix = name === "loss_rate" && this.columns.loss_rate_is_bound[row] ? "at least " : "";
    return [value === null ? "–" : prefix + (COLUMN_FORMATS[name][1] ?? String)(value)];
  }

  // The keyboard reaches a row through its button, whose click bubbles up.
  createRow(row) {
    const id = this.columns.id[row];
    const cells = Object.entries(COLUMN_FORMATS).map(([name, [label, format]]) =>
      createCell(label, format ? "number" : "", ...this.createCellContent(name, row)),
    );
    const onclick = () => id === this.selectedId || updateState({ flow: id, ...NO_ZOOM });
    return createElement("tr", { onclick }, ...cells, createCell("Graphs", "", getElement(`flow-${id}`) ? "yes" : "no"));
  }

  getValues(row) {
    return Object.fromEntries(Object.entries(this.columns).map(([name, values]) => [name, values[row]]));
  }
}
