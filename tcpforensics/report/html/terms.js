// The tooltip, and the explanations of the terms that the page's glossary defines.

const TOOLTIP_OFFSET_PX = 8;
const TERMS = [...document.querySelectorAll("#terms dt")].map((term) => ({
  pattern: new RegExp(`\\b(?:${term.dataset.pattern})\\b`),
  definition: term.nextElementSibling.textContent,
}));

// `x` and `y` are viewport coordinates. The tooltip stays within the viewport's width.
function showTooltip(text, x, y) {
  const tooltip = Object.assign(getElement("tooltip"), { textContent: text, hidden: false });
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - TOOLTIP_OFFSET_PX;
  tooltip.style.left = `${scrollX + Math.max(0, Math.min(x, maxLeft))}px`;
  tooltip.style.top = `${scrollY + y + TOOLTIP_OFFSET_PX}px`;
}

function hideTooltip() {
  getElement("tooltip").hidden = true;
}

function attachDefinition(element, definition) {
  element.ariaDescription = definition;
  for (const type of ["pointerenter", "focus"]) {
    element.addEventListener(type, () => {
      const { left, bottom } = element.getBoundingClientRect();
      showTooltip(definition, left, bottom);
    });
  }
  for (const type of ["pointerleave", "blur"]) element.addEventListener(type, hideTooltip);
}

// Returns the definition of the longest term in `text`, if there is one.
function findDefinition(text) {
  const getMatchLength = ({ pattern }) => pattern.exec(text)?.[0].length ?? 0;
  return TERMS.filter(getMatchLength).sort((a, b) => getMatchLength(b) - getMatchLength(a))[0]?.definition;
}

// Marks the first use of each term in the prose of `container`.
function markTerms(container) {
  for (const { pattern, definition } of TERMS) {
    const nodes = [...container.querySelectorAll(".prose")].flatMap((paragraph) => [...paragraph.childNodes]);
    const node = nodes.find((child) => child.nodeType === Node.TEXT_NODE && pattern.test(child.data));
    if (!node) continue;
    const { index, 0: text } = pattern.exec(node.data);
    const term = createElement("span", { className: "term", tabIndex: 0 }, text);
    attachDefinition(term, definition);
    node.replaceWith(node.data.slice(0, index), term, node.data.slice(index + text.length));
  }
}
