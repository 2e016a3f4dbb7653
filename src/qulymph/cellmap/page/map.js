// The cell map page. session.py implements its endpoints.

import { getColourScheme } from "./colours.js";
import { Gallery, GALLERY_PAGE_SIZE } from "./gallery.js";
import { Plot } from "./plot.js";
import { requestImage, requestJson } from "./requests.js";
import { Selection } from "./selection.js";

const POLL_INTERVAL_MS = 2000;
const TOOLTIP_OFFSET_PX = 16;
const MAX_NAMED_SLIDE_COUNT = 2;

const getElement = (id) => document.getElementById(id);
const formatNumber = (value) => Math.round(value).toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

// Registered before the first request, so that its failure is displayed too.
addEventListener("error", (event) => showStatus(event.error?.message ?? event.message, true));
addEventListener("unhandledrejection", (event) => showStatus(event.reason.message, true));

const selection = new Selection();
const layout = await requestJson("layout");
const plot = new Plot(getElement("map"), layout, {
  onLasso: selectCells,
  onClick: locateCell,
  onHover: showTooltip,
  onDragStart: closeContext,
});
const gallery = new Gallery(getElement("gallery"), {
  onToggle: toggleExclusion,
  onLocate: locateCell,
  onHover: showTooltip,
  onLoad: markCellsSeen,
});
/** The server's state. In `labelIndices`, -1 is an unlabelled cell and null a deleted or redrawn one. */
let state;
/** Whether a label, undo or redo request is in progress. */
let isSaving = false;
/** The cell whose context is displayed, or null. */
let locatedIndex = null;

function showStatus(message, isError = false) {
  getElement("status").textContent = message;
  getElement("status").classList.toggle("error", isError);
}

function createSwatchElement(tagName, text, colour) {
  const swatch = document.createElement("i");
  swatch.style.background = `rgb(${colour})`;
  const element = document.createElement(tagName);
  element.append(swatch, text);
  return element;
}

const getLabel = (index) => state.cellTypes[state.labelIndices[index]];
const isPresent = (index) => state.labelIndices[index] !== null;

/** Returns lines with the cell's slide, position, label and prediction. */
function describeCell(index) {
  const { name, mpp } = layout.slides[layout.slideIndices[index]];
  const [x, y] = [layout.xUm[index], layout.yUm[index]];
  const confidence = state.confidences[index];
  const percentage = confidence < 0 ? "" : `, ${formatNumber(100 * confidence)}%`;
  return [
    name,
    `x ${formatNumber(x)}, y ${formatNumber(y)} µm (x ${formatNumber(x / mpp[0])}, y ${formatNumber(y / mpp[1])} px)`,
    getLabel(index) && `Your label: ${getLabel(index).name}`,
    `Predicted: ${state.cellTypes[state.predictedIndices[index]].name}${percentage}`,
  ].filter(Boolean).join("\n");
}

function describeLabelling({ cellIndices, className }) {
  const slideIndices = [...new Set(cellIndices.map((index) => layout.slideIndices[index]))];
  const slides = slideIndices.length > MAX_NAMED_SLIDE_COUNT
    ? formatCount(slideIndices.length, "slide")
    : slideIndices.map((index) => layout.slides[index].name).join(" and ");
  return `${formatCount(cellIndices.length, "cell")} as ${className} on ${slides}`;
}

/** Describes the cell at `index` beside the pointer of `event`; a null index hides the tooltip. */
function showTooltip(index, event) {
  const tooltip = getElement("tooltip");
  tooltip.hidden = index === null;
  plot.setMarkedCells([locatedIndex, index].filter((item) => item !== null));
  if (index === null) return;
  tooltip.textContent = describeCell(index);
  const getCoordinate = (pointer, size, limit) =>
    pointer + TOOLTIP_OFFSET_PX + size > limit ? pointer - TOOLTIP_OFFSET_PX - size : pointer + TOOLTIP_OFFSET_PX;
  tooltip.style.left = `${getCoordinate(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${getCoordinate(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

/** Displays the tissue around the cell at `index` and, if QuPath opened the map, goes to it there. */
async function locateCell(index) {
  locatedIndex = index;
  plot.setMarkedCells([index]);
  const showContext = async () => {
    const image = await requestImage("context", { cell_index: index });
    if (index !== locatedIndex) return;
    const canvas = getElement("context-image");
    canvas.width = canvas.height = image.height;
    canvas.getContext("2d").drawImage(image, 0, 0);
    getElement("context-description").textContent = describeCell(index);
    getElement("context").classList.toggle("right", plot.isInLeftHalf(index));
    getElement("context").hidden = false;
  };
  const showInQuPath = async () => {
    await requestJson("navigate", { cell_index: index });
    showStatus("QuPath is going to the cell.");
  };
  await Promise.all([showContext(), layout.canNavigate && showInQuPath()]);
}

function closeContext() {
  locatedIndex = null;
  getElement("context").hidden = true;
  plot.setMarkedCells([]);
}

/** Recomputes the cell colours and the legend for the selected colour mode. */
function updateColours() {
  const { entries, getEntryIndex } = getColourScheme(getElement("colour-mode").value, layout, state);
  const counts = entries.map(() => 0);
  plot.setColours(layout.x.map((_, index) => {
    if (!isPresent(index)) return null;
    const entryIndex = getEntryIndex(index);
    counts[entryIndex]++;
    return entries[entryIndex].colour;
  }));
  const rows = entries
    .map(({ name, colour }, index) => createSwatchElement("div", `${name}: ${formatNumber(counts[index])}`, colour))
    .filter((_, index) => counts[index] > 0);
  getElement("legend").replaceChildren(...rows);
}

/** Returns the cells that a class button labels. */
function listTargetCells() {
  const indices = selection.listIncludedCells();
  return getElement("only-seen").checked ? indices.filter((index) => selection.seenIndices.has(index)) : indices;
}

function updateLabelControls() {
  const indices = listTargetCells();
  const unseenCount = indices.filter((index) => !selection.seenIndices.has(index)).length;
  const labelledCount = indices.filter(getLabel).length;
  const cautions = [
    unseenCount > 0 && `${formatNumber(unseenCount)} not yet seen`,
    labelledCount > 0 && `replaces ${formatCount(labelledCount, "label")}`,
  ];
  getElement("target-count").textContent = `Label ${formatCount(indices.length, "cell")}`;
  getElement("target-caution").textContent = cautions.filter(Boolean).join("; ");
  getElement("label-controls").disabled = isSaving || indices.length === 0;
  for (const [id, verb] of [["undo", "Undo"], ["redo", "Redo"]]) {
    const button = getElement(id);
    button.disabled = isSaving || !state[id];
    button.textContent = button.title = state[id] ? `${verb} ${describeLabelling(state[id])}` : verb;
  }
}

/** Updates everything that depends on the selection, and requests its gallery page. */
function updateSelection() {
  selection.indices = selection.indices.filter(isPresent);
  const { indices } = selection;
  const pageCount = Math.ceil(indices.length / GALLERY_PAGE_SIZE);
  selection.pageIndex = Math.max(Math.min(selection.pageIndex, pageCount - 1), 0);
  const start = selection.pageIndex * GALLERY_PAGE_SIZE;
  const pageIndices = indices.slice(start, start + GALLERY_PAGE_SIZE);
  const includedIndices = selection.listIncludedCells();
  const excludedCount = indices.length - includedIndices.length;

  getElement("selection-count").textContent =
    `${formatNumber(includedIndices.length)} selected${excludedCount ? `, ${formatNumber(excludedCount)} excluded` : ""}`;
  getElement("include-all").disabled = excludedCount === 0;
  getElement("previous-selection").disabled = selection.previousIndices.length === 0;
  getElement("clear-selection").disabled = indices.length === 0;
  getElement("page-range").textContent = pageCount
    ? `${formatNumber(start + 1)} to ${formatNumber(start + pageIndices.length)} of ${formatNumber(indices.length)}`
    : "Drag around cells on the map";
  getElement("previous-page").disabled = selection.pageIndex === 0;
  getElement("next-page").disabled = selection.pageIndex >= pageCount - 1;
  updateLabelControls();
  plot.setSelectedCells(includedIndices);
  gallery.updateThumbnails((index) => ({
    isExcluded: selection.excludedIndices.has(index),
    label: getLabel(index),
    description: describeCell(index),
  }));
  selection.saveToStorage();
  gallery.showCells(pageIndices);
}

function selectCells(indices, isAdditive = false) {
  if (isAdditive) selection.addCells(indices);
  else selection.replaceCells(indices);
  updateSelection();
}

function toggleExclusion(index) {
  selection.toggleExclusion(index);
  updateSelection();
}

function includeSelectedCells() {
  selection.includeSelectedCells();
  updateSelection();
}

function markCellsSeen(indices) {
  for (const index of indices) selection.seenIndices.add(index);
  updateSelection();
}

function changePage(step) {
  selection.pageIndex += step;
  updateSelection();
}

/** Appends new classes after the existing buttons, so that none moves under the pointer. */
function updateClassButtons() {
  const container = getElement("classes");
  for (const { name, colour } of state.labelClasses) {
    const existingButton = [...container.children].find((button) => button.textContent === name);
    const button = existingButton ?? container.appendChild(createSwatchElement("button", name, colour));
    button.firstChild.style.background = `rgb(${colour})`;
    // The second click of a double-click would label the cells that stay selected.
    button.onclick = (event) => event.detail > 1 || labelSelection(name);
  }
  const names = new Set(state.labelClasses.map(({ name }) => name));
  for (const button of [...container.children]) if (!names.has(button.textContent)) button.remove();
}

function setState(newState) {
  if (state && state.modelName !== newState.modelName) {
    showStatus(`The types now come from ${newState.modelName ?? "shape alone"}.`);
  }
  state = newState;
  const cellIndices = [...layout.x.keys()].filter(isPresent);
  getElement("summary").textContent = [
    formatCount(cellIndices.length, "cell"),
    `${formatNumber(cellIndices.filter(getLabel).length)} labelled`,
    `types by ${state.modelName ?? "shape"}`,
  ].join("; ");
  getElement("warning").textContent = state.warning;
  if (locatedIndex !== null) getElement("context-description").textContent = describeCell(locatedIndex);
  updateClassButtons();
  updateColours();
  updateSelection();
}

/** Sends a request that changes the labels. The controls that send one are disabled until it ends. */
async function saveChange(endpoint, body) {
  isSaving = true;
  updateLabelControls();
  try {
    setState(await requestJson(endpoint, { page_id: selection.pageId, ...body }));
  } finally {
    isSaving = false;
    updateLabelControls();
  }
}

async function labelSelection(className) {
  const indices = listTargetCells();
  if (isSaving || indices.length === 0) return;
  await saveChange("label", { cell_indices: indices, class_name: className });
  const skippedCount = indices.length - state.storedCount;
  showStatus([
    state.storedCount > 0 && `Labelled ${describeLabelling(state.undo)}.`,
    skippedCount > 0 && `${formatCount(skippedCount, "cell")} already had that label.`,
  ].filter(Boolean).join(" "));
  // Unseen cells, and any that were selected during the request, stay selected.
  const labelledIndices = new Set(indices);
  selectCells(selection.listIncludedCells().filter((index) => !labelledIndices.has(index)));
}

async function undoLabelling() {
  const labelling = state.undo;
  if (isSaving || !labelling) return;
  await saveChange("undo", { labelling_id: labelling.id });
  showStatus(`Undid ${describeLabelling(labelling)}.`);
  // Displays the affected cells, unless that would replace a selection.
  if (selection.indices.length === 0) selectCells(labelling.cellIndices);
}

async function redoLabelling() {
  const labelling = state.redo;
  if (isSaving || !labelling) return;
  await saveChange("redo", { labelling_id: labelling.id });
  showStatus(`Redid ${describeLabelling(labelling)}.`);
}

async function submitNewClass(event) {
  event.preventDefault();
  await labelSelection(getElement("class-name").value);
  getElement("class-name").value = "";
}

function handleKeyDown(event) {
  const key = event.key.toLowerCase();
  const isTyping = event.target === getElement("class-name") && event.target.value !== "";
  if (isTyping) return;
  if ((event.ctrlKey || event.metaKey) && (key === "z" || key === "y")) {
    event.preventDefault();
    if (event.repeat) return; // A held key would empty the history.
    if (key === "y" || event.shiftKey) redoLabelling();
    else undoLabelling();
  } else if ((key === "arrowright" || key === "arrowleft") && !event.altKey && !event.target.matches("select")) {
    changePage(key === "arrowright" ? 1 : -1);
  } else if (key === "escape") {
    closeContext();
  }
}

/** Loads the state if the corrections or the model have changed elsewhere. */
async function refreshState() {
  const previousState = state;
  try {
    const { revision } = await requestJson("revision");
    if (revision !== state.revision && !isSaving) {
      const newState = await requestJson("state", { page_id: selection.pageId });
      // Otherwise another response arrived in the meantime, and may be the later one.
      if (state === previousState) setState(newState);
    }
    getElement("warning").textContent = state.warning;
  } catch (error) {
    getElement("warning").textContent = error.message;
  }
}

async function pollServer() {
  if (!document.hidden) await refreshState();
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

setState(await requestJson("state", { page_id: selection.pageId }));
const clickHandlers = {
  "reset-view": () => plot.resetView(),
  "close-context": closeContext,
  "include-all": includeSelectedCells,
  "previous-selection": () => selectCells(selection.previousIndices),
  "clear-selection": () => selectCells([]),
  "previous-page": () => changePage(-1),
  "next-page": () => changePage(1),
  // The second click of a double-click would affect a labelling that the button did not name.
  undo: (event) => event.detail === 2 || undoLabelling(),
  redo: (event) => event.detail === 2 || redoLabelling(),
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).addEventListener("click", handler);
getElement("colour-mode").addEventListener("change", updateColours);
getElement("only-seen").addEventListener("change", updateLabelControls);
getElement("label-form").addEventListener("submit", submitNewClass);
getElement("click-hint").textContent = layout.canNavigate ? "go to it in QuPath" : "see it in its tissue";
addEventListener("keydown", handleKeyDown);
addEventListener("focus", refreshState);
setTimeout(pollServer, POLL_INTERVAL_MS);
