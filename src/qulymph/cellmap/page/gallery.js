// One page of thumbnails. Each is bound to its cell, so a click applies to the cell displayed even
// while another page is loading.

import { requestImage } from "./requests.js";

export const GALLERY_PAGE_SIZE = 48;

export class Gallery {
  #container;
  #handlers;
  #requestedIndices = [];

  /** `handlers` has onToggle(index), onLocate(index), onHover(index or null, event) and onLoad(indices). */
  constructor(container, handlers) {
    this.#container = container;
    this.#handlers = handlers;
  }

  /** Displays the cells at `indices` once their image has loaded, unless a later call superseded this one. */
  async showCells(indices) {
    if (String(indices) === String(this.#requestedIndices)) return;
    this.#requestedIndices = indices;
    this.#container.ariaBusy = true;
    let image;
    try {
      if (indices.length > 0) image = await requestImage("gallery", { cell_indices: indices });
    } catch (error) {
      if (indices !== this.#requestedIndices) return;
      // The previous thumbnails must not be taken for these cells. The next call tries again.
      this.#requestedIndices = [];
      this.#replaceThumbnails([]);
      throw error;
    }
    if (indices !== this.#requestedIndices) return;
    this.#replaceThumbnails(indices.map((index, column) => this.#createThumbnail(index, image, column)));
    this.#handlers.onLoad(indices);
  }

  /** Updates the thumbnails from `getStatus`, which maps a cell index to { isExcluded, label, description }. */
  updateThumbnails(getStatus) {
    for (const thumbnail of this.#container.children) {
      const { isExcluded, label, description } = getStatus(Number(thumbnail.dataset.cellIndex));
      const toggle = thumbnail.querySelector(".toggle");
      toggle.ariaPressed = isExcluded;
      toggle.ariaLabel = `Exclude: ${description}`;
      const caption = thumbnail.querySelector(".caption");
      caption.textContent = label?.name ?? "";
      caption.style.borderColor = label ? `rgb(${label.colour})` : "";
    }
  }

  #replaceThumbnails(thumbnails) {
    this.#container.replaceChildren(...thumbnails);
    this.#container.ariaBusy = false;
    this.#handlers.onHover(null);
  }

  #createThumbnail(index, image, column) {
    const thumbnail = document.getElementById("thumbnail-template").content.firstElementChild.cloneNode(true);
    thumbnail.dataset.cellIndex = index;
    const canvas = thumbnail.querySelector("canvas");
    canvas.width = canvas.height = image.height;
    canvas.getContext("2d").drawImage(image, -column * image.height, 0);
    thumbnail.querySelector(".toggle").addEventListener("click", (event) => {
      // The second click of a double-click would reverse the exclusion.
      if (event.detail !== 2) this.#handlers.onToggle(index);
    });
    thumbnail.querySelector(".locate").addEventListener("click", () => this.#handlers.onLocate(index));
    thumbnail.addEventListener("pointermove", (event) => this.#handlers.onHover(index, event));
    thumbnail.addEventListener("pointerleave", (event) => this.#handlers.onHover(null, event));
    return thumbnail;
  }
}
