// The client of the endpoints in session.py.

const STOPPED_MESSAGE = "qulymph has stopped; open the map again. Your earlier labels are saved.";

/** POSTs `body` as JSON to `endpoint` and returns the response; throws on any failure. */
async function sendRequest(endpoint, body) {
  const response = await fetch(endpoint, { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error(STOPPED_MESSAGE);
  });
  if (!response.ok) throw new Error((await response.text()) || STOPPED_MESSAGE);
  return response;
}

export async function requestJson(endpoint, body = {}) {
  return (await sendRequest(endpoint, body)).json();
}

export async function requestImage(endpoint, body) {
  return createImageBitmap(await (await sendRequest(endpoint, body)).blob());
}
