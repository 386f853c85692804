// Where a film is in its frame. Lengths are CSS pixels, and `scale` is the displayed width of one pixel of the film.
const MAX_DEVICE_PIXELS_PER_PIXEL = 8;

const clamp = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);

export class Viewport {
  #frame;
  #image;
  #scale = null; // null while the film is fitted to the frame, whatever its size
  #centre = { x: 0.5, y: 0.5 }; // the point at the frame's centre, in fractions of the film

  constructor(frame, image) {
    [this.#frame, this.#image] = [frame, image];
  }

  get scale() {
    return this.#scale ?? this.#fittedScale;
  }

  get isFullResolution() {
    return this.#scale === 1 / devicePixelRatio;
  }

  // The film's rectangle. Its corner is on a device pixel, so that full resolution is not interpolated.
  get bounds() {
    const width = this.#image.columns * this.scale;
    const height = this.#image.rows * this.#image.pixelAspectRatio * this.scale;
    const snap = (length) => Math.round(length * devicePixelRatio) / devicePixelRatio;
    const left = snap(this.#frame.clientWidth / 2 - this.#centre.x * width);
    const top = snap(this.#frame.clientHeight / 2 - this.#centre.y * height);
    return { left, top, width, height };
  }

  get #fittedScale() {
    const { columns, rows, pixelAspectRatio } = this.#image;
    return Math.min(this.#frame.clientWidth / columns, this.#frame.clientHeight / (rows * pixelAspectRatio));
  }

  fitToFrame() {
    [this.#scale, this.#centre] = [null, { x: 0.5, y: 0.5 }];
  }

  showFullResolution() {
    this.#scale = 1 / devicePixelRatio;
  }

  // The centre stays on the film, so that the film cannot be lost from view.
  panBy(x, y) {
    const { width, height } = this.bounds;
    this.#centre = { x: clamp(this.#centre.x - x / width, 0, 1), y: clamp(this.#centre.y - y / height, 0, 1) };
  }

  // `anchor` is the point that stays still, relative to the frame's centre. Zooming out ends at the fitted view.
  zoomBy(factor, anchor = { x: 0, y: 0 }) {
    const [oldScale, fittedScale] = [this.scale, this.#fittedScale];
    const maxScale = Math.max(MAX_DEVICE_PIXELS_PER_PIXEL / devicePixelRatio, 2 * fittedScale);
    if (factor < 1 && oldScale * factor <= fittedScale) {
      if (oldScale >= fittedScale) this.fitToFrame();
      return;
    }
    this.#scale = Math.min(oldScale * factor, maxScale);
    const growth = this.#scale / oldScale - 1;
    this.panBy(-anchor.x * growth, -anchor.y * growth);
  }
}
