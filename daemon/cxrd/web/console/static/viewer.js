// The film viewer: connects the image, the viewport, the gestures and the tool buttons, and draws the result.
import { FilmImage } from "./film-image.js";
import { bindGestures } from "./gestures.js";
import { Viewport } from "./viewport.js";

const ZOOM_STEP = 1.4;
const DOUBLE_CLICK_ZOOM = 2.5;
const WINDOW_STEP_PER_PIXEL = 1 / 400;
const REGIONS_HIDDEN_KEY = "regionsHidden";

const getElement = (id) => document.getElementById(id);
const formatPercentage = (fraction) => `${Math.round(100 * fraction)}%`;

class Viewer {
  #frame;
  #image;
  #viewport;
  #isWindowTool = false;
  #isDrawScheduled = false;

  constructor(frame, image) {
    [this.#frame, this.#image, this.#viewport] = [frame, image, new Viewport(frame, image)];
  }

  start() {
    const [image, viewport] = [this.#image, this.#viewport];
    const withRedraw = (action) => (...parameters) => {
      action(...parameters);
      this.#scheduleDraw();
    };
    const actionsByButtonId = {
      "zoom-out": () => viewport.zoomBy(1 / ZOOM_STEP),
      "zoom-in": () => viewport.zoomBy(ZOOM_STEP),
      "full-resolution": () => (viewport.isFullResolution ? viewport.fitToFrame() : viewport.showFullResolution()),
      "window-tool": () => (this.#isWindowTool = !this.#isWindowTool),
      invert: () => (image.isInverted = !image.isInverted),
      "show-regions": () => sessionStorage.setItem(REGIONS_HIDDEN_KEY, this.#areRegionsHidden ? "" : "true"),
      "reset-view": () => this.#resetView(),
    };
    for (const [id, action] of Object.entries(actionsByButtonId)) {
      getElement(id)?.addEventListener("click", withRedraw(action));
    }
    bindGestures(this.#frame, {
      onZoom: withRedraw((factor, anchor) => viewport.zoomBy(factor, anchor)),
      onDrag: withRedraw((x, y, options) => this.#applyDrag(x, y, options)),
      onDoubleClick: withRedraw((anchor) => viewport.zoomBy(DOUBLE_CLICK_ZOOM, anchor)),
    });
    new ResizeObserver(() => this.#drawView()).observe(this.#frame);
    getElement("film-tools").disabled = false;
  }

  // This is remembered from one study to the next.
  get #areRegionsHidden() {
    return Boolean(sessionStorage.getItem(REGIONS_HIDDEN_KEY));
  }

  #resetView() {
    this.#viewport.fitToFrame();
    this.#image.resetWindow();
    this.#isWindowTool = false;
  }

  // Right widens the window and down raises the level. A drag moves the film, and an arrow key moves the view of it.
  #applyDrag(x, y, { isAlternative, isKey }) {
    if (isAlternative !== this.#isWindowTool) this.#image.adjustWindow(x * WINDOW_STEP_PER_PIXEL, y * WINDOW_STEP_PER_PIXEL);
    else if (isKey) this.#viewport.panBy(-x, -y);
    else this.#viewport.panBy(x, y);
  }

  #scheduleDraw() {
    if (!this.#isDrawScheduled) requestAnimationFrame(() => this.#drawView());
    this.#isDrawScheduled = true;
  }

  #drawView() {
    this.#isDrawScheduled = false;
    const bounds = this.#viewport.bounds;
    this.#drawFilm(bounds);
    const regions = getElement("regions");
    if (regions) {
      for (const [property, length] of Object.entries(bounds)) regions.style[property] = `${length}px`;
      regions.toggleAttribute("hidden", this.#areRegionsHidden);
    }
    this.#showState();
  }

  #drawFilm({ left, top, width, height }) {
    const canvas = this.#frame.querySelector("canvas");
    // Setting the size also clears the canvas.
    canvas.width = Math.round(this.#frame.clientWidth * devicePixelRatio);
    canvas.height = Math.round(this.#frame.clientHeight * devicePixelRatio);
    canvas.style.width = `${canvas.width / devicePixelRatio}px`;
    const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.drawImage(this.#image.renderCanvas(), left, top, width, height);
    [canvas.hidden, getElement("preview").hidden] = [false, true];
  }

  #showState() {
    const { columns, rows, width, level, isInverted } = this.#image;
    const isPressedByButtonId = {
      "full-resolution": this.#viewport.isFullResolution,
      "window-tool": this.#isWindowTool,
      invert: isInverted,
      "show-regions": !this.#areRegionsHidden,
    };
    for (const [id, isPressed] of Object.entries(isPressedByButtonId)) getElement(id)?.setAttribute("aria-pressed", isPressed);
    const zoom = formatPercentage(this.#viewport.scale * devicePixelRatio);
    const windowText = `window ${formatPercentage(width)}, level ${formatPercentage(level)}`;
    getElement("film-status").textContent = `${columns} × ${rows} at ${zoom}, ${windowText}${isInverted ? ", inverted" : ""}`;
  }
}

export async function initialiseViewer() {
  // The focus stays in the findings, so that a reader can move the film in the middle of a sentence.
  document.querySelector(".viewer")?.addEventListener("mousedown", (event) => {
    if (document.activeElement.id === "findings") event.preventDefault();
  });
  const [frame, status] = [getElement("film"), getElement("film-status")];
  if (!frame) return;
  try {
    const image = await FilmImage.load(frame.dataset.pixelsPath);
    if (image) new Viewer(frame, image).start();
    else status.textContent = "";
  } catch (error) {
    status.textContent = `Reduced copy. The full resolution was not loaded: ${error.message}.`;
  }
}
