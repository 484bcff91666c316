// The page's state lives in the URL fragment, so that a link, a reload and Back restore it.
//   flow: the flow's ID            from, to: the period in seconds     low, high: a range of sequence numbers
//   frame, at: the marked frame    hide: hidden series, joined by "|"  filter, limit, sort, page: the table

const NO_ZOOM = { from: null, to: null, low: null, high: null, frame: null, at: null };

const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Returns null unless both values are numbers in ascending order: anyone can edit a URL.
function parseRange(start, end) {
  const range = [start, end].map(Number.parseFloat);
  return range.every(Number.isFinite) && range[0] < range[1] ? range : null;
}

function formatFragment(changes) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(entries).toString() || "page=0"}`; // an empty fragment would scroll to the top
}

// A null value removes its key. With `replace`, the change adds no history entry.
function updateState(changes, { replace = false } = {}) {
  if (replace) location.replace(location.href.split("#")[0] + formatFragment(changes));
  else location.hash = formatFragment(changes);
}

const serializePeriod = ([start, end]) => ({ from: start.toFixed(6), to: end.toFixed(6) });
const serializeFrame = (frame, time, period) => ({ ...NO_ZOOM, ...serializePeriod(period), frame, at: time.toFixed(6) });

// Makes `link` lead to the graphs. It keeps the rest of the state, unless a modifier key opens it elsewhere.
function createStateLink(link, changes) {
  link.href = `#${new URLSearchParams(Object.entries(changes).filter(([, value]) => value !== null))}`;
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    updateState({ ...NO_ZOOM, page: null, ...changes });
    dispatchEvent(new Event("showgraphs"));
  };
  return link;
}
