// The scatter plot, with zoom, pan and lasso.

// Pixel values for a little-endian Uint32Array over RGBA bytes. Zero hides a cell.
const BLACK_PIXEL = 0xff000000;
const WHITE_PIXEL = 0xffffffff;
const DEFAULT_VIEW = { x: 0.5, y: 0.5, zoom: 0.92 };
/** A drag that stays within this distance of its start is a click. */
const CLICK_TOLERANCE_PX = 6;
const HIT_RADIUS_PX = 7;
const MARKER_RADIUS_PX = 9;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class Plot {
  #canvas;
  #context;
  #layout;
  #handlers;
  #frameBuffer;
  #cellPixels;
  #selectedIndices = [];
  #markedIndices = [];
  #isRedrawPending = false;
  /** The start and the last pointer position and, unless panning, the lasso path; null outside a drag. */
  #drag = null;
  /** The centre of the view in the unit square, and its magnification. */
  #view = { ...DEFAULT_VIEW };

  /** `handlers` has onLasso(indices, isAdditive), onClick(index), onHover(index or null, event) and onDragStart(). */
  constructor(canvas, layout, handlers) {
    this.#canvas = canvas;
    this.#context = canvas.getContext("2d");
    this.#layout = layout;
    this.#handlers = handlers;
    this.#cellPixels = new Uint32Array(layout.x.length);
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("pointerdown", (event) => this.#startDrag(event));
    canvas.addEventListener("pointermove", (event) => this.#movePointer(event));
    canvas.addEventListener("pointerup", (event) => this.#finishDrag(event));
    canvas.addEventListener("pointercancel", () => this.#clearDrag());
    canvas.addEventListener("pointerleave", (event) => handlers.onHover(null, event));
    canvas.addEventListener("wheel", (event) => this.#zoomAtPointer(event), { passive: false });
    new ResizeObserver(() => this.#resizeCanvas()).observe(canvas);
    this.#resizeCanvas();
  }

  /** Sets each cell's [red, green, blue]. A null colour hides the cell and makes it unselectable. */
  setColours(colours) {
    this.#cellPixels = Uint32Array.from(colours, (rgb) =>
      rgb ? BLACK_PIXEL | (rgb[2] << 16) | (rgb[1] << 8) | rgb[0] : 0);
    this.#scheduleRedraw();
  }

  setSelectedCells(indices) {
    this.#selectedIndices = indices;
    this.#scheduleRedraw();
  }

  /** Draws a circle around each of `indices`. */
  setMarkedCells(indices) {
    if (String(indices) === String(this.#markedIndices)) return;
    this.#markedIndices = indices;
    this.#scheduleRedraw();
  }

  isInLeftHalf(index) {
    return this.#createProjection().getX(index) < this.#canvas.width / 2;
  }

  resetView() {
    this.#view = { ...DEFAULT_VIEW };
    this.#scheduleRedraw();
  }

  #getScale() {
    return this.#view.zoom * Math.min(this.#canvas.width, this.#canvas.height);
  }

  /** Returns two functions from a cell index to its canvas coordinate in the current view. */
  #createProjection() {
    const scale = this.#getScale();
    const { x, y } = this.#layout;
    const left = this.#canvas.width / 2 - this.#view.x * scale;
    const top = this.#canvas.height / 2 - this.#view.y * scale;
    return { getX: (index) => x[index] * scale + left, getY: (index) => y[index] * scale + top };
  }

  #scheduleRedraw() {
    if (this.#isRedrawPending) return;
    this.#isRedrawPending = true;
    requestAnimationFrame(() => this.#drawFrame());
  }

  /** Sets pixels directly, since 50,000 canvas calls would take many frames. */
  #drawFrame() {
    this.#isRedrawPending = false;
    const { width, height } = this.#canvas;
    const { getX, getY } = this.#createProjection();
    const context = this.#context;
    const cellPixels = this.#cellPixels;
    const pixels = new Uint32Array(this.#frameBuffer.data.buffer).fill(WHITE_PIXEL);
    const pointSize = Math.round(clamp((0.6 * this.#getScale()) / Math.sqrt(cellPixels.length), 2, 7));
    const drawPoint = (index, pixel, size) => {
      const left = Math.trunc(getX(index) - size / 2);
      const top = Math.trunc(getY(index) - size / 2);
      if (!pixel || left < 0 || top < 0 || left + size > width || top + size > height) return;
      for (let row = top; row < top + size; row++) {
        for (let column = left; column < left + size; column++) pixels[row * width + column] = pixel;
      }
    };
    for (let index = 0; index < cellPixels.length; index++) drawPoint(index, cellPixels[index], pointSize);
    for (const index of this.#selectedIndices) drawPoint(index, BLACK_PIXEL, pointSize + 2);
    for (const index of this.#selectedIndices) drawPoint(index, cellPixels[index], pointSize);
    context.putImageData(this.#frameBuffer, 0, 0);
    context.lineWidth = 2;
    for (const index of this.#markedIndices) {
      context.beginPath();
      context.arc(getX(index), getY(index), MARKER_RADIUS_PX, 0, 2 * Math.PI);
      context.stroke();
    }
    if (this.#drag?.lasso) context.stroke(this.#drag.lasso);
  }

  /** Returns the visible cell nearest to the pointer within HIT_RADIUS_PX, or null. */
  #findCellAt({ offsetX, offsetY }) {
    const { getX, getY } = this.#createProjection();
    let nearestIndex = null;
    let minSquaredDistance = HIT_RADIUS_PX ** 2;
    for (let index = 0; index < this.#cellPixels.length; index++) {
      const squaredDistance = (getX(index) - offsetX) ** 2 + (getY(index) - offsetY) ** 2;
      if (squaredDistance < minSquaredDistance && this.#cellPixels[index]) {
        nearestIndex = index;
        minSquaredDistance = squaredDistance;
      }
    }
    return nearestIndex;
  }

  #startDrag(event) {
    const { offsetX: x, offsetY: y } = event;
    this.#canvas.setPointerCapture(event.pointerId);
    const lasso = event.button !== 0 || event.altKey ? null : new Path2D();
    lasso?.moveTo(x, y);
    this.#drag = { startX: x, startY: y, x, y, lasso, isClick: true };
  }

  #movePointer(event) {
    const drag = this.#drag;
    this.#handlers.onHover(drag ? null : this.#findCellAt(event), event);
    if (!drag) return;
    const { offsetX: x, offsetY: y } = event;
    if (drag.lasso) {
      drag.lasso.lineTo(x, y);
    } else {
      this.#view.x -= (x - drag.x) / this.#getScale();
      this.#view.y -= (y - drag.y) / this.#getScale();
    }
    if (drag.isClick && Math.hypot(x - drag.startX, y - drag.startY) > CLICK_TOLERANCE_PX) {
      drag.isClick = false;
      this.#handlers.onDragStart();
    }
    Object.assign(drag, { x, y });
    this.#scheduleRedraw();
  }

  #finishDrag(event) {
    const drag = this.#drag;
    this.#clearDrag();
    if (!drag?.lasso) return;
    if (drag.isClick) {
      const index = this.#findCellAt(event);
      if (index !== null) this.#handlers.onClick(index);
      return;
    }
    const { getX, getY } = this.#createProjection();
    const indices = [...this.#cellPixels.keys()].filter(
      (index) => this.#cellPixels[index] && this.#context.isPointInPath(drag.lasso, getX(index), getY(index)));
    if (indices.length > 0) this.#handlers.onLasso(indices, event.shiftKey);
  }

  #clearDrag() {
    this.#drag = null;
    this.#scheduleRedraw();
  }

  /** Zooms so that the point under the pointer stays fixed. */
  #zoomAtPointer(event) {
    event.preventDefault();
    const view = this.#view;
    const previousScale = this.#getScale();
    view.zoom = clamp(view.zoom * Math.exp(-event.deltaY / 400), 0.3, 200);
    const shiftPerPixel = 1 / previousScale - 1 / this.#getScale();
    view.x += (event.offsetX - this.#canvas.width / 2) * shiftPerPixel;
    view.y += (event.offsetY - this.#canvas.height / 2) * shiftPerPixel;
    this.#scheduleRedraw();
  }

  #resizeCanvas() {
    const canvas = this.#canvas;
    canvas.width = canvas.clientWidth || 1;
    canvas.height = canvas.clientHeight || 1;
    this.#frameBuffer = this.#context.createImageData(canvas.width, canvas.height);
    this.#scheduleRedraw();
  }
}
