// The tool that adds a labeled box to the image, by dragging or by typing its coordinates.

const MIN_DRAG_PIXELS = 8; // On the screen, along each axis. A shorter drag is a click.

// `getImageSize()` returns {width, height}. `onSubmit({label, box})` resolves to whether the box was accepted.
// Returns a function that resets the tool.
function initBoxTool(getImageSize, onSubmit) {
  const viewport = getElement("viewport");
  const form = getElement("box-form");
  const labelInput = getElement("box-label");
  const coordinateInputs = [...form.elements.coordinate];
  const draftBox = getElement("draft-box");
  let dragStart = null;

  const readCoordinates = () => coordinateInputs.map((input) => Number(input.value));

  function setDraftBox(box) {
    box.forEach((value, index) => (coordinateInputs[index].value = Math.round(value)));
    positionBox(draftBox, box, getImageSize());
    draftBox.hidden = false;
  }

  function openForm() {
    form.hidden = false;
    labelInput.focus();
  }

  function resetTool() {
    form.reset();
    form.hidden = true;
    draftBox.hidden = true;
    viewport.classList.remove("drawing");
  }

  function closeForm() {
    resetTool();
    getElement("add-box").focus();
  }

  function convertToImagePoint({ clientX, clientY }) {
    const bounds = getElement("preview").getBoundingClientRect();
    const clampFraction = (fraction) => Math.min(1, Math.max(0, fraction));
    const { width, height } = getImageSize();
    const x = width * clampFraction((clientX - bounds.left) / bounds.width);
    const y = height * clampFraction((clientY - bounds.top) / bounds.height);
    return [x, y];
  }

  function isDragging({ clientX, clientY }) {
    if (!dragStart) return false;
    return Math.min(Math.abs(clientX - dragStart.clientX), Math.abs(clientY - dragStart.clientY)) >= MIN_DRAG_PIXELS;
  }

  viewport.onpointerdown = (event) => {
    dragStart = event.button === 0 ? event : null;
  };
  viewport.onpointercancel = () => {
    dragStart = null;
  };
  viewport.onpointermove = (event) => {
    if (!event.buttons || !isDragging(event)) return;
    viewport.setPointerCapture(event.pointerId);
    const [x1, y1] = convertToImagePoint(dragStart);
    const [x2, y2] = convertToImagePoint(event);
    setDraftBox([Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)]);
  };
  viewport.onpointerup = (event) => {
    if (isDragging(event)) openForm();
    dragStart = null;
  };
  getElement("add-box").onclick = () => {
    const { width, height } = getImageSize();
    setDraftBox([width / 4, height / 4, (3 * width) / 4, (3 * height) / 4]);
    viewport.classList.add("drawing"); // A touch now draws the box instead of scrolling the page.
    openForm();
  };
  getElement("cancel-box").onclick = closeForm;
  form.oninput = () => positionBox(draftBox, readCoordinates(), getImageSize());
  form.onkeydown = (event) => {
    if (event.key === "Escape") closeForm();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const isAccepted = await onSubmit({ label: labelInput.value, box: readCoordinates() });
    if (isAccepted) closeForm();
  };
  return resetTool;
}
