// Submits labels without leaving the page, one at a time and in the reader's order.
import { updateStudyPage } from "./refresh.js";
import { fetchDocument } from "./requests.js";

let pendingSubmission = null;

// Resolves to false if a label that was still being saved has failed.
export const waitForLabels = () => pendingSubmission ?? Promise.resolve(true);

async function submitLabel(form, formFields) {
  const alert = form.querySelector("[role=alert]");
  try {
    const latestPage = await fetchDocument(form.getAttribute("action"), formFields);
    const isSamePrediction = latestPage.getElementById(form.id)?.dataset.live === form.dataset.live;
    alert.hidden = true;
    if (isSamePrediction) updateStudyPage(latestPage);
    else location.reload();
    return true;
  } catch (error) {
    const textContent = `Your label may not have been saved: ${error.message}.`;
    Object.assign(form.querySelector("[role=alert]"), { textContent, hidden: false });
    return false;
  }
}

async function handleSubmit(event) {
  const form = event.target;
  if (!form.matches(".label-form")) return;
  event.preventDefault();
  const formFields = new FormData(form, event.submitter);
  const submission = waitForLabels().then(() => submitLabel(form, formFields));
  pendingSubmission = submission;
  await submission;
  if (pendingSubmission === submission) pendingSubmission = null;
}

export function initialiseLabelForms() {
  document.addEventListener("submit", handleSubmit);
}
