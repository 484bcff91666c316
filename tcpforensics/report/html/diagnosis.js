// The verdict and the findings of the selected flow.

const parseCodeSpans = (text) => text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));

// `flow` is null if the page has no graphs to link to.
function createFrameLink(frame, flow) {
  const time = flow?.frameTimes[frame];
  if (time === undefined) return `frame ${frame}`;
  const changes = { flow: flow.id, ...serializeFrame(frame, time, [time - flow.frameMargin, time + flow.frameMargin]) };
  return createStateLink(createElement("a", {}, `frame ${frame}`), changes);
}

function createArticle(finding, headingTag, flow) {
  const createParagraph = (label, ...content) => createElement("p", { className: "prose" }, label && createElement("b", {}, label), ...content);
  const note = finding.confidence ? `${finding.confidence} confidence` : finding.severity;
  const links = finding.frames.flatMap((frame, index) => [index ? ", " : "", createFrameLink(frame, flow)]);
  return createElement(
    "article",
    { className: finding.severity },
    createElement(headingTag, {}, finding.title, createElement("small", { className: "muted" }, ` · ${note}`)),
    ...[finding.why, finding.message].map((text) => text && createParagraph("", ...parseCodeSpans(text))),
    finding.fix && createParagraph("Next: ", ...parseCodeSpans(finding.fix)),
    links.length ? createParagraph("Evidence: ", `${finding.evidence} at `, ...links) : "",
  );
}

function formatWiresharkFilter(...endpoints) {
  const parts = endpoints.map((endpoint) => /^\[?(.*?)\]?:(\d+)$/.exec(endpoint));
  const addresses = parts.map(([, host]) => `${host.includes(":") ? "ipv6" : "ip"}.addr==${host}`);
  return [...new Set([...addresses, ...parts.map(([, , port]) => `tcp.port==${port}`)])].join(" && ");
}

function createDiagnosis({ stream, src, dst }, [verdict, ...findings], flow) {
  const filter = createElement("code", {}, formatWiresharkFilter(src, dst));
  const command = createElement("code", {}, `tcpforensics analyze CAPTURE --stream ${stream} --html FILE`);
  return [
    createElement("p", { className: "muted" }, `Stream ${stream}: ${src} → ${dst} · Wireshark: `, filter),
    createArticle(verdict, "h3", flow),
    ...findings.map((finding) => createArticle(finding, "h4", flow)),
    flow ? "" : createElement("p", {}, "This page has no graphs of this flow. To draw them, run: ", command),
  ];
}

function formatDownsamplingNote(flow, stream) {
  const downsampled = flow.panels.flatMap(({ layers }) => layers).filter((layer) => layer.total > layer.time.length);
  if (!downsampled.length) return "Every packet of this flow is in the page.";
  const counts = downsampled.map(({ label, time, total }) => `${label}: ${formatInteger(time.length)} of ${formatInteger(total)}`);
  return (
    `Downsampled to keep the page small (${counts.join("; ")}). The extremes are kept, and the packets around the ` +
    `losses and the evidence. For all packets of a period, run: tcpforensics plot CAPTURE --stream ${stream} ` +
    "--kind tcptrace --from START --to END -o zoom.png"
  );
}
