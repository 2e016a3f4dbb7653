// The selected and excluded cells of one tab. They are kept in sessionStorage, so they survive a reload.

const STORAGE_KEY = `selection ${location.pathname}`;

/** Returns a fixed pseudo-random rank, so that each gallery page samples the whole lasso. */
const getRank = (cellIndex) => Math.imul(cellIndex + 1, 0x9e3779b1) >>> 0;

export class Selection {
  constructor() {
    const stored = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
    /** Identifies this tab's undo history on the server. */
    this.pageId = stored.pageId ?? crypto.randomUUID();
    /** The selected cells in gallery order, including excluded ones. */
    this.indices = stored.indices ?? [];
    this.previousIndices = stored.previousIndices ?? [];
    /** Independent of `indices`, so that no change of the selection reverses an exclusion. */
    this.excludedIndices = new Set(stored.excludedIndices);
    /** The cells whose thumbnails have been displayed. */
    this.seenIndices = new Set(stored.seenIndices);
    this.pageIndex = stored.pageIndex ?? 0;
  }

  saveToStorage() {
    const replacer = (_, value) => (value instanceof Set ? [...value] : value);
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(this, replacer));
  }

  listIncludedCells() {
    return this.indices.filter((index) => !this.excludedIndices.has(index));
  }

  replaceCells(indices) {
    if (this.indices.length > 0) this.previousIndices = this.indices;
    this.indices = [];
    this.pageIndex = 0;
    this.addCells(indices);
  }

  /** Appends the new cells of `indices`, so that the existing pages keep their cells. */
  addCells(indices) {
    const addedIndices = indices.toSorted((a, b) => getRank(a) - getRank(b));
    this.indices = [...new Set([...this.indices, ...addedIndices])];
  }

  toggleExclusion(index) {
    if (!this.excludedIndices.delete(index)) this.excludedIndices.add(index);
  }

  /** Reverses the exclusions of the selected cells. */
  includeSelectedCells() {
    for (const index of this.indices) this.excludedIndices.delete(index);
  }
}
