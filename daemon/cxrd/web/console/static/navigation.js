// Moves between the rows of the worklist, and between the studies of the list that the reader came from.
import { waitForLabels } from "./labels.js";
import { fetchResponse } from "./requests.js";

const LIST_URL_KEY = "listUrl";
const ENTRY_EDGE_KEY = "listEntryEdge";

const listStudyLinks = () => [...document.querySelectorAll(".worklist tbody a")];

// Makes a whole row a link, and remembers its list.
function handleRowClick({ target }) {
  const studyLink = target.closest(".worklist tbody tr")?.querySelector("a");
  if (!studyLink) return;
  sessionStorage.setItem(LIST_URL_KEY, studyLink.closest("table").dataset.listUrl);
  if (!studyLink.contains(target) && getSelection().isCollapsed) studyLink.click();
}

// Focuses the row `step` rows further, which may be on the next or the previous page. Returns false on other pages.
export function moveRowFocus(step) {
  const studyLinks = listStudyLinks();
  if (!studyLinks.length) return false;
  const focusedIndex = studyLinks.indexOf(document.activeElement);
  const studyLink = studyLinks[focusedIndex < 0 ? 0 : focusedIndex + step];
  const pageLink = document.getElementById(step > 0 ? "next-page" : "previous-page");
  if (studyLink) {
    studyLink.focus();
  } else if (pageLink) {
    sessionStorage.setItem(ENTRY_EDGE_KEY, step > 0 ? "first" : "last");
    pageLink.click();
  }
  return true;
}

function focusEntryRow() {
  const edge = sessionStorage.getItem(ENTRY_EDGE_KEY);
  sessionStorage.removeItem(ENTRY_EDGE_KEY);
  if (edge) listStudyLinks().at(edge === "first" ? 0 : -1)?.focus();
}

async function loadListPosition(previousLink, nextLink) {
  const { search } = new URL(sessionStorage.getItem(LIST_URL_KEY) ?? "/", location.origin);
  const position = await fetchResponse(`${location.pathname}/position${search}`).then(
    (response) => response.json(),
    () => ({}),
  );
  if (!position.number) return;
  const [number, count] = [position.number, position.study_count].map((value) => value.toLocaleString("en"));
  document.getElementById("list-position").textContent = `${number} of ${count}`;
  if (position.previous_id) previousLink.href = `/console/studies/${position.previous_id}`;
  if (position.next_id) nextLink.href = `/console/studies/${position.next_id}`;
}

function initialiseStudyLinks(studyLinks) {
  const positionLoaded = loadListPosition(...studyLinks);
  for (const link of studyLinks) {
    link.addEventListener("click", async (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      const [, isSaved] = await Promise.all([positionLoaded, waitForLabels()]);
      if (isSaved && link.href) location.assign(link.href);
    });
  }
}

export function initialiseNavigation() {
  document.addEventListener("click", handleRowClick);
  focusEntryRow();
  const studyLinks = document.querySelectorAll("#previous-study, #next-study");
  if (studyLinks.length) initialiseStudyLinks(studyLinks);
}
