// Values from a session or a URL are inserted only as text, never as HTML.

import { ActionTables, guardButton, suspendButton } from "./actions.js";

const MAX_SAMPLE_COUNT = 60;
const MAX_EVENT_ROWS = 25;
const getById = (id) => document.getElementById(id);
const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis));
const samples = [];
let previousStatus = null;
let searchedUser = "";
/** The search whose result the sessions table shows. */
let renderedSearch = "";
let refreshCount = 0;
/** The target of the open confirmation dialog. */
let userToRevoke = "";
const tables = new ActionTables(["servers", "sessions", "pages"].map(getById), runAction, reportStaleClick);

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const createCell = (text, className = "", title = text) => Object.assign(createElement("td", className, text), { title });
const formatTime = (timestamp) => new Date(timestamp).toLocaleTimeString([], { hour12: false });
const formatNumber = (number) => String(Number(number.toPrecision(3)));

// Quotes show spaces at the ends of a name, and escapes show its control and format characters.
const quoteName = (name) => JSON.stringify(name).replace(/\p{Cf}/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

function showResult(text, className = "") {
  Object.assign(getById("result"), { textContent: text, className });
}

function reportStaleClick() {
  showResult("Nothing was done, because the button had just moved or changed. Check it and click again.", "danger");
}

/**
 * Runs `action` and shows its outcome, which stays until the next action.
 * @param {string} title names the action and its target
 * @param {() => Promise<string | void>} action may return a message for `showResult`
 */
async function runAction(title, action) {
  showResult(`${title}: waiting for the proxy.`);
  try {
    showResult((await action()) ?? `${title}: done.`);
  } catch (error) {
    showResult(`${title} failed: ${error.message}`, "danger");
  }
  await refreshDashboard().catch(showError);
}

async function callApi(method, path, { body, headers } = {}) {
  const authorization = `Bearer ${sessionStorage.token}`;
  const response = await fetch(`v1/${path}`, { method, body: JSON.stringify(body), headers: { authorization, ...headers } });
  if (response.status === 401) setAuthenticated(false);
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

function showError(error) {
  getById("problem").textContent = error?.message ?? "";
}

function setAuthenticated(isAuthenticated) {
  if (!isAuthenticated) delete sessionStorage.token;
  getById("login-form").hidden = isAuthenticated;
  document.querySelector("main").hidden = getById("store").hidden = !isAuthenticated;
}

function renderChart(id, series) {
  const createSvgElement = (tag, attributes, text = "") => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    element.append(text);
    return element;
  };
  const maxValue = Math.max(1, ...series.flatMap(([, key]) => samples.map((sample) => sample[key]))) * 1.1;
  const scaleY = (value) => 105 - (value / maxValue) * 95;
  const scaleX = (index) => 35 + (index * 365) / Math.max(samples.length - 1, 1);
  const grid = [0, maxValue / 2, maxValue].flatMap((value) => [
    createSvgElement("line", { x1: 35, x2: 400, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement("text", { x: 0, y: scaleY(value) + 3 }, formatNumber(value)),
  ]);
  const getSeriesClass = (index) => `series-${index + 1}`;
  const formatPoints = (key) => samples.map((sample, index) => `${scaleX(index)},${scaleY(sample[key])}`).join(" ");
  const lines = series.map(([, key], index) => createSvgElement("polyline", { class: getSeriesClass(index), points: formatPoints(key) }));
  getById(id).replaceChildren(...grid, createSvgElement("text", { x: 35, y: 119 }, `the last ${samples.length} seconds`), ...lines);
  const legend = series.map(([label, key], index) => createElement("span", getSeriesClass(index), `${label} ${formatNumber(samples.at(-1)?.[key] ?? 0)}`));
  getById(`${id}-legend`).replaceChildren(...legend);
}

// Interpolates within a histogram bucket, as Prometheus's histogram_quantile does.
function estimateQuantileMillis(fraction, requestCount, buckets) {
  const rank = fraction * requestCount;
  let [lowerBound, countBelow] = [0, 0];
  for (const [upperBound, count] of requestCount ? buckets : []) {
    if (count >= rank) return 1000 * (lowerBound + ((upperBound - lowerBound) * (rank - countBelow)) / (count - countBelow));
    [lowerBound, countBelow] = [upperBound, count];
  }
  return 1000 * lowerBound;
}

function recordSample(status) {
  const seconds = status.uptime_seconds - previousStatus?.uptime_seconds;
  if (seconds >= 0 && seconds < 0.5) return;
  if (seconds > 0) {
    const [current, previous] = [status.traffic, previousStatus.traffic];
    const requestCount = current.requests - previous.requests;
    const buckets = current.bucket_seconds.map((upperBound, index) => [upperBound, current.bucket_counts[index] - previous.bucket_counts[index]]);
    const [median, p99] = [0.5, 0.99].map((fraction) => estimateQuantileMillis(fraction, requestCount, buckets));
    samples.push({ rate: requestCount / seconds, errors: (current.errors - previous.errors) / seconds, median, p99 });
    samples.splice(0, samples.length - MAX_SAMPLE_COUNT);
  }
  previousStatus = status;
  renderChart("rate", [["all", "rate"], ["5xx", "errors"]]);
  renderChart("latency", [["median", "median"], ["p99", "p99"]]);
}

function buildServerRow({ upstream, server, up, draining, drained_by_config, requests }) {
  const state = [upstream, up ? `${requests} active` : "down", ...(draining ? ["draining"] : [])].join(", ");
  const label = draining ? "Resume" : "Drain";
  return {
    key: JSON.stringify([upstream, server]),
    title: `${label} ${server} in ${upstream}`,
    cells: [createElement("td", "", createElement("div", up ? "health up" : "health", server), createElement("div", "muted", state))],
    label,
    action: () => callApi("POST", "drain", { body: { upstream, server, drain: !draining } }),
    isDisabled: drained_by_config,
  };
}

function buildSessionRow(session) {
  return {
    key: session.id,
    title: `Revoke session ${session.id.slice(0, 8)} of ${session.user === null ? "a guest" : quoteName(session.user)}`,
    cells: [
      createCell(session.id.slice(0, 8), "code", `${session.id} in the realm ${session.realm}`),
      createCell(session.user ?? "guest", session.user === null ? "muted" : ""),
      createCell(session.client_address ?? "", "muted", session.user_agent ?? ""),
      createCell(formatTime(session.last_seen_at), "muted", `expires at ${session.expires_at}`),
      createCell(JSON.stringify(session.data), "code data"),
    ],
    label: "Revoke",
    action: () => callApi("DELETE", `sessions/${session.id}`),
    isDestructive: true,
  };
}

function buildPageRow({ page, views }) {
  return {
    key: page,
    title: `Purge ${page}`,
    cells: [createCell(page, "code data"), createCell(Math.round(views).toLocaleString(), "muted")],
    label: "Purge",
    action: () => callApi("DELETE", `pages?${new URLSearchParams({ url: `http://${page}` })}`),
  };
}

async function refreshDashboard() {
  const [refreshIndex, user] = [++refreshCount, searchedUser];
  // A slow response must not overwrite the result of a later search or action.
  const fetchAndRender = async (path, render) => {
    const body = await (await callApi("GET", path)).json();
    if (refreshIndex === refreshCount) render(body);
    return body;
  };
  const status = await fetchAndRender("status", renderStatus);
  if (status.caches_pages) await fetchAndRender("pages?limit=10", ({ pages }) => tables.renderRows(getById("pages"), pages.map(buildPageRow)));
  await fetchAndRender(`sessions?${new URLSearchParams({ user, limit: 25 })}`, ({ sessions }) => {
    tables.renderRows(getById("sessions"), sessions.map(buildSessionRow), user !== renderedSearch);
    renderedSearch = user;
    showError(null);
  });
}

function renderStatus(status) {
  const { url, error, read_seconds } = status.store;
  tables.changeLayout(() => {
    getById("store").textContent = `${url.split(":")[0]}: ${error ?? `answers in ${formatNumber(read_seconds * 1000)} ms`}`;
    Object.assign(getById("store"), { title: error ?? url, className: error ? "health" : "health up" });
    recordSample(status);
    getById("pages-section").hidden = !status.caches_pages;
  });
  tables.renderRows(getById("servers"), status.servers.map(buildServerRow));
}

function submitSearch() {
  [searchedUser, renderedSearch] = [getById("user").value, null];
  refreshDashboard().catch(showError);
}

function confirmUserRevocation() {
  submitSearch();
  userToRevoke = searchedUser;
  getById("confirmation-title").textContent = `Log out ${quoteName(userToRevoke)} everywhere?`;
  suspendButton(getById("confirm"));
  getById("confirmation").showModal();
}

async function revokeUser(user) {
  const { revoked, without_user } = await (await callApi("DELETE", `sessions?${new URLSearchParams({ user })}`)).json();
  renderedSearch = null;
  return `Logged out ${quoteName(user)} everywhere. Sessions ended: ${revoked}. Live sessions with no known user, which this does not cover: ${without_user}.`;
}

// Uses fetch, because EventSource cannot send the Authorization header.
async function streamEvents(eventCursor) {
  const response = await callApi("GET", "events", { headers: { "last-event-id": eventCursor.id } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let remainder = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (remainder + chunk.value).split("\n");
    remainder = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const { event_id, at, kind, user, id } = JSON.parse(line.slice(5));
      eventCursor.id = event_id;
      getById("events").prepend(createElement("tr", "", createCell(formatTime(at), "muted"), createCell(kind), createCell(user ?? ""), createCell(id.slice(0, 8), "code", id)));
      getById("events").children[MAX_EVENT_ROWS]?.remove();
    }
  }
}

async function runPeriodically(task, intervalMillis) {
  for (;;) {
    if (sessionStorage.token) await task().catch(showError);
    await sleep(sessionStorage.token ? intervalMillis : 50);
  }
}

getById("login-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = getById("token").value.trim();
  setAuthenticated(true);
};
getById("search").onsubmit = (event) => {
  event.preventDefault();
  submitSearch();
};
getById("user").oninput = () => (getById("revoke-user").disabled = !getById("user").value);
getById("revoke-user").onclick = confirmUserRevocation;
getById("cancel").onclick = (event) => event.detail > 1 || getById("confirmation").close();
guardButton(
  getById("confirm"),
  async () => {
    getById("confirmation").close();
    await runAction(`Log out ${quoteName(userToRevoke)} everywhere`, () => revokeUser(userToRevoke));
  },
  reportStaleClick,
);

const eventCursor = { id: "" };
setAuthenticated(Boolean(sessionStorage.token));
runPeriodically(refreshDashboard, 1000);
runPeriodically(() => streamEvents(eventCursor), 1000);
