// Renders the state in the URL fragment: the table, and the diagnosis and graphs of the selected flow.

const [index] = await unpackDocument("index");
const table = new FlowTable(index);
const graphs = new FlowGraphs(getElement("graphs"));
let shownRow;
let pendingRender = Promise.resolve();

async function loadFlow(id) {
  if (!getElement(`flow-${id}`)) return null;
  if (!window.Plotly) {
    const source = new TextDecoder().decode(await inflateElement("plotly"));
    document.head.append(createElement("script", { textContent: source }));
  }
  const [flow, getArray] = await unpackDocument(`flow-${id}`);
  for (const panel of flow.panels) {
    for (const shade of panel.shades) shade.edges = getArray(shade.edges);
    for (const layer of panel.layers) {
      for (const name of ["time", "value", "frame", "length"]) layer[name] = getArray(layer[name]);
    }
  }
  return { ...flow, id };
}

function listLosses({ id, losses }) {
  const select = getElement("losses");
  select.replaceChildren(new Option("Go to a loss…", ""), ...losses.map(({ frame }, row) => new Option(`Loss ${row + 1}, frame ${frame}`, frame)));
  select.hidden = !losses.length;
  select.onchange = () => {
    const loss = losses[select.selectedIndex - 1];
    updateState({ flow: id, ...(loss ? serializeFrame(loss.frame, loss.time, loss.period) : NO_ZOOM) });
  };
}

async function showRow(row) {
  const values = row === null ? null : table.getValues(row);
  const flow = values && (await loadFlow(values.id));
  const [chunk] = values ? await unpackDocument(`diagnoses-${Math.floor(row / index.chunkSize)}`) : [];
  getElement("diagnosis").replaceChildren(...(values ? createDiagnosis(values, chunk[row % index.chunkSize], flow) : []));
  markTerms(getElement("diagnosis"));
  getElement("viewer").hidden = !flow?.panels.length;
  if (!flow) return;
  listLosses(flow);
  graphs.showFlow(flow);
  getElement("flow-name").textContent = `stream ${values.stream}, from ${values.src}`;
  getElement("downsampling").textContent = formatDownsamplingNote(flow, values.stream);
}

async function renderState() {
  const [state, fragment] = [readState(), location.hash];
  const row = table.render(state);
  hideTooltip();
  if (row !== shownRow) await showRow((shownRow = row));
  if (!getElement("viewer").hidden) {
    const select = getElement("losses");
    select.selectedIndex = Math.max(0, [...select.options].findIndex(({ value }) => value === state.frame));
    await graphs.render(state);
  }
  document.body.dataset.fragment = fragment;
}

// Renders run one after another, since each unpacks and draws asynchronously.
const scheduleRender = () => (pendingRender = pendingRender.then(renderState).catch(reportError));

function focusGraphs() {
  const target = getElement(getElement("viewer").hidden ? "diagnosis" : "viewer");
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

getElement("reset-zoom").onclick = () => updateState(NO_ZOOM);
getElement("pan-left").onclick = () => graphs.shiftView(-0.5, 1);
getElement("pan-right").onclick = () => graphs.shiftView(0.5, 1);
getElement("zoom-in").onclick = () => graphs.shiftView(0, 1 / 3);
getElement("zoom-out").onclick = () => graphs.shiftView(0, 3);
addEventListener("hashchange", scheduleRender);
addEventListener("showgraphs", () => scheduleRender().then(focusGraphs));
addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", scheduleRender);

for (const link of document.querySelectorAll("[data-link]")) createStateLink(link, Object.fromEntries(new URLSearchParams(link.dataset.link)));
for (const element of document.querySelectorAll("#flows, .scripted")) element.hidden = false;
markTerms(getElement("conclusions"));
await scheduleRender();
if ("flow" in readState()) focusGraphs();
