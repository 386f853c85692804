// Single-key shortcuts. A control declares its key in `data-key`, and shows it in a <kbd>.
import { moveRowFocus } from "./navigation.js";

// A letter that is no shortcut means that the reader is typing without the focus, so the next ones must label nothing.
const TYPING_PAUSE_MS = 1000;
const ROW_STEP_BY_KEY = { j: 1, k: -1, arrowdown: 1, arrowup: -1 };
const KEY_ALIASES = { "=": "+" }; // the same key, without Shift

let typingEndsAt = 0;

export function isShortcut(event) {
  return !(event.ctrlKey || event.altKey || event.metaKey || event.target.matches("input, textarea"));
}

// Returns whether `key` has a meaning on this page.
function runShortcut(key, event) {
  const control = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (key === "/") {
    document.getElementById("search").focus();
  } else if (control) {
    if (!(event.repeat && control.hasAttribute("aria-pressed"))) control.click();
  } else {
    const isRowKey = key in ROW_STEP_BY_KEY && (key.length === 1 || event.target.matches(".worklist tbody a"));
    return isRowKey && moveRowFocus(ROW_STEP_BY_KEY[key]);
  }
  return true;
}

function handleKeyDown(event) {
  if (event.key === "Escape") document.activeElement.blur();
  if (!isShortcut(event)) return;
  const key = KEY_ALIASES[event.key] ?? event.key.toLowerCase();
  const isTyping = event.timeStamp < typingEndsAt && key.length === 1;
  if (!isTyping && runShortcut(key, event)) event.preventDefault();
  else if (isTyping || /^\p{L}$/u.test(key)) typingEndsAt = event.timeStamp + TYPING_PAUSE_MS;
}

export function initialiseShortcuts() {
  document.addEventListener("keydown", handleKeyDown);
}
