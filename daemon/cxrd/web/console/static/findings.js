// The findings that a reader types, and the draft that is made from them.
import { fetchDocument } from "./requests.js";

const DRAFT_DEBOUNCE_MS = 350;
// Each study has its own text. Session storage belongs to one browser tab, and ends with it.
const FINDINGS_KEY = `findings ${location.pathname}`;
const FOCUSED_PATH_KEY = "findingsFocusedPath";

// Keeps the text, and the focus if the next page is the same study's, so that typing never triggers shortcuts.
function persistFindings(findingsInput) {
  findingsInput.value ||= sessionStorage.getItem(FINDINGS_KEY) ?? "";
  if (findingsInput.value) document.getElementById("kept-findings")?.removeAttribute("hidden");
  if (findingsInput.value && sessionStorage.getItem(FOCUSED_PATH_KEY) === location.pathname) findingsInput.focus();
  findingsInput.addEventListener("input", () => sessionStorage.setItem(FINDINGS_KEY, findingsInput.value));
  addEventListener("pagehide", () => {
    sessionStorage.setItem(FOCUSED_PATH_KEY, document.activeElement === findingsInput ? location.pathname : "");
  });
}

// Drafts as the reader types. One request is in flight at a time, and a response to outdated findings is discarded.
function startDrafting(editor, findingsInput) {
  const draftResult = document.getElementById("draft-result");
  const studyField = editor.dataset.studyId ? { study: editor.dataset.studyId } : {};
  let debounceTimer;
  let isRequestInFlight = false;
  async function updateDraft() {
    if (isRequestInFlight) return;
    const findings = findingsInput.value;
    let nodes = [];
    if (findings.trim()) {
      isRequestInFlight = true;
      nodes = await fetchDocument("/console/draft", { findings, ...studyField }).then(
        (fragment) => fragment.body.childNodes,
        (error) => [`No draft: ${error.message}.`],
      );
      isRequestInFlight = false;
    }
    if (findings !== findingsInput.value) return updateDraft();
    draftResult.replaceChildren(...nodes);
    if (document.activeElement === findingsInput) editor.scrollIntoView({ block: "nearest" });
    draftResult.inert = false;
  }
  findingsInput.addEventListener("input", () => {
    draftResult.inert = true; // The draft is outdated, so it is dimmed and cannot be copied.
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(updateDraft, DRAFT_DEBOUNCE_MS);
  });
  updateDraft();
}

async function copyImpression({ target }) {
  if (!target.dataset.copyText) return;
  const clipboardWrite = navigator.clipboard.writeText(target.dataset.copyText);
  target.textContent = await clipboardWrite.then(() => "Copied", () => "Not copied");
}

export function initialiseFindings() {
  const findingsInput = document.getElementById("findings");
  const editor = document.getElementById("draft-editor");
  if (findingsInput) persistFindings(findingsInput);
  if (editor) startDrafting(editor, findingsInput);
  document.addEventListener("click", copyImpression);
}
