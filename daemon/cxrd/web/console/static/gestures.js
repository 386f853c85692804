// Turns mouse, touchpad, touch and arrow key input on a film into calls of `onZoom` and `onDrag`.
import { isShortcut } from "./shortcuts.js";

const WHEEL_PIXELS_PER_LINE = 33;
const ZOOM_PER_WHEEL_PIXEL = 0.002;
const ZOOM_PER_PINCH_PIXEL = 0.01;
const MAX_ZOOM_PER_EVENT = 0.4;
const KEY_STEP_PIXELS = 40;
const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SECONDARY_BUTTON = 2;

// `onZoom(factor, anchor)` has a point relative to the frame's centre. `onDrag(x, y, { isAlternative, isKey })` is
// alternative with Shift or the secondary button. `onDoubleClick(anchor)` is as `onZoom`.
export function bindGestures(frame, { onZoom, onDrag, onDoubleClick }) {
  const pointsByPointerId = new Map();
  const measureDistance = (first, second) => Math.hypot(first.x - second.x, first.y - second.y);

  function locateEvent({ clientX, clientY }) {
    const { left, top, width, height } = frame.getBoundingClientRect();
    return { x: clientX - left - width / 2, y: clientY - top - height / 2 };
  }

  function handleWheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? WHEEL_PIXELS_PER_LINE : 1);
    // A browser reports a pinch on a touchpad as a wheel event with Ctrl.
    const zoom = -pixels * (event.ctrlKey ? ZOOM_PER_PINCH_PIXEL : ZOOM_PER_WHEEL_PIXEL);
    onZoom(Math.exp(Math.sign(zoom) * Math.min(Math.abs(zoom), MAX_ZOOM_PER_EVENT)), locateEvent(event));
  }

  function handlePointerDown(event) {
    frame.setPointerCapture(event.pointerId);
    pointsByPointerId.set(event.pointerId, locateEvent(event));
  }

  function handlePointerMove(event) {
    const [previous, point] = [pointsByPointerId.get(event.pointerId), locateEvent(event)];
    if (!previous) return;
    const [, otherPoint] = [...pointsByPointerId].find(([pointerId]) => pointerId !== event.pointerId) ?? [];
    pointsByPointerId.set(event.pointerId, point);
    const isAlternative = event.shiftKey || Boolean(event.buttons & SECONDARY_BUTTON);
    if (!otherPoint) onDrag(point.x - previous.x, point.y - previous.y, { isAlternative });
    else onZoom((measureDistance(point, otherPoint) || 1) / (measureDistance(previous, otherPoint) || 1), otherPoint);
  }

  // Elsewhere on the page, such as in the panel, the arrow keys scroll.
  function handleKeyDown(event) {
    const direction = DIRECTION_BY_KEY[event.key];
    if (!direction || !isShortcut(event) || event.target.closest(".panel")) return;
    event.preventDefault();
    onDrag(...direction.map((sign) => sign * KEY_STEP_PIXELS), { isAlternative: event.shiftKey, isKey: true });
  }

  frame.addEventListener("wheel", handleWheel, { passive: false });
  frame.addEventListener("pointerdown", handlePointerDown);
  frame.addEventListener("pointermove", handlePointerMove);
  frame.addEventListener("lostpointercapture", (event) => pointsByPointerId.delete(event.pointerId));
  frame.addEventListener("dblclick", (event) => onDoubleClick(locateEvent(event)));
  frame.addEventListener("contextmenu", (event) => event.preventDefault());
  document.addEventListener("keydown", handleKeyDown);
}
