// Keeps a page up to date by polling.
import { fetchDocument } from "./requests.js";

const LIST_POLL_INTERVAL_MS = 10_000;
const STUDY_POLL_INTERVAL_MS = 3_000;

const main = document.querySelector("main");
// What the daemon last sent for each element. The element itself may differ, for example by an opened <details>.
const receivedHtmlByElement = new Map([main, ...main.querySelectorAll("[data-live]")].map((element) => [element, element.innerHTML]));
let updateCount = 0;

// Gives `element` the content of `latest`, and keeps the equivalent elements focused and open.
function replaceContent(element, latest) {
  if (latest.innerHTML === receivedHtmlByElement.get(element)) return;
  receivedHtmlByElement.set(element, latest.innerHTML);
  const { id, textContent } = document.activeElement;
  const hadFocus = element.contains(document.activeElement);
  const openIds = [...element.querySelectorAll("details[id][open]")].map((details) => details.id);
  element.replaceChildren(...latest.childNodes);
  openIds.forEach((openId) => document.getElementById(openId)?.setAttribute("open", ""));
  if (!hadFocus) return;
  const controls = [...element.querySelectorAll("a, button, summary")];
  const equivalent = document.getElementById(id) ?? controls.find((control) => control.textContent === textContent);
  equivalent?.focus({ preventScroll: true });
}

// Updates the labels, notices and deliveries. A prediction never changes while it is being labelled: a banner says so.
export function updateStudyPage(latestPage) {
  updateCount += 1;
  for (const element of main.querySelectorAll("[data-live]")) {
    const latest = latestPage.getElementById(element.id);
    if (latest?.dataset.live === element.dataset.live) replaceContent(element, latest);
  }
  const hasChanged = latestPage.querySelector("main").dataset.studyVersion !== main.dataset.studyVersion;
  const isInUse = "showsPrediction" in main.dataset || document.activeElement.matches("input, textarea");
  if (hasChanged && !isInUse) location.reload();
  else document.getElementById("changed-banner").hidden = !hasChanged;
}

async function pollPage() {
  if (document.hidden) return;
  const initialUpdateCount = updateCount;
  const latestPage = await fetchDocument(main.dataset.pollPath ?? location.pathname + location.search).catch(() => null);
  const latestMain = latestPage?.querySelector("main");
  document.getElementById("offline-banner").hidden = Boolean(latestMain);
  if (!latestMain || updateCount !== initialUpdateCount) return; // A label that was saved meanwhile is newer.
  if (main.dataset.studyVersion) updateStudyPage(latestPage);
  else if (latestMain.dataset.studyVersion) location.reload(); // The search now redirects to a study.
  else replaceContent(main, latestMain);
}

export function startPolling() {
  if (!("autoRefresh" in main.dataset || main.dataset.studyVersion)) return;
  let isPolling = false;
  async function pollUnlessBusy() {
    if (isPolling) return;
    isPolling = true;
    await pollPage().finally(() => (isPolling = false));
  }
  setInterval(pollUnlessBusy, main.dataset.studyVersion ? STUDY_POLL_INTERVAL_MS : LIST_POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", pollUnlessBusy);
}
