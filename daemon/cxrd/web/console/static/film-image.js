// A film's 16-bit pixels, and their 8-bit rendering through a window.
import { fetchResponse } from "./requests.js";

const VALUE_COUNT = 1 << 16;
const OPAQUE = 0xff000000; // the alpha byte of a little-endian RGBA pixel
const MIN_WIDTH = 0.01;

export class FilmImage {
  // The window, in units of the film's own: that one has the width 1 and the level 0.5.
  width = 1;
  level = 0.5;
  isInverted = false;
  #values;
  #black;
  #white;
  #imageData;
  #canvas;
  #renderedSettings;

  // Resolves to null for an object that cannot be decoded.
  static async load(path) {
    const response = await fetchResponse(path);
    if (response.status === 204) return null;
    const layout = JSON.parse(response.headers.get("Pixel-Layout"));
    return new FilmImage(new Uint16Array(await response.arrayBuffer()), layout);
  }

  constructor(values, { columns, rows, black, white, pixel_aspect_ratio: pixelAspectRatio }) {
    Object.assign(this, { columns, rows, pixelAspectRatio });
    [this.#values, this.#black, this.#white] = [values, black, white];
    this.#imageData = new ImageData(columns, rows);
    this.#canvas = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  }

  // A step of 1 multiplies the width by e, or moves the level by the width.
  adjustWindow(widthStep, levelStep) {
    const [lowest, highest] = [0, VALUE_COUNT].map((value) => (value - this.#black) / (this.#white - this.#black));
    this.width = Math.min(Math.max(this.width * Math.exp(widthStep), MIN_WIDTH), 4 * (highest - lowest));
    this.level = Math.min(Math.max(this.level + levelStep * this.width, lowest), highest);
  }

  resetWindow() {
    Object.assign(this, { width: 1, level: 0.5, isInverted: false });
  }

  // Returns a canvas with the film at full resolution. It is rendered again only if the window has changed.
  renderCanvas() {
    const settings = [this.width, this.level, this.isInverted].join();
    if (settings === this.#renderedSettings) return this.#canvas;
    this.#renderedSettings = settings;
    const [values, colours] = [this.#values, this.#buildColourTable()];
    const pixels = new Uint32Array(this.#imageData.data.buffer);
    for (let index = 0; index < values.length; index += 1) pixels[index] = colours[values[index]];
    this.#canvas.getContext("2d").putImageData(this.#imageData, 0, 0);
    return this.#canvas;
  }

  #buildColourTable() {
    return new Uint32Array(VALUE_COUNT).map((_, value) => {
      const ownBrightness = (value - this.#black) / (this.#white - this.#black);
      const grey = Math.round(255 * Math.min(Math.max((ownBrightness - this.level) / this.width + 0.5, 0), 1));
      return OPAQUE | ((this.isInverted ? 255 - grey : grey) * 0x010101);
    });
  }
}
