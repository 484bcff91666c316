// Decodes the output of packing.py, and creates elements. Text is inserted only as text nodes.

const getElement = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function inflateElement(id) {
  const text = atob(getElement(id).textContent);
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackDocument(id) {
  const bytes = await inflateElement(id);
  let offset = bytes.indexOf(10) + 1;
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(0, offset)));
  const arrays = header.lengths.map((length) => decodeDeltas(bytes.subarray(offset, (offset += 8 * length))));
  return [header.document, (reference) => reference && dequantize(arrays[reference.array], reference.perUnit)];
}

function dequantize(counts, perUnit) {
  if (perUnit === 1) return counts;
  const values = new Float64Array(counts.length);
  for (let row = 0; row < counts.length; row++) values[row] = counts[row] / perUnit;
  return values;
}

function decodeDeltas(planes) {
  const length = planes.length / 8;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 8; plane++) {
    for (let row = 0; row < length; row++) bytes[8 * row + plane] = planes[plane * length + row];
  }
  const values = new Float64Array(bytes.buffer);
  for (let row = 1; row < length; row++) values[row] += values[row - 1];
  return values;
}
