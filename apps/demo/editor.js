// The editor's state and event handlers: it uploads an image, and requests a new caption after each steering change.

const editor = getElement("nbt");
let currentImage = null; // {token, width, height}
let uploadingFile = null;
let userBoxes = [];
let latestRequestId = 0;

// Posts `body` and renders the response. Resolves to null on an error, or if a later request has superseded this one.
async function sendRequest(route, body) {
  latestRequestId += 1;
  const requestId = latestRequestId;
  editor.ariaBusy = "true";
  const response = await fetch(`nbt/${route}`, { method: "POST", body })
    .then((httpResponse) => httpResponse.json())
    .catch(() => ({ error: "the server does not respond; check that nbt demo is still running" }));
  if (requestId !== latestRequestId) return null;
  editor.ariaBusy = "false";
  renderError(response.error);
  if (response.error) return null;
  renderResponse(response);
  return response;
}

async function openImage(file) {
  if (!file) return;
  if (file.size > settings.maxUploadMegabytes * 2 ** 20) {
    renderError(`the file is larger than ${settings.maxUploadMegabytes} MB; choose a smaller one`);
    return;
  }
  uploadingFile = file;
  const response = await sendRequest(getElement("neutral").checked ? "open?neutral" : "open", file);
  if (uploadingFile === file) uploadingFile = null;
  if (!response) return;
  const { width, height, regions } = response.result;
  currentImage = { token: response.token, width, height };
  getElement("preview").src = response.preview;
  getElement("viewport").style.setProperty("--aspect-ratio", width / height);
  getElement("avoid").value = "";
  setUserBoxes([]);
  renderRegions(regions);
  resetBoxTool();
  setCameraStream(null);
}

async function openExample(url) {
  const response = await fetch(url);
  await openImage(await response.blob());
}

function getCheckedRegions(checkboxName) {
  const checkboxes = element.querySelectorAll(`[name=${checkboxName}]:checked`);
  return Array.from(checkboxes, (checkbox) => Number(checkbox.value));
}

async function steerCaption(boxes = userBoxes) {
  if (uploadingFile) return null;
  const request = {
    token: currentImage.token,
    mention: getCheckedRegions("mention"),
    drop: getCheckedRegions("drop"),
    boxes,
    avoid: getElement("avoid").value,
    neutral: getElement("neutral").checked,
  };
  return sendRequest("steer", JSON.stringify(request));
}

function setUserBoxes(boxes) {
  userBoxes = boxes;
  renderUserBoxes(boxes, removeUserBox);
}

async function addUserBox(box) {
  const boxes = [...userBoxes, box];
  const isAccepted = Boolean(await steerCaption(boxes));
  if (isAccepted) setUserBoxes(boxes);
  return isAccepted;
}

function removeUserBox(index) {
  setUserBoxes(userBoxes.toSpliced(index, 1));
  getElement("add-box").focus();
  steerCaption();
}

// Shows the webcam's `stream` in place of the image. A `stream` of null stops the webcam.
function setCameraStream(stream) {
  const video = getElement("video");
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = stream;
  video.hidden = !stream;
  getElement("camera").textContent = stream ? "Capture the image" : "Use the webcam";
  getElement("placeholder").hidden = Boolean(stream || currentImage);
  for (const id of ["viewport", "box-tool", "panel"]) {
    getElement(id).hidden = Boolean(stream) || !currentImage;
  }
}

async function startCamera() {
  try {
    setCameraStream(await navigator.mediaDevices.getUserMedia({ video: { width: 1280, facingMode: "environment" } }));
  } catch {
    renderError("the browser gave no access to a camera; allow it, or upload an image");
  }
}

function captureFrame() {
  const video = getElement("video");
  const canvas = createElement("canvas", { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  canvas.toBlob(openImage, "image/jpeg", 0.95);
}

// A region is either required or dropped, so a change to one of its checkboxes clears the other.
function handlePanelChange({ target }) {
  for (const checkbox of target.closest("li")?.querySelectorAll("input") ?? []) {
    if (checkbox !== target) checkbox.checked = false;
  }
  steerCaption();
}

const resetBoxTool = initBoxTool(() => currentImage, addUserBox);

for (const name of settings.examples) {
  const url = `nbt/examples/${name}`;
  const thumbnail = createElement("img", { src: url, alt: `Example: ${name}` });
  const button = createElement("button", { type: "button" }, thumbnail);
  button.onclick = () => openExample(url);
  getElement("examples").append(button);
}

const fileInput = getElement("file");
fileInput.onchange = () => {
  openImage(fileInput.files[0]);
  fileInput.value = "";
};
getElement("upload").onclick = () => fileInput.click();
getElement("camera").onclick = () => (getElement("video").srcObject ? captureFrame() : startCamera());
getElement("panel").onchange = handlePanelChange;
editor.ondragover = (event) => event.preventDefault();
editor.ondrop = (event) => {
  event.preventDefault();
  openImage(event.dataTransfer.files[0]);
};
document.addEventListener("paste", (event) => {
  const isEditorVisible = editor.offsetParent !== null;
  if (isEditorVisible) openImage(event.clipboardData.files[0]);
});
editor.addEventListener("pointerover", (event) => highlightGroup(event.target));
editor.addEventListener("focusin", (event) => highlightGroup(event.target));
editor.addEventListener("pointerleave", () => highlightGroup(document.activeElement));
