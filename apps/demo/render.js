// Renders a server response. Text from the server or the user enters the page only as text nodes, never as HTML.
// Gradio provides `element`, the editor's root node. page.py provides `settings`.

const MIN_LISTED_SCORE = 0.4; // Detections below this score go into a collapsed list.

const getElement = (id) => element.querySelector(`#${id}`);

function createElement(tagName, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tagName), properties);
  node.append(...children);
  return node;
}

const createHint = (text) => createElement("span", { className: "hint" }, text);

function formatPercent(fraction) {
  return fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`;
}

// Nodes of one group are highlighted together when any of them has the pointer or the keyboard focus.
function addToGroup(node, group, color) {
  node.dataset.group = group;
  if (color) node.style.setProperty("--color", color);
  return node;
}

function highlightGroup(target) {
  const group = target?.closest?.("[data-group]")?.dataset.group;
  for (const node of element.querySelectorAll("[data-group]")) {
    node.classList.toggle("highlighted", node.dataset.group === group);
  }
  const hasHighlight = Boolean(getElement("boxes").querySelector(".highlighted"));
  getElement("viewport").classList.toggle("has-highlight", hasHighlight);
}

// Positions `node` over the image. The box is in pixels of an image of `width` by `height`.
function positionBox(node, [x1, y1, x2, y2], { width, height }) {
  node.style.left = `${(100 * x1) / width}%`;
  node.style.top = `${(100 * y1) / height}%`;
  node.style.width = `${(100 * (x2 - x1)) / width}%`;
  node.style.height = `${(100 * (y2 - y1)) / height}%`;
}

const regionColors = new Map(); // A region has the same color in all captions of one response.

function getMentionColor(mention) {
  const key = String(mention.boxes[0]);
  if (!regionColors.has(key)) regionColors.set(key, settings.colors[regionColors.size % settings.colors.length]);
  return regionColors.get(key);
}

// Returns the caption of `record` as strings and elements. Mention i joins the group `${groupPrefix}-${i}`.
function createCaptionNodes(record, groupPrefix) {
  const characters = Array.from(record.caption); // Spans count code points, not UTF-16 units.
  const nodes = [];
  let offset = 0;
  record.mentions.forEach((mention, index) => {
    const [start, end] = mention.span;
    const word = createElement("span", { className: "word", tabIndex: 0 }, mention.text);
    nodes.push(characters.slice(offset, start).join(""));
    nodes.push(addToGroup(word, `${groupPrefix}-${index}`, getMentionColor(mention)));
    offset = end;
  });
  nodes.push(characters.slice(offset).join(""));
  return nodes;
}

// A secondary box is visible only while it is highlighted.
function listMentionBoxes(record, groupPrefix, isSecondary) {
  return record.mentions.flatMap((mention, index) => {
    const group = `${groupPrefix}-${index}`;
    const color = getMentionColor(mention);
    return mention.boxes.map((box) => ({ box, text: mention.text, group, color, isSecondary }));
  });
}

function renderBoxes({ result, comparison }) {
  const entries = listMentionBoxes(result, "caption", false);
  result.alternatives.forEach((alternative, index) => {
    entries.push(...listMentionBoxes(alternative, `alternative-${index}`, true));
  });
  if (comparison) entries.push(...listMentionBoxes(comparison, "comparison", true));
  for (const { box, label, number } of result.regions) {
    entries.push({ box, text: label, group: `region-${number}`, isSecondary: true });
  }

  // Smaller boxes come later, so that they lie on top and receive pointer events.
  const computeArea = ({ box: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
  entries.sort((first, second) => computeArea(second) - computeArea(first));

  const nodes = entries.map(({ box, text, group, color, isSecondary }) => {
    const properties = isSecondary
      ? { className: "box secondary" }
      : { className: "box", tabIndex: 0, role: "img", ariaLabel: `Box of ${text}` };
    const node = createElement("div", properties, createElement("span", {}, text));
    positionBox(node, box, result);
    return addToGroup(node, group, color);
  });
  getElement("boxes").replaceChildren(...nodes);
}

function describeWord(word) {
  const parts = [
    `“${word.text}”: pointer ${formatPercent(word.pointer)}, sentinel ${formatPercent(1 - word.pointer)}`,
    `confidence ${formatPercent(word.confidence)}`,
  ];
  const runnersUp = Object.entries(word.runners_up).map(([name, confidence]) => `${name} ${formatPercent(confidence)}`);
  if (runnersUp.length) parts.push(`runners-up: ${runnersUp.join(", ")}`);
  return parts.join("; ");
}

function renderPointerPlot(result) {
  const wordDetails = getElement("word-details");
  const columns = result.words.map((word) => {
    const description = describeWord(word);
    const barFill = createElement("span", { className: "bar-fill" });
    barFill.style.height = `${100 * word.pointer}%`;
    const bar = createElement("span", { className: "bar" }, barFill);
    const column = createElement("div", { tabIndex: 0, role: "img", ariaLabel: description }, bar, word.text);
    const showDescription = () => (wordDetails.textContent = description);
    column.onpointerenter = showDescription;
    column.onfocus = showDescription;
    const index = result.mentions.findIndex((mention) => mention.span[0] === word.span[0]);
    if (index >= 0) addToGroup(column, `caption-${index}`, getMentionColor(result.mentions[index]));
    return column;
  });
  getElement("plot").replaceChildren(...columns);
  wordDetails.textContent = columns.length ? "Point at a bar for the word's confidence and runners-up." : "";
}

function renderConfidence(confidence) {
  const node = getElement("confidence");
  const isLow = confidence !== null && confidence < settings.lowConfidence;
  node.hidden = confidence === null;
  node.classList.toggle("low", isLow);
  node.textContent = isLow
    ? `Low confidence (${formatPercent(confidence)}): check this caption against the image.`
    : `Confidence ${formatPercent(confidence)}`;
}

function renderComparison(comparison) {
  getElement("comparison").hidden = !comparison;
  if (!comparison) return;
  const note = comparison.has_pointer ? "" : ", which has no pointer: it gives no boxes and ignores required regions";
  getElement("comparison-caption").replaceChildren(...createCaptionNodes(comparison, "comparison"));
  getElement("comparison-name").textContent = comparison.name + note;
}

function renderAlternatives(alternatives) {
  const rows = alternatives.map((alternative, index) => {
    const caption = createElement("span", {}, ...createCaptionNodes(alternative, `alternative-${index}`));
    return createElement("li", {}, createHint(formatPercent(alternative.probability)), caption);
  });
  getElement("alternatives").replaceChildren(...rows);
}

function renderResponse(response) {
  const { result, comparison } = response;
  regionColors.clear();
  getElement("preview").alt = result.caption;
  getElement("caption").replaceChildren(...createCaptionNodes(result, "caption"));
  getElement("template").textContent = result.template;
  renderConfidence(result.confidence);
  renderComparison(comparison);
  renderAlternatives(result.alternatives);
  renderPointerPlot(result);
  renderBoxes(response);
  highlightGroup(null);
}

function createRegionRow({ number, label, score }) {
  const createCheckbox = (name, text) => {
    const ariaLabel = `${text} ${label} ${number}`;
    const input = createElement("input", { type: "checkbox", name, value: number, ariaLabel });
    return createElement("label", {}, input, ` ${text}`);
  };
  const title = createElement("span", {}, `${label} `, createHint(formatPercent(score)));
  const row = createElement("li", {}, title, createCheckbox("mention", "Require"), createCheckbox("drop", "Drop"));
  return addToGroup(row, `region-${number}`);
}

function renderRegions(regions) {
  const highScoring = regions.filter(({ score }) => score >= MIN_LISTED_SCORE);
  const lowScoring = regions.filter(({ score }) => score < MIN_LISTED_SCORE);
  getElement("regions").replaceChildren(...highScoring.map(createRegionRow));
  getElement("low-score-regions").replaceChildren(...lowScoring.map(createRegionRow));
  getElement("low-score-section").hidden = lowScoring.length === 0;
}

function renderUserBoxes(boxes, onRemove) {
  const rows = boxes.map(({ label }, index) => {
    const title = createElement("span", {}, `${label} `, createHint("your box"));
    const button = createElement("button", { type: "button", ariaLabel: `Remove ${label}` }, "Remove");
    button.onclick = () => onRemove(index);
    return createElement("li", {}, title, button);
  });
  getElement("user-boxes").replaceChildren(...rows);
}

// Shows `message` as a sentence, without the placeholder name of an in-memory image. No argument clears it.
function renderError(message = "") {
  const text = message.replace(/^image: /, "");
  getElement("message").textContent = text && `${text[0].toUpperCase()}${text.slice(1)}.`;
}
