// Requests to the daemon. The message of each error can be shown to the reader.
const REQUEST_TIMEOUT_MS = 60_000;

// Fetches `path`, by POST if `formFields` is given.
export async function fetchResponse(path, formFields) {
  const options = { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  if (formFields) Object.assign(options, { method: "POST", body: new URLSearchParams(formFields) });
  // A relative URL would inherit any credentials in the page's URL, and fetch rejects a URL with credentials.
  const response = await fetch(location.origin + path, options).catch(() => {
    throw new Error("the daemon is not responding");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => ({}));
  throw new Error(errorBody.detail ?? `the daemon responded with status ${response.status}`);
}

export async function fetchDocument(path, formFields) {
  const response = await fetchResponse(path, formFields);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}
